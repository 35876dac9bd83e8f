"""What the owner's app can ask of an agent (NIP-AO)."""

from dataclasses import dataclass
from typing import TypeAlias

import structlog
from cachetools import LRUCache

from gateway.acp.jsonrpc import Json, dig
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter, is_authentic
from gateway.nostr.ids import ChannelId, EventId
from gateway.outbox.owner import OwnerLine

log = structlog.get_logger()

MAX_SKEW_SECONDS = 300
_MAX_FIELD = 500


@dataclass(frozen=True, slots=True)
class CancelTurn:
    channel: ChannelId
    request_id: str | None = None


@dataclass(frozen=True, slots=True)
class SwitchModel:
    channel: ChannelId
    model: str
    request_id: str | None = None


@dataclass(frozen=True, slots=True)
class Unsupported:
    type: str | None
    channel: ChannelId | None
    request_id: str | None
    problem: str


Control: TypeAlias = CancelTurn | SwitchModel | Unsupported


class Controls:
    def __init__(self, line: OwnerLine, *, started_at: float) -> None:
        self._line = line
        self._since = int(started_at)
        self._seen: LRUCache[EventId, None] = LRUCache(4096)

    @property
    def filter(self) -> Filter:
        return {"kinds": [kinds.OBSERVER_FRAME], "#p": [self._line.identity.pubkey], "since": self._since}

    def read(self, event: Event, *, now: float) -> Control | None:
        if not self._is_order(event) or event.id in self._seen:
            return None
        self._seen[event.id] = None
        # What an earlier run saw is not remembered, so anything as old as that could be a replay.
        if event.created_at < self._since or abs(event.created_at - now) > MAX_SKEW_SECONDS:
            log.warning("control_ignored", event_id=event.id, reason="its date is off; check the clocks")
            return None
        try:
            return _parse(self._line.open(event))
        except ValueError:
            log.warning("control_ignored", event_id=event.id, reason="it does not decrypt to JSON")
            return None

    def _is_order(self, event: Event) -> bool:
        return (
            event.kind == kinds.OBSERVER_FRAME
            and event.pubkey == self._line.owner
            and event.values("frame") == ["control"]
            and event.values("agent") == [self._line.identity.pubkey]
            and is_authentic(event)
        )


def result_of(control: Control, status: str) -> Json:
    result = {"status": status, "requestId": control.request_id}
    match control:
        case CancelTurn():
            return result | {"type": "cancel_turn"}
        case SwitchModel():
            return result | {"type": "switch_model", "modelId": control.model}
        case Unsupported():
            return result | {"type": control.type, "error": control.problem}


def _parse(body: object) -> Control:
    kind, place, model, request = (_field(body, key) for key in ("type", "channelId", "modelId", "requestId"))
    channel = ChannelId(place) if place else None
    if kind == "cancel_turn" and channel:
        return CancelTurn(channel, request)
    if kind == "switch_model" and channel and model:
        return SwitchModel(channel, model, request)
    problem = "Buzz Gateway takes only cancel_turn with a channelId, and switch_model with a modelId too."
    return Unsupported(kind, channel, request, problem)


def _field(body: object, key: str) -> str | None:
    value = dig(body, key)
    return value if isinstance(value, str) and len(value) <= _MAX_FIELD else None
