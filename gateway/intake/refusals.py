"""Logging refusals, without letting a flood fill the log."""

import asyncio
from collections import Counter

import structlog

from gateway.outbox.agent import Agent
from gateway.telemetry.metrics import EventOutcome

log = structlog.get_logger()

_WINDOW_SECONDS = 10
_LINES_PER_WINDOW = 20


class RefusalLog:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._lines = 0
        self._unlogged: Counter[str] = Counter()

    def note(self, event_id: str, author: str, reason: str | None) -> None:
        self._count(1)
        if self._lines <= _LINES_PER_WINDOW:
            log.info("event_refused", author=author, event_id=event_id, reason=reason)
        else:
            self._unlogged[str(reason)] += 1

    def note_many(self, count: int, reason: str) -> None:
        """For refusals that only a flood causes."""
        self._count(count)
        self._unlogged[str(reason)] += count

    def summarise(self) -> None:
        if self._unlogged:
            log.info("events_refused", count=self._unlogged.total(), reasons=dict(self._unlogged))
        self._lines = 0
        self._unlogged.clear()

    def _count(self, refusals: int) -> None:
        self._agent.count(self._agent.metrics.events, EventOutcome.REFUSED, amount=refusals)
        if self._lines == 0:
            asyncio.get_running_loop().call_later(_WINDOW_SECONDS, self.summarise)
        self._lines += refusals
