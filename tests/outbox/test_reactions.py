import asyncio

import pytest
from sqlalchemy import insert

from gateway.nostr.markers import is_notice
from gateway.outbox import activity
from gateway.outbox.reactions import MAX_FAILURES, Reactions
from gateway.relay.budget import Lane
from gateway.store import reactions
from gateway.store.reactions import SEEN, WORKING
from gateway.store.schema import inbox
from tests.outbox.scene import inbox_row, scene_on
from tests.support.waiting import until


def is_reaction(event):
    return event.kind == 7


def is_removal(event):
    return event.kind == 5


@pytest.fixture
async def scene(any_relay_url, tmp_path):
    async with scene_on(any_relay_url, tmp_path) as made:
        yield made


@pytest.fixture
async def faulty(relay, tmp_path):
    async with scene_on(relay.url, tmp_path) as made:
        yield made


async def test_reactions_follow_a_message_through_a_retry_and_a_replay(scene):
    held, message = await scene.ask("held"), await scene.ask()
    await scene.shows(message, SEEN)
    steps = {"running": (SEEN, WORKING), "queued": (SEEN,), "done": ()}
    for state in ("running", "queued", "running", "done", "queued", "done"):
        await scene.move(message, state)
        await scene.shows(message, *steps[state])
    await scene.nothing_recorded()
    assert await scene.emoji_on(held) == []


async def test_a_restart_clears_what_a_crash_left(scene):
    finished, requeued = await scene.ask("running"), await scene.ask("running")
    await scene.shows(finished, SEEN, WORKING)
    await scene.shows(requeued, SEEN, WORKING)
    await scene.crash()
    await scene.move(finished, "done")
    await scene.move(requeued, "queued")
    scene.start()

    await scene.shows(finished)
    await scene.shows(requeued, SEEN)


async def test_an_unrecorded_twin_is_removed_and_other_emoji_are_not(scene):
    message = await scene.ask("held")
    for emoji in (SEEN, "👍"):
        await scene.agent.relay.publish(scene.agent.identity.sign(7, emoji, [["e", message.id]]), Lane.REPLY)
    await scene.move(message, "running")
    await scene.shows(message, SEEN, WORKING, "👍")
    await scene.move(message, "done")

    await scene.shows(message, "👍")


@pytest.mark.parametrize("is_running", [True, False])
async def test_going_offline_clears_reactions(scene, is_running):
    message = await scene.ask("running")
    await scene.shows(message, SEEN, WORKING)
    if not is_running:
        await scene.crash()
    await scene.activity.go_offline()

    assert await scene.emoji_on(message) == []
    assert await scene.recorded() == []


async def test_going_offline_does_not_wait_for_a_relay_that_is_holding_back(faulty, monkeypatch):
    monkeypatch.setattr(activity, "OFFLINE_SECONDS", 0.01)
    await faulty.shows(await faulty.ask(), SEEN)
    monkeypatch.setattr(faulty.agent.relay, "wait_for", lambda lane: asyncio.Event().wait())
    await faulty.activity.go_offline()

    assert len(await faulty.recorded()) == 1


async def test_removal_goes_first_and_nothing_can_wake_an_agent(faulty, relay):
    await faulty.crash()
    keeper, first = Reactions(faulty.agent.relay, faulty.agent.store), await faulty.ask()
    await keeper.reconcile()
    await faulty.ask()
    await faulty.move(first, "cancelled")
    while await keeper.reconcile():
        pass

    ours = [event for event in relay.published if event.pubkey == faulty.agent.identity.pubkey]
    assert [event.kind for event in ours] == [7, 5, 7]
    assert all(is_notice(event) and not event.values("p") for event in ours)


@pytest.mark.parametrize("match", [is_reaction, is_removal])
async def test_a_reaction_is_never_sent_twice_when_an_answer_is_lost(faulty, relay, match):
    fault = relay.faults.lose_acks(1, match)
    message = await faulty.ask()
    await faulty.shows(message, SEEN)
    await faulty.move(message, "done")
    await fault.reached()
    await relay.wait_for(is_removal)
    await faulty.move(message, "queued")
    await faulty.shows(message, SEEN)
    await faulty.move(message, "done")
    await faulty.nothing_recorded()

    sent = [event.id for event in relay.offered if is_reaction(event)]
    assert len(sent) == len(set(sent)) > 1
    assert await faulty.emoji_on(message) == []


async def test_a_reaction_is_recorded_before_it_is_sent(faulty, monkeypatch):
    known = asyncio.get_running_loop().create_future()

    async def publish(event, lane):
        known.set_result([row.reaction_id for row in await faulty.recorded()] == [event.id])

    monkeypatch.setattr(faulty.agent.relay, "publish", publish)
    await faulty.ask()
    assert await known


async def test_a_refused_reaction_is_tried_once_and_needs_no_removal(faulty, relay):
    fault = relay.faults.refuse_events("invalid: channel is archived", is_reaction, times=1)
    refused = await faulty.ask()
    await fault.reached()
    await faulty.shows(other := await faulty.ask(), SEEN)
    await faulty.move(refused, "done")
    await faulty.move(other, "done")
    await faulty.nothing_recorded()

    assert [event.kind for event in relay.offered if event.kind in (5, 7)] == [7, 7, 5]


@pytest.mark.parametrize(
    ("reason", "tries"), [("invalid: channel is archived", 1), ("error: x", MAX_FAILURES)]
)
async def test_a_removal_that_keeps_failing_is_given_up(faulty, relay, reason, tries):
    await faulty.shows(message := await faulty.ask(), SEEN)
    fault = relay.faults.refuse_events(reason, is_removal)
    await faulty.move(message, "done")
    await faulty.nothing_recorded()

    assert fault.hits == tries


async def test_an_outage_does_not_use_up_a_removals_tries(relay, tmp_path, logs):
    async with scene_on(relay.url, tmp_path, connected=False) as scene:
        await scene.shows(message := await scene.ask(), SEEN)
        await relay.stop()
        await scene.move(message, "done")
        await until(lambda: sum(entry["event"] == "reactions_delayed" for entry in logs) > MAX_FAILURES)
        await relay.start()

        await scene.shows(message)


async def test_a_long_backlog_costs_no_more_to_compare_than_a_short_one(faulty):
    await faulty.crash()

    def instructions(tx, ids):
        tx.connection.execute(insert(inbox), [inbox_row(faulty.agent, str(n), "c", "queued") for n in ids])
        counted, database = [], tx.connection.connection.driver_connection
        reactions.compare(tx)
        database.set_progress_handler(lambda: counted.append(1), 1)
        missing = reactions.compare(tx).missing
        database.set_progress_handler(None, 1)
        assert [each.target for each in missing] == [str(n) for n in ids[::-1][: reactions.NEWEST]]
        return len(counted)

    short = await faulty.agent.store.run(instructions, range(100))
    assert await faulty.agent.store.run(instructions, range(100, 2000)) == short


async def test_waiting_messages_cannot_use_up_the_reactions_of_running_ones(faulty, monkeypatch):
    monkeypatch.setattr(reactions, "MAX_RECORDED", 1)
    await faulty.shows(await faulty.ask(), SEEN)
    waiting, running = await faulty.ask(), await faulty.ask("running")

    await faulty.shows(running, SEEN, WORKING)
    assert await faulty.emoji_on(waiting) == []
