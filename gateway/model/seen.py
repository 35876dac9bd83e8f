"""What a prompt holds, and what a session has been given."""

from dataclasses import dataclass
from typing import Any

from cachetools import FIFOCache

from gateway.nostr.event import Event
from gateway.nostr.ids import EventId
from gateway.nostr.threads import thread_of

_CAPACITY = 500


@dataclass(frozen=True, slots=True)
class Draft:
    blocks: list[dict[str, Any]]
    asked: tuple[EventId, ...] = ()
    """The messages to be answered."""
    shown: tuple[EventId, ...] = ()
    """History, and edits."""


class Seen:
    """The events that one session has been given. Forgetting one costs only a repeat."""

    def __init__(self) -> None:
        self._was_asked: FIFOCache[EventId, bool] = FIFOCache(_CAPACITY)

    def add(self, draft: Draft) -> None:
        for event_id in draft.shown:
            self._was_asked.setdefault(event_id, False)
        for event_id in draft.asked:
            self._was_asked[event_id] = True

    def __contains__(self, event_id: EventId) -> bool:
        return event_id in self._was_asked

    def was_asked_for(self, answer: Event) -> bool:
        """Whether this replies to a message that the session was asked to answer."""
        thread = thread_of(answer)
        return thread is not None and self._was_asked.get(thread.parent, False)
