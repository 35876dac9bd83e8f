"""Reading what a relay sends. Anything malformed is skipped, never fatal."""

from typing import NamedTuple

import msgspec

from gateway.nostr.event import Event, decode_event


class Delivery(NamedTuple):
    subscription: str
    event: Event


class Ok(NamedTuple):
    event_id: str
    accepted: bool
    message: str


class EndOfStored(NamedTuple):
    subscription: str


class Closed(NamedTuple):
    subscription: str
    reason: str


class Notice(NamedTuple):
    message: str


class Challenge(NamedTuple):
    challenge: str


class Page(NamedTuple):
    """One query's answer, unverified. `size` counts malformed entries too: paging stops at a short page."""

    events: list[Event]
    size: int


Frame = Delivery | Ok | EndOfStored | Closed | Notice | Challenge

_split = msgspec.json.Decoder(list[msgspec.Raw]).decode
_text = msgspec.json.Decoder(str).decode
_flag = msgspec.json.Decoder(bool).decode


def parse_frame(data: bytes) -> Frame | None:
    try:
        first, second, *rest = _split(data)
        name = _text(second)
        match _text(first):
            case "EVENT":
                return Delivery(name, decode_event(rest[0]))
            case "OK":
                return Ok(name, _flag(rest[0]), _text(rest[1]) if rest[1:] else "")
            case "EOSE":
                return EndOfStored(name)
            case "CLOSED":
                return Closed(name, _text(rest[0]) if rest else "")
            case "NOTICE":
                return Notice(name)
            case "AUTH":
                return Challenge(name)
    except (ValueError, IndexError, RecursionError):
        pass
    return None


def parse_page(data: bytes) -> Page | None:
    try:
        entries = _split(data)
    except (ValueError, RecursionError):
        return None
    events = []
    for entry in entries:
        try:
            events.append(decode_event(entry))
        except ValueError:
            continue
    return Page(events, len(entries))
