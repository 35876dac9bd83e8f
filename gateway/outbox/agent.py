"""What the parts of one running agent share."""

import asyncio
from dataclasses import dataclass, field

from prometheus_client import Counter

from gateway.config.settings import AgentSettings
from gateway.model.channel import Channel
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId
from gateway.relay.client import Relay
from gateway.relay.profiles import Profiles
from gateway.store.database import AgentStore
from gateway.telemetry.metrics import Metrics


@dataclass(frozen=True, slots=True)
class Agent:
    """Stages meet in the store. The signals only say that there is something new in it to look at."""

    settings: AgentSettings
    relay: Relay
    store: AgentStore
    metrics: Metrics
    profiles: Profiles
    channels: dict[ChannelId, Channel] = field(default_factory=dict)
    """Kept current by intake."""
    wake_turns: asyncio.Event = field(default_factory=asyncio.Event)
    wake_publisher: asyncio.Event = field(default_factory=asyncio.Event)
    wake_reactions: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def identity(self) -> Identity:
        return self.relay.identity

    @property
    def names(self) -> list[str]:
        """What people type after `@` to mention this agent."""
        known = (self.settings.display_name, self.profiles.get(self.identity.pubkey).name)
        return [name for name in known if name]

    def channel(self, channel_id: ChannelId) -> Channel:
        return self.channels.get(channel_id) or Channel(channel_id)

    def count(self, counter: Counter, *labels: str, amount: float = 1) -> None:
        counter.labels(self.settings.name, *labels).inc(amount)

    def store_changed(self) -> None:
        self.wake_turns.set()
        self.wake_publisher.set()
        self.wake_reactions.set()
