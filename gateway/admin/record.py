"""The record of turns: listed, and summed."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from gateway.admin import choosing
from gateway.store import overview, turns
from gateway.store.engine import require_newest_format
from gateway.store.spending import DAY_SECONDS

USAGE_FIELDS = ("key", "name", "turns", "input_tokens", "output_tokens", "usd")


def known_names(connection: Connection) -> dict[str, str]:
    """The names of channels by their ids, and of people by their keys."""
    require_newest_format(connection)
    return overview.channel_names(connection) | overview.person_names(connection)


def history(
    connection: Connection, *, agent: str | None, channel: str | None, person: str | None, since: float
) -> Iterator[dict[str, Any]]:
    """Newest first. The store is read a page at a time, as the turns are asked for."""
    require_newest_format(connection)
    rows = turns.newest_first(
        connection,
        since=since,
        agent_ids=None if agent is None else choosing.agent_ids(connection, agent),
        channel=None if channel is None else choosing.channel_id(connection, channel),
        person=None if person is None else choosing.person_key(connection, person),
    )
    return (
        row._asdict() | {"askers": row.askers.split(), "event_ids": row.event_ids.split()} for row in rows
    )


def usage(connection: Connection, by: str, *, since: float) -> list[dict[str, Any]]:
    """`by` is agent, channel, person, model or day. Turns that have none share a row whose key is None."""
    require_newest_format(connection)
    groups: dict[str | None, list[Sequence[float | None]]] = defaultdict(list)
    for value, count, *amounts in turns.sums(connection, by, since=since):
        keys = _keys(by, value)
        for key in keys:
            groups[key].append(
                [count, *(None if each is None else float(each) / len(keys) for each in amounts)]
            )
    names = _names(connection, by)
    rows = [
        dict(
            zip(USAGE_FIELDS, (key, names.get(key or ""), *map(_sum, zip(*parts, strict=True))), strict=True)
        )
        for key, parts in sorted(groups.items(), key=lambda group: group[0] or "")
    ]
    return rows if by == "day" else sorted(rows, key=lambda row: (-(row["usd"] or 0), -row["turns"]))


def _keys(by: str, value: Any) -> Sequence[str | None]:
    if by == "person":
        return value.split() or [None]
    return [time.strftime("%Y-%m-%d", time.gmtime(value * DAY_SECONDS)) if by == "day" else value]


def _names(connection: Connection, by: str) -> Mapping[str, str]:
    if by == "channel":
        return overview.channel_names(connection)
    return overview.person_names(connection) if by in ("agent", "person") else {}


def _sum(parts: Sequence[float | None]) -> float | None:
    """None only if every part is. Rounding hides the noise of adding floats."""
    if not (known := [part for part in parts if part is not None]):
        return None
    total = round(float(sum(known)), 9)
    return int(total) if total.is_integer() else total
