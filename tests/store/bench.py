"""One agent's part of a store, driven directly and on a clock that the test sets."""

import hashlib
import itertools

from sqlalchemy import select

from gateway.model.message import Entry, Post, Purpose
from gateway.model.reasons import Dead, Done, Held
from gateway.model.states import State, Trust
from gateway.nostr.event import Event
from gateway.store import admission, backlog, outbox, roster, schema, transitions
from gateway.store.transaction import Tx
from tests.support.people import CHANNEL

START = 1_800_000_000
_serial = itertools.count()


def hex_of(name):
    return hashlib.sha256(str(name).encode()).hexdigest()


def event(text="hello", *, author="owner", at=START, id=None):
    """Unsigned: the store checks no signature."""
    return Event(id or hex_of(next(_serial)), hex_of(author), int(at), 9, [["h", CHANNEL]], text, "")


def entry(text="hello", *, author="owner", at=START, id=None, **fields):
    usual = {"channel": CHANNEL, "conversation": "main", "place": "", "state": State.QUEUED}
    if fields.get("state") not in (State.HELD, State.REFUSED):
        usual["trust"] = Trust.OWNER if author == "owner" else Trust.GUEST
    return Entry(event(text, author=author, at=at, id=id), **usual | fields)


def held(author="stranger", reason=Held.AUTHOR_UNPROVEN, **fields):
    return entry(author=author, state=State.HELD, reason=reason, **fields)


def post(name="post", parts=1, purpose=Purpose.REPLY, **fields):
    return Post(name, purpose, tuple(event(f"{name} {n}", author="agent") for n in range(parts)), **fields)


class Bench:
    def __init__(self, engine, name="ada"):
        self.engine, self.now, self.ceilings = engine, START, {}
        self.pubkey = hex_of(name)
        self.agent = self.direct(roster.register, self.pubkey, name, started_at=START)

    def __call__(self, work, *args, **kwargs):
        with self.engine.begin() as connection:
            return work(Tx(connection, self.agent, self.now, self.ceilings), *args, **kwargs)

    def direct(self, work, *args, **kwargs):
        with self.engine.begin() as connection:
            return work(connection, *args, **kwargs)

    def add(self, *entries):
        self(admission.record, entries)
        return entries[0]

    def rows(self, table=schema.inbox):
        query = select(table).where(table.c.agent == self.agent).order_by(*table.primary_key)
        return self(lambda tx: tx.execute(query).all())

    def row(self, entry):
        query = select(schema.inbox).filter_by(agent=self.agent, event_id=entry.event.id)
        return self(lambda tx: tx.execute(query).first())

    def fate(self, entry):
        row = self.row(entry)
        return row and (row.state, row.reason)

    def start(self, turn="turn"):
        batch = self(backlog.next_batch)
        self(backlog.start, batch, turn, how="in")
        return [message.seq for message in batch]

    def retry(self, seqs, **values):
        return self(transitions.move, seqs, sources=[State.RUNNING], to=State.QUEUED, **values)

    def answer(self, turn="turn", parts=1):
        """Run the next batch to its end. Returns the reply, which is still to be sent."""
        reply, seqs = post(f"reply to {turn}", parts), self.start(turn)
        self(transitions.move, seqs, sources=[State.RUNNING], to=State.DONE, reason=Done.ANSWERED)
        self(outbox.add, reply, turn)
        return reply

    def fail(self, turn="turn", reason=Dead.AUTH, error="API Error: 401"):
        self(transitions.bury, self.start(turn), source=State.RUNNING, reason=reason, error=error, attempts=1)

    def due(self):
        return self(outbox.pending)

    def send_all(self):
        for part in self.due():
            self(outbox.mark_sent, part)
