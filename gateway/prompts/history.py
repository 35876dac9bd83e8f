"""Which earlier messages a turn is shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gateway.model.channel import Channel, ChannelType
from gateway.model.message import Message
from gateway.model.seen import Seen
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter, is_authentic, newest
from gateway.nostr.ids import EventId, Pubkey
from gateway.nostr.markers import is_notice
from gateway.nostr.threads import thread_of, under
from gateway.relay.client import Relay

MESSAGE_CHARACTERS = 4000
TOTAL_CHARACTERS = 40_000
ABOVE_COUNT = 5
_ABOVE_PAGE = 20
_RECENT_EDITS = 30


@dataclass(frozen=True, slots=True)
class Earlier:
    event: Event
    edit: Event | None = None

    @property
    def version(self) -> Event:
        return self.edit or self.event


@dataclass(frozen=True, slots=True)
class History:
    messages: Sequence[Earlier] = ()
    """Oldest first."""
    total: int = 0
    """How many were found, with those that the session has already."""
    truncated: bool = False


@dataclass(frozen=True, slots=True)
class Search:
    """The history of one batch: its thread or, with no root, its DM."""

    me: Pubkey
    channel: Channel
    root: EventId | None
    batch: Sequence[Message]
    limit: int

    @property
    def _page_size(self) -> int:
        # The batch comes back too, and one more shows that there are older ones.
        return self.limit + len(self.batch) + 1

    def filters(self) -> list[Filter]:
        here: Filter = {"kinds": list(kinds.CHAT), "#h": [self.channel.id]}
        edits = _recent_edits(self.channel)
        if self.root is None:
            return [here | {"limit": self._page_size}, edits]
        replies = here | {"#e": [self.root]}
        own_latest = replies | {"authors": [self.me], "limit": 1}
        return [here | {"ids": [self.root]}, replies | {"limit": self._page_size}, own_latest, edits]

    def choose(self, fetched: Sequence[Event], seen: Seen) -> History:
        """`fetched` is unverified. The root and the agent's latest reply are kept, then the newest."""
        page = {event.id: event for event in fetched if self._belongs(event)}
        # The relay lists the newest first, which is all there is to go by within one second.
        found = sorted(
            (event for event in reversed(page.values()) if self._is_history(event)),
            key=lambda event: (event.id != self.root, event.created_at),
        )
        roots = [event for event in found if event.id == self.root]
        replies = found[len(roots) :]
        own_latest = [event for event in replies if event.pubkey == self.me and self.root][-1:]
        wanted = {event.id: event for event in [*roots, *own_latest, *replies[::-1]]}

        chosen: dict[EventId, Earlier] = {}
        room = TOTAL_CHARACTERS
        truncated = len(replies) > self.limit or len(page) - len(roots) >= self._page_size
        for event in list(wanted.values())[: self.limit + len(roots)]:
            earlier = _with_edit(event, fetched)
            if self._is_known(earlier, seen) or not is_authentic(event):
                continue
            room -= min(len(earlier.version.content), MESSAGE_CHARACTERS)
            if room < 0:
                truncated = True
                break
            chosen[event.id] = earlier
        return History([chosen[event.id] for event in found if event.id in chosen], len(found), truncated)

    def _belongs(self, event: Event) -> bool:
        if event.kind not in kinds.CHAT or event.channel != self.channel.id:
            return False
        return self.root in (None, event.id, under(event).root)

    def _is_history(self, event: Event) -> bool:
        if any(event.id == message.event.id for message in self.batch):
            return False
        if event.pubkey == self.me:
            return not is_notice(event)
        # A later request gets a turn of its own, and must not be answered in this one too.
        is_request = self.channel.is_dm or event.has_tag("p", self.me)
        return not is_request or any(event.created_at <= message.event.created_at for message in self.batch)

    def _is_known(self, earlier: Earlier, seen: Seen) -> bool:
        if earlier.version.id in seen:
            return True
        return earlier.event.pubkey == self.me and earlier.edit is None and seen.was_asked_for(earlier.event)


@dataclass(frozen=True, slots=True)
class Above:
    """The messages just above a batch at a channel's top level, where "that" usually means one of them."""

    me: Pubkey
    channel: Channel
    batch: Sequence[Message]
    limit: int
    is_admitted: Callable[[Event, Channel, Event | None], bool]
    has_timeline: bool
    """Whether the relay can leave out replies, as Buzz can."""

    @property
    def _until(self) -> int:
        return max(message.event.created_at for message in self.batch)

    def filters(self) -> list[Filter]:
        page = {"kinds": list(kinds.CHAT), "#h": [self.channel.id], "until": self._until}
        # Buzz takes `until` here only with `before_id`. The lowest id keeps the whole of that second.
        timeline = {"top_level": True, "before_id": "0" * 64} if self.has_timeline else {}
        return [page | timeline | {"limit": _ABOVE_PAGE + len(self.batch)}, _recent_edits(self.channel)]

    def choose(self, fetched: Sequence[Event], seen: Seen) -> History:
        """`fetched` is unverified, and newest first within a second."""
        page = {event.id: event for event in fetched if self._belongs(event)}
        found: list[Earlier] = []
        for event in sorted(page.values(), key=lambda event: -event.created_at):
            if len(found) < self.limit and is_authentic(event):
                earlier = _with_edit(event, fetched)
                if self.is_admitted(event, self.channel, earlier.edit) and not earlier.version.has_tag(
                    "p", self.me
                ):
                    found.insert(0, earlier)
        return History([each for each in found if each.version.id not in seen], len(found))

    def _belongs(self, event: Event) -> bool:
        if event.kind not in kinds.CHAT or event.channel != self.channel.id or event.created_at > self._until:
            return False
        # A mention is a request, which has a turn of its own and may have been refused or cancelled.
        if event.has_tag("p", self.me) or any(event.id == message.event.id for message in self.batch):
            return False
        return not is_notice(event) and (thread_of(event) is None or event.has_tag("broadcast", "1"))


def search_for(
    relay: Relay,
    channel: Channel,
    batch: Sequence[Message],
    limit: int,
    is_admitted: Callable[[Event, Channel, Event | None], bool],
) -> Search | Above | None:
    """None where no history is shown, as for a new post in a forum."""
    me, thread = relay.identity.pubkey, thread_of(batch[-1].event)
    if limit and (thread or channel.is_dm):
        return Search(me, channel, thread.root if thread else None, batch, limit)
    if limit and channel.type is ChannelType.STREAM:
        return Above(me, channel, batch, min(limit, ABOVE_COUNT), is_admitted, relay.is_buzz)
    return None


def _recent_edits(channel: Channel) -> Filter:
    return {"kinds": [kinds.EDIT], "#h": [channel.id], "limit": _RECENT_EDITS}


def _with_edit(event: Event, fetched: Sequence[Event]) -> Earlier:
    edits = [
        edit
        for edit in fetched
        if (edit.kind, edit.pubkey) == (kinds.EDIT, event.pubkey) and edit.value("e") == event.id
    ]
    edit = newest(edits)
    return Earlier(event, edit if edit and edit.channel == event.channel and is_authentic(edit) else None)
