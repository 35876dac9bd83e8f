"""The fleet's state, as a probe and a scrape see it."""

import asyncio
import contextlib
import time

from prometheus_client import generate_latest

from gateway.model.reasons import Wait
from gateway.model.text import one_line
from gateway.service.fleet import Fleet
from gateway.store import reports, spending
from gateway.store.errors import StoreError
from gateway.telemetry.metrics import AgentMetrics

_READ_SECONDS = 5


def readiness(fleet: Fleet) -> tuple[bool, list[str]]:
    """Ready if some agent here would answer, or if none is meant to. One broken agent must not stall a rollout."""
    if problem := fleet.store_damage or fleet.database.problem:
        return False, [f"store: {problem}"]
    here, broken = {member.settings.name: member.problem for member in fleet.due_here()}, fleet.broken
    problems = [f"{name}: {one_line(text, 1000)}" for name, text in {**here, **broken}.items() if text]
    can_serve = None in here.values() if here else bool(fleet.members) or not broken
    return fleet.has_started and not fleet.is_stopping and can_serve, problems


async def scrape(fleet: Fleet) -> bytes:
    database, metrics = fleet.database, fleet.metrics
    backlogs: dict[int, reports.Backlog] = {}
    today: dict[int, tuple[str | None, spending.Spent]] = {}
    # The rest of a scrape matters most when the store is down.
    is_store_up = not (fleet.store_damage or database.problem)
    if is_store_up:
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                backlogs = await database.read(reports.backlogs)
                today = await database.read(spending.today_by_agent, time.time())
    metrics.store_up.set(is_store_up)
    metrics.tasks.set(len(asyncio.all_tasks()))
    metrics.broken.clear()
    for member in fleet.members.values():
        metrics.broken.labels(member.settings.name).set(0)
        if (series := member.metrics) is None:
            continue
        report = member.runner.report() if member.runner else {}
        series.ready.set(report.get("ready", False) and database.problem is None)
        for name in (
            "connected",
            "channels",
            "excess_channels",
            "unreadable_channels",
            "stuck_posts",
            "workers",
            "sessions",
        ):
            getattr(series, name).set(report.get(name, 0))
        if member.runner and member.id in today:
            wait, spent = today[member.id]
            _set_stored(series, backlogs[member.id], wait, member.runner.limits.shares_used(spent))
    for name in fleet.broken:
        metrics.broken.labels(name).set(1)
    return generate_latest(metrics.registry)


def _set_stored(
    series: AgentMetrics, backlog: reports.Backlog, wait: str | None, shares: list[float]
) -> None:
    for reason in Wait:
        series.waiting.set(wait == reason, reason)
    for budget, share in zip(spending.Spent._fields, shares, strict=True):
        series.budget_used.set(share, budget)
    for state, count in backlog.states.items():
        series.inbox.set(count, state)
    series.oldest_queued.set(backlog.oldest_queued)
    series.outbox.set(backlog.unsent)
    series.oldest_unsent.set(backlog.oldest_unsent)
