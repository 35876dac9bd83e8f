"""Noticing another gateway that has this agent's key and a store of its own. Both would answer everything."""

import asyncio
import math
import time

import structlog

from gateway.model.text import moment
from gateway.nostr import kinds
from gateway.nostr.event import Event, is_authentic
from gateway.nostr.markers import POST_TAG, answered_by, is_notice
from gateway.store import outbox
from gateway.store.database import AgentStore
from gateway.telemetry.metrics import AgentMetrics

log = structlog.get_logger()

_WARN_SECONDS = 3600
_MAX_WAITING = 256
_ADVICE = "Stop one of them, or give both the same PostgreSQL store."


class OtherGateway:
    """A gateway stores each post before it sends it, so one that this store lacks is another gateway's."""

    def __init__(self, store: AgentStore, metrics: AgentMetrics) -> None:
        self._store = store
        self._metrics = metrics
        self._posts: asyncio.Queue[Event] = asyncio.Queue(_MAX_WAITING)
        self._seen_at = self._logged_at = -math.inf

    @property
    def warnings(self) -> list[str]:
        if time.time() - self._seen_at > _WARN_SECONDS:
            return []
        return [
            f"Another gateway is posting with this agent's key, last at {moment(self._seen_at)}, "
            f"so messages may be answered twice. {_ADVICE}"
        ]

    def note(self, event: Event) -> None:
        """Takes what arrives live under the agent's key. A worker that has the key posts without these tags."""
        is_a_gateways = event.kind in kinds.CHAT and (event.value(POST_TAG) or answered_by(event))
        # Notices are left out, since a progress card does not pass through the outbox.
        if is_a_gateways and not is_notice(event) and not self._posts.full():
            self._posts.put_nowait(event)

    async def run(self) -> None:
        while True:
            event = await self._posts.get()
            if await self._store.run(outbox.has_post, event.value(POST_TAG) or "") or not is_authentic(event):
                continue
            self._metrics.other_gateway_posts.inc()
            self._seen_at = time.time()
            if self._seen_at - self._logged_at > _WARN_SECONDS:
                self._logged_at = self._seen_at
                problem = "another gateway is posting with this agent's key"
                log.warning("another_gateway", problem=problem, event_id=event.id, advice=_ADVICE)
