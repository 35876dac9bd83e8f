"""A turn, as those who watch it know it."""

from dataclasses import dataclass

from gateway.model.message import Destination
from gateway.nostr.ids import ChannelId


@dataclass(slots=True)
class TurnInfo:
    """`destination` and `event_ids` change when a message is steered in."""

    id: str
    worker: int
    destination: Destination | None
    """None for a heartbeat."""
    event_ids: list[str]
    started_at: float
    """Unix seconds."""

    @property
    def channel(self) -> ChannelId | None:
        return self.destination.channel if self.destination else None
