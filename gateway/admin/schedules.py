"""Listing and cancelling schedules."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection

from gateway.admin import naming
from gateway.admin.choosing import agent_ids
from gateway.admin.controls import changing
from gateway.admin.errors import BadRequest, NotFound
from gateway.model.schedule import Schedule, ScheduleState
from gateway.store import overview, schedules
from gateway.store.engine import require_newest_format

Fields = dict[str, Any]


def listing(connection: Connection, agent: str | None) -> list[Fields]:
    """The active ones, soonest first, and then the suspended."""
    require_newest_format(connection)
    return _fields(connection, schedules.find(connection, agent_ids(connection, agent), None))


def cancel(reader: Connection, prefix: str, *, agent: str | None) -> Fields:
    require_newest_format(reader)
    if not (found := schedules.find(reader, agent_ids(reader, agent), prefix)):
        raise NotFound(f"There is no schedule {prefix}. `buzz-gateway schedules list` shows the ids.")
    if len(found) > 1:
        ids = (schedule.id for _, schedule in found[:10])
        raise BadRequest("\n  ".join([f"Several schedules' ids start with {prefix}. Give more of it:", *ids]))
    [(number, schedule)], [fields] = found, _fields(reader, found)
    with changing(reader, number) as tx:
        if not schedules.cancel(tx, schedule.id):
            raise NotFound(f"Schedule {schedule.id} has already ended, so there is nothing to cancel.")
    return fields | {"state": ScheduleState.CANCELLED, "next_at": None, "next": None}


def confirmation(cancelled: Fields) -> str:
    return f"Cancelled schedule {cancelled['id']}."


def _fields(connection: Connection, found: Sequence[tuple[int, Schedule]]) -> list[Fields]:
    agents = overview.names(connection)
    names = naming.names_of(connection, (key for _, each in found for key in (each.creator, each.to.channel)))
    return [
        {
            "id": each.id,
            "agent": agents[agent][0],
            "state": each.state,
            "text": each.text,
            "cron": each.cron,
            "timezone": each.zone.key,
            "repeats": each.repeats,
            "next_at": each.due_at if each.next else None,
            "next": each.next,
            "channel": each.to.channel,
            "channel_name": names.get(each.to.channel),
            "thread": each.to.thread.root if each.to.thread else None,
            "creator": each.creator,
            "creator_name": names.get(each.creator),
            "trust": each.trust,
            "created_at": each.created_at,
            "last_event_id": each.last_event,
            "failures": each.failures,
            "skipped": each.skipped,
        }
        for agent, each in found
    ]
