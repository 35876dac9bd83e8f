"""The names that people and agents go by."""

import asyncio
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from cachetools import LRUCache, TTLCache

from gateway.nostr import kinds
from gateway.nostr.attestation import attested_owner
from gateway.nostr.event import Event
from gateway.nostr.ids import Pubkey
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import RelayError
from gateway.text import one_line

_CAPACITY = 1000
_FRESH_SECONDS = 600
_RETRY_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Profile:
    name: str | None = None
    """One clean line, chosen by its owner: anybody can take any name."""
    owner: Pubkey | None = None
    """Whose agent this is, if it is an attested one."""


class Profiles:
    """For showing and mentioning only. The gate has its own lookups."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._known: LRUCache[Pubkey, Profile] = LRUCache(_CAPACITY)
        self._fresh: TTLCache[Pubkey, bool] = TTLCache(_CAPACITY, _FRESH_SECONDS)
        self._tried: TTLCache[Pubkey, bool] = TTLCache(_CAPACITY, _RETRY_SECONDS)

    def get(self, pubkey: Pubkey) -> Profile:
        return self._known.get(pubkey) or Profile()

    async def load(self, pubkeys: Iterable[Pubkey], *, timeout: float) -> None:
        """Fetch what is missing or stale. Never fails, and after a failure does not ask again for a while."""
        wanted = [key for key in dict.fromkeys(pubkeys) if key not in self._fresh and key not in self._tried]
        wanted = wanted[:_CAPACITY]
        if not wanted:
            return
        events: list[Event] = []
        with contextlib.suppress(RelayError, TimeoutError):
            async with asyncio.timeout(timeout):
                events = await self._relay.query(
                    [{"kinds": [kinds.PROFILE], "authors": wanted}], Lane.CONTEXT
                )
        self._tried.update(dict.fromkeys(wanted, True))
        for event in sorted(events, key=lambda event: event.created_at):
            if event.kind == kinds.PROFILE:
                self._known[event.pubkey] = Profile(_name(event), attested_owner(event))
                self._fresh[event.pubkey] = True


def profile_fields(event: Event) -> dict[str, Any]:
    try:
        return msgspec.json.decode(event.content, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def _name(event: Event) -> str | None:
    fields = profile_fields(event)
    for key in ("display_name", "name", "nip05"):
        if isinstance(value := fields.get(key), str) and (name := one_line(value, 64)):
            return name
    return None
