"""Budgets of a month, a person and a channel. test_limits.py has the agent's daily ones."""

import json
from dataclasses import replace

import pytest

from gateway.admin import status, why
from gateway.cli.status import _notes
from gateway.commands import usage
from gateway.model.budget import DAY_SECONDS, NO_COST, days_of
from gateway.model.changes import SettingsChanged
from gateway.model.channel import Channel, ChannelType
from gateway.model.outcome import Usage
from gateway.model.states import Trust
from gateway.store import channels, roster
from tests.support.people import AGENT, CHANNEL, OWNER, keys_for
from tests.turns.rig import running_rig

ELSEWHERE, PRIVATE = (f"{digit * 8}-2222-4222-8222-222222222222" for digit in "23")
ANN, BEN = ({"author": keys_for(name), "trust": Trust.LISTED} for name in ("ann", "ben"))
FEBRUARY = 1_801_440_000  # The rig's clock starts on 15 January 2027.


def rig_with(folder, channel_file="", **budgets):
    (folder / "channels").mkdir(exist_ok=True)
    (folder / "channels/here.env").write_text(f"BUZZ_ACP_CHANNELS={CHANNEL}\n{channel_file}\n")
    return running_rig(
        folder,
        BUZZ_GATEWAY_CHANNELS_DIR=folder / "channels",
        BUZZ_ACP_RESPOND_TO="allowlist",
        BUZZ_ACP_RESPOND_TO_ALLOWLIST=",".join(each["author"].pubkey for each in (ANN, BEN)),
        **{
            name if name.startswith("BUZZ") else f"BUZZ_GATEWAY_{name}": value
            for name, value in budgets.items()
        },
    )


async def spend(rig, usd, **asker):
    """Says whether the message ran."""
    event = await rig.ask(**asker)
    if has_run := (await rig.state(event))[0] == "running":
        await rig.end(usage=Usage(total_tokens=100, cost_usd=usd))
    return has_run


async def standing(rig):
    return (await rig.store.database.read(status.status, now=rig.clock.now()))["agents"][0]


async def warnings(rig):
    events = (json.loads(event) for (event,) in await rig.rows("SELECT event FROM outbox ORDER BY seq"))
    return [event for event in events if event["content"].startswith("💰")]


@pytest.mark.parametrize(
    ("now", "days"), [(FEBRUARY - 1, 31), (FEBRUARY, 28), (FEBRUARY + 380 * DAY_SECONDS, 29)]
)
def test_a_month_is_the_calendars(now, days):
    month = days_of("monthly", now)
    assert (len(month), now // DAY_SECONDS in month) == (days, True)


async def test_a_months_budget_adds_up_over_days_and_holds_until_the_first(tmp_path):
    async with rig_with(tmp_path, MONTHLY_USD=1) as rig:
        for _ in range(10):
            assert await spend(rig, 0.1)
            await rig.advance(DAY_SECONDS)

        assert not await spend(rig, 0)
        await rig.advance(FEBRUARY - 1 - rig.clock.now())
        assert "monthly budget" in (await rig.posts("notice"))[-1]
        assert (len(rig.runs), (await standing(rig))["wait_until"]) == (10, FEBRUARY)
        await rig.advance(1)
        assert len(rig.runs) == 11


async def test_a_persons_budget_holds_only_them_and_never_the_owner(tmp_path):
    async with rig_with(tmp_path, PERSON_DAILY_USD=1, MAX_AGE=3600) as rig:
        assert [await spend(rig, 2, **who) for who in (ANN, ANN, BEN, {}, {})] == [
            True,
            False,
            True,
            True,
            True,
        ]
        held = await rig.ask(**ANN, channel=ELSEWHERE)
        await rig.ask(**ANN, channel=ELSEWHERE)

        assert sum("You have used your daily budget" in text for text in await rig.posts("notice")) == 2
        (account,) = await rig.store.database.read(why.accounts, held.id, agent=None)
        assert "its author's budget was spent. It may run from" in account["explanation"]
        assert [(each["reason"], each["messages"]) for each in (await standing(rig))["postponed"]] == [
            ("person_budget", 3)
        ]
        await rig.advance(-rig.clock.now() % DAY_SECONDS)
        await rig.end()
        assert await rig.state(held) == ("running", None)


async def test_people_who_ask_together_share_the_cost(tmp_path):
    async with rig_with(tmp_path, PERSON_DAILY_USD=1) as rig:
        await rig.ask()
        for who in (ANN, BEN):
            await rig.ask(**who, place="thread")
        await rig.end()
        await rig.end(usage=Usage(cost_usd=1.5))

        assert [await spend(rig, 0.25, **ANN) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    "own", ["DAILY_TURNS=1", "DAILY_TOKENS=100", "DAILY_USD=1", "MONTHLY_USD=1", "PERSON_DAILY_USD=1"]
)
async def test_a_channels_budget_counts_and_holds_only_that_channel(tmp_path, own):
    async with rig_with(tmp_path, f"BUZZ_GATEWAY_{own}") as rig:
        ran = [
            await spend(rig, 1, **ANN, channel=where) for where in (ELSEWHERE, CHANNEL, CHANNEL, ELSEWHERE)
        ]

        assert ran == [True, True, False, True]


async def test_a_channels_larger_budget_does_not_lift_the_agents(tmp_path):
    async with rig_with(tmp_path, "BUZZ_GATEWAY_DAILY_USD=9", DAILY_USD=1) as rig:
        assert [await spend(rig, 1) for _ in range(2)] == [True, False]


async def test_running_turns_count_against_a_channels_turns(tmp_path):
    async with rig_with(tmp_path, "BUZZ_GATEWAY_DAILY_TURNS=1", BUZZ_ACP_AGENTS=2) as rig:
        await rig.ask()
        second = await rig.ask(conversation="another thread")
        assert len(rig.runs) == 1

        await rig.fail("model")
        await rig.advance(2)
        assert await rig.state(second) == ("running", None)


@pytest.mark.parametrize("budgets", [{"MONTHLY_USD": 1}, {"channel_file": "BUZZ_GATEWAY_DAILY_USD=1"}])
async def test_resume_lifts_a_spent_budget_for_the_owner_alone(tmp_path, budgets):
    async with rig_with(tmp_path, **budgets) as rig:
        assert not await rig.do(rig.limits.lift)
        await spend(rig, 1)
        others, owners = await rig.ask(**ANN), await rig.ask()
        assert len(rig.runs) == 1

        assert await rig.do(rig.limits.lift)

        assert rig.runs[-1].plan.event_ids == [owners.id]
        await rig.end()
        assert (await spend(rig, 1), (await rig.state(others))[0]) == (True, "queued")
        assert await rig.do(rig.limits.allows_heartbeat) == ("channel_file" in budgets)


async def test_a_raised_budget_lets_waiting_messages_run_and_any_other_reload_tells_nobody_again(tmp_path):
    async with rig_with(tmp_path, PERSON_DAILY_USD=1) as rig:
        await spend(rig, 1, **ANN)
        held = await rig.ask(**ANN)
        before = await rig.posts("notice"), await rig.rows("SELECT story, aged_from FROM inbox")

        for limit, state in ((1.0, "queued"), (5.0, "running")):
            assert (await rig.posts("notice"), await rig.rows("SELECT story, aged_from FROM inbox")) == before
            rig.live.now = replace(rig.live.now, person_daily_usd=limit)
            await rig.do(lambda tx: tx.announce(SettingsChanged()))
            assert (await rig.state(held))[0] == state


@pytest.mark.parametrize(
    "budgets",
    [
        {"DAILY_USD": 1},
        {"MONTHLY_USD": 1},
        {"PERSON_DAILY_USD": 1},
        {"channel_file": "BUZZ_GATEWAY_DAILY_USD=1"},
    ],
)
async def test_the_owner_is_told_once_at_80_percent(tmp_path, budgets):
    async with rig_with(tmp_path, **budgets) as rig:
        told = []
        for usd in (0.7, 0.1, 0.1, 0.1):
            await spend(rig, usd, **ANN)
            told.append(len(await warnings(rig)))

        (warning,) = await warnings(rig)
        assert (told, ["p", OWNER.pubkey] in warning["tags"]) == ([0, 1, 1, 1], True)
        assert "80%" in warning["content"]


async def test_the_warning_goes_to_the_owners_dm(tmp_path):
    dm = Channel(PRIVATE, ChannelType.DM, roles={OWNER.pubkey: "member", AGENT.pubkey: "bot"})
    async with rig_with(tmp_path, MONTHLY_USD=1) as rig:
        await rig.do(channels.save, [dm], {PRIVATE: 0})
        await spend(rig, 3, **ANN)

        assert [each["tags"][0] for each in await warnings(rig)] == [["h", PRIVATE]]


async def test_usage_shows_budgets_and_a_cost_that_is_not_reported_is_unknown(tmp_path):
    async with rig_with(tmp_path, "BUZZ_GATEWAY_DAILY_TURNS=5", MONTHLY_USD=10) as rig:
        await rig.do(roster.change, report={"has_dollar_budget": True, "monthly_usd": 10})
        await spend(rig, None)
        assert "This month: 1 turns, 100 tokens, cost unknown" in await rig.do(
            usage.report, rig.settings, CHANNEL
        )
        agent = await standing(rig)
        assert (agent["warnings"], agent["month"]) == ([NO_COST], {"usd": None, "budget": 10})

        await spend(rig, 2.5, channel=ELSEWHERE)
        text = await rig.do(usage.report, rig.settings, CHANNEL)
        assert (
            "This month: 2 turns, 200 tokens, $2.50 of $10.00\n- Today, here: 1 of 5 turns, 100 tokens"
            in text
        )
        assert (await standing(rig))["warnings"] == []


async def test_tokens_that_are_not_reported_are_unknown(tmp_path):
    async with rig_with(tmp_path) as rig:
        assert "Today: 0 turns, 0 tokens" in await rig.do(usage.report, rig.settings, CHANNEL)
        await rig.ask()
        await rig.end()

        assert (await rig.do(usage.report, rig.settings, CHANNEL)).count("1 turns, unknown tokens") == 4
        agent = await standing(rig)
        assert "today (UTC) 1 turns, unknown tokens, unknown USD" in _notes(agent)
        assert agent["today"]["tokens"] == 0
