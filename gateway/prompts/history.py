"""Which earlier messages a turn is shown."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.model.channel import Channel
from gateway.model.message import Message
from gateway.model.seen import Seen
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter, is_authentic, newest
from gateway.nostr.ids import EventId, Pubkey
from gateway.nostr.markers import is_notice
from gateway.nostr.threads import thread_of, under

MESSAGE_CHARACTERS = 4000
TOTAL_CHARACTERS = 40_000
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
        edits: Filter = {"kinds": [kinds.EDIT], "#h": [self.channel.id], "limit": _RECENT_EDITS}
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
            earlier = Earlier(event, self._edit_of(event, fetched))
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

    def _edit_of(self, event: Event, fetched: Sequence[Event]) -> Event | None:
        edits = [
            edit
            for edit in fetched
            if (edit.kind, edit.pubkey) == (kinds.EDIT, event.pubkey) and edit.value("e") == event.id
        ]
        edit = newest(edits)
        return edit if edit and edit.channel == self.channel.id and is_authentic(edit) else None


def search_for(me: Pubkey, channel: Channel, batch: Sequence[Message], limit: int) -> Search | None:
    """None where no history is shown, as at a channel's top level."""
    thread = thread_of(batch[-1].event)
    if not limit or not (thread or channel.is_dm):
        return None
    return Search(me, channel, thread.root if thread else None, batch, limit)
