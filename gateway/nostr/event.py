"""NIP-01 events: their shape, ids and signatures."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, cast

import msgspec

from gateway.model.text import encodable
from gateway.nostr.ids import ChannelId, EventId, Pubkey
from gateway.nostr.keys import Keys, is_signed_by

Tag = Sequence[str]
Filter = dict[str, Any]


class Event(msgspec.Struct, frozen=True, gc=False):
    """An event as it came off the wire. Its id and signature are unchecked until `is_authentic` passes."""

    id: EventId
    pubkey: Pubkey
    # The bounds keep both numbers inside what a database column and a datetime can hold.
    created_at: Annotated[int, msgspec.Meta(ge=0, le=2**37)]
    kind: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    tags: list[list[str]]
    content: str
    sig: str

    def values(self, name: str) -> list[str]:
        """The first value of every tag with this name."""
        return [tag[1] for tag in self.tags if len(tag) > 1 and tag[0] == name]

    def value(self, name: str) -> str | None:
        for tag in self.tags:
            if len(tag) > 1 and tag[0] == name:
                return tag[1]
        return None

    def has_tag(self, name: str, value: str) -> bool:
        for tag in self.tags:  # noqa: SIM110 - a generator takes three times as long, for every event.
            if len(tag) > 1 and tag[0] == name and tag[1] == value:
                return True
        return False

    @property
    def attachments(self) -> list[Tag]:
        return [tag for tag in self.tags if tag[:1] == ["imeta"]]

    @property
    def channel(self) -> ChannelId | None:
        return cast("ChannelId | None", self.value("h"))


# msgspec writes the same bytes as the relay's serde_json, which ids depend on.
encode_json = msgspec.json.Encoder().encode
_decoder = msgspec.json.Decoder(Event)


def decode_event(data: bytes | msgspec.Raw) -> Event:
    """Raises ValueError if this is not the JSON of an event."""
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError("not a well-formed event") from error


def is_authentic(event: Event) -> bool:
    """Whether the id is the event's own hash, and the signature its author's."""
    digest = _digest(event.pubkey, event.created_at, event.kind, event.tags, event.content)
    return digest.hex() == event.id and is_signed_by(event.pubkey, digest, event.sig)


def sign_event(keys: Keys, kind: int, content: str, tags: Sequence[Tag] = (), *, created_at: float) -> Event:
    # Agents' JSON can hold lone surrogates, which UTF-8 cannot carry.
    content = encodable(content)
    tag_lists = [list(tag) for tag in tags]
    second = int(created_at)
    digest = _digest(keys.pubkey, second, kind, tag_lists, content)
    return Event(EventId(digest.hex()), keys.pubkey, second, kind, tag_lists, content, keys.sign(digest))


def newest(events: Sequence[Event]) -> Event | None:
    """The winner among versions of a replaceable event: the latest, then the lowest id."""
    return min(events, key=lambda event: (-event.created_at, event.id), default=None)


def _digest(pubkey: str, created_at: int, kind: int, tags: list[list[str]], content: str) -> bytes:
    return hashlib.sha256(encode_json((0, pubkey, created_at, kind, tags, content))).digest()
