"""Removing old records, a little at a time."""

import asyncio
import math
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, Table, delete, exists, func, or_, select, update

from gateway.model.budget import day_of
from gateway.model.reasons import Cancelled, Dead
from gateway.model.schedule import STANDING, ScheduleState
from gateway.model.states import State
from gateway.store import overview
from gateway.store.database import Database
from gateway.store.schema import (
    Delivery,
    agents,
    channels,
    charges,
    chosen_models,
    has_delivery,
    inbox,
    is_in,
    marks,
    outbox,
    people,
    schedules,
    sessions,
    threads,
    turns,
    usage,
)
from gateway.store.transaction import AGENT, Tx
from gateway.store.transitions import move

MAX_REFUSALS = 10_000
MAX_DEAD_LETTERS = 100_000
_CHUNK = 1000
_REST_SECONDS = 0.05
_LONGEST_TURN_SECONDS = 8 * 86400
_KEEP_CONVERSATION_SECONDS = 90 * 86400
_mine = inbox.c.agent == AGENT
_choice_has_session = chosen_models.c.conversation.in_(
    select(sessions.c.conversation).where(sessions.c.agent == AGENT)
)
_kept_out = select(inbox.c.author).where(_mine, inbox.c.state.in_([State.HELD, State.REFUSED]))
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
    turns: float = math.inf


async def prune_all(database: Database, keep: Retention, *, configured: Collection[str], now: float) -> None:
    """Prune the whole store, but for the agents that another process serves. Other writes go on meanwhile.

    `configured` has the keys of the agents that this process has settings for. Any other agent that nobody
    serves counts as removed.
    """
    for agent, (_, pubkey) in (await database.run(overview.names)).items():
        while await database.run(_prune_agent, agent, database.replica, keep, pubkey in configured, now):
            await asyncio.sleep(_REST_SECONDS)
    while await database.run(_prune_turns, keep, now):
        await asyncio.sleep(_REST_SECONDS)


def _prune_agent(
    connection: Connection, agent: int, replica: str, keep: Retention, is_configured: bool, now: float
) -> bool:
    is_served = overview.is_served(connection, agent)
    row = select(agents.c.id).where(agents.c.id == agent)
    if is_served:
        row = row.where(agents.c.replica == replica)
    # The lock keeps other replicas from taking the agent meanwhile. Waiting for it could mean waiting for a frozen one.
    if connection.execute(row.with_for_update(skip_locked=True)).first() is None:
        return False
    return prune(Tx(connection, agent, now), keep, is_removed=not is_served and not is_configured)


def _prune_turns(connection: Connection, keep: Retention, now: float) -> bool:
    # A turn that is still running keeps its row, however short the retention.
    is_over = or_(turns.c.outcome.is_not(None), turns.c.started_at < now - _LONGEST_TURN_SECONDS)
    old = select(turns.c.id).where(turns.c.started_at < now - keep.turns, is_over).limit(_CHUNK)
    ids = connection.scalars(old.with_for_update(skip_locked=True)).all()
    connection.execute(delete(turns).where(turns.c.id.in_(ids)))
    return len(ids) == _CHUNK


def prune(tx: Tx, keep: Retention, *, is_removed: bool = False) -> bool:
    """Prune one agent's rows. Says whether there may be more to remove."""
    cursor = tx.execute(select(func.min(channels.c.complete_until)).where(channels.c.agent == AGENT)).scalar()
    listed_at = tx.execute(select(agents.c.channels_at).where(agents.c.id == AGENT)).scalar_one()
    # No channel is read again from further back, nor is one that has yet to be discovered.
    horizon = int(min(tx.now, listed_at, listed_at if cursor is None else cursor) - keep.overlap)
    if is_removed:
        # Its cursors have stopped, so its last messages would never fall behind them.
        horizon = max(horizon, min(_after_newest_expired(tx, keep), int(tx.now - keep.overlap)))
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
    if is_removed:
        removed.append(_remove(tx, inbox, is_in(State.REFUSED), *finished))
    for table, is_old in (
        (marks, marks.c.until < tx.now),
        # The longest month's first day is 30 days before its last.
        (usage, usage.c.day < day_of(tx.now) - 30),
        (charges, charges.c.day < day_of(tx.now) - 30),
        (sessions, sessions.c.used_at < tx.now - _KEEP_CONVERSATION_SECONDS),
        (threads, threads.c.used_at < tx.now - _KEEP_CONVERSATION_SECONDS),
        (chosen_models, (chosen_models.c.at < tx.now - _KEEP_CONVERSATION_SECONDS) & ~_choice_has_session),
        (schedules, schedules.c.state.not_in(STANDING) & (schedules.c.state_at < tx.now - keep.finished)),
        (
            schedules,
            (schedules.c.state == ScheduleState.SUSPENDED) & (schedules.c.state_at < tx.now - keep.dead),
        ),
        (people, (people.c.seen_at < tx.now - keep.turns) & people.c.pubkey.not_in(_kept_out)),
    ):
        tx.execute(delete(table).where(table.c.agent == AGENT, is_old))
    return _CHUNK in removed


def _after_newest_expired(tx: Tx, keep: Retention) -> int:
    ages = dict.fromkeys((State.DONE, State.CANCELLED, State.REFUSED), keep.finished) | {
        State.DEAD: keep.dead
    }
    is_expired = or_(*(is_in(state) & (inbox.c.state_at < tx.now - age) for state, age in ages.items()))
    return int(tx.execute(select(func.max(inbox.c.created_at)).where(_mine, is_expired)).scalar() or 0) + 1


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
