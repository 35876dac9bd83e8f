"""One call of a tool, and the only way from its arguments to a channel or a message."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from gateway.config.settings import AgentSettings
from gateway.model.channel import Channel
from gateway.model.handover import signer_for
from gateway.model.scope import Scope
from gateway.model.text import one_line
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId, is_hex_id
from gateway.nostr.nip19 import decode_event_id
from gateway.outbox.sender import Sender
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.relay.history import CHANNELS_PER_QUERY, in_groups
from gateway.store.database import AgentStore
from gateway.tools.errors import ToolError
from gateway.tools.workspace import Workspace
from gateway.workspaces.workspaces import Workspaces

PassesGate = Callable[[Event, Channel, Event | None], bool]

NO_TURN = "No turn is running for this connection. The chat tools work only while you are answering."
LIMITED = "This turn includes a message from someone other than your owner or their agents"


@dataclass(frozen=True, slots=True)
class Call:
    """Rights are worked out at each use, because they can shrink while a call waits for the relay."""

    settings: AgentSettings
    relay: Relay
    community: Community
    store: AgentStore
    sender: Sender
    passes_gate: PassesGate
    workspaces: Workspaces
    workspace: Workspace
    scope: Scope
    is_current: Callable[[], bool]

    @property
    def trusted(self) -> bool:
        """Raises ToolError once the turn is over, when the call has no rights at all."""
        if not self.is_current():
            raise ToolError(NO_TURN)
        return self.scope.trusted

    @property
    def signer(self) -> Identity:
        return signer_for(self.relay.identity, self.scope.trust)

    @property
    def channels(self) -> dict[ChannelId, Channel]:
        """Where this call may read and write at this moment."""
        trusted, home = self.trusted, self.scope.destination and self.scope.destination.channel
        return {key: each for key, each in self.community.channels.items() if trusted or key == home}

    def channel(self, wanted: str) -> Channel:
        """By id or name; the conversation's own if `wanted` is empty."""
        if not wanted.strip():
            if self.scope.destination is None:
                raise ToolError("There is no current conversation, so give `channel`. See list_channels.")
            wanted = self.scope.destination.channel
        channels, key = self.channels, wanted.strip().removeprefix("#").casefold()
        # An id comes first, since anybody can name a channel after another's id.
        found = [each for each in channels.values() if each.id.casefold() == key]
        found = found or [each for each in channels.values() if key and each.name.casefold() == key]
        if len(found) > 1:
            ids = ", ".join(each.id for each in found[:10])
            raise ToolError(f"Several channels have that name. Give one of their ids: {ids}.")
        if found:
            return found[0]
        if not self.scope.trusted:
            raise ToolError(f"{LIMITED}, so you can use only its own channel. Leave `channel` out.")
        raise ToolError(f"You are not in a channel {one_line(wanted, 80)!r}. See list_channels.")

    async def message(self, wanted: str) -> tuple[Event, Channel]:
        """One that is out of reach looks the same as one that does not exist."""
        event_id = _parse_event_id(wanted)
        for event in await self.query({"ids": [event_id], "kinds": kinds.CHAT}, self.channels, strong=True):
            return event, self.channel(event.channel or "")
        if not self.scope.trusted:
            raise ToolError(f"This channel has no such message. {LIMITED}, so others are out of reach.")
        raise ToolError("None of your channels has such a message. It may be deleted, or not delivered yet.")

    async def query(
        self, wanted: Filter, channels: Collection[ChannelId], *, strong: bool = False
    ) -> list[Event]:
        """What matches in these channels and is within reach, whatever else the relay sends."""
        events = []
        for some in in_groups(list(channels), CHANNELS_PER_QUERY):
            found = await self.relay.query([{**wanted, "#h": some}], Lane.CONTEXT, strong=strong)
            events += [event for event in found if event.channel in some and _matches(event, wanted)]
        reachable = self.channels
        return [event for event in events if event.channel in reachable]


def _matches(event: Event, wanted: Filter) -> bool:
    return (
        event.kind in wanted["kinds"]
        and event.id in wanted.get("ids", [event.id])
        and event.pubkey in wanted.get("authors", [event.pubkey])
        and event.created_at >= wanted.get("since", 0)
        and all(set(wanted[f"#{tag}"]) & set(event.values(tag)) for tag in "ep" if f"#{tag}" in wanted)
    )


def _parse_event_id(text: str) -> str:
    text = text.strip().lower()
    try:
        return text if is_hex_id(text) else decode_event_id(text)
    except ValueError:
        raise ToolError("A message id is 64 hex digits. Copy it whole from the prompt or a result.") from None
