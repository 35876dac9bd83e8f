"""Each documented limit, at its real size where that is quick."""

from collections import Counter
from dataclasses import replace

from gateway.model.reasons import Dead, Held
from gateway.model.states import State, Trust
from gateway.store import admission, backlog, dead_letters, retention
from tests.store.bench import entry, held


def fates(store):
    return Counter((row.state, row.reason) for row in store.rows())


def test_the_limits_that_tests_shrink_are_the_documented_ones():
    assert (admission.MAX_UNFINISHED, retention.MAX_DEAD_LETTERS) == (100_000, 100_000)
    assert retention.MAX_REFUSALS == 10_000


def test_a_batch_holds_50_messages(store):
    store.add(*(entry() for _ in range(51)))

    assert len(store.start()) == 50
    assert store(backlog.more_for, store(backlog.running)) == []
    assert len(store.start()) == 1


def test_a_batch_holds_a_mebibyte_but_always_one_message(store):
    half = "é" * 2**18
    store.add(entry(half), entry(half), entry("x"), entry(half * 3))

    assert [len(store.start()) for _ in range(3)] == [2, 1, 1]


def test_a_conversation_holds_500_from_the_owner_and_500_from_all_others(store):
    store.add(*(entry(author=n, trust=Trust.LISTED) for n in range(502)))
    store.add(*(entry() for _ in range(500)))
    extra = store.add(entry(), entry(conversation="other"))

    assert fates(store) == {("queued", None): 1001, ("dead", "overflow"): 3}
    assert [len(letter.seqs) for letter in store.direct(dead_letters.find)] == [2, 1]
    assert store.row(extra).event


def test_a_guest_has_50_waiting_and_gets_room_back_as_they_run(store):
    store.add(*(entry(author="guest", conversation=str(n)) for n in range(49)))
    store.ceilings.clear()  # A restart.
    store.add(entry(author="guest"), refused := entry(author="guest"), entry(author="another"))
    assert fates(store) == {("queued", None): 51, ("refused", "author_limit"): 1}
    assert store.row(refused).event is None

    store.start()

    assert store.fate(store.add(entry(author="guest"))) == ("queued", None)


def test_an_author_has_20_held(store):
    store.add(*(held() for _ in range(21)), held("another"))

    assert fates(store) == {("held", "author_unproven"): 21, ("refused", "held_limit"): 1}


def test_an_agent_has_1000_held_and_the_oldest_without_a_profile_gives_way(store):
    store.add(*(held(n) for n in range(998)), older := held("a", Held.NO_PROFILE))
    store.now += 1
    newer = store.add(held("b", Held.NO_PROFILE))

    store(admission.record, [held("c")])
    assert (store.fate(older), store.fate(newer)) == (("refused", "held_limit"), ("held", "no_profile"))
    last = store(admission.record, [held("d"), held("e")])
    assert [each.state for each in last] == [State.HELD, State.REFUSED]
    assert fates(store)["held", "author_unproven"] == 1000


def test_a_full_inbox_refuses_all_but_the_owner_and_what_it_already_holds(store, monkeypatch):
    monkeypatch.setattr(admission, "MAX_UNFINISHED", 3)
    waiting = [held("a"), held("b")]
    store.add(entry(author="guest"), entry(), *waiting)
    store.start()

    assert store.fate(store.add(entry(author="guest"))) == ("refused", "inbox_full")
    assert store.fate(store.add(entry())) == ("queued", None)
    store.add(*(replace(each, state=State.QUEUED, reason=None, trust=Trust.SIBLING) for each in waiting))
    assert [store.fate(each) for each in waiting] == [("queued", None)] * 2


def test_dead_letters_never_block_intake_and_the_oldest_overflow_goes_first(store, monkeypatch):
    monkeypatch.setattr(admission, "MAX_UNFINISHED", 1)
    monkeypatch.setattr(retention, "MAX_DEAD_LETTERS", 2)
    for reason in (Dead.AUTH, Dead.OVERFLOW, Dead.OVERFLOW):
        store.now += 1
        store.add(entry(author="guest"))
        store.fail(reason=reason)

    store(retention.prune, retention.Retention(finished=10**6, dead=10**6, overlap=1020))

    assert [row.reason for row in store.rows()] == ["auth", "dropped", "overflow"]
