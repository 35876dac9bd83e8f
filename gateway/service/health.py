"""The fleet's state, as a probe and a scrape see it."""

import asyncio
import contextlib
import time

from prometheus_client import generate_latest

from gateway.model.reasons import Wait
from gateway.model.text import one_line
from gateway.service.agent import Runner
from gateway.service.fleet import Fleet
from gateway.store import reports
from gateway.store.errors import StoreError
from gateway.telemetry.metrics import Metrics

_READ_SECONDS = 5


def readiness(fleet: Fleet) -> tuple[bool, list[str]]:
    """Ready if some agent here would answer, or if none is meant to. One broken agent must not stall a rollout."""
    if fleet.database.problem:
        return False, [f"store: {fleet.database.problem}"]
    here, broken = {member.settings.name: member.problem for member in fleet.due_here()}, fleet.broken
    problems = [f"{name}: {one_line(text, 1000)}" for name, text in {**here, **broken}.items() if text]
    can_serve = None in here.values() if here else bool(fleet.members) or not broken
    return fleet.has_started and not fleet.is_stopping and can_serve, problems


async def scrape(fleet: Fleet) -> bytes:
    database, metrics = fleet.database, fleet.commons.metrics
    backlogs: dict[int, reports.Backlog] = {}
    # The rest of a scrape matters most when the store is down.
    if database.problem is None:
        with contextlib.suppress(StoreError, TimeoutError):
            backlogs = await asyncio.wait_for(database.read(reports.backlogs), _READ_SECONDS)
    metrics.store_up.set(database.problem is None)
    metrics.tasks.set(len(asyncio.all_tasks()))
    metrics.broken.clear()
    for member in fleet.members.values():
        metrics.broken.labels(member.settings.name).set(0)
        if member.runner:
            _read_agent(member.runner, backlogs.get(member.id), metrics, is_store_up=database.problem is None)
        elif member.fault and not member.is_locked_out:
            for gauge in (metrics.connected, metrics.ready, metrics.workers, metrics.sessions):
                gauge.labels(member.settings.name).set(0)
    for name in fleet.broken:
        metrics.broken.labels(name).set(1)
    return generate_latest(metrics.registry)


def _read_agent(
    runner: Runner, backlog: reports.Backlog | None, metrics: Metrics, *, is_store_up: bool
) -> None:
    name, report, throttle, now = (
        runner.agent.settings.name,
        runner.report(),
        runner.shop.throttle,
        time.time(),
    )
    metrics.connected.labels(name).set(report["connected"])
    metrics.ready.labels(name).set(report["ready"] and is_store_up)
    metrics.channels.labels(name).set(report["channels"])
    metrics.workers.labels(name).set(report["workers"])
    metrics.sessions.labels(name).set(report["sessions"])
    waiting = throttle.waiting(now=now)
    for reason in Wait:
        metrics.waiting.labels(name, reason).set(waiting is not None and waiting.reason is reason)
    for budget, share in zip(
        ("turns", "tokens", "usd"), throttle.shares_used(throttle.spent(now=now)), strict=True
    ):
        metrics.budget_used.labels(name, budget).set(share)
    if backlog:
        for state, count in backlog.states.items():
            metrics.inbox.labels(name, state).set(count)
        metrics.oldest_queued.labels(name).set(backlog.oldest_queued)
        metrics.outbox.labels(name).set(backlog.unsent)
        metrics.oldest_unsent.labels(name).set(backlog.oldest_unsent)
