from pathlib import Path

import pytest

from gateway.model.channel import Channel
from gateway.model.reasons import Refusal
from gateway.model.states import Cause, State
from gateway.store import (
    channels,
    charges,
    conversations,
    dead_letters,
    leases,
    marks,
    outbox,
    retention,
    roster,
    schema,
    spending,
    turns,
)
from gateway.store.locks import AgentLock
from tests.store.bench import START, Bench, entry, held

DAY = 86400
OVERLAP = 1020
KEEP = retention.Retention(finished=7 * DAY, dead=30 * DAY, overlap=OVERLAP, turns=400 * DAY)


def prune_after(store, seconds, *, caught_up=True):
    store.now = START + seconds
    if caught_up:
        store(roster.change, channels_at=store.now)
    return store(retention.prune, KEEP)


def test_finished_rows_last_7_days_dead_letters_30_and_unfinished_ones_for_ever(store):
    other = Bench(store.engine, "bob")
    for each in (store, other):
        each.add(entry())
        each.answer()
        each.send_all()
    store.add(entry())
    store.fail("second")
    store.add(entry(), held())

    for seconds, left in [(7 * DAY, 4), (7 * DAY + 1, 3), (30 * DAY, 3), (30 * DAY + 1, 2)]:
        prune_after(store, seconds)
        assert len(store.rows()) == left

    assert [row.state for row in store.rows()] == ["queued", "held"]
    assert (len(store.rows(schema.outbox)), len(other.rows(schema.outbox)), len(other.rows())) == (0, 1, 1)


def test_an_answered_message_keeps_its_text_exactly_until_its_reply_is_delivered(store):
    message = store.add(entry())
    store.answer()
    prune_after(store, 1)
    assert store.row(message).event

    store.send_all()
    prune_after(store, 2)

    assert (store.row(message).state, store.row(message).event) == ("done", None)


def test_a_reply_that_is_unsent_or_can_be_replayed_outlasts_any_retention(store):
    store.add(entry())
    reply = store.answer()
    prune_after(store, 100 * DAY, caught_up=True)
    store(channels.save, [Channel("stalled")], {"stalled": START})
    assert store(outbox.refuse, store.due()[0], "blocked")

    prune_after(store, 200 * DAY)

    (letter,) = store.direct(dead_letters.find)
    store.direct(dead_letters.replay, letter, now=store.now)
    assert [part.event for part in store.due()] == list(reply.parts)


@pytest.mark.parametrize(
    ("cursor", "listed_at", "behind"),
    [(5000, 9000, 5000), (9000, 5000, 5000), (None, 5000, 5000), (-START, 9000, None)],
)
def test_what_catching_up_can_still_read_is_neither_forgotten_nor_under_the_floor(
    store, monkeypatch, cursor, listed_at, behind
):
    monkeypatch.setattr(retention, "MAX_REFUSALS", 0)
    reads_from = START if behind is None else START + behind - OVERLAP
    edges = (reads_from - 1, reads_from)
    store.add(*(entry(at=at, state=State.DONE) for at in edges))
    store.add(*(entry(at=at, state=State.DEAD) for at in edges))
    store.add(*(entry(at=at, state=State.REFUSED) for at in edges))
    if cursor is not None:
        store(channels.save, [Channel("a"), Channel("b")], {"a": START + cursor, "b": START + 99 * DAY})
    store(roster.change, channels_at=START + listed_at)

    prune_after(store, 100 * DAY, caught_up=False)

    assert store(roster.load).floor == reads_from
    assert [row.created_at for row in store.rows()] == (list(edges) if behind is None else [reads_from]) * 3


def test_cursors_from_a_clock_that_was_ahead_do_not_raise_the_floor_past_the_present(store):
    store(roster.change, channels_at=START + 365 * DAY)

    prune_after(store, DAY, caught_up=False)

    assert store(roster.load).floor == store.now - OVERLAP


def test_the_newest_refusals_are_kept_and_the_rest_go_a_chunk_at_a_time(store, monkeypatch):
    monkeypatch.setattr(retention, "MAX_REFUSALS", 2)
    monkeypatch.setattr(retention, "_CHUNK", 3)
    for second in range(6):
        store.now = START + second
        store.add(entry(state=State.REFUSED, reason=Refusal.NO_RULE))

    assert [prune_after(store, DAY) for _ in range(2)] == [True, False]
    assert [row.state_at - START for row in store.rows()] == [4, 5]


def test_marks_usage_sessions_and_threads_do_not_pile_up(store):
    store(marks.first_time, "mark", until=START + DAY)
    store(spending.add, spending.Spent(1))
    store(charges.add, spending.Spent(1), None, [], is_cost_known=False)
    store(conversations.save_session, "main", conversations.SavedSession("id", "setup", 1))
    store(conversations.follow_thread, "root")
    tables = (schema.marks, schema.usage, schema.charges, schema.sessions, schema.threads)

    for seconds, left in [(DAY, 1), (91 * DAY, 0)]:
        prune_after(store, seconds)
        assert [len(store.rows(table)) for table in tables] == [left] * 5


def with_work_of_each_kind(store):
    store(channels.save, [Channel("a")], {"a": START})
    for turn in ("sent", "unsent"):
        store.send_all()
        store.add(entry())
        store.answer(f"{turn} {store.agent}")
    store.add(entry())
    store.fail(f"failed {store.agent}")
    store.add(entry(), held(), entry(state=State.REFUSED, reason=Refusal.NO_RULE))
    return store


async def test_a_removed_agent_loses_its_finished_rows_and_keeps_its_unfinished_work(store, database):
    with_work_of_each_kind(store)

    for days, left in [
        (6, ["done", "done", "dead", "queued", "held", "refused"]),
        (8, ["done", "dead", "queued", "held"]),
        (31, ["done", "queued", "held"]),
    ]:
        await retention.prune_all(database, KEEP, configured=(), now=START + days * DAY)
        assert [row.state for row in store.rows()] == left

    assert [row.state for row in store.rows(schema.outbox)] == ["pending"]
    # If it comes back, it skips what it has forgotten and reads all that came later.
    assert store(roster.load).floor == START + 1


async def test_an_agent_that_has_yet_to_start_keeps_all_that_catching_up_will_read(store, database):
    with_work_of_each_kind(store)

    await retention.prune_all(database, KEEP, configured=[store.pubkey], now=START + 31 * DAY)

    assert (len(store.rows()), store(roster.load).floor) == (6, START)


async def test_a_process_prunes_its_own_agents_and_leaves_those_of_another_alone(store, database):
    mine, theirs, locks = store, Bench(store.engine, "bob"), []
    for each, replica in ((mine, database.replica), (theirs, "another")):
        with_work_of_each_kind(each)(channels.forget, ["a"])
        each(roster.change, channels_at=START + 8 * DAY)
        each.direct(leases.renew, replica, [each.agent])
        each.direct(leases.acquire, replica, each.agent, by_force=False)
        if not database.is_shared:
            locks.append(AgentLock(Path(store.engine.url.database).parent, each.pubkey))
            assert locks[-1].acquire()

    await retention.prune_all(database, KEEP, configured=[mine.pubkey], now=START + 8 * DAY)

    for lock in locks:
        lock.release()
    assert (len(mine.rows()), len(theirs.rows())) == (5, 6)


async def test_old_turns_and_names_go_but_a_running_turn_stays(store, database, monkeypatch):
    monkeypatch.setattr(retention, "_CHUNK", 2)
    nobody = {"channel": None, "askers": [], "event_ids": [], "trust": None, "model": None}
    for turn in ("a", "b", "c", "running"):
        store(turns.close_abandoned)
        store(turns.open_turn, turn, cause=Cause.HEARTBEAT, **nobody)
    store(turns.remember_names, {"aa": "name"})
    keep = retention.Retention(finished=DAY, dead=DAY, overlap=OVERLAP, turns=60)

    for seconds, left in [(60, (4, 1)), (61, (1, 0)), (9 * DAY, (0, 0))]:
        await retention.prune_all(database, keep, configured=(), now=START + seconds)
        assert (len(store.rows(schema.turns)), len(store.rows(schema.people))) == left


def test_a_strangers_name_lasts_only_as_long_as_a_refusal_of_theirs(store):
    refused = entry(author="stranger", state=State.REFUSED, reason=Refusal.NOT_SIBLING)
    store.add(refused)
    store(turns.remember_names, {"asker": "Asker"})
    store(turns.remember_names, dict.fromkeys([refused.author, "asker", "gone"], "Name"), had_turn=False)

    prune_after(store, DAY)

    assert {row.pubkey for row in store.rows(schema.people)} == {refused.author, "asker"}
