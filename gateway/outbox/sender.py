"""The last stage: sending what is in the outbox until the relay has it.

Each thread has a queue and a task of its own, so a post that fails or hangs holds back only its own thread.
Waits are timed by the event loop and not by the stored times, so that a jump of the clock does not change them.
"""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import structlog

from gateway.model.backoff import doubling
from gateway.model.changes import PostAdded
from gateway.model.message import Part, Post
from gateway.model.text import several
from gateway.nostr import kinds
from gateway.nostr.ids import ChannelId
from gateway.nostr.threads import Thread, thread_of
from gateway.outbox.compose import signed_again
from gateway.relay.budget import Bucket, Lane
from gateway.relay.client import Relay
from gateway.relay.errors import RateLimited, Refused, RelayError
from gateway.store import conversations, outbox
from gateway.store.database import AgentStore
from gateway.store.schema import Delivery
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics

log = structlog.get_logger()

MAX_SERVER_ERRORS = 240
GIVE_UP_SECONDS = 3600.0
# A post that was sent this close to another's first or last failure may only mark an outage's start or end.
OUTAGE_MARGIN_SECONDS = 2.0
STUCK_AFTER_FAILURES = 3
_AT_ONCE, _AT_ONCE_IN_A_CHANNEL = 64, 16
# All stuck posts together get this burst and this many tries a minute, so they cannot use up the rate limit.
_STUCK_TRIES = (20, 60)
_WRONG_DATE = ("timestamp", "created_at", "too old", "creation date")
_LOST_PARENT = ("parent", "root tag", "thread depth")


@dataclass(slots=True)
class _Queue:
    """One thread's unsent parts, in order."""

    parts: deque[Part] = field(default_factory=deque)
    last_sent: Part | None = None
    error: RelayError | None = None
    """Of the first part's latest try."""

    @property
    def is_stuck(self) -> bool:
        return self.error is not None and self.parts[0].attempts >= STUCK_AFTER_FAILURES


class Sender:
    """An event is resent unchanged. It is signed again only when the relay is known not to have it."""

    def __init__(
        self,
        relay: Relay,
        store: AgentStore,
        metrics: AgentMetrics,
        *,
        follows_threads: Callable[[ChannelId | None], bool],
    ) -> None:
        self._relay = relay
        self._store = store
        self._metrics = metrics
        self._follows_threads = follows_threads
        self._replayed = store.signal()
        self._group: asyncio.TaskGroup | None = None
        store.listen(PostAdded, lambda added: self._queue(added.parts))
        self._progress = asyncio.Condition()
        self._queues: dict[str, _Queue] = {}
        self._queued: set[int] = set()
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._channel_slots = defaultdict[str | None, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_AT_ONCE_IN_A_CHANNEL)
        )
        self._stuck_tries = Bucket(*_STUCK_TRIES)
        self._next_stuck_try = asyncio.Lock()

    @property
    def stuck_posts(self) -> int:
        return sum(queue.is_stuck for queue in self._queues.values())

    @property
    def warnings(self) -> list[str]:
        stuck = [queue for queue in self._queues.values() if queue.is_stuck]
        channels = list(dict.fromkeys(queue.parts[0].event.channel or "none" for queue in stuck))
        named = ", ".join(channels[:5]) + (", and others" if channels[5:] else "")
        text = f"the outbox is stuck on {several(len(stuck), 'post')} (channel {named})"
        return [f"{text}: {stuck[0].error}"] if stuck else []

    async def send(
        self, post: Post, turn: str | None, *, timeout: float
    ) -> tuple[Delivery, list[str], str | None]:
        """Add a post to the outbox and wait a while for it. If it is still pending then, it goes out later."""
        await self._store.run(enqueue, post, turn, follow=self._follows_threads(post.parts[0].channel))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._progress:
                while (await self._store.run(outbox.delivery, post.id))[0] is Delivery.PENDING:
                    await self._progress.wait()
        return await self._store.run(outbox.delivery, post.id)

    async def flush(self) -> None:
        """Returns when nothing more can be sent at present."""
        async with self._progress:
            while await self._new_parts() or any(queue.error is None for queue in self._queues.values()):
                await self._progress.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            try:
                while True:
                    self._replayed.clear()
                    parts = await self._new_parts()
                    self._group = group
                    self._queue(parts)
                    await self._announce_progress()
                    await self._replayed.wait()
            finally:
                self._group = None

    def _queue(self, parts: Sequence[Part]) -> None:
        """Until the outbox has first been read, a new part must not get ahead of the old ones. That read finds it."""
        for part in parts:
            if self._group and part.seq not in self._queued:
                if (thread := _thread_key(part)) not in self._queues:
                    self._queues[thread] = _Queue()
                    self._group.create_task(self._drain(thread), name="sender of a thread")
                self._queues[thread].parts.append(part)
                self._queued.add(part.seq)

    async def _new_parts(self) -> list[Part]:
        return await self._store.run(outbox.pending, frozenset(self._queued))

    async def _announce_progress(self) -> None:
        async with self._progress:
            self._progress.notify_all()

    async def _drain(self, thread: str) -> None:
        queue = self._queues[thread]
        while queue.parts:
            if was_stuck := queue.is_stuck:
                await self._wait_for_stuck_try()
            seconds = await self._deliver(queue, 0)
            if queue.error is None and was_stuck:
                self._stuck_tries = Bucket(*_STUCK_TRIES)  # After an outage, the rest go out at full speed.
            elif queue.error and _is_overdue(queue.parts[0], queue.error):
                await self._try_next_post(queue)
            if queue.parts:
                await self._announce_progress()
                await asyncio.sleep(seconds)
        del self._queues[thread]
        await self._announce_progress()

    async def _wait_for_stuck_try(self) -> None:
        async with self._next_stuck_try:
            await asyncio.sleep(self._stuck_tries.wait(now=time.monotonic()))
            self._stuck_tries.spend(now=time.monotonic())

    async def _try_next_post(self, queue: _Queue) -> None:
        """If only this thread is active, nothing else can show whether the relay takes other posts."""
        later = (index for index, part in enumerate(queue.parts) if part.post != queue.parts[0].post)
        if index := next(later, 0):
            error = queue.error
            await self._deliver(queue, index)
            queue.error = error

    async def _deliver(self, queue: _Queue, index: int) -> float:
        """Try one part once. Returns the seconds until it is worth trying again, or 0 if it has left the queue."""
        try:
            async with self._channel_slots[queue.parts[index].event.channel], self._slots:
                await self._publish(queue, index)
        except Refused as error:
            part = queue.parts[index]
            log.error("post_refused", event_id=part.event.id, purpose=part.purpose, reason=str(error))
            await self._store.run(outbox.refuse, part, str(error))
            self._remove(queue, [each for each in queue.parts if each.post == part.post])
            self._replayed.set()  # It may have been replayed already.
            return 0
        except RelayError as error:
            part = queue.parts[index] = replace(queue.parts[index], attempts=queue.parts[index].attempts + 1)
            backoff = doubling(part.attempts, first=0.5, limit=15)
            seconds = min(error.retry_after, 3600) if isinstance(error, RateLimited) else backoff
            log.warning("post_delayed", event_id=part.event.id, reason=str(error), retry_in=seconds)
            await self._store.run(outbox.postpone, part, seconds=seconds, error=str(error))
            queue.error = error
            return seconds
        part = queue.last_sent = queue.parts[index]
        await self._store.run(outbox.mark_sent, part)
        self._remove(queue, [part])
        self._metrics.posts.inc(part.purpose)
        log.info("posted", event_id=part.event.id, purpose=part.purpose, turn=part.turn)
        return 0

    def _remove(self, queue: _Queue, parts: list[Part]) -> None:
        queue.error = None
        for part in parts:
            queue.parts.remove(part)
            self._queued.remove(part.seq)

    async def _publish(self, queue: _Queue, index: int) -> None:
        """Leaves the part in the queue as the relay has it. Raises Refused only if it never will."""
        part, previous, redated = queue.parts[index], queue.last_sent, False
        if previous and previous.post == part.post and part.event.created_at <= previous.event.created_at:
            # The part before it was dated anew. This one has waited for that, so it has never been sent.
            part = queue.parts[index] = await self._sign_again(part, thread_of(part.event), previous)
        while True:
            try:
                return await self._relay.publish(part.event, Lane.REPLY)
            except Refused as error:
                # The relay looks for duplicates last, so it refuses even an event that it already holds.
                if await self._is_stored(part):
                    return None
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
                if not await self._is_hopeless(part, error):
                    raise
                if await self._is_stored(part):
                    return None
                raise Refused(f"{error}, after {part.attempts} tries") from None
            part = queue.parts[index] = await self._sign_again(part, thread, previous)

    async def _is_hopeless(self, part: Part, error: RelayError) -> bool:
        """Whether the fault lies with this post. An outage, however long, makes no dead letter."""
        if error.status == 500 and part.attempts >= MAX_SERVER_ERRORS:
            return True
        return _is_overdue(part, error) and await self._store.run(
            outbox.has_sent_between,
            part.added_at + OUTAGE_MARGIN_SECONDS,
            time.time() - OUTAGE_MARGIN_SECONDS,
        )

    async def _sign_again(self, part: Part, thread: Thread | None, previous: Part | None) -> Part:
        at = self._relay.now()
        if previous:
            # Clients order by whole seconds. A long backlog must not be dated far ahead for that.
            after = previous.event.created_at + 1
            at = max(at, after if previous.post == part.post else min(after, at + 60))
        part = replace(part, event=signed_again(self._relay.identity, part.event, thread, at=at))
        await self._store.run(outbox.replace, part, part.event, part.fallbacks)
        return part

    async def _is_stored(self, part: Part) -> bool:
        wanted = {"ids": [part.event.id], "kinds": [part.event.kind]}
        try:
            found = await self._relay.query([wanted], Lane.REPLY, strong=True)
        except Refused as error:
            raise RelayError(f"cannot tell whether the relay has it: {error}") from None
        return any(event.id == part.event.id for event in found)


def _is_overdue(part: Part, error: RelayError) -> bool:
    """The relay limits or times out a key, an owner or a channel, and never one post, which it will take later."""
    has_waited = time.time() - part.added_at >= GIVE_UP_SECONDS
    return has_waited and part.attempts >= STUCK_AFTER_FAILURES and not isinstance(error, RateLimited)


def _thread_key(part: Part) -> str:
    """Parts with one key go out in order: a thread's, a top-level post's, or the changes to one message."""
    thread = thread_of(part.event)
    return thread.root if thread else part.event.value("e") or part.event.value("d") or part.post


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
