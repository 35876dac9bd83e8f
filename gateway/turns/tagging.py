"""Whom to tell when agents have passed a job between them, and the last one answers."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence

from gateway.model.channel import Channel
from gateway.model.message import Message
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import Pubkey
from gateway.nostr.threads import under
from gateway.outbox.mentions import named_in
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.relay.errors import RelayError

_LOOK_SECONDS = 2.0
_REPLIES = 100


class Tagging:
    def __init__(
        self, relay: Relay, community: Community, is_admitted_person: Callable[[Event, Channel], bool]
    ) -> None:
        self._relay = relay
        self._community = community
        self._is_admitted_person = is_admitted_person

    async def person_to_tag(
        self, batch: Sequence[Message], answer: str, names: Mapping[Pubkey, str]
    ) -> Pubkey | None:
        """The thread's newest admitted person, if only agents asked and the answer hands the job to no other."""
        if not (answer and batch and all(message.from_agent for message in batch)):
            return None
        channel, askers = self._community.channel(batch[0].channel), {each.event.pubkey for each in batch}
        for key in set(named_in(answer, names)) - {self._relay.identity.pubkey}:
            if key in askers or channel.is_bot(key) or self._community.profiles.get(key).owner:
                return None
        root = under(batch[-1].event).root
        here = {"kinds": list(kinds.CHAT), "#h": [channel.id]}
        filters = [here | {"#e": [root], "limit": _REPLIES}, here | {"ids": [root]}]
        events: list[Event] = []
        # The answer matters more than the tag, so it waits only briefly.
        with contextlib.suppress(RelayError, TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS):
                events = await self._relay.query(filters, Lane.REPLY)
        for event in sorted(events, key=lambda event: -event.created_at):
            is_here = event.channel == channel.id and under(event).root == root
            if is_here and self._is_admitted_person(event, channel):
                return event.pubkey
        return None
