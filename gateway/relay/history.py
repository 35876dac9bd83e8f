"""Reading everything that the relay has stored for some filters."""

from collections.abc import AsyncIterator, Sequence

import structlog

from gateway.nostr.event import Event, Filter
from gateway.nostr.ids import Pubkey
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import TooLarge

log = structlog.get_logger()

_PAGE = 1000
# Plain relays often cap a page lower than Buzz does, without saying so.
_PLAIN_PAGE = 100
_FILTERS_PER_REQ = 10
_MAX_GATHERED_EVENTS = 20_000
_MAX_GATHERED_CHARACTERS = 32 * 2**20


async def read_history(
    relay: Relay, filters: Sequence[Filter], *, first_author: Pubkey | None
) -> AsyncIterator[list[Event]]:
    """Yield the matching events in lists, each oldest first. They are unverified, and can repeat.

    When there is more than a page, `first_author`'s come before anybody else's, so a flood cannot delay them.
    """
    limit = min(_PAGE if relay.is_buzz else _PLAIN_PAGE, relay.max_page or _PAGE)
    if relay.is_buzz or len(filters) <= _FILTERS_PER_REQ:
        try:
            page = await relay.fetch([{**each, "limit": limit} for each in filters], Lane.CATCH_UP)
            if page.size < limit:
                yield _oldest_first(page.events)
                return
        except TooLarge:
            pass
    first = [
        {**each, "authors": [first_author]} for each in filters if first_author and "authors" not in each
    ]
    for group in (first, filters):
        # Pages come newest first. Gathering them keeps a conversation, and its edits, in order.
        gathered: list[Event] = []
        characters = 0
        for each in group:
            async for events in _pages(relay, each, limit):
                gathered += events
                characters += sum(len(event.content) for event in events)
                if len(gathered) > _MAX_GATHERED_EVENTS or characters > _MAX_GATHERED_CHARACTERS:
                    yield _oldest_first(gathered)
                    gathered, characters = [], 0
        yield _oldest_first(gathered)


async def _pages(relay: Relay, query: Filter, limit: int) -> AsyncIterator[list[Event]]:
    position: Filter = {}
    while True:
        try:
            page = await relay.fetch([{**query, **position, "limit": limit}], Lane.CATCH_UP)
        except TooLarge:
            if limit == 1:
                raise
            limit = max(limit // 8, 1)
            continue
        yield page.events
        if page.size < limit or not page.events:
            return
        # An old event that the relay added unasked must not move the position past those in between.
        last = sorted(page.events, key=lambda event: (-event.created_at, event.id))[:limit][-1]
        following: Filter = {"until": last.created_at}
        if relay.is_buzz:
            following["before_id"] = last.id
        if following == position or following["until"] > position.get("until", last.created_at):
            # Without `before_id`, a second that fills a page can only be stepped over.
            log.warning("history_skipped", second=position["until"], page=limit)
            following = {"until": position["until"] - 1}
            if following["until"] < query.get("since", 0):
                return
        position = following


def _oldest_first(events: list[Event]) -> list[Event]:
    return sorted(events, key=lambda event: event.created_at)
