"""The live view's events that wait for a frame."""

from collections import deque
from dataclasses import dataclass

from gateway.acp.jsonrpc import Json
from gateway.outbox.owner import to_json

MAX_BACKLOG_BYTES = 2**20
# Within what NIP-44 takes, with room for a batch's own fields.
MAX_EVENTS_BYTES = 60_000


@dataclass(slots=True)
class _Entry:
    event: Json
    size: int
    stream: object


class Backlog:
    """Channels take turns, since the owner's app files a frame under one. When full, the oldest events go."""

    def __init__(self) -> None:
        self.size = 0
        self.last_seq = 0
        """A merged chunk takes no number, so that a gap means a loss."""
        self._channels: dict[str | None, deque[_Entry]] = {}

    def add(self, event: Json, *, stream: object = None) -> bool:
        """False if the event is too large. Text chunks of one `stream` that follow each other are merged."""
        queue = self._channels.get(event["channelId"])
        if stream is None or not queue or queue[-1].stream != stream or not self._merge(queue[-1], event):
            if (size := len(to_json(event)) + 1) > MAX_EVENTS_BYTES:
                return False
            self._channels.setdefault(event["channelId"], deque()).append(_Entry(event, size, stream))
            self.size += size
            self.last_seq = event["seq"]
        while self.size > MAX_BACKLOG_BYTES:
            self._take(min(self._channels, key=lambda channel: self._channels[channel][0].event["seq"]))
        return True

    def take_frame(self) -> bytes:
        channel = next(iter(self._channels))
        queue = self._channels[channel] = self._channels.pop(channel)
        events, room = [], MAX_EVENTS_BYTES
        while queue and queue[0].size <= room:
            room -= queue[0].size
            events.append(self._take(channel))
        last = events[-1]
        return to_json(last if len(events) == 1 else last | {"kind": "batch", "payload": {"events": events}})

    def _merge(self, entry: _Entry, event: Json) -> bool:
        text = _content(event)["text"]
        size = len(to_json(text)) - len('""')
        if entry.size + size > MAX_EVENTS_BYTES:
            return False
        _content(entry.event)["text"] += text
        entry.size += size
        self.size += size
        return True

    def _take(self, channel: str | None) -> Json:
        entry = self._channels[channel].popleft()
        if not self._channels[channel]:
            del self._channels[channel]
        self.size -= entry.size
        return entry.event


def _content(event: Json) -> Json:
    content: Json = event["payload"]["params"]["update"]["content"]
    return content
