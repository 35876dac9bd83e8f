"""`buzz-gateway history`, `refusals` and `usage`."""

import itertools
import time
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from gateway.admin.periods import parse_since
from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import (
    WRONG_USAGE,
    fail,
    print_columns,
    print_csv,
    print_json,
    print_json_array,
    print_text,
)
from gateway.cli.stored import OfAgent, opened
from gateway.config.sources import Sources
from gateway.model.reasons import Refusal
from gateway.model.text import duration, moment

if TYPE_CHECKING:
    from sqlalchemy import Connection

Since = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only since then: 24h, 7d, today, 2026-03-01 (UTC)."),
]
InChannel = Annotated[str | None, typer.Option(help="Only in this channel, by id or name.")]
OfPerson = Annotated[str | None, typer.Option(help="Only asked by this person, by key or name.")]
_AMOUNTS = ("Tokens in", "Tokens out", "USD")
_TURN_COLUMNS = (
    "Started",
    "Turn",
    "Agent",
    "Cause",
    "Outcome",
    "Took",
    "Tools",
    *_AMOUNTS,
    "Model",
    "Channel",
    "Askers",
)
_ROWS_PER_TABLE = 1000


@with_settings(Scope.SERVICE)
def history(
    sources: Sources,
    agent: OfAgent = None,
    channel: InChannel = None,
    person: OfPerson = None,
    since: Since = None,
    as_json: AsJson = False,
) -> None:
    """List the turns, newest first: who asked, where, what came of it and what it cost."""
    from gateway.admin import record

    start = parse_since(since, now=time.time())
    with opened(sources) as store:
        turns = record.history(store, agent=agent, channel=channel, person=person, since=start)
        if as_json:
            print_json_array(turns)
            return
        if not (page := list(itertools.islice(turns, _ROWS_PER_TABLE))):
            print_text("No turns.")
        while page:
            print_turns(store, page)
            page = list(itertools.islice(turns, _ROWS_PER_TABLE))


@with_settings(Scope.SERVICE)
def refusals(
    sources: Sources,
    agent: OfAgent = None,
    channel: InChannel = None,
    person: OfPerson = None,
    reason: Annotated[Refusal | None, typer.Option(help="Only those with this reason.")] = None,
    since: Since = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="How many to show.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List the latest messages that were refused: whose they were, and why."""
    from gateway.admin import record

    start = parse_since(since, now=time.time())
    with opened(sources) as store:
        found = record.refusals(
            store, agent=agent, channel=channel, person=person, reason=reason, since=start, limit=limit
        )
    if as_json:
        print_json(found)
    elif found:
        print_columns(
            [("At", "Event", "Agent", "Reason", "Channel", "Author", "Name"), *map(_refusal_row, found)]
        )
        print_text()
        for word, meaning, advice in dict.fromkeys(map(itemgetter("reason", "explanation", "next"), found)):
            print_text(f"{word}: {meaning} {advice or ''}".strip())
    else:
        print_text("No refusals.")


@with_settings(Scope.SERVICE)
def usage(
    sources: Sources,
    by: Annotated[
        Literal["agent", "channel", "person", "model", "day"],
        typer.Option(case_sensitive=False, help="What each row is for."),
    ] = "agent",
    since: Since = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Sum the turns, tokens and cost. People who asked together share a turn's tokens and cost equally."""
    from gateway.admin import record

    if as_json and as_csv:
        fail("Give --json or --csv, not both.", WRONG_USAGE)
    start = parse_since(since, now=time.time())
    with opened(sources) as store:
        sums = record.usage(store, by, since=start)
    if as_json:
        print_json(sums)
    elif as_csv:
        print_csv(record.USAGE_FIELDS, (row.values() for row in sums))
    elif sums:
        rows = ((row["key"] or "-", f"{row['turns']:,}", *_amounts(row), row["name"] or "") for row in sums)
        print_columns([(by.title(), "Turns", *_AMOUNTS, "Name" * any(row["name"] for row in sums)), *rows])
    else:
        print_text("No turns.")


def print_turns(store: "Connection", turns: Sequence[dict[str, Any]]) -> None:
    from gateway.admin.naming import names_in

    names = names_in(store, turns)
    store.rollback()  # Printing can wait for a pager.
    print_columns([_TURN_COLUMNS, *(_turn_row(turn, names) for turn in turns)])


def _refusal_row(refusal: dict[str, Any]) -> tuple[object, ...]:
    return (
        *(moment(refusal["at"], seconds=True), refusal["event_id"][:12], refusal["agent"], refusal["reason"]),
        *(refusal["channel_name"] or refusal["channel"], refusal["author"], refusal["author_name"] or "-"),
    )


def _turn_row(turn: dict[str, Any], names: Mapping[str, str]) -> tuple[object, ...]:
    # An interrupted turn was closed at the next start, which may have been long after its end.
    is_timed = turn["outcome"] not in (None, "interrupted")
    return (
        *(moment(turn["started_at"], seconds=True), turn["id"], turn["agent"], turn["cause"]),
        turn["outcome"] or "open",
        duration(turn["ended_at"] - turn["started_at"]) if is_timed else "-",
        *(_number(turn["tool_calls"]), *_amounts(turn), turn["model"] or "-"),
        names.get(turn["channel"], turn["channel"] or "-"),
        ", ".join(names.get(key, key[:12]) for key in turn["askers"]) or "-",
    )


def _amounts(row: dict[str, Any]) -> tuple[str, ...]:
    return _number(row["input_tokens"]), _number(row["output_tokens"]), _number(row["usd"], decimals=4)


def _number(amount: float | None, decimals: int = 0) -> str:
    return "-" if amount is None else f"{amount:,.{decimals}f}"
