"""Encrypted events between an agent and its owner."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property

from gateway.nostr import nip44
from gateway.nostr.event import Event, Tag
from gateway.nostr.identity import Identity
from gateway.nostr.ids import Pubkey


def to_json(value: object) -> bytes:
    """Raises ValueError for NaN. A lone surrogate, which an agent's JSON can hold, becomes `?`."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode(errors="replace")


def rfc3339(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class OwnerLine:
    def __init__(self, identity: Identity, owner: Pubkey) -> None:
        self.identity = identity
        self.owner = owner

    def seal(self, kind: int, plain: bytes, tags: Sequence[Tag] = (), *, at: float | None = None) -> Event:
        address = [["p", self.owner], ["agent", self.identity.pubkey]]
        return self.identity.sign(kind, nip44.encrypt(self._key, plain.decode()), [*address, *tags], at=at)

    def open(self, event: Event) -> object:
        """Raises ValueError unless the content is JSON, encrypted between the two."""
        try:
            return json.loads(nip44.decrypt(self._key, event.content))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    @cached_property
    def _key(self) -> bytes:
        return nip44.conversation_key(self.identity.keys, self.owner)
