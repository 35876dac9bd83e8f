"""The owner's live view of turns and of the ACP traffic behind them (NIP-AO)."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass, field

from gateway.acp.jsonrpc import Direction, Json, dig
from gateway.acp.session import Session
from gateway.config.settings import AgentSettings
from gateway.model.outcome import Failure, FailureKind, TurnResult
from gateway.model.screen import Stream
from gateway.nostr import kinds
from gateway.outbox.background import Background
from gateway.outbox.live_view.backlog import Backlog
from gateway.outbox.live_view.redaction import Redactor
from gateway.outbox.owner import OwnerLine, rfc3339
from gateway.outbox.signals import shares_of
from gateway.outbox.turn_info import TurnInfo
from gateway.relay.client import Relay

_CHUNKS = ("agent_message_chunk", "agent_thought_chunk", "user_message_chunk")
# Even at six bytes of JSON to a character, a piece fits in a frame.
_PIECE = 8000
# What long strings keep at each end: the first of these at which the event fits.
_KEEP = (30_000, 3000, 200)
_MAX_ID = 200
_OUTCOMES = {
    FailureKind.IDLE_TIMEOUT: "idle_timeout",
    FailureKind.TURN_CAP: "hard_timeout",
    FailureKind.WORKER_EXIT: "exited",
}


@dataclass(slots=True)
class _Worker:
    turn: TurnInfo | None = None
    session: str | None = None
    streams: dict[str, Stream] = field(default_factory=dict)
    last_chunk: Json | None = None
    """The `params` of the last message, if that was text whose end may be held back."""


class Observer:
    def __init__(
        self, settings: AgentSettings, relay: Relay, line: OwnerLine, background: Background
    ) -> None:
        self._settings = settings
        self._relay = relay
        self._line = line
        self._background = background
        self._redactor = Redactor()
        self._backlog = Backlog()
        self._workers: dict[int, _Worker] = {}
        self._unsent: bytes | None = None
        self._interval = 60 / shares_of(settings).frames
        self._next_frame_at = -math.inf

    def turn_started(self, turn: TurnInfo) -> None:
        self._end_text(turn.worker)
        self._workers[turn.worker] = _Worker(turn)
        source = "channel" if turn.destination else "heartbeat"
        self.emit("turn_started", {"source": source, "triggeringEventIds": turn.event_ids}, turn.worker)
        if self._settings.turn_liveness_secs:
            self._background.start(self._show_life)

    def session_ready(self, turn: TurnInfo, session: Session, *, is_new: bool) -> None:
        self._worker(turn.worker).session = session.id[:_MAX_ID]
        self.emit("session_resolved", {"sessionId": session.id, "isNewSession": is_new}, turn.worker)
        if is_new:
            config = {key: session.config.get(key) for key in ("configOptions", "modes", "models")}
            about = {"modelOverridden": False, "relayUrl": self._settings.relay_url}
            self.emit("session_config_captured", config | about, turn.worker)

    def turn_ended(self, turn: TurnInfo, result: TurnResult | None) -> None:
        self._end_text(turn.worker)
        # The worker may have been given its next turn already.
        current = self._workers.pop(turn.worker, _Worker())
        self._workers[turn.worker] = current if current.turn is turn else _Worker(turn)
        self.emit("turn_completed", {}, turn.worker)
        if result and isinstance(failure := result.outcome, Failure):
            error = {"outcome": _OUTCOMES.get(failure.kind, "error"), "error": failure.detail}
            self.emit("turn_error", error, turn.worker)
        self._workers[turn.worker] = _Worker() if current.turn is turn else current

    def traffic(self, index: int, direction: Direction, message: Json) -> None:
        update = dig(message, "params", "update")
        if dig(update, "sessionUpdate") in _CHUNKS and isinstance(dig(update, "content", "text"), str):
            self._on_chunk(index, message["params"])
            return
        self._end_text(index)
        if direction == "sent":
            self.emit("acp_write", self._redactor.without_server_secrets(message), index)
        else:
            self.emit("acp_read", message, index)

    def emit(self, kind: str, payload: Json, index: int | None = None, *, channel: str | None = None) -> None:
        event = self._event(kind, index, channel)
        with contextlib.suppress(RecursionError, ValueError):
            for keep in _KEEP:
                if self._add(event | {"payload": self._redactor.value(payload, keep)}):
                    return
        self._add(event | {"payload": {"elided": "This is too large to show, or is not valid JSON."}})

    def resume(self) -> None:
        if self._relay.is_connected:
            self._background.start(self.send)

    async def send(self) -> None:
        relay = self._relay
        while (self._unsent or self._backlog.size) and relay.is_connected and relay.is_buzz:
            await asyncio.sleep(max(0, self._next_frame_at - time.monotonic()))
            frame, self._unsent = self._unsent or self._backlog.take_frame(), None
            if not await relay.signal(self._line.seal(kinds.OBSERVER_FRAME, frame, [["frame", "telemetry"]])):
                self._unsent = frame
            self._next_frame_at = time.monotonic() + self._interval

    async def _show_life(self) -> None:
        while any(worker.turn for worker in self._workers.values()):
            await asyncio.sleep(self._settings.turn_liveness_secs)
            for index, worker in self._workers.items():
                if worker.turn:
                    self.emit("turn_liveness", {}, index)

    def _on_chunk(self, index: int, params: Json) -> None:
        worker, kind = self._worker(index), params["update"]["sessionUpdate"]
        if worker.last_chunk and _stream_of(worker.last_chunk) != _stream_of(params):
            self._end_text(index)
        worker.last_chunk = params
        stream = worker.streams.setdefault(kind, Stream(self._redactor.screen))
        self._add_text(index, params, stream.feed(params["update"]["content"]["text"]))

    def _end_text(self, index: int) -> None:
        worker = self._worker(index)
        if params := worker.last_chunk:
            worker.last_chunk = None
            self._add_text(index, params, worker.streams[params["update"]["sessionUpdate"]].flush())

    def _add_text(self, index: int, params: Json, text: str) -> None:
        session, kind, message = _stream_of(params)
        update = {"sessionUpdate": kind} | ({"messageId": message} if message else {})
        for start in range(0, len(text), _PIECE):
            content = {"type": "text", "text": text[start : start + _PIECE]}
            shown = {"sessionId": session, "update": update | {"content": content}}
            payload = {"jsonrpc": "2.0", "method": "session/update", "params": shown}
            event = self._event("acp_read", index) | {"payload": payload}
            self._add(event, stream=(index, event["turnId"], session, kind, message))

    def _event(self, kind: str, index: int | None, channel: str | None = None) -> Json:
        worker = _Worker() if index is None else self._worker(index)
        turn = worker.turn
        return {
            "seq": self._backlog.last_seq + 1,
            "timestamp": rfc3339(time.time()),
            "kind": kind,
            "agentIndex": index,
            "channelId": turn.channel if turn else channel,
            "sessionId": worker.session,
            "turnId": turn.id if turn else None,
        } | ({"startedAt": rfc3339(turn.started_at)} if turn else {})

    def _add(self, event: Json, *, stream: object = None) -> bool:
        if not self._relay.is_buzz:
            return True
        fits = self._backlog.add(event, stream=stream)
        self.resume()
        return fits

    def _worker(self, index: int) -> _Worker:
        return self._workers.setdefault(index, _Worker())


def _stream_of(params: Json) -> tuple[str, str, str]:
    """A chunk's session, kind and message."""
    session, message = params.get("sessionId"), params["update"].get("messageId")
    return str(session)[:_MAX_ID], params["update"]["sessionUpdate"], str(message or "")[:_MAX_ID]
