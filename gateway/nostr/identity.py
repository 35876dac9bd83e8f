"""An agent's signing key, together with its owner's attestation."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.model.screen import SCREEN
from gateway.nostr.event import Event, Tag, sign_event
from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import Keys


@dataclass(frozen=True, slots=True)
class Identity:
    keys: Keys
    auth_tag: Tag | None = None

    @property
    def pubkey(self) -> Pubkey:
        return self.keys.pubkey

    @property
    def attestation(self) -> list[Tag]:
        """The owner's tag as a list to append to an event's tags, empty if there is none."""
        return [self.auth_tag] if self.auth_tag else []

    def sign(self, kind: int, content: str, tags: Sequence[Tag] = (), *, at: float | None = None) -> Event:
        """Whatever the agent publishes is signed here, and so passes the screen for secrets."""
        return sign_event(
            self.keys, kind, SCREEN.mask(content), tags, created_at=time.time() if at is None else at
        )

    def sign_command(self, kind: int, tags: Sequence[Tag], *, at: float | None = None) -> Event:
        """The relay accepts a repeated event and does nothing, so `d` makes each command a new event."""
        return self.sign(kind, "", [*tags, ["d", str(uuid.uuid4())]], at=at)
