from gateway.model.message import Purpose
from gateway.nostr.threads import Thread
from gateway.store import dead_letters, marks, outbox, reports, roster
from gateway.store.schema import Delivery
from tests.store.bench import START, Bench, entry, event, post


def test_parts_come_back_unchanged_and_in_order_until_sent(store):
    long = post(parts=3, fallbacks=(Thread("root", "parent"),))
    store(outbox.add, long)
    first = store.due()[0]
    store(outbox.mark_sent, first)

    assert (first.event, first.fallbacks) == (long.parts[0], long.fallbacks)
    assert [part.event for part in store.due()] == list(long.parts[1:])
    assert Bench(store.engine, "bob").due() == []
    assert store(outbox.delivery, long.id)[0] is Delivery.PENDING
    store.send_all()
    assert store(outbox.delivery, long.id) == (Delivery.SENT, [part.id for part in long.parts], None)
    assert store.due() == []


def test_a_failed_try_is_counted_on_its_own_post_only(store):
    store(outbox.add, post("long", parts=2))
    store(outbox.add, post("other"))
    store(outbox.postpone, store.due()[0], seconds=30, error="rate\0 limited")

    *failed, other = store.due()
    assert [part.attempts for part in (*failed, other)] == [1, 1, 0]
    assert store(outbox.pending, {part.seq for part in failed}) == [other]
    store(outbox.mark_sent, other)
    backlog = store.direct(reports.backlogs)[store.agent]
    assert (backlog.unsent, backlog.oldest_unsent) == (2, START)


def test_a_part_that_is_signed_again_is_known_by_its_new_id(store):
    store(outbox.add, post())
    (old,), new = store.due(), event()
    store(outbox.replace, old, new, ())

    assert store.due()[0].event == new
    assert [store(outbox.post_with, each.id, ["post"]) for each in (old.event, new)] == [None, "post"]


def test_a_refused_reply_is_a_dead_letter_whose_replay_resends_the_rest(store):
    message = store.add(entry())
    reply = store.answer(parts=3)
    store(outbox.mark_sent, store.due()[0])

    assert store(outbox.refuse, store.due()[0], "blocked")
    assert (store.fate(message), store.due()) == (("dead", "undeliverable"), [])
    (letter,) = store.direct(dead_letters.find)
    store.direct(dead_letters.replay, letter, now=store.now)

    assert store.fate(message) == ("done", "answered")
    assert [part.event for part in store.due()] == list(reply.parts[1:])
    assert [store.direct(roster.news, [store.agent])[0] for _ in range(2)] == [[store.agent], []]


def test_a_tools_post_makes_a_dead_letter_only_once_it_is_the_reply(store):
    store.add(entry())
    store.answer()
    store.send_all()
    for name in ("aside", "answer"):
        store(outbox.add, post(name, purpose=Purpose.TOOL), "turn")
    aside, answer = store.due()

    assert not store(outbox.refuse, aside, "blocked")
    assert [store(outbox.adopt_as_reply, name) for name in ("aside", "answer")] == [False, True]
    assert store(outbox.refuse, answer, "blocked")


def test_a_mark_holds_until_its_time_or_until_it_is_cleared(store):
    assert [store(marks.first_time, "a%", until=START + 10) for _ in range(2)] == [True, False]
    assert store(marks.first_time, "ab")
    store.now += 10
    assert store(marks.first_time, "a%")

    store(marks.clear, "a%")

    assert [store(marks.first_time, mark) for mark in ("a%", "ab")] == [True, False]
