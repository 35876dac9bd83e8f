"""Finding the messages that the relay already has an answer to, which a restored store does not know of."""

import asyncio
import math
from collections.abc import Iterable

import structlog

from gateway.model.reasons import Done
from gateway.model.states import UNFINISHED, State
from gateway.nostr import kinds
from gateway.nostr.ids import ChannelId
from gateway.nostr.markers import answered_by
from gateway.relay.client import Relay, authentic
from gateway.relay.errors import RelayError
from gateway.relay.feed import OVERLAP_SECONDS
from gateway.relay.history import CHANNELS_PER_QUERY, in_groups, read_pages
from gateway.store import backlog
from gateway.store.database import AgentStore
from gateway.store.transitions import move

log = structlog.get_logger()

LOOKUP_SECONDS = 5.0


class Answered:
    """One look at the agent's own posts. If it fails, the messages run: a second answer is better than none."""

    def __init__(self, relay: Relay) -> None:
        self.ids: set[str] = set()
        self._relay = relay
        self._read_since: dict[ChannelId, int] = {}
        self._has_failed = False

    async def look_up(self, messages: Iterable[tuple[ChannelId, int]]) -> None:
        """Add to `ids` what has been answered since these messages, each given by its channel and date."""
        unread = [(channel, at) for channel, at in messages if at < self._read_since.get(channel, math.inf)]
        if self._has_failed or not unread:
            return
        channels, since = sorted({channel for channel, _ in unread}), min(at for _, at in unread)
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                for group in in_groups(channels, CHANNELS_PER_QUERY):
                    await self._read(list(group), since)
        except (RelayError, TimeoutError) as error:
            self._has_failed = True
            _log_failure(error)
        self._read_since |= dict.fromkeys(channels, since)

    async def _read(self, channels: list[ChannelId], since: int) -> None:
        me = self._relay.identity.pubkey
        # A message may be dated later than its answer, by a clock that is ahead.
        earliest = max(since - OVERLAP_SECONDS, 0)
        query = {"kinds": list(kinds.CHAT), "authors": [me], "#h": channels, "since": earliest}
        async for page in read_pages(self._relay, query, strong=True):
            for answer in await authentic(each for each in page if each.pubkey == me and answered_by(each)):
                self.ids.update(answered_by(answer))


async def finish_answered(relay: Relay, store: AgentStore) -> None:
    """Close the unfinished messages that have an answer. Call it at the start, before anything acts on them."""
    if not (unfinished := await store.run(backlog.unfinished)):
        return
    answered = Answered(relay)
    try:
        # The feed has not started yet, and a plain relay answers queries only on a socket.
        async with asyncio.timeout(LOOKUP_SECONDS), relay.connect(_ignore, lambda name, reason: None):
            await answered.look_up((row.channel, row.created_at) for row in unfinished)
    except (RelayError, TimeoutError) as error:
        _log_failure(error)
    if seqs := [row.seq for row in unfinished if row.event_id in answered.ids]:
        log.warning("already_answered", messages=len(seqs))
        await store.run(
            move, seqs, sources=UNFINISHED, to=State.DONE, reason=Done.ALREADY_ANSWERED, turn=None
        )


async def _ignore(*_: object) -> None:
    pass


def _log_failure(error: Exception) -> None:
    log.warning("answer_lookup_failed", reason=str(error) or "no answer in time", effect="the messages run")
