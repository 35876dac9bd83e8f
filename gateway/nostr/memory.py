"""NIP-AE core memory: one encrypted text that an agent keeps, and that its owner can read."""

import hmac
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gateway.model.text import encodable
from gateway.nostr import kinds, nip44
from gateway.nostr.event import Event, Filter
from gateway.nostr.identity import Identity
from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import Keys

_SLUG = "core"


@dataclass(frozen=True, slots=True)
class Memory:
    text: str
    created_at: int


def memory_filter(keys: Keys, owner: Pubkey) -> Filter:
    """Raises ValueError if `owner` is not a valid key."""
    address = _address(nip44.conversation_key(keys, owner))
    # A relay may still serve older versions, and the newest may be invalid.
    return {"kinds": [kinds.MEMORY], "authors": [keys.pubkey], "#p": [owner], "#d": [address], "limit": 16}


def newest_memory(keys: Keys, owner: Pubkey, events: Iterable[Event]) -> Memory | None:
    """The newest valid record among these verified events."""
    key = nip44.conversation_key(keys, owner)
    envelope = (kinds.MEMORY, keys.pubkey, [_address(key)], [owner])
    for event in sorted(events, key=lambda event: (-event.created_at, event.id)):
        if (event.kind, event.pubkey, event.values("d"), event.values("p")) != envelope:
            continue
        if (text := _profile(key, event.content)) is not None:
            return Memory(text, event.created_at)
    return None


def memory_event(identity: Identity, owner: Pubkey, text: str, previous: Memory | None) -> Event:
    """The event that replaces `previous`. Raises ValueError if the text is too long."""
    key = nip44.conversation_key(identity.keys, owner)
    body = json.dumps({"slug": _SLUG, "profile": text}, ensure_ascii=False, separators=(",", ":"))
    if (excess := len(body.encode(errors="replace")) - nip44.MAX_PLAINTEXT_BYTES) > 0:
        raise ValueError(f"the memory is {excess} bytes too long; it holds about 65,000")
    # Of two versions from one second the lower id wins, which could be the older.
    at = max(time.time(), previous.created_at + 1 if previous else 0)
    return identity.sign(kinds.MEMORY, nip44.encrypt(key, body), [["d", _address(key)], ["p", owner]], at=at)


def _address(key: bytes) -> str:
    return hmac.digest(key, b"agent-memory/v1/d-tag\0" + _SLUG.encode(), "sha256").hex()


def _profile(key: bytes, content: str) -> str | None:
    try:
        body = json.loads(nip44.decrypt(key, content), object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError):
        return None
    profile = body.get("profile") if isinstance(body, dict) and body.get("slug") == _SLUG else None
    # JSON can spell a lone surrogate, which could not be sent on as UTF-8.
    return encodable(profile) if isinstance(profile, str) else None


def _without_duplicates(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    if len(found) != len(members):
        raise ValueError("a member is repeated")
    return found
