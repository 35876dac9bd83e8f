"""The inbox against a model: a dictionary of what each message's state should be."""

from collections import Counter
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gateway.model.reasons import Dead
from gateway.model.states import State
from gateway.store import admission, amendments, backlog, dead_letters, reports, schema, transitions
from gateway.store import held as holding
from tests.store.bench import START, entry, held, hex_of

MAX_AGE = 100
CONVERSATION_LIMIT = 3
numbers = st.integers(0, 9)


@dataclass
class Expected:
    state: State
    conversation: str
    place: str
    created_at: int
    due: float
    aged_from: float


class Inbox(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        store(lambda tx: tx.execute(schema.inbox.delete()))
        store.now, store.ceilings = START, {}
        self.store, self.turns = store, []
        self.model = {}  # By event id, in order of admission.

    def having(self, *states):
        return {id: each for id, each in self.model.items() if each.state in states}

    def queue(self, each, delay=0):
        each.state, each.due = State.QUEUED, self.store.now + delay
        # A retry or a replay passes the limit unseen; the next count of rows takes it in.
        self.store.ceilings.clear()

    @rule(
        arrivals=st.lists(st.tuples(numbers, st.booleans()), min_size=1, max_size=5, unique_by=lambda a: a[0])
    )
    def arrive(self, arrivals):
        entries, new, now = [], [], self.store.now
        for n, is_held in arrivals:
            fields = {"id": hex_of(f"event {n}"), "at": START - n // 2, "place": "root" * (n % 4 == 0)}
            fields["conversation"] = conversation = "a" if n < 7 else "b"
            entries.append(held("owner", **fields) if is_held else entry(**fields))
            known = self.model.get(fields["id"])
            if known and (known.state is not State.HELD or is_held):
                continue
            waiting = sum(each.conversation == conversation for each in self.having(State.QUEUED).values())
            state = State.HELD if is_held else State.QUEUED if waiting < CONVERSATION_LIMIT else State.DEAD
            self.model.pop(fields["id"], None)
            self.model[fields["id"]] = Expected(state, conversation, fields["place"], fields["at"], now, now)
            new.append(fields["id"])
        assert [each.event.id for each in self.store(admission.record, entries)] == new

    @initialize()
    def begin_in_mid_turn(self):
        """Few short runs would otherwise reach the rules that need a turn."""
        self.arrive([(1, False), (2, False), (7, False)])
        self.start_a_turn()
        self.start_a_turn()

    @rule()
    def start_a_turn(self):
        busy = {each.conversation for each in self.having(State.RUNNING).values()}
        ready = {
            id: each
            for id, each in self.having(State.QUEUED).items()
            if each.due <= self.store.now and each.conversation not in busy
        }
        first = min(ready.values(), key=lambda each: each.due, default=None)
        alike = [
            id for id, e in ready.items() if (e.conversation, e.place) == (first.conversation, first.place)
        ]

        batch = self.store(backlog.next_batch, busy=busy)

        assert [message.event.id for message in batch] == sorted(alike, key=lambda id: ready[id].created_at)
        if batch:
            self.store(backlog.start, batch, "turn", how="in")
            self.turns.append(batch)
            for id in alike:
                ready[id].state = State.RUNNING

    @precondition(lambda self: self.turns)
    @rule(to=st.sampled_from([State.DONE, State.QUEUED, State.DEAD]), delay=st.sampled_from([0, 30]))
    def end_a_turn(self, to, delay):
        batch = self.turns.pop(0)
        seqs = [message.seq for message in batch]
        if to is State.DEAD:
            self.store(transitions.bury, seqs, source=State.RUNNING, reason=Dead.EXHAUSTED, error="failed")
        else:
            self.store(
                transitions.move, seqs, sources=[State.RUNNING], to=to, state_at=self.store.now + delay
            )
        for each in (self.model[message.event.id] for message in batch):
            if each.state is State.RUNNING:
                self.queue(each, delay)
                each.state = to

    @precondition(lambda self: self.turns)
    @rule()
    def crash_and_restart(self):
        self.turns = []
        self.store.retry([message.seq for message in self.store(backlog.running)])
        for each in self.having(State.RUNNING).values():
            self.queue(each)

    @rule(n=numbers)
    def delete(self, n):
        self.cancel(hex_of(f"event {n}"))

    def cancel(self, id):
        self.store(amendments.cancel_deleted, id)
        if id in self.having(State.HELD, State.QUEUED, State.RUNNING, State.DEAD):
            self.model[id].state = State.CANCELLED

    @precondition(lambda self: self.turns)
    @rule(to=st.sampled_from([State.DONE, State.DEAD]))
    def delete_just_before_a_turn_ends(self, to):
        self.cancel(self.turns[0][0].event.id)
        self.end_a_turn(to, 0)

    @rule(seconds=st.sampled_from([1, 30, MAX_AGE - 30]))
    def let_time_pass(self, seconds):
        self.store.now += seconds
        self.store(backlog.expire, MAX_AGE)
        self.store(holding.expire, holding.FOR_AUTHOR, after=MAX_AGE)
        for each in self.having(State.QUEUED, State.HELD).values():
            if self.store.now - each.aged_from >= MAX_AGE:
                each.state = State.DEAD if each.state is State.QUEUED else State.REFUSED

    @precondition(lambda self: self.having(State.DEAD))
    @rule(replay=st.booleans())
    def settle_a_dead_letter(self, replay):
        letters = self.store.direct(dead_letters.find)
        assert Counter(id for each in letters for id in each.event_ids) == Counter(
            list(self.having(State.DEAD))
        )
        self.store.direct(
            dead_letters.replay if replay else dead_letters.drop, letters[0], now=self.store.now
        )
        for each in (self.model[id] for id in letters[0].event_ids):
            each.state, each.aged_from = State.CANCELLED, self.store.now
            if replay:
                self.queue(each)

    @invariant()
    def every_message_is_in_its_state(self):
        expected = [(id, each.state) for id, each in self.model.items()]
        assert [(row.event_id, row.state) for row in self.store.rows()] == expected

    def teardown(self):
        counts = self.store.direct(reports.backlogs)[self.store.agent].states
        assert +Counter(counts) == Counter(each.state for each in self.model.values())


def test_the_inbox_follows_its_model(store, monkeypatch):
    monkeypatch.setattr(admission, "MAX_WAITING_IN_CONVERSATION", CONVERSATION_LIMIT)

    run_state_machine_as_test(
        lambda: Inbox(store), settings=settings(max_examples=15, stateful_step_count=30)
    )
