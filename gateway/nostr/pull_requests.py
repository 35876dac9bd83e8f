"""Pull requests and their reviews, as Buzz's app writes and reads them (NIP-34)."""

from collections.abc import Iterable

from gateway.nostr import kinds
from gateway.nostr.event import Event, Tag, newest
from gateway.nostr.ids import EventId, Pubkey

MAX_SUBJECT_BYTES = 256
MAX_DESCRIPTION_BYTES = 65_536
MAX_DIFF_BYTES = 61_440


def owner_of(address: str) -> Pubkey:
    """`address` is `30617:OWNER:NAME`."""
    return Pubkey(address.split(":")[1])


def link(address: str, request: EventId) -> str:
    _, owner, name = address.split(":")
    return f"buzz://pr?id={request}&owner={owner}&d={name}"


def tip_tags(address: str, url: str, tip: str, base: str | None) -> list[Tag]:
    """What a request and each of its updates say alike."""
    tags: list[Tag] = [["a", address], ["p", owner_of(address)], ["c", tip], ["clone", url]]
    return [*tags, ["merge-base", base]] if base else tags


def is_open(request: EventId, address: str, author: Pubkey, events: Iterable[Event]) -> bool:
    """Whether it is among these events, and not merged or closed. The relay takes a status from anybody."""
    events = list(events)
    statuses = [
        event
        for event in events
        if event.kind in kinds.PULL_REQUEST_STATUSES
        and event.has_tag("e", request)
        and event.pubkey in (author, owner_of(address))
    ]
    status = newest(statuses)
    has_ended = status is not None and status.kind in (kinds.PULL_REQUEST_MERGED, kinds.PULL_REQUEST_CLOSED)
    return any(event.id == request for event in events) and not has_ended
