"""The record of turns and refusals: listed, and summed."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from gateway.admin import choosing, naming, why
from gateway.model.budget import DAY_SECONDS
from gateway.store import history as messages
from gateway.store import turns
from gateway.store.engine import require_newest_format

USAGE_FIELDS = ("key", "name", "turns", "input_tokens", "output_tokens", "usd")


def history(
    connection: Connection,
    *,
    since: float,
    agent: str | None = None,
    channel: str | None = None,
    person: str | None = None,
    after: str | None = None,
    page_size: int = 1000,
) -> Iterator[dict[str, Any]]:
    """Newest first, from behind the turn `after`. The store is read a page at a time, as the turns are asked for."""
    require_newest_format(connection)
    rows = turns.newest_first(
        connection,
        since=since,
        agent_ids=None if agent is None else choosing.agent_ids(connection, agent),
        channel=None if channel is None else choosing.channel_id(connection, channel),
        person=None if person is None else choosing.person_key(connection, person),
        after=after,
        page_size=page_size,
    )
    return map(why.turn_fields, rows)


def refusals(
    connection: Connection,
    *,
    since: float,
    agent: str | None = None,
    channel: str | None = None,
    person: str | None = None,
    reason: str | None = None,
    offset: int = 0,
    limit: int,
) -> list[dict[str, Any]]:
    """Newest first."""
    wanted = {
        "channel": channel and choosing.channel_id(connection, channel),
        "author": person and choosing.person_key(connection, person),
        "reason": reason,
    }
    rows = messages.refused(
        connection,
        choosing.agent_ids(connection, agent),
        since=since,
        offset=offset,
        limit=limit,
        **{column: value for column, value in wanted.items() if value},
    )
    return why.summaries(connection, rows)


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
    names = naming.names_of(connection, groups) if by in ("agent", "channel", "person") else {}
    rows = [
        dict(
            zip(USAGE_FIELDS, (key, names.get(key or ""), *map(_sum, zip(*parts, strict=True))), strict=True)
        )
        for key, parts in sorted(groups.items(), key=lambda group: group[0] or "")
    ]
    return rows if by == "day" else sorted(rows, key=lambda row: (-(row["usd"] or 0), -row["turns"]))


def total(
    rows: Sequence[Mapping[str, Any]], fields: Sequence[str] = USAGE_FIELDS[2:]
) -> dict[str, float | None]:
    return {field: _sum([row[field] for row in rows]) for field in fields}


def date_of(day: int) -> str:
    """Days are counted from 1970."""
    return time.strftime("%Y-%m-%d", time.gmtime(day * DAY_SECONDS))


def _keys(by: str, value: Any) -> Sequence[str | None]:
    if by == "person":
        return value.split() or [None]
    return [date_of(value) if by == "day" else value]


def _sum(parts: Sequence[float | None]) -> float | None:
    """None only if every part is. Rounding hides the noise of adding floats."""
    if not (known := [part for part in parts if part is not None]):
        return None
    total = round(float(sum(known)), 9)
    return int(total) if total.is_integer() else total
