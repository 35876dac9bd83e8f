"""What each turn used, kept on the relay for the owner (NIP-AM)."""

import asyncio
import time
from collections import deque
from weakref import WeakKeyDictionary

import structlog

from gateway.acp.jsonrpc import Json
from gateway.acp.session import Session
from gateway.model.backoff import doubling
from gateway.model.outcome import Cancelled, Completed, Outcome, StopReason, TurnResult, Usage
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.outbox.background import Background
from gateway.outbox.owner import OwnerLine, rfc3339, to_json
from gateway.outbox.turn_info import TurnInfo
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import Refused, RelayError

log = structlog.get_logger()

MAX_WAITING = 256
MAX_ATTEMPTS = 8
RETRY_SECONDS = 1.0

_NULLABLE = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "totalTokens": "total_tokens",
    "costUsd": "cost_usd",
}
_OMITTED_IF_UNKNOWN = {"cacheReadTokens": "cache_read_tokens", "cacheWriteTokens": "cache_write_tokens"}
_STOPS = {StopReason.END_TURN: "end_turn", StopReason.TOKEN_LIMIT: "max_tokens"}


class TurnMetrics:
    def __init__(self, relay: Relay, line: OwnerLine, background: Background) -> None:
        self._relay = relay
        self._line = line
        self._background = background
        self._waiting: deque[tuple[float, Json]] = deque(maxlen=MAX_WAITING)
        self._last_seq: WeakKeyDictionary[Session, int] = WeakKeyDictionary()
        self._problem = ""

    def record(self, turn: TurnInfo, result: TurnResult, session: Session | None, harness: str) -> None:
        # Only Buzz keeps these from other readers.
        if result.usage is None or not self._relay.is_buzz:
            return
        used = _figures(result.usage, "")
        so_far = _figures(result.usage, "cumulative_") if session else None
        if used is None and so_far is None:
            return
        now = time.time()
        metric = {
            "harness": harness,
            "model": session.model if session else None,
            "channelId": turn.channel,
            "sessionId": session.id if session else None,
            "turnId": turn.id,
            "turnSeq": self._next_seq(session, now) if session else None,
            "timestamp": rfc3339(now),
            "turn": used,
            "cumulative": so_far,
            "deltaReliable": result.usage.reliable,
            "stopReason": _stop_reason(result.outcome),
        }
        self._waiting.append((now, metric))
        self._background.start(self.send)

    async def send(self) -> None:
        while self._waiting:
            at, metric = self._waiting.popleft()
            await self._deliver(self._line.seal(kinds.TURN_METRIC, to_json(metric), at=at))

    def _next_seq(self, session: Session, now: float) -> int:
        # A resumed session's count must not fall, and its last one is unknown. The clock is beyond it.
        seq = self._last_seq.get(session, int(now * 1000) if session.resumed else 0) + 1
        self._last_seq[session] = seq
        return seq

    async def _deliver(self, event: Event) -> None:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                await self._relay.publish(event, Lane.COSMETIC)
            except RelayError as error:
                if isinstance(error, Refused) or attempt == MAX_ATTEMPTS:
                    if str(error) != self._problem:
                        log.warning("turn_metric_dropped", reason=str(error))
                    self._problem = str(error)
                    return
                await asyncio.sleep(doubling(attempt, first=RETRY_SECONDS, limit=60))
            else:
                self._problem = ""
                return


def _figures(usage: Usage, prefix: str) -> Json | None:
    figures = {key: getattr(usage, prefix + name) for key, name in (_NULLABLE | _OMITTED_IF_UNKNOWN).items()}
    known = {key: figure for key, figure in figures.items() if figure is not None}
    return dict.fromkeys(_NULLABLE) | known if known else None


def _stop_reason(outcome: Outcome) -> str:
    if isinstance(outcome, Completed):
        return _STOPS.get(outcome.stop, "unknown")
    return "cancelled" if isinstance(outcome, Cancelled) else "error"
