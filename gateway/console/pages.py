"""What each page shows. A page takes the values of its address, and returns those of its template."""

import itertools
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection

from gateway.admin import choosing, naming, record, schedules
from gateway.admin import dead_letters as letters
from gateway.admin import status as standing
from gateway.admin import why as accounts
from gateway.admin.errors import BadRequest, NotFound
from gateway.admin.periods import parse_since
from gateway.model.budget import DAY_SECONDS, day_of
from gateway.model.reasons import Dead, Refusal
from gateway.model.states import UNFINISHED, State

Query = Mapping[str, str]
Values = dict[str, Any]
Page = Callable[[Connection, Query], Values]

PAGE_SIZE = 50
_PREVIEW_SIZE = 8
# Counting finished messages would make a page slower the more there are.
_COUNTED = (*UNFINISHED, State.DEAD)
_GROUPS = ("day", "agent", "channel", "person", "model")
_MEASURES = ("usd", "input_tokens", "output_tokens", "turns")
_MOST_COLUMNS = 400


class Paged(NamedTuple):
    rows: Sequence[Any]
    parameter: str
    number: int
    has_more: bool


def agents(store: Connection, query: Query) -> Values:
    found = standing.status(store, now=time.time(), states=_COUNTED)
    every = [agent | {"concerns": list(standing.concerns(agent))} for agent in found["agents"]]
    every.sort(key=lambda agent: (not _has_fault(agent), not agent["concerns"]))
    return found | {
        "page": _paged(query, lambda offset, limit: every[offset : offset + limit]),
        "faults": sum(map(_has_fault, every)) + len(found["broken"]),
        "counts": {state: sum(agent["states"][state] for agent in every) for state in _COUNTED},
        "today": record.total([agent["today"] for agent in every], ("turns", "usd")),
    }


def agent(store: Connection, query: Query) -> Values:
    now, every = time.time(), standing.status(store, now=time.time(), states=_COUNTED)["agents"]
    if not (found := next((each for each in every if query["id"] in (each["pubkey"], each["name"])), None)):
        raise NotFound("The store has no agent of that name or key.")
    key = found["pubkey"]
    running, channels = standing.running(store, key), standing.channels(store, key)
    recent = record.history(store, agent=key, since=now - DAY_SECONDS, page_size=_PREVIEW_SIZE)
    latest = list(itertools.islice(recent, _PREVIEW_SIZE))
    return {
        "agent": found | {"concerns": list(standing.concerns(found))},
        "running": running,
        "waiting": _paged(query, lambda offset, limit: standing.waiting(store, key, offset, limit)),
        "channels": _paged(query, lambda offset, limit: channels[offset : offset + limit], "channels"),
        "schedules": schedules.listing(store, key),
        "latest": latest,
        "names": naming.names_in(store, running + latest),
    }


def history(store: Connection, query: Query) -> Values:
    after = choosing.id_prefix(query["after"]) if "after" in query else None
    found = record.history(store, **_filters(query), after=after, page_size=PAGE_SIZE + 1)
    turns = list(itertools.islice(found, PAGE_SIZE + 1))
    return {
        "turns": turns[:PAGE_SIZE],
        "has_more": len(turns) > PAGE_SIZE,
        "names": naming.names_in(store, turns),
        "agent_names": choosing.agent_names(store),
    }


def refusals(store: Connection, query: Query) -> Values:
    filters: Values = _filters(query) | {"reason": query.get("reason")}
    return {
        "page": _paged(
            query, lambda offset, limit: record.refusals(store, **filters, offset=offset, limit=limit)
        ),
        "agent_names": choosing.agent_names(store),
        "reasons": list(Refusal),
    }


def why(store: Connection, query: Query) -> Values:
    prefix = choosing.id_prefix(query.get("id", ""))
    found = accounts.accounts(store, prefix, agent=None)
    turn = None if found else accounts.turn_account(store, prefix)
    found = turn["messages"] if turn else found
    turns = [turn] if turn else [each for account in found for each in account.get("turns", ())]
    return {
        "status": 200 if found or turn else 404,
        "prefix": prefix,
        "accounts": found,
        "turn": turn,
        "names": naming.names_in(store, turns),
        "causes": accounts.NEVER_SEEN,
    }


def dead_letters(store: Connection, query: Query) -> Values:
    number = _page_number(query, "page")
    found, count = letters.page(
        store,
        agent=query.get("agent"),
        reason=query.get("reason"),
        offset=(number - 1) * PAGE_SIZE,
        limit=PAGE_SIZE,
    )
    if number > 1 and not found:  # The letters of the last page have been replayed or dropped.
        return dead_letters(store, {**query, "page": str(math.ceil(count / PAGE_SIZE) or 1)})
    return {
        "page": Paged(found, "page", number, count > number * PAGE_SIZE),
        "count": count,
        "names": naming.names_in(store, found),
        "agent_names": choosing.agent_names(store),
        "reasons": list(Dead),
    }


def dead_letter(store: Connection, query: Query) -> Values:
    if not (found := letters.with_ids(store, [query["id"]])):
        raise NotFound("There is no such dead letter. It may have been replayed or dropped.")
    letter = letters.details(store, found[0])
    return {"letter": letter, "names": naming.names_in(store, [letter, *letter["messages"]])}


def usage(store: Connection, query: Query) -> Values:
    now, by = time.time(), _one_of(query, "by", _GROUPS)
    # The first column of the chart would otherwise be part of a day.
    since = (
        parse_since(query["since"], now=now) if "since" in query else (now // DAY_SECONDS - 29) * DAY_SECONDS
    )
    days = record.usage(store, "day", since=since)
    total = record.total(days)
    measure = _one_of(query, "measure", _MEASURES) or ("turns" if total["usd"] is None else "usd")

    def table(group: str) -> Values:
        rows = days[::-1] if group == "day" else record.usage(store, group, since=since)
        if group != "day":
            rows.sort(key=lambda row: -(row[measure] or 0))
        preview = Paged(rows[:_PREVIEW_SIZE], "page", 1, len(rows) > _PREVIEW_SIZE)
        page = _paged(query, lambda offset, limit: rows[offset : offset + limit]) if by else preview
        return {"page": page, "count": len(rows), "most": max((row[measure] or 0 for row in rows), default=0)}

    amounts = {row["key"]: row[measure] for row in days}
    numbers = range(max(day_of(since), day_of(now) - _MOST_COLUMNS), day_of(now) + 1)
    return {
        "by": by,
        "measure": measure,
        "total": total,
        "columns": [(date, amounts.get(date, 0)) for date in map(record.date_of, numbers)],
        "tables": {group: table(group) for group in ([by] if by else _GROUPS)},
    }


PAGES: dict[str, Page] = {
    "/": agents,
    "/agents/{id}": agent,
    "/history": history,
    "/refusals": refusals,
    "/why": why,
    "/dead-letters": dead_letters,
    "/dead-letters/{id}": dead_letter,
    "/usage": usage,
}
"""Each has the template of its name."""


def _has_fault(agent: Values) -> bool:
    return any(concern.is_fault for concern in agent["concerns"])


def _filters(query: Query) -> Values:
    since = parse_since(query.get("since", "7d"), now=time.time())
    return {name: query.get(name) for name in ("agent", "channel", "person")} | {"since": since}


def _paged(query: Query, read: Callable[[int, int], Sequence[Any]], parameter: str = "page") -> Paged:
    """`read` takes an offset and a limit."""
    number = _page_number(query, parameter)
    rows = read((number - 1) * PAGE_SIZE, PAGE_SIZE + 1)
    return Paged(rows[:PAGE_SIZE], parameter, number, len(rows) > PAGE_SIZE)


def _page_number(query: Query, parameter: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,5}", text := query.get(parameter, "1")):
        raise BadRequest(f"--{parameter} is not the number of a page.")
    return int(text)


def _one_of(query: Query, parameter: str, choices: Sequence[str]) -> str | None:
    if (choice := query.get(parameter)) not in (None, *choices):
        raise BadRequest(f"--{parameter} is none of {', '.join(choices)}.")
    return choice
