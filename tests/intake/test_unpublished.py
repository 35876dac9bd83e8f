from dataclasses import replace

import pytest

from gateway.gate.commands import slash_command
from gateway.intake.unpublished import unpublished_entry
from gateway.model.message import ON_BEHALF_TAG, Destination
from gateway.model.states import Trust
from gateway.nostr.identity import Identity
from gateway.nostr.threads import Thread
from gateway.store import admission, backlog, reactions
from tests.support.people import AGENT, CHANNEL, OWNER, STRANGER, message
from tests.turns.rig import asked, running_rig

ROOT = "a" * 64
THREAD = Thread(ROOT, ROOT)


def made(key="one", thread=THREAD):
    who = {"author": OWNER.pubkey, "trust": Trust.OWNER}
    where = {"to": Destination(CHANNEL, thread=thread), "conversation": CHANNEL}
    return unpublished_entry(Identity(AGENT), "/compact", what="review", key=key, at=1000, **who, **where)


@pytest.fixture
async def rig(tmp_path):
    async with running_rig(tmp_path) as running:
        yield running


@pytest.mark.parametrize("thread", [THREAD, None])
async def test_it_runs_once_as_its_authors_and_is_answered_where_it_would_stand(rig, thread):
    for _ in range(2):
        await rig.do(admission.record, [made(thread=thread)])
    plan = rig.runs[0].plan

    assert (await rig.do(reactions.compare)).missing == []
    assert plan.askers == [OWNER.pubkey]
    assert plan.place == Destination(CHANNEL, thread=thread)
    assert slash_command(plan.batch[0], []) is None
    await rig.end()
    assert len(rig.runs) == 1


async def test_it_shares_no_turn(rig):
    await rig.ask(place=ROOT)
    await rig.do(admission.record, [made("one"), made("two")])
    assert await rig.do(backlog.more_for, rig.runs[0].plan.batch) == []

    await rig.end()
    await rig.ask(place=ROOT)

    assert await rig.do(backlog.more_for, rig.runs[1].plan.batch) == []
    for _ in range(3):
        await rig.end()
    assert [len(run.plan.batch) for run in rig.runs] == [1, 1, 1, 1]


def test_the_tag_in_a_published_message_names_nobody():
    event = message(STRANGER, tags=[[ON_BEHALF_TAG, OWNER.pubkey]])

    assert replace(asked(), event=event).asker == STRANGER.pubkey
