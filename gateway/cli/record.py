"""`buzz-gateway history` and `buzz-gateway usage`."""

import itertools
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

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
from gateway.model.text import duration, moment

Since = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only turns that began since then: 24h, 7d, today, 2026-03-01 (UTC)."),
]
_AMOUNTS = ("Tokens in", "Tokens out", "USD")
_TURN_COLUMNS = (
    "Started",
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
    channel: Annotated[str | None, typer.Option(help="Only in this channel, by id or name.")] = None,
    person: Annotated[str | None, typer.Option(help="Only asked by this person, by key or name.")] = None,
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
        names = record.known_names(store)
        rows = (_turn_row(turn, names) for turn in turns)
        if not (page := list(itertools.islice(rows, _ROWS_PER_TABLE))):
            print_text("No turns.")
        while page:
            print_columns([_TURN_COLUMNS, *page])
            page = list(itertools.islice(rows, _ROWS_PER_TABLE))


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


def _turn_row(turn: dict[str, Any], names: Mapping[str, str]) -> tuple[object, ...]:
    # An interrupted turn was closed at the next start, which may have been long after its end.
    is_timed = turn["outcome"] not in (None, "interrupted")
    return (
        *(moment(turn["started_at"], seconds=True), turn["agent"], turn["cause"], turn["outcome"] or "open"),
        duration(turn["ended_at"] - turn["started_at"]) if is_timed else "-",
        *(_number(turn["tool_calls"]), *_amounts(turn), turn["model"] or "-"),
        names.get(turn["channel"], turn["channel"] or "-"),
        ", ".join(names.get(key, key[:12]) for key in turn["askers"]) or "-",
    )


def _amounts(row: dict[str, Any]) -> tuple[str, ...]:
    return _number(row["input_tokens"]), _number(row["output_tokens"]), _number(row["usd"], decimals=4)


def _number(amount: float | None, decimals: int = 0) -> str:
    return "-" if amount is None else f"{amount:,.{decimals}f}"
