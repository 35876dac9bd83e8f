"""The gate's source of profiles."""

from collections.abc import Sequence

import structlog

from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import Pubkey
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import RelayError

log = structlog.get_logger()


class RelayProfiles:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    async def wait_for_turn(self) -> None:
        await self._relay.wait_for(Lane.LOOKUP)

    async def fetch(self, authors: Sequence[Pubkey], *, timeout: float) -> list[Event] | None:
        wanted = {"kinds": [kinds.PROFILE], "authors": list(authors), "limit": len(authors)}
        try:
            return await self._relay.query([wanted], Lane.LOOKUP, timeout=timeout, strong=True)
        except RelayError as error:
            # Anything else will not pass by itself, so somebody should look.
            will_pass = error.status in (None, 408, 429, 500, 502, 503, 504)
            (log.info if will_pass else log.warning)(
                "sibling_lookup_failed", authors=len(authors), error=str(error)
            )
            return None
