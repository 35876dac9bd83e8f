"""NIP-10 thread markers, as the Buzz relay reads them."""

from typing import NamedTuple

from gateway.nostr.event import Event
from gateway.nostr.ids import EventId, is_hex_id


class Thread(NamedTuple):
    """A position in a thread: its first message, and the message being replied to."""

    root: EventId
    parent: EventId

    def tags(self) -> list[list[str]]:
        reply = ["e", self.parent, "", "reply"]
        return [reply] if self.root == self.parent else [["e", self.root, "", "root"], reply]


def thread_of(event: Event) -> Thread | None:
    """Where the event sits, or None at top level. A `root` marker alone is top level."""
    marked: dict[str, EventId] = {}
    for tag in event.tags:
        if len(tag) > 3 and tag[0] == "e" and is_hex_id(target := tag[1].lower()):
            marked[tag[3]] = EventId(target)
    if "reply" not in marked:
        return None
    return Thread(marked.get("root", marked["reply"]), marked["reply"])


def under(event: Event) -> Thread:
    """Where a direct reply to the event goes."""
    thread = thread_of(event)
    return Thread(thread.root if thread else event.id, event.id)
