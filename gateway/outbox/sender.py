"""The last stage: sending what is in the outbox until the relay has it."""

import asyncio
import contextlib
import time
from dataclasses import replace

import structlog

from gateway.model.backoff import doubling, pause
from gateway.model.changes import PostAdded
from gateway.model.message import Post
from gateway.nostr import kinds
from gateway.nostr.threads import Thread, thread_of
from gateway.outbox.compose import signed_again
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import RateLimited, Refused, RelayError
from gateway.store import conversations, outbox
from gateway.store.database import AgentStore
from gateway.store.outbox import Part
from gateway.store.schema import Delivery
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics

log = structlog.get_logger()

MAX_SERVER_ERRORS = 240
_WRONG_DATE = ("timestamp", "created_at", "too old", "creation date")
_LOST_PARENT = ("parent", "root tag", "thread depth")


class Sender:
    """An event is resent unchanged. It is signed again only when the relay is known not to have it."""

    def __init__(
        self, relay: Relay, store: AgentStore, metrics: AgentMetrics, *, follows_threads: bool
    ) -> None:
        self._relay = relay
        self._store = store
        self._metrics = metrics
        self._follows_threads = follows_threads
        self._added = store.signal(PostAdded)
        self._progress = asyncio.Condition()
        self._failures = 0
        self._last_sent: tuple[str, int] = ("", 0)

    async def send(
        self, post: Post, turn: str | None, *, timeout: float
    ) -> tuple[Delivery, list[str], str | None]:
        """Add a post to the outbox and wait a while for it. If it is still pending then, it goes out later."""
        await self._store.run(enqueue, post, turn, follow=self._follows_threads)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._progress:
                while (await self._store.run(outbox.delivery, post.id))[0] is Delivery.PENDING:
                    await self._progress.wait()
        return await self._store.run(outbox.delivery, post.id)

    async def flush(self) -> None:
        """Returns when nothing more can be sent at present."""
        async with self._progress:
            while not self._failures and (await self._store.run(outbox.due))[0]:
                await self._progress.wait()

    async def run(self) -> None:
        while True:
            self._added.clear()
            parts, next_due = await self._store.run(outbox.due)
            for part in parts:
                # After a failure, what else was read may have been postponed or refused with this part.
                if not await self._deliver(part):
                    break
            async with self._progress:
                self._progress.notify_all()
            if not parts:
                await pause(self._added, None if next_due is None else next_due - time.time())
            elif self._failures:
                await asyncio.sleep(doubling(self._failures, first=0.1, limit=2))

    async def _deliver(self, part: Part) -> bool:
        try:
            sent = await self._publish(part)
        except Refused as error:
            self._failures = 0
            log.error("post_refused", event_id=part.event.id, purpose=part.purpose, reason=str(error))
            await self._store.run(outbox.refuse, part, str(error))
            return False
        except RelayError as error:
            self._failures += 1
            backoff = doubling(part.attempts + 1, first=0.5, limit=15)
            seconds = min(error.retry_after, 3600) if isinstance(error, RateLimited) else backoff
            log.warning("post_delayed", event_id=part.event.id, reason=str(error), retry_in=seconds)
            await self._store.run(outbox.postpone, part, seconds=seconds, error=str(error))
            return False
        self._failures = 0
        self._last_sent = (part.post, sent.event.created_at)
        await self._store.run(outbox.mark_sent, part)
        self._metrics.posts.inc(part.purpose)
        log.info("posted", event_id=sent.event.id, purpose=part.purpose, turn=part.turn)
        return True

    async def _publish(self, part: Part) -> Part:
        """Returns the part as the relay has it. Raises Refused only if it never will."""
        redated = False
        if part.event.created_at < self._earliest_date(part):
            # The part before it was dated anew. This one has waited for that, so it has never been sent.
            part = await self._sign_again(part, thread_of(part.event))
        while True:
            try:
                await self._relay.publish(part.event, Lane.REPLY)
                return part
            except Refused as error:
                # The relay looks for duplicates last, so it refuses even an event that it already holds.
                if await self._is_stored(part):
                    return part
                reason, thread = str(error), thread_of(part.event)
                if any(words in reason for words in _WRONG_DATE):
                    if redated:
                        raise RelayError(f"{reason}; check this machine's clock") from None
                    redated = True
                elif thread and any(words in reason for words in _LOST_PARENT):
                    thread, part = _next_place(part, thread, too_deep="depth" in reason)
                else:
                    raise
            except RelayError as error:
                # The relay answers queries, yet has failed on this one event for about an hour.
                if error.status != 500 or part.attempts < MAX_SERVER_ERRORS:
                    raise
                if await self._is_stored(part):
                    return part
                raise Refused(f"{error}, after {part.attempts} tries") from None
            part = await self._sign_again(part, thread)

    async def _sign_again(self, part: Part, thread: Thread | None) -> Part:
        at = max(time.time(), self._earliest_date(part))
        part = replace(part, event=signed_again(self._relay.identity, part.event, thread, at=at))
        await self._store.run(outbox.replace, part, part.event, part.fallbacks)
        return part

    def _earliest_date(self, part: Part) -> int:
        """Clients order a post's parts by whole seconds."""
        post, previous = self._last_sent
        return previous + 1 if post == part.post else 0

    async def _is_stored(self, part: Part) -> bool:
        wanted = {"ids": [part.event.id], "kinds": [part.event.kind]}
        try:
            found = await self._relay.query([wanted], Lane.REPLY, strong=True)
        except Refused as error:
            raise RelayError(f"cannot tell whether the relay has it: {error}") from None
        return any(event.id == part.event.id for event in found)


def _next_place(part: Part, thread: Thread, *, too_deep: bool) -> tuple[Thread | None, Part]:
    if too_deep and thread.parent != thread.root:
        return Thread(thread.root, thread.root), part
    if part.fallbacks:
        return part.fallbacks[0], replace(part, fallbacks=part.fallbacks[1:])
    return None, part


def enqueue(tx: Tx, post: Post, turn: str | None, *, follow: bool) -> None:
    """Put the agent's own words in the outbox. With `follow`, replies in that thread then need no mention."""
    outbox.add(tx, post, turn)
    if follow and post.parts[0].kind in kinds.CHAT:
        thread = thread_of(post.parts[0])
        conversations.follow_thread(tx, thread.root if thread else post.parts[0].id)
