"""Reading what a relay sends. Anything malformed is skipped, never fatal."""

import contextlib
from typing import NamedTuple

import msgspec

from gateway.nostr.event import Event, decode_event


class Frame(msgspec.Struct, array_like=True, frozen=True):
    """A JSON array whose first item is the subclass's tag."""


class Delivery(Frame, tag="EVENT", frozen=True):
    subscription: str
    event: Event


class Ok(Frame, tag="OK", frozen=True):
    event_id: str
    accepted: bool
    message: str = ""


class EndOfStored(Frame, tag="EOSE", frozen=True):
    subscription: str


class Closed(Frame, tag="CLOSED", frozen=True):
    subscription: str
    reason: str = ""


class Notice(Frame, tag="NOTICE", frozen=True):
    message: str


class Challenge(Frame, tag="AUTH", frozen=True):
    challenge: str


class Page(NamedTuple):
    """One query's answer, unverified. `size` counts malformed entries too: paging stops at a short page."""

    events: list[Event]
    size: int


_decoder: msgspec.json.Decoder[Frame] = msgspec.json.Decoder(
    Delivery | Ok | EndOfStored | Closed | Notice | Challenge
)


def parse_frame(data: bytes) -> Frame | None:
    try:
        return _decoder.decode(data)
    except (ValueError, RecursionError):
        return None


def parse_page(data: bytes) -> Page | None:
    try:
        entries = msgspec.json.decode(data, type=list[msgspec.Raw])
    except (ValueError, RecursionError):
        return None
    events = []
    for entry in entries:
        with contextlib.suppress(ValueError):
            events.append(decode_event(entry))
    return Page(events, len(entries))
