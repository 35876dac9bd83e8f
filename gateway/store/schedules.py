"""The schedules' rows. One that has ended loses its text, and its row stays until it is pruned."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy import ColumnElement, Connection, Row, delete, insert, select, true, update

from gateway.model.changes import SchedulesChanged
from gateway.model.message import Destination, Purpose
from gateway.model.reasons import Cancelled
from gateway.model.schedule import STANDING, Schedule, ScheduleState
from gateway.model.states import State, Trust
from gateway.nostr import kinds
from gateway.nostr.ids import ChannelId, EventId
from gateway.nostr.threads import Thread
from gateway.store.schema import inbox, outbox, schedules
from gateway.store.transaction import AGENT, Tx
from gateway.store.transitions import move

_mine = schedules.c.agent == AGENT
_is_standing = schedules.c.state.in_(STANDING)
_is_last_firing = (inbox.c.event_id == schedules.c.last_event) & (inbox.c.agent + 0 == schedules.c.agent)
_IN_ORDER = select(schedules).order_by(schedules.c.state, schedules.c.due_at, schedules.c.id)
_PLAIN_FIELDS = [field.name for field in fields(Schedule) if field.name not in ("zone", "to")]


def add(tx: Tx, schedule: Schedule) -> None:
    """It replaces one with the same id."""
    to, (root, parent) = schedule.to, schedule.to.thread or (None, None)
    row = {name: getattr(schedule, name) for name in _PLAIN_FIELDS} | {"zone": schedule.zone.key}
    row |= {"agent": tx.agent, "channel": to.channel, "kind": to.kind, "root": root, "parent": parent}
    tx.execute(delete(schedules).where(_mine, schedules.c.id == schedule.id))
    tx.connection.execute(insert(schedules), row | {"state_at": tx.now})
    tx.announce(SchedulesChanged())


def standing(tx: Tx) -> list[Schedule]:
    """The active ones, soonest first, and then the suspended."""
    return [_schedule(row) for row in tx.execute(_IN_ORDER.where(_mine, _is_standing))]


def get(tx: Tx, schedule: str) -> Schedule | None:
    row = tx.execute(_IN_ORDER.where(_mine, schedules.c.id == schedule)).first()
    return _schedule(row) if row else None


def set_for(tx: Tx, origin: EventId) -> list[Schedule]:
    query = _IN_ORDER.where(_mine, schedules.c.origin == origin, schedules.c.state != ScheduleState.CANCELLED)
    return [_schedule(row) for row in tx.execute(query)]


def find(
    connection: Connection, agent_ids: Collection[int], prefix: str | None
) -> list[tuple[int, Schedule]]:
    """With its agent, each that stands, or else each whose id starts so."""
    which = _is_standing if prefix is None else schedules.c.id.startswith(prefix, autoescape=True)
    rows = connection.execute(_IN_ORDER.where(schedules.c.agent.in_(agent_ids), which))
    return [(row.agent, _schedule(row)) for row in rows]


def last_firings(tx: Tx) -> dict[str, State]:
    """By schedule, for those that stand."""
    query = select(schedules.c.id, inbox.c.state).join(inbox, _is_last_firing).where(_mine, _is_standing)
    return {schedule: State(state) for schedule, state in tx.execute(query)}


def in_thread_of_answer(tx: Tx, to: Destination, event_id: EventId) -> Destination:
    """A repeat's turn has no thread until its answer starts one. Whatever follows from that turn belongs there."""
    query = select(outbox.c.event_id).join(inbox, inbox.c.turn == outbox.c.turn).order_by(outbox.c.seq)
    where = (inbox.c.event_id == event_id, inbox.c.agent + 0 == AGENT, outbox.c.purpose == Purpose.REPLY)
    if to.thread or not (answer := tx.execute(query.where(*where)).scalar()):
        return to
    return Destination(
        to.channel, kinds.FORUM_COMMENT if to.kind in kinds.FORUM else to.kind, Thread(answer, answer)
    )


def change(tx: Tx, schedule: str, /, **values: Any) -> None:
    tx.execute(update(schedules).where(_mine, schedules.c.id == schedule).values(values))


def end(tx: Tx, schedule: str, how: ScheduleState) -> bool:
    """False if it had ended before."""
    return _end(tx, how, schedules.c.id == schedule)


def cancel(tx: Tx, schedule: str) -> bool:
    """A firing that waits goes with it, and one that runs finishes. False if there was nothing left to cancel."""
    last = select(inbox.c.seq).join(schedules, _is_last_firing).where(_mine, schedules.c.id == schedule)
    seqs = tx.execute(last).scalars().all()
    waited = move(tx, seqs, sources=[State.QUEUED], to=State.CANCELLED, reason=Cancelled.UNSCHEDULED)
    return end(tx, schedule, ScheduleState.CANCELLED) or bool(waited)


def end_in_channels(tx: Tx, channels: Collection[ChannelId] | None) -> None:
    """None stands for all."""
    _end(tx, ScheduleState.LEFT_CHANNEL, true() if channels is None else schedules.c.channel.in_(channels))


def _end(tx: Tx, how: ScheduleState, which: ColumnElement[bool]) -> bool:
    ending = update(schedules).where(_mine, _is_standing, which).values(state=how, state_at=tx.now, text="")
    if has_ended := tx.execute(ending).rowcount > 0:
        tx.announce(SchedulesChanged())
    return has_ended


def _schedule(row: Row[*tuple[Any, ...]]) -> Schedule:
    values = {name: getattr(row, name) for name in _PLAIN_FIELDS}
    values |= {"trust": Trust(row.trust), "state": ScheduleState(row.state), "zone": ZoneInfo(row.zone)}
    thread = Thread(row.root, row.parent) if row.root else None
    return Schedule(**values, to=Destination(row.channel, row.kind, thread))
