"""What one agent knows of the channels and the people on its relay."""

from collections.abc import Iterable

from gateway.model.channel import Channel
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.relay.client import Relay
from gateway.relay.profiles import Profiles

_NAMES_SECONDS = 3.0


class Community:
    def __init__(self, relay: Relay, display_name: str | None) -> None:
        self.channels: dict[ChannelId, Channel] = {}
        """The agent's own, kept current by intake."""
        self.profiles = Profiles(relay)
        self._me = relay.identity.pubkey
        self.display_name = display_name

    @property
    def own_names(self) -> list[str]:
        """What people type after `@` to mention this agent."""
        return [name for name in (self.display_name, self.profiles.get(self._me).name) if name]

    def channel(self, channel_id: ChannelId) -> Channel:
        return self.channels.get(channel_id) or Channel(channel_id)

    async def names_for(self, channel: Channel, text: str, also: Iterable[Pubkey] = ()) -> dict[Pubkey, str]:
        """The names of `also`, and those that `text` could mention. A text with no `@` costs no request."""
        candidates = list(also)
        if "@" in text:
            candidates += channel.roles
            await self.profiles.load(candidates, timeout=_NAMES_SECONDS)
        return {pubkey: name for pubkey in candidates if (name := self.profiles.get(pubkey).name)}
