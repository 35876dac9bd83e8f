"""Measure the gateway beside its floors and, if one is given, beside a buzz-acp binary.

Exits with 1 if a row could not be measured. A missed target is reported, and is not a failure.
"""

import argparse
import asyncio
import os
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path

from bench import report
from bench.plan import Plan
from bench.results import NoWork, Row
from bench.rows import (
    checkout,
    commands,
    fleet,
    flood,
    helper,
    idle,
    intake,
    latency,
    record,
    recovery,
    reply,
    sandbox,
    scaling,
    waking,
)
from bench.running import run_in

ROWS: dict[str, Callable[[Plan], Awaitable[Row]]] = {
    row.__name__.rpartition(".")[2]: row.measure
    for row in (
        intake,
        latency,
        reply,
        waking,
        fleet,
        flood,
        recovery,
        idle,
        scaling,
        commands,
        record,
        helper,
        sandbox,
        checkout,
    )
}
# These mostly wait, and judge nothing by the wall clock, so they run side by side.
_WAITING = ("recovery", "idle")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--buzz-acp", type=Path, metavar="PATH", help="a release build to compare with")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows to measure")
    parser.add_argument("--rounds", type=int, help="default: 3, or 2 with --quick")
    parser.add_argument("--quick", action="store_true", help="smaller sizes, for tuning")
    parser.add_argument("--out", type=Path, default=report.FOLDER, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.rounds is None:
        arguments.rounds = 2 if arguments.quick else 3
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if (binary := arguments.buzz_acp) and not (binary.is_file() and os.access(binary, os.X_OK)):
        parser.error(f"{binary} is not an executable file. Name a buzz-acp binary, or leave the option out.")
    return arguments


async def _measure(name: str, plan: Plan) -> Row:
    began = time.monotonic()
    try:
        row = await ROWS[name](plan)
    except* NoWork as errors:
        row = Row(name, failure="; ".join(map(str, errors.exceptions)))
    except* Exception as errors:
        traceback.print_exc()
        row = Row(name, failure="; ".join(map(repr, errors.exceptions)))
    print(f"[{name}, {time.monotonic() - began:.0f} s] {report.as_text(row)}", flush=True)
    return row


async def _run(names: list[str], plan: Plan) -> dict[str, Row]:
    rows = {name: await _measure(name, plan) for name in names if name not in _WAITING}
    waiting = [name for name in names if name in _WAITING]
    rows |= zip(waiting, await asyncio.gather(*(_measure(name, plan) for name in waiting)), strict=True)
    return {name: rows[name] for name in names}


def main() -> int:
    arguments = _arguments()
    names, rounds, quick = (
        [name for name in ROWS if name in arguments.only],
        arguments.rounds,
        arguments.quick,
    )
    binary = arguments.buzz_acp and arguments.buzz_acp.resolve()
    results = run_in(arguments.out, lambda scratch: _run(names, Plan(scratch, rounds, quick, binary)))
    setting = f"{'Quick' if quick else 'Full'} scale, rounds: {rounds}; {report.machine()}."
    report.write(arguments.out, "bench", results, setting)
    print(f"The table, the JSON and the chart are in {arguments.out}")
    return int(any(row.failure for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
