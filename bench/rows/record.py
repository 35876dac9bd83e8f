"""Whether looking at the record takes longer when there are more turns outside the period that is shown."""

import contextlib
import shutil
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
from sqlalchemy import Connection, Engine, func, insert, select

from bench.plan import Plan
from bench.results import Check, Figure, Row, require
from gateway.admin import record, why
from gateway.console.server import Store, serving
from gateway.model.budget import DAY_SECONDS
from gateway.store.engine import open_engine
from gateway.store.schema import inbox, turns
from tests.console.sample import MODELS, team
from tests.store.bench import hex_of
from tests.support.postgres import Cluster, find_binaries

Trial = Callable[[], Awaitable[float]]
"""Returns its CPU time in milliseconds."""

_TURN = "feedfacefeedface"
_TRIES_A_ROUND = 5
# Each page, and something that it shows only if it did its job.
_PAGES = {
    "/": "reviewer",
    "/agents/scout": _TURN,
    "/history": "answered",
    "/history?person=designer&channel=design": "designer",
    "/refusals": "not sibling",
    f"/why?id={_TURN}": "running",
    "/dead-letters": "401",
    "/usage": "sonnet",
}


async def measure(plan: Plan) -> Row:
    month = plan.size(10_000, quick=1500)
    figures: list[Figure] = []
    checks: list[Check] = []
    with contextlib.ExitStack() as stack:
        servers = {"SQLite": None} | (
            {"PostgreSQL": stack.enter_context(Cluster())} if find_binaries() else {}
        )
        for kind, server in servers.items():
            async with contextlib.AsyncExitStack() as stores:
                trials = {}
                for months in (10, 100):
                    folder, url = (
                        plan.scratch / f"record-{months}",
                        server and stores.enter_context(server.database()),
                    )
                    stores.callback(shutil.rmtree, folder, ignore_errors=True)
                    trials[months] = await _trials(stores, folder, url, month, months)
                for label in trials[10]:
                    few, many = await _compare(plan, trials[10][label], trials[100][label])
                    base = Figure(f"{kind}, {label}", "ms", few)
                    figures += [base, larger := Figure(f"{kind}, {label}, with 10×", "ms", many)]
                    checks.append(Check.ratio(base.label, larger, base, 1.3))
    note = (
        f"{month:,} turns are in the last 30 days. A sample is the least CPU time of {_TRIES_A_ROUND} interleaved "
        "tries, PostgreSQL's included. Commands are timed without their start, and pages over HTTP."
    )
    return Row(f"The record, with {100 * month:,} turns in place of {10 * month:,}", figures, checks, [note])


async def _compare(plan: Plan, *trials: Trial) -> list[list[float]]:
    times: dict[Trial, list[float]] = {trial: [] for trial in trials}
    for trial in plan.alternating(trials, times=_TRIES_A_ROUND):
        times[trial].append(await trial())
    rounds = range(0, plan.rounds * _TRIES_A_ROUND, _TRIES_A_ROUND)
    return [[min(each[first : first + _TRIES_A_ROUND]) for first in rounds] for each in times.values()]


async def _trials(
    stack: contextlib.AsyncExitStack, folder: Path, url: str | None, month: int, months: int
) -> dict[str, Trial]:
    engine = open_engine(folder, url)
    stack.callback(engine.dispose)
    stack.enter_context(team(engine, turns_a_day=-(-month // (30 * len(MODELS)))))
    _copy_into_the_past(engine, months)
    store, week = Store(folder, url), time.time() - 7 * DAY_SECONDS
    link = await stack.enter_async_context(serving(store, ("127.0.0.1", 0)))
    http = await stack.enter_async_context(aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)))
    (await http.get(link)).release()
    message = store.run(lambda connection: connection.scalar(select(inbox.c.event_id).filter_by(turn=_TURN)))

    # Trials run one after another, so the pool has one connection.
    backend = url and store.run(lambda connection: connection.scalar(select(func.pg_backend_pid())))

    def cpu_seconds() -> float:
        on_server = int(Path(f"/proc/{backend}/schedstat").read_text().split()[0]) if backend else 0
        return time.process_time() + on_server / 1e9

    async def timed(label: str, work: Callable[[], Awaitable[object]]) -> float:
        began = cpu_seconds()
        require(await work(), f"{label} came back without what was asked for")
        return (cpu_seconds() - began) * 1000

    async def page(path: str, proof: str) -> bool:
        async with http.get(link.partition("/?")[0] + path) as response:
            return response.ok and proof in await response.text()

    async def query(work: Callable[[Connection], Any]) -> object:
        return store.run(work)

    queries: dict[str, Callable[[Connection], Any]] = {
        "history --since 7d": lambda it: list(record.history(it, since=week)),
        "history --agent --person": lambda it: list(
            record.history(it, since=week, agent="scout", person=hex_of("designer"))
        ),
        **{
            f"usage --by {by}": partial(record.usage, by=by, since=week)
            for by in ("agent", "channel", "person", "model", "day")
        },
        "why MESSAGE": partial(why.accounts, prefix=message, agent=None),
        "why TURN": partial(why.turn_account, prefix=_TURN),
    }
    works = {label: partial(query, work) for label, work in queries.items()}
    works |= {f"page {path}": partial(page, path, proof) for path, proof in _PAGES.items()}
    return {label: partial(timed, label, work) for label, work in works.items()}


def _copy_into_the_past(engine: Engine, months: int) -> None:
    """The copies lie between 31 and 370 days back, so all would still be kept."""
    recent = (turns.c.started_at > time.time() - 30 * DAY_SECONDS, turns.c.outcome.is_not(None))
    for number in range(1, months):
        back = (31 + 310 * number / months) * DAY_SECONDS
        changed = {
            "id": turns.c.id + f"{number:02x}",
            "started_at": turns.c.started_at - back,
            "ended_at": turns.c.ended_at - back,
        }
        copies = select(*(changed.get(column.name, column) for column in turns.c))
        with engine.begin() as connection:
            connection.execute(insert(turns).from_select(list(turns.c), copies.where(*recent)))
    if engine.dialect.name == "postgresql":
        with engine.begin() as connection:
            connection.exec_driver_sql("ANALYZE")  # Autovacuum would have, in a store that grew over time.
