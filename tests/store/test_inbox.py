"""Admission, batches, ages and amendments."""

from dataclasses import replace

import pytest
from sqlalchemy.exc import IntegrityError

from gateway.model.reasons import Dead, Held, Refusal, Rerun
from gateway.model.states import State, Trust
from gateway.store import admission, amendments, backlog, dead_letters, transitions
from gateway.store import held as holding
from tests.store.bench import START, Bench, entry, event, held, hex_of


def texts(batch):
    return [message.text for message in batch]


def admitted(waiting):
    return replace(waiting, state=State.QUEUED, reason=None, trust=Trust.SIBLING)


def test_an_event_is_stored_once_for_each_agent(store):
    one, other = entry(), Bench(store.engine, "bob")

    assert store(admission.record, [one, one]) == [one]
    assert store(admission.record, [one]) == []
    assert other(admission.known_ids, [one.event.id]) == set()
    assert other(admission.record, [one]) == [one]
    assert store(admission.known_ids, [*map(hex_of, range(-1200, 0)), one.event.id]) == {one.event.id}


def test_a_held_event_gives_way_to_its_verdict_with_its_story_and_edit(store):
    waiting = store.add(held())
    store(amendments.apply_edit, waiting.event.id, event("edited", author="stranger"))
    assert store(backlog.next_batch) == store(admission.record, [waiting]) == []

    store.add(admitted(waiting))

    assert texts(store(backlog.next_batch)) == ["edited"]
    steps = [line.split("\t")[1] for line in store.row(waiting).story.splitlines()]
    assert steps == ["seen", "held", "edited", "queued"]


def test_a_verdict_that_comes_in_the_same_call_as_its_hold_counts(store):
    waiting = held()
    store.add(waiting, admitted(waiting))

    assert store.fate(waiting) == ("queued", None)


def test_a_hold_that_runs_out_is_refused_with_its_reason_and_loses_its_text(store):
    first = store.add(held("a"), second := held("b"), third := held("c"))
    store(holding.note_no_profile, [hex_of("a")])
    store(holding.set_reason, [third.event.id], Held.CHANNEL_UNKNOWN)
    assert store(holding.awaited)[Held.NO_PROFILE] == {hex_of("a")}
    assert store(holding.events, holding.FOR_AUTHOR, [hex_of("b")]) == [second.event]
    store.now += 899
    store(holding.expire, holding.FOR_AUTHOR, after=900)
    assert store.fate(first) == ("held", "no_profile")

    store.now += 1
    store(holding.expire, holding.FOR_AUTHOR, after=900)

    assert [(row.state, row.reason, bool(row.event)) for row in store.rows()] == [
        ("refused", "no_profile", False),
        ("refused", "author_unproven", False),
        ("held", "channel_unknown", True),
    ]
    assert store(admission.record, [admitted(first)]) == []


def test_a_batch_is_the_longest_waiting_place_oldest_first(store):
    store.add(entry("b", at=START + 1), entry("thread", place="root"), entry("other", conversation="other"))
    store.add(entry("a"))

    assert texts(store(backlog.next_batch)) == ["a", "b"]
    assert texts(store(backlog.next_batch, busy=["main"])) == ["other"]
    assert texts(store(backlog.next_batch, pinned=["main"], patience=5)) == ["other"]
    store.now += 5
    assert texts(store(backlog.next_batch, pinned=["main"], patience=5)) == ["a", "b"]
    assert texts(store(backlog.newest_in_each_channel)) == ["a"]


def test_a_running_batch_takes_more_from_its_own_place_only(store):
    store.add(entry("first"))
    store.start()
    store.add(entry("elsewhere", place="root"), entry("second"))

    assert texts(store(backlog.more_for, store(backlog.running))) == ["second"]


def test_a_retry_waits_its_delay_and_after_two_exits_runs_alone(store):
    store.add(entry("a"), entry("b"))
    store.retry(store.start(), state_at=START + 5, worker_exits=2, rerun=Rerun.FAILURE)
    assert (store(backlog.next_batch), store(backlog.next_due)) == ([], START + 5)

    store.now += 5
    store.add(entry("c"))

    (alone,) = store(backlog.next_batch)
    assert (alone.text, alone.rerun, store(backlog.more_for, [alone])) == ("a", Rerun.FAILURE, [])


def test_messages_do_not_age_while_the_agent_waits(store):
    before = store.add(entry())
    store.now += 60
    store(backlog.set_wait, "paused", None)
    store.now += 1000
    during = store.add(entry())
    store(backlog.set_wait, "budget", store.now + 1000)
    store.now += 1000
    store(backlog.set_wait, None, None)

    assert store(backlog.oldest_age_origin) == store.now - 60
    assert store(backlog.expire, 61) == []
    assert len(store(backlog.expire, 60)) == 1
    assert (store.fate(before), store.fate(during)) == (("dead", "expired"), ("queued", None))


def test_a_clock_that_is_put_back_during_a_wait_ages_no_message(store):
    store.add(entry())
    store.now += 7200
    store(backlog.set_wait, "paused", None)
    store.now -= 7199
    store(backlog.set_wait, None, None)

    assert store(backlog.expire, 60) == []


def test_a_postponed_guest_does_not_age_or_hold_up_others(store):
    store.add(entry("guest", author="guest"), entry("owner"))
    store(backlog.postpone_guest, hex_of("guest"), until=START + 500)
    assert len(store.start()) == 1

    store.now += 500

    assert store(backlog.expire, 1) == []
    assert texts(store(backlog.next_batch)) == ["guest"]


def test_only_the_authors_newest_edit_counts_and_a_repeat_changes_nothing(store):
    message = store.add(entry("draft"))
    first, second = event("first", at=START + 5), event("second", at=START + 5)
    for edit in (first, second, first, event("older"), event("forged", author="stranger", at=START + 9)):
        store(amendments.apply_edit, message.event.id, edit)

    assert texts(store(backlog.next_batch)) == ["second"]


def test_a_late_result_does_not_undo_a_deletion(store):
    message = store.add(entry())
    seqs = store.start()

    assert store(amendments.cancel_deleted, message.event.id) == seqs
    assert store.retry(seqs) == []
    assert (store.fate(message), store.row(message).event) == (("cancelled", "deleted"), None)


def test_cancel_takes_the_running_turn_or_else_what_was_sent_before_it(store):
    store.add(entry())
    running = store.start()
    store.add(entry(), entry(at=START + 1), entry(conversation="other", channel="left"))

    assert store(amendments.cancel_work, "main", sent_by=START) == running
    store(amendments.cancel_work, "main", sent_by=START)
    store(amendments.cancel_in_channels, ["left"])

    assert [row.reason for row in store.rows()] == ["owner", "owner", None, "left_channel"]


def test_a_replay_starts_afresh_and_only_once(store):
    store.add(entry("a"), entry("b"))
    store.fail()
    (letter,) = store.direct(dead_letters.find, reason=Dead.AUTH, conversation="main")
    store.now += 10**6

    assert [store.direct(dead_letters.replay, letter, now=store.now) for _ in range(2)] == [2, 0]
    assert store(backlog.expire, 1) == []
    assert [(each.text, each.attempts) for each in store(backlog.next_batch)] == [("a", 0), ("b", 0)]


@pytest.mark.parametrize("values", [{"to": State.DEAD}, {"to": State.RUNNING, "event": None}, {"to": "lost"}])
def test_the_database_refuses_a_row_that_could_not_be_accounted_for(store, values):
    seq = store.row(store.add(entry())).seq

    with pytest.raises(IntegrityError):
        store(transitions.move, [seq], sources=[State.QUEUED], **values)


def test_nul_and_huge_values_are_stored(store):
    text = "a\0'%_\\ 💥" * 400_000
    store.add(entry(text, at=2**37, prompt_tag="\0", conversation="a\0b"))
    store.add(entry(author="x", state=State.REFUSED, reason=Refusal.NO_RULE, channel="\0"))
    assert texts(store(backlog.next_batch)) == [text]
    assert store(amendments.author_and_channel, "\0") is None

    store.fail(error="\0\ud800\n\t" + "x" * 10**6)

    (letter,) = store.direct(dead_letters.find, conversation="a\0b")
    assert letter.error == "x" * 499 + "…"


def test_a_message_that_a_fast_clock_dated_is_made_due(store):
    store.now += 7200
    store.add(entry())
    store.now -= 7200

    assert (store(backlog.next_due), len(store(backlog.next_batch))) == (store.now, 1)
