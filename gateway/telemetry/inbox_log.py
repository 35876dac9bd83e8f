"""The one place where refusals and dead letters are logged and counted, whichever stage made them."""

import asyncio
from collections import Counter

import structlog

from gateway.model.changes import Buried, Refused
from gateway.telemetry.metrics import AgentMetrics, EventOutcome

log = structlog.get_logger()

# A flood of refusals must not fill the log, so past this many lines they are only summed up.
_LINES_PER_WINDOW = 20
_WINDOW_SECONDS = 10


class InboxLog:
    def __init__(self, metrics: AgentMetrics) -> None:
        self._metrics = metrics
        self._lines = 0
        self._unlogged: Counter[str] = Counter()

    def buried(self, dead: Buried) -> None:
        self._metrics.dead_letters.inc(dead.reason)
        log.error("dead_letter", reason=dead.reason, letter=dead.letter, event_ids=dead.event_ids[:50])

    def refused(self, refusal: Refused) -> None:
        self._metrics.events.inc(EventOutcome.REFUSED)
        if self._lines == 0:
            asyncio.get_running_loop().call_later(_WINDOW_SECONDS, self.summarise)
        self._lines += 1
        if self._lines <= _LINES_PER_WINDOW:
            log.info("event_refused", author=refusal.author, event_id=refusal.event_id, reason=refusal.reason)
        else:
            self._unlogged[str(refusal.reason)] += 1

    def summarise(self) -> None:
        if self._unlogged:
            log.info("events_refused", count=self._unlogged.total(), reasons=dict(self._unlogged))
        self._lines = 0
        self._unlogged.clear()
