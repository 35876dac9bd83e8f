"""Which model and effort a turn gets."""

import pytest

from gateway.model.states import Trust
from gateway.store import conversations, roster
from gateway.turns.plan import Switch
from tests.support.people import AGENT, CHANNEL, SIBLING
from tests.turns.rig import running_rig

OTHER = "0f0e0d0c-0b0a-4908-8706-050403020100"


def picking(model="tagged", effort="max", agent=AGENT):
    return [["model", agent.pubkey, model], ["effort", agent.pubkey, effort]]


@pytest.fixture
async def rig(tmp_path):
    (folder := tmp_path / "channels").mkdir()
    (folder / "ops.env").write_text(
        f"BUZZ_ACP_CHANNELS={CHANNEL}\nBUZZ_ACP_MODEL=file\nBUZZ_ACP_EFFORT_LEVEL=low"
    )
    async with running_rig(tmp_path, BUZZ_ACP_MODEL="own", BUZZ_GATEWAY_CHANNELS_DIR=folder) as rig:
        yield rig


async def chosen(rig, **options):
    await rig.ask(**options)
    await rig.end()
    return rig.runs[-1].plan.model, rig.runs[-1].plan.effort


async def test_a_tag_beats_the_conversation_which_beats_the_file_which_beats_the_agent(rig):
    assert [await chosen(rig, channel=each) for each in (OTHER, CHANNEL)] == [("own", None), ("file", "low")]
    await rig.do(conversations.choose_model, CHANNEL, "commanded")

    assert await chosen(rig, tags=picking()) == ("tagged", "max")
    assert await chosen(rig) == ("commanded", "low")


async def test_the_live_view_outranks_a_channels_own_choice_only_there_and_until_a_newer_one(rig):
    rig.planner.switched = Switch("live", OTHER, rig.clock.now())
    assert [(await chosen(rig, channel=each))[0] for each in (OTHER, CHANNEL)] == ["live", "file"]

    await rig.advance(1)
    await rig.do(conversations.choose_model, OTHER, "commanded")
    assert (await chosen(rig, channel=OTHER))[0] == "commanded"


@pytest.mark.parametrize(
    "options",
    [
        {"tags": picking(), "author": SIBLING, "trust": Trust.SIBLING},
        {"tags": picking(agent=SIBLING)},
        {"tags": picking("two words", "HIGH")},
        {"tags": picking("m" * 65, "")},
        {"tags": [["model", "tagged"], ["effort"]]},
    ],
)
async def test_only_the_owners_well_formed_tag_for_this_agent_counts(rig, options):
    assert await chosen(rig, **options) == ("file", "low")


async def test_a_message_with_another_choice_waits_for_its_own_turn_with_all_behind_it(rig):
    await rig.do(roster.set_paused, True, at=1)
    first, same, other = [await rig.ask(str(n), tags=picking(model)) for n, model in enumerate("aab")]
    await rig.do(roster.set_paused, False, at=2)
    behind = await rig.ask("last", tags=picking("a"))

    assert await rig.do(rig.planner.claim_more, rig.runs[0].plan, how="steered into") == []
    await rig.end()
    await rig.end()
    assert [(run.plan.model, run.plan.event_ids) for run in rig.runs] == [
        ("a", [first.id, same.id]),
        ("b", [other.id]),
        ("a", [behind.id]),
    ]
