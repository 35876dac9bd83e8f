"""Which threads an agent follows: those in which it is the agent that spoke last.

Every gateway hears the same posts in the same order, its own included, so they agree on that without talking.
"""

from collections.abc import Sequence
from typing import Self

from gateway.config.live import LiveSettings
from gateway.gate.gate import Gate
from gateway.model.channel import Channel
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.markers import is_notice
from gateway.nostr.threads import thread_of
from gateway.store import conversations
from gateway.store.conversations import Followed
from gateway.store.database import AgentStore


class Following:
    """The threads of one group of events, as they change from event to event."""

    def __init__(self, gate: Gate, roots: set[str], stored: dict[str, Followed]) -> None:
        self._gate = gate
        self._roots = roots
        self._followed = stored

    @classmethod
    async def of(cls, events: Sequence[Event], gate: Gate, store: AgentStore, settings: LiveSettings) -> Self:
        threads = (thread_of(each) for each in events if settings.for_channel(each.channel).follow_threads)
        roots: set[str] = {thread.root for thread in threads if thread}
        return cls(gate, roots, await store.run(conversations.followed, roots) if roots else {})

    def covers(self, event: Event) -> bool:
        """Catching up repeats old replies, and those from before the agent spoke must not wake it later."""
        thread = thread_of(event) if self._followed else None
        followed = self._followed.get(thread.root) if thread else None
        return followed is not None and event.created_at >= followed.since

    def hear(self, event: Event, channel: Channel, *, is_live: bool) -> tuple[str, int | None] | None:
        """If the event changes a thread: its root, and the date from which it is followed, or None if it is not."""
        thread = thread_of(event) if self._roots else None
        if not (thread and thread.root in self._roots and is_speech(event)):
            return None
        followed = self._followed.get(thread.root)
        if event.pubkey == self._gate.me:
            if followed is None and is_live:
                self._followed[thread.root] = Followed(event.created_at, event.created_at)
                return thread.root, event.created_at
            return None
        # Only the socket gives the order within a second.
        is_later = followed and (is_live or event.created_at > followed.spoke_at)
        if is_later and self._gate.is_agent(event.pubkey, event, channel):
            del self._followed[thread.root]
            return thread.root, None
        return None


def is_speech(event: Event) -> bool:
    return event.kind in kinds.CHAT and not is_notice(event)
