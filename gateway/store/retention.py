"""Removing old records, a little at a time."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, Table, delete, exists, func, or_, select, update

from gateway.model.reasons import Cancelled, Dead
from gateway.model.states import State
from gateway.store.schema import (
    Delivery,
    agents,
    channels,
    has_delivery,
    inbox,
    is_in,
    marks,
    outbox,
    sessions,
    threads,
    usage,
)
from gateway.store.spending import day_of
from gateway.store.transaction import AGENT, Tx
from gateway.store.transitions import move

MAX_REFUSALS = 10_000
MAX_DEAD_LETTERS = 100_000
_CHUNK = 1000
_KEEP_CONVERSATION_SECONDS = 90 * 86400
_mine = inbox.c.agent == AGENT
_in_transit = exists().where(outbox.c.turn == inbox.c.turn, outbox.c.state + "" == Delivery.PENDING)
# A refused reply stays for as long as the dead letter that can resend it.
_unwanted = func.coalesce(outbox.c.turn, "").not_in(
    select(inbox.c.turn).where(_mine, is_in(State.DEAD), inbox.c.turn.is_not(None))
)


@dataclass(frozen=True, slots=True)
class Retention:
    finished: float
    dead: float
    overlap: float
    """How far catching up reaches behind a cursor. An id is kept until it cannot come again."""


def prune(tx: Tx, keep: Retention) -> bool:
    """Says whether there may be more to remove."""
    cursor = tx.execute(select(func.min(channels.c.complete_until)).where(channels.c.agent == AGENT)).scalar()
    listed_at = tx.execute(select(agents.c.channels_at).where(agents.c.id == AGENT)).scalar_one()
    # No channel is read again from further back, nor is one that has yet to be discovered.
    horizon = int(min(tx.now, listed_at, listed_at if cursor is None else cursor) - keep.overlap)
    # The floor follows, so an id that was forgotten is not taken again even if a relay sends it.
    tx.execute(update(agents).where(agents.c.id == AGENT, agents.c.floor < horizon).values(floor=horizon))
    is_past = inbox.c.created_at < horizon

    finished = (inbox.c.state_at < tx.now - keep.finished, is_past, ~_in_transit)
    removed = [
        _drop_text_of_answered(tx),
        _remove(tx, inbox, is_in(State.DONE), *finished),
        _remove(tx, inbox, is_in(State.CANCELLED), *finished),
        _remove(tx, inbox, is_in(State.DEAD), inbox.c.state_at < tx.now - keep.dead, is_past),
        _remove(tx, inbox, is_in(State.REFUSED), is_past, most=_count(tx, State.REFUSED) - MAX_REFUSALS),
        _remove(tx, outbox, has_delivery(Delivery.SENT), outbox.c.state_at < tx.now - keep.finished),
        _remove(
            tx, outbox, has_delivery(Delivery.REFUSED), outbox.c.state_at < tx.now - keep.dead, _unwanted
        ),
        _drop_excess_dead(tx),
    ]
    for table, is_old in (
        (marks, marks.c.until < tx.now),
        (
            usage,
            or_(usage.c.day < day_of(tx.now) - 30, (usage.c.day < day_of(tx.now)) & (usage.c.author != "")),
        ),
        (sessions, sessions.c.used_at < tx.now - _KEEP_CONVERSATION_SECONDS),
        (threads, threads.c.used_at < tx.now - _KEEP_CONVERSATION_SECONDS),
    ):
        tx.execute(delete(table).where(table.c.agent == AGENT, is_old))
    return _CHUNK in removed


def _count(tx: Tx, state: State) -> int:
    return int(tx.execute(select(func.count()).where(_mine, is_in(state))).scalar_one())


def _remove(tx: Tx, table: Table, *where: ColumnElement[bool], most: int = _CHUNK) -> int:
    if most <= 0:
        return 0
    oldest = select(table.c.seq).where(table.c.agent == AGENT, *where).order_by(table.c.state_at)
    return tx.execute(
        delete(table).where(table.c.seq.in_(oldest.limit(min(most, _CHUNK)).correlate(None)))
    ).rowcount


def _drop_text_of_answered(tx: Tx) -> int:
    """Until its reply is delivered, a message that is done can still become a dead letter."""
    answered = select(inbox.c.seq).where(_mine, is_in(State.DONE), inbox.c.event.is_not(None), ~_in_transit)
    seqs = tx.execute(answered.order_by(inbox.c.turn).limit(_CHUNK)).scalars().all()
    return tx.execute(update(inbox).where(inbox.c.seq.in_(seqs)).values(event=None, edit=None)).rowcount


def _drop_excess_dead(tx: Tx) -> int:
    excess = min(_count(tx, State.DEAD) - MAX_DEAD_LETTERS, _CHUNK)
    if excess <= 0:
        return 0
    order = (inbox.c.reason != Dead.OVERFLOW, inbox.c.state_at, inbox.c.seq)
    seqs = tx.execute(select(inbox.c.seq).where(_mine, is_in(State.DEAD)).order_by(*order).limit(excess))
    values = {"reason": Cancelled.DROPPED, "detail": "dropped: too many dead letters"}
    return len(move(tx, seqs.scalars().all(), sources=[State.DEAD], to=State.CANCELLED, **values))
