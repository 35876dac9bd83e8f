"""Noticing agents that keep each other talking.

It counts turns in a row, not turns in a period: real loops have cycled every half hour for days.
"""

from collections.abc import Callable, Iterable, Sequence

from gateway.model.message import Message
from gateway.nostr.ids import ChannelId


class LoopGuard:
    """The counts are in the store. This knows the channels in which it matters that a person has spoken."""

    def __init__(self, limit: int, watched: Iterable[ChannelId]) -> None:
        self.limit = limit
        self.watched = set(watched)
        """There every message is read, since a person who ends a loop need not mention this agent."""
        self.on_watch: Callable[[], None] = lambda: None

    def counts(self, batch: Sequence[Message]) -> bool:
        """Whether this is a turn that only agents asked for. A retry has been counted already."""
        is_retry = all(message.attempts or message.rerun for message in batch)
        return self.limit > 0 and not is_retry and all(message.from_agent for message in batch)

    def watch(self, channel: ChannelId) -> None:
        if channel not in self.watched:
            self.watched.add(channel)
            self.on_watch()
