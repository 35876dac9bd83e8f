"""The names that people and agents go by."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from cachetools import LRUCache

from gateway.model.text import one_line
from gateway.nostr import kinds
from gateway.nostr.attestation import attested_owner
from gateway.nostr.event import Event
from gateway.nostr.ids import Pubkey
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import RelayError

_CAPACITY = 1000
_FRESH_SECONDS = 600
_RETRY_SECONDS = 30
_REFRESH_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Profile:
    name: str | None = None
    """One clean line, chosen by its owner: anybody can take any name."""
    owner: Pubkey | None = None
    """Whose agent this is, if it is an attested one."""


class Profiles:
    """For showing and mentioning only. The gate has its own lookups."""

    def __init__(self, relay: Relay, clock: Callable[[], float] = time.monotonic) -> None:
        self._relay = relay
        self._clock = clock
        self._known: LRUCache[Pubkey, Profile] = LRUCache(_CAPACITY)
        self._ask_again_at: LRUCache[Pubkey, float] = LRUCache(_CAPACITY)
        self._refresh: asyncio.Task[None] | None = None

    def get(self, pubkey: Pubkey) -> Profile:
        return self._known.get(pubkey) or Profile()

    def unasked(self, pubkeys: Iterable[Pubkey]) -> list[Pubkey]:
        """The keys that were never looked up. Keys with a stale profile are refreshed in the background."""
        due = self._due(pubkeys)
        stale = [key for key in due if key in self._ask_again_at]
        if stale and (self._refresh is None or self._refresh.done()):
            self._refresh = asyncio.create_task(self.load(stale, timeout=_REFRESH_SECONDS), name="names")
        return [key for key in due if key not in self._ask_again_at]

    async def load(self, pubkeys: Iterable[Pubkey], *, timeout: float) -> None:
        """Fetch what is missing or stale. Never fails, and after a failure does not ask again for a while."""
        wanted = self._due(pubkeys)[:_CAPACITY]
        if not wanted:
            return
        events: list[Event] = []
        with contextlib.suppress(RelayError, TimeoutError):
            async with asyncio.timeout(timeout):
                events = await self._relay.query(
                    [{"kinds": [kinds.PROFILE], "authors": wanted}], Lane.CONTEXT
                )
        now = self._clock()
        self._ask_again_at.update(dict.fromkeys(wanted, now + _RETRY_SECONDS))
        for event in sorted(events, key=lambda event: event.created_at):
            if event.kind == kinds.PROFILE and event.pubkey in wanted:
                self._known[event.pubkey] = Profile(name_in(event), attested_owner(event))
                self._ask_again_at[event.pubkey] = now + _FRESH_SECONDS

    async def close(self) -> None:
        """End a background refresh. Call it before the relay's HTTP session closes."""
        if self._refresh is not None:
            self._refresh.cancel()
            await asyncio.wait([self._refresh])

    def _due(self, pubkeys: Iterable[Pubkey]) -> list[Pubkey]:
        now = self._clock()
        return [key for key in dict.fromkeys(pubkeys) if self._ask_again_at.get(key, now) <= now]


def profile_fields(event: Event) -> dict[str, Any]:
    try:
        return msgspec.json.decode(event.content, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def name_in(event: Event) -> str | None:
    fields = profile_fields(event)
    for key in ("display_name", "name", "nip05"):
        if isinstance(value := fields.get(key), str) and (name := one_line(value, 64)):
            return name
    return None
