"""Events that are signed before the clock starts, and the same for every program."""

import itertools
import time
import uuid
from collections.abc import Sequence

from gateway.nostr import kinds
from gateway.nostr.event import Event, Tag, encode_json, sign_event
from gateway.nostr.keys import Keys
from tests.support.people import AGENT, OWNER

EVENT_BYTES = 600
# A subscription hears nothing dated before it began, and these events have to serve in every round.
_AHEAD_SECONDS = 600
_serial = itertools.count()


def channel_ids(count: int) -> list[str]:
    return [str(uuid.UUID(int=number + 1, version=4)) for number in range(count)]


def mention(
    channel: str,
    author: Keys = OWNER,
    *,
    to: Keys = AGENT,
    at: float | None = None,
    tags: Sequence[Tag] = (),
    text: str = "",
) -> Event:
    """Its JSON is padded to EVENT_BYTES."""
    second = int(time.time() + _AHEAD_SECONDS if at is None else at)
    all_tags = [["h", channel], ["p", to.pubkey], *map(list, tags)]
    text = f"{text}{next(_serial)} "
    bare = {"id": "0" * 64, "pubkey": author.pubkey, "created_at": second, "kind": kinds.MESSAGE}
    room = EVENT_BYTES - len(encode_json(bare | {"tags": all_tags, "content": text, "sig": "0" * 128}))
    padding = ("lorem ipsum " * 50)[: max(room, 0)]
    return sign_event(author, kinds.MESSAGE, text + padding, all_tags, created_at=second)


def mentions(count: int, channels: Sequence[str]) -> list[Event]:
    return [mention(channels[number % len(channels)]) for number in range(count)]


def from_strangers(count: int, channel: str, *, at: float | None = None) -> list[Event]:
    return [mention(channel, Keys.generate(), at=at) for _ in range(count)]


def reply_tags(root: Event) -> list[Tag]:
    return [["e", root.id, "", "reply"]]


def is_profile_lookup(query: dict[str, Sequence[object]]) -> bool:
    return kinds.PROFILE in query.get("kinds", ())
