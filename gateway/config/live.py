"""An agent's settings as they are in force, for the parts that outlive a reload."""

from dataclasses import dataclass

from gateway.config.settings import AgentSettings
from gateway.nostr.ids import ChannelId


@dataclass(slots=True)
class LiveSettings:
    """A reload replaces `now`. Read it at each use: a value that was copied out of it would go stale."""

    now: AgentSettings

    def for_channel(self, channel: ChannelId | None) -> AgentSettings:
        return self.now.for_channel(channel)
