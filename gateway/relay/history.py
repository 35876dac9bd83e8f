"""Reading everything that the relay has stored for some filters."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence

import structlog

from gateway.nostr.event import Event, Filter
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import Disconnected, RateLimited, RelayError, TooLarge

log = structlog.get_logger()

# A query may name this many channels, counted over all its filters.
CHANNELS_PER_QUERY = 128
_PAGE = 1000
# Plain relays often cap a page lower than Buzz does, without saying so.
_PLAIN_PAGE = 100
_FILTERS_PER_REQ = 10
_MAX_GATHERED_EVENTS = 20_000
_MAX_GATHERED_CHARACTERS = 32 * 2**20
# When every query fails, halving each group to the end would take two requests for every channel.
_MAX_HALVINGS = 12


async def read_history(
    relay: Relay, filters: Sequence[Filter], *, first_author: Pubkey | None
) -> AsyncIterator[list[Event]]:
    """Yield the matching events in lists, each oldest first. They are unverified, and can repeat.

    When there is more than a page, `first_author`'s come before anybody else's, so a flood cannot delay them.
    """
    limit = page_size(relay)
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
            async for events in read_pages(relay, each):
                gathered += events
                characters += sum(len(event.content) for event in events)
                if len(gathered) > _MAX_GATHERED_EVENTS or characters > _MAX_GATHERED_CHARACTERS:
                    yield _oldest_first(gathered)
                    gathered, characters = [], 0
        yield _oldest_first(gathered)


def page_size(relay: Relay) -> int:
    return min(_PAGE if relay.is_buzz else _PLAIN_PAGE, relay.max_page or _PAGE)


async def read_pages(relay: Relay, query: Filter, *, strong: bool = False) -> AsyncIterator[list[Event]]:
    """Every page for one filter, newest first and unverified."""
    limit = page_size(relay)
    position: Filter = {}
    while True:
        try:
            page = await relay.fetch([{**query, **position, "limit": limit}], Lane.CATCH_UP, strong=strong)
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


def in_groups(channels: Sequence[ChannelId], size: int) -> list[Sequence[ChannelId]]:
    return [channels[start : start + size] for start in range(0, len(channels), size)]


async def read_groups(
    groups: Iterable[Sequence[ChannelId]], read: Callable[[Sequence[ChannelId]], Awaitable[None]]
) -> dict[ChannelId, str]:
    """Call `read` on each group, and on the halves of one that fails, so that no channel holds up another.

    Returns the relay's error for each channel that could not be read.
    """
    waiting, halvings = deque(groups), 0
    failures: dict[ChannelId, str] = {}
    while waiting:
        group = waiting.popleft()
        try:
            await read(group)
        except (Disconnected, RateLimited):
            raise
        except RelayError as error:
            if len(group) > 1 and halvings < _MAX_HALVINGS:
                halvings += 1
                waiting += (group[: len(group) // 2], group[len(group) // 2 :])
            else:
                failures |= dict.fromkeys(group, str(error))
    return failures


def _oldest_first(events: list[Event]) -> list[Event]:
    return sorted(events, key=lambda event: event.created_at)
