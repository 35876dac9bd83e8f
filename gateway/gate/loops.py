"""Noticing agents that keep each other talking.

It counts turns in a row, not turns in a period: real loops have cycled every half hour for days.
"""

from collections.abc import Callable, Iterable, Sequence

from gateway.model.changes import LoopCounted
from gateway.model.message import Message
from gateway.nostr.ids import ChannelId


def counts_as_loop(batch: Sequence[Message]) -> bool:
    return all(message.from_agent for message in batch)


class LoopWatch:
    """The channels whose count is running. Every message is read there: whoever ends a loop may mention nobody."""

    def __init__(self, channels: Iterable[ChannelId], on_change: Callable[[], None]) -> None:
        self.channels = set(channels)
        self._on_change = on_change

    def update(self, count: LoopCounted) -> None:
        if count.is_counting != (count.channel in self.channels):
            self.channels ^= {count.channel}
            self._on_change()
