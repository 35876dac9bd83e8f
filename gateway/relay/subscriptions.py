"""The live subscriptions on one socket."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import structlog

from gateway.model.text import one_line
from gateway.nostr.event import Filter
from gateway.relay.connection import Connection
from gateway.relay.errors import Disconnected, RateLimited, RelayError

log = structlog.get_logger()

_AT_ONCE = 20
_RATE_LIMIT_TRIES = 3


class _Live(NamedTuple):
    id: str
    filters: list[Filter]


class Subscriptions:
    """The caller names each subscription: by its channel's id, or by a word if it is global."""

    def __init__(self) -> None:
        self._live: dict[str, _Live] = {}
        self.caught_up: set[str] = set()
        """Subscriptions whose history was read after they opened, so every later event should be pushed."""
        self.refused: dict[str, str] = {}
        """The relay's reason for each subscription that it would not open."""

    def is_live(self, name: str, filters: list[Filter]) -> bool:
        return name in self._live and self._live[name].filters == filters

    def note_caught_up(self, names: Iterable[str]) -> None:
        self.caught_up.update(name for name in names if name in self._live)

    def ended(self, subscription: str, reason: str) -> bool:
        """Take note of a CLOSED. Says whether it ended a subscription that is still wanted."""
        for name, live in self._live.items():
            if live.id == subscription:
                log.warning("subscription_closed", subscription=name, reason=one_line(reason, 200))
                del self._live[name]
                return True
        return False

    async def close_all_but(self, connection: Connection, wanted: Mapping[str, list[Filter]]) -> None:
        self.refused = {name: reason for name, reason in self.refused.items() if name in wanted}
        for name in self._live.keys() - wanted.keys():
            self.caught_up.discard(name)
            if live := self._live.pop(name, None):
                await connection.unsubscribe(live.id)

    async def open(self, connection: Connection, wanted: Mapping[str, list[Filter]]) -> None:
        """Open these, in place of any of the same name. A refusal affects no other."""
        names = list(wanted)
        for start in range(0, len(names), _AT_ONCE):
            opening = [self._open(connection, name, wanted[name]) for name in names[start : start + _AT_ONCE]]
            for result in await asyncio.gather(*opening, return_exceptions=True):
                if result is not None:
                    raise result

    async def _open(self, connection: Connection, name: str, filters: list[Filter]) -> None:
        for tries_left in reversed(range(_RATE_LIMIT_TRIES)):
            try:
                # History comes from catching up, which can page and can tell a failure from nothing.
                subscription = await connection.subscribe([{**each, "limit": 0} for each in filters])
                break
            except Disconnected:
                raise
            except RelayError as error:
                if not (isinstance(error, RateLimited) and tries_left):
                    if self.refused.get(name) != str(error):
                        log.warning("subscription_refused", subscription=name, reason=str(error))
                    self.refused[name] = str(error)
                    return
                await asyncio.sleep(error.retry_after)
        replaced = self._live.get(name)
        self._live[name] = _Live(subscription, filters)
        self.caught_up.discard(name)
        self.refused.pop(name, None)
        if replaced:
            await connection.unsubscribe(replaced.id)
