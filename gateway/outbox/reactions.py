"""Keeping 👀 and 💬 on the relay in step with the inbox."""

import asyncio
import secrets
from collections import Counter

import structlog

from gateway.model.backoff import doubling
from gateway.model.changes import InboxChanged
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import EventId
from gateway.nostr.markers import NOTICE_TAG, POST_TAG
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import RateLimited, Refused, RelayError
from gateway.store import reactions
from gateway.store.database import AgentStore
from gateway.store.reactions import Reaction

log = structlog.get_logger()

DEBOUNCE_SECONDS = 0.25
RETRY_SECONDS = 1.0
MAX_FAILURES = 8
# Requests wait for their share, so a longer plan would be out of date before its end.
_STEPS = 4


class Reactions:
    """No event is sent twice: the relay takes a removed reaction back, hides it, and blocks its emoji.

    So one whose fate is unknown, after a crash or a failed request, is removed and then made anew.
    """

    def __init__(self, relay: Relay, store: AgentStore) -> None:
        self._relay = relay
        self._store = store
        self._settled: set[Reaction] = set()
        """Those that the relay took, or that are not worth another try."""
        self._refused: set[Reaction] = set()
        self._failures: Counter[Reaction] = Counter()
        self._is_leaving = False
        self._busy = asyncio.Lock()

    async def run(self) -> None:
        wake, failures = self._store.signal(InboxChanged), 0
        while True:
            await asyncio.sleep(DEBOUNCE_SECONDS)
            wake.clear()
            try:
                has_more = await self.reconcile()
            except RelayError as error:
                failures += 1
                backoff = doubling(failures, first=RETRY_SECONDS, limit=30)
                seconds = min(error.retry_after, 600) if isinstance(error, RateLimited) else backoff
                log.debug("reactions_delayed", reason=str(error), retry_in=seconds)
                await asyncio.sleep(seconds)
                continue
            failures = 0
            if not has_more:
                await wake.wait()

    async def clear(self) -> None:
        """Remove them all, and add no more. What is left stays recorded for the next start."""
        self._is_leaving = True
        try:
            while await self.reconcile():
                pass
        except RelayError as error:
            log.debug("reactions_left", reason=str(error))

    async def reconcile(self) -> bool:
        """Take the next few steps, removals first. Says whether there may be more."""
        async with self._busy:
            await self._relay.wait_for(Lane.COSMETIC)
            recorded, outdated, missing = await self._store.run(reactions.compare)
            unwanted = [
                each for each in recorded if self._is_leaving or each in outdated or each not in self._settled
            ]
            steps = unwanted or ([] if self._is_leaving else missing)
            self._failures = Counter({each: self._failures[each] for each in (*recorded, *missing)})
            for reaction in sorted(steps, key=self._failures.__getitem__)[:_STEPS]:
                await self._attempt(reaction, recorded.get(reaction))
            return bool(unwanted) or len(steps) > _STEPS

    async def _attempt(self, reaction: Reaction, recorded_as: EventId | None) -> None:
        try:
            await (self._remove(reaction, recorded_as) if recorded_as else self._add(reaction))
        except RelayError as error:
            # An outage or a rate limit says nothing about this reaction, and must not use up its tries.
            if self._relay.is_connected and not isinstance(error, RateLimited):
                self._failures[reaction] += 1
            if not isinstance(error, Refused) and self._failures[reaction] < MAX_FAILURES:
                raise
            log.info("reaction_given_up", event_id=reaction.target, reason=str(error))
            if isinstance(error, Refused) and not recorded_as:
                self._refused.add(reaction)
        if recorded_as:
            self._refused.discard(reaction)
            await self._store.run(reactions.forget, reaction)
        else:
            self._settled.add(reaction)

    async def _add(self, reaction: Reaction) -> None:
        event = self._sign(kinds.REACTION, reaction.emoji, reaction, reaction.target)
        await self._store.run(reactions.record, reaction, event.id)
        await self._relay.publish(event, Lane.COSMETIC)

    async def _remove(self, reaction: Reaction, reaction_id: EventId) -> None:
        self._settled.discard(reaction)
        if reaction in self._refused:
            return
        try:
            await self._delete(reaction, reaction_id)
        except Refused as error:
            if "not found" not in str(error):
                raise
            # Either it never arrived, or the relay kept an earlier one and called ours a duplicate.
            me = self._relay.identity.pubkey
            ours = {"kinds": [kinds.REACTION], "authors": [me], "#e": [reaction.target]}
            for event in await self._relay.query([ours], Lane.COSMETIC):
                is_ours = event.kind == kinds.REACTION and event.pubkey == me
                if is_ours and event.content == reaction.emoji and event.has_tag("e", reaction.target):
                    await self._delete(reaction, event.id)

    async def _delete(self, reaction: Reaction, reaction_id: EventId) -> None:
        await self._relay.publish(self._sign(kinds.DELETION, "", reaction, reaction_id), Lane.COSMETIC)

    def _sign(self, kind: int, content: str, reaction: Reaction, about: EventId) -> Event:
        # Without the random tag, one made again within a second would have the id of the removed one.
        tags = [["h", reaction.channel], ["e", about], [POST_TAG, secrets.token_hex(8)], NOTICE_TAG]
        return self._relay.identity.sign(kind, content, tags)
