"""What intake needs of the chat commands, which it may not import."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from gateway.model.channel import Channel
from gateway.nostr.event import Event
from gateway.nostr.ids import ChannelId


class Controls(Protocol):
    def recognise(
        self, event: Event, channel: Channel | None, *, in_followed_thread: bool, is_live: bool
    ) -> Callable[[], Awaitable[bool]] | None:
        """What to do about an authentic event that controls the gateway. That says whether it was new."""

    def expects_reply_in(self, channel: ChannelId) -> bool:
        """Whether a question is open there, whose answer need not mention the agent."""

    def awaits_approval_in(self, channel: ChannelId) -> bool: ...
