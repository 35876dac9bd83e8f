"""Signed events, kept until the relay has them."""

import json
from collections.abc import Container

from sqlalchemy import ColumnElement, bindparam, insert, select, update

from gateway.model.changes import PostAdded
from gateway.model.message import Part, Post, Purpose
from gateway.model.reasons import Dead
from gateway.model.states import State
from gateway.model.text import one_line
from gateway.nostr.event import Event, decode_event, encode_json
from gateway.nostr.threads import Thread
from gateway.store.prepared import Prepared
from gateway.store.schema import Delivery, has_delivery, inbox, is_in, outbox
from gateway.store.transaction import AGENT, NOW, Tx, in_chunks
from gateway.store.transitions import bury

_pending = (outbox.c.agent == AGENT, has_delivery(Delivery.PENDING))
_ADDED = ("post", "purpose", "turn", "event_id", "event", "fallbacks")
_INSERT = Prepared(
    insert(outbox)
    .values(agent=AGENT, state=Delivery.PENDING, state_at=NOW, added_at=NOW)
    .values({name: bindparam(name) for name in _ADDED})
    .returning(outbox.c.seq)
)
_PENDING = select(outbox.c.seq).where(*_pending).order_by(outbox.c.seq)
_PARTS = select(outbox).where(outbox.c.seq.in_(bindparam("seqs", expanding=True))).order_by(outbox.c.seq)
_ANY_PART = select(outbox.c.seq).where(outbox.c.post == bindparam("wanted")).limit(1)
_MARK_SENT = Prepared(
    update(outbox)
    .where(outbox.c.seq == bindparam("sent"))
    .values(state=Delivery.SENT, state_at=NOW, event=None, error=None)
)


def add(tx: Tx, post: Post, turn: str | None = None) -> None:
    shared = {"post": post.id, "purpose": post.purpose, "turn": turn, "fallbacks": json.dumps(post.fallbacks)}
    parts = []
    for event in post.parts:
        [(seq,)] = _INSERT.run(tx, **shared, event_id=event.id, event=encode_json(event))
        parts.append(Part(seq, post.id, post.purpose, turn, event, post.fallbacks, 0, tx.now))
    tx.announce(PostAdded(parts))


def pending(tx: Tx, known: Container[int] = ()) -> list[Part]:
    """The parts that the relay has yet to take, in order, but for those with a `known` sequence number."""
    seqs = [seq for seq in tx.execute(_PENDING).scalars().all() if seq not in known]
    return [
        Part(
            row.seq,
            row.post,
            Purpose(row.purpose),
            row.turn,
            decode_event(row.event),
            tuple(Thread(*fallback) for fallback in row.fallbacks),
            row.attempts,
            row.added_at,
        )
        for chunk in in_chunks(seqs)
        for row in tx.execute(_PARTS, seqs=chunk)
    ]


def has_post(tx: Tx, post: str) -> bool:
    return tx.execute(_ANY_PART, wanted=post).first() is not None


def has_sent_between(tx: Tx, start: float, end: float) -> bool:
    sent = select(outbox.c.seq).where(outbox.c.agent == AGENT, has_delivery(Delivery.SENT))
    return tx.execute(sent.where(outbox.c.state_at.between(start, end)).limit(1)).first() is not None


def mark_sent(tx: Tx, part: Part) -> None:
    _MARK_SENT.run(tx, sent=part.seq)


def postpone(tx: Tx, part: Part, *, seconds: float, error: str) -> None:
    """Record a failed try, on the later parts of its post too."""
    values = {"state_at": tx.now + seconds, "attempts": outbox.c.attempts + 1, "error": one_line(error, 300)}
    tx.execute(update(outbox).where(*_rest_of(part)).values(values))


def replace(tx: Tx, part: Part, event: Event, fallbacks: tuple[Thread, ...]) -> None:
    """Put a newly signed event in the place of one that the relay is known not to have."""
    values = {"event_id": event.id, "event": encode_json(event), "fallbacks": fallbacks}
    tx.execute(update(outbox).where(outbox.c.seq == part.seq).values(values))


def refuse(tx: Tx, part: Part, error: str) -> bool:
    """Give up on the rest of a post. Says whether that made a dead letter of the messages it answers."""
    values = {"state": Delivery.REFUSED, "state_at": tx.now, "error": one_line(error, 300)}
    # A tool's post may have become the turn's reply since this part was read.
    purposes = tx.execute(update(outbox).where(*_rest_of(part)).values(values).returning(outbox.c.purpose))
    if Purpose.REPLY not in purposes.scalars().all() or part.turn is None:
        return False
    answered = select(inbox.c.seq).where(
        inbox.c.agent == AGENT, is_in(State.DONE), inbox.c.event.is_not(None), inbox.c.turn == part.turn
    )
    seqs = tx.execute(answered).scalars().all()
    return bool(bury(tx, seqs, source=State.DONE, reason=Dead.UNDELIVERABLE, error=error))


def adopt_as_reply(tx: Tx, post: str) -> bool:
    """Count a post that a tool made as its turn's answer, unless the relay has refused it."""
    its_parts = outbox.c.post == post
    if tx.execute(select(outbox.c.seq).where(its_parts, outbox.c.state == Delivery.REFUSED)).first():
        return False
    return tx.execute(update(outbox).where(its_parts).values(purpose=Purpose.REPLY)).rowcount > 0


def delivery(tx: Tx, post: str) -> tuple[Delivery, list[str], str | None]:
    """How far a post has got, its parts' present ids, and the last error."""
    columns = select(outbox.c.state, outbox.c.event_id, outbox.c.error)
    rows = tx.execute(columns.where(outbox.c.post == post).order_by(outbox.c.seq)).all()
    return Delivery(rows[-1].state), [row.event_id for row in rows], rows[-1].error


def post_with(tx: Tx, event_id: str, posts: list[str]) -> str | None:
    """Which of these posts has this event as a part. An event's id changes if it has to be signed again."""
    return tx.execute(
        select(outbox.c.post).where(outbox.c.post.in_(posts), outbox.c.event_id == event_id)
    ).scalar()


def _rest_of(part: Part) -> tuple[ColumnElement[bool], ...]:
    return outbox.c.post == part.post, outbox.c.state == Delivery.PENDING
