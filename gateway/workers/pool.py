"""An agent's workers: which one takes a conversation, and starting and stopping them between turns."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from gateway.model.backoff import pause
from gateway.model.outcome import WorkerError
from gateway.workers.capacity import WorkerCap
from gateway.workers.session_limit import SessionRoom
from gateway.workers.slot import Equipment, LiveSession, Slot

# Long enough for the agent's own next turn to be claimed, if it has one.
_GIVE_WAY_SECONDS = 0.25

Chore = Callable[[], Awaitable[None]]


class Pool:
    def __init__(self, equipment: Equipment, cap: WorkerCap) -> None:
        self._equipment = equipment
        self._settings = settings = equipment.agent.settings
        self._cap = cap
        self._changed = asyncio.Event()
        self._claiming = False
        # Each running turn has a session, so more workers than sessions could not be used.
        count = min(settings.agents, settings.max_sessions)
        self.slots = [Slot(index, equipment, self._changed.set) for index in range(count)]
        self.room = SessionRoom(self.slots, settings.max_sessions, self._slot_came_free)

    @property
    def worker_count(self) -> int:
        return sum(slot.is_running for slot in self.slots)

    @property
    def session_count(self) -> int:
        return self.room.count

    @property
    def problem(self) -> str | None:
        failure = next((slot.start_failure for slot in self.slots if slot.start_failure), None)
        return f"no worker can start: {failure.detail}" if failure and not self.worker_count else None

    @property
    def tied(self) -> list[str]:
        """Conversations whose session is on a worker that is doing something else."""
        return [
            name
            for slot in self.slots
            if not slot.is_free
            for name, live in slot.sessions.items()
            if name != slot.serving and not live.retired
        ]

    def session_of(self, conversation: str) -> LiveSession | None:
        return next(
            (slot.sessions[conversation] for slot in self.slots if conversation in slot.sessions), None
        )

    @contextlib.contextmanager
    def reserving(self) -> Iterator[bool]:
        """Says whether a slot is ready for a turn. While this is open, it stays so."""
        free = [slot for slot in self.slots if slot.is_free]
        if free and not any(slot.has_place for slot in free):
            free[0].has_place = self._cap.take(self)
        self._claiming = True
        try:
            yield any(slot.has_place for slot in free)
        finally:
            self._claiming = False
            self._changed.set()

    def take(self, conversation: str) -> Slot:
        """The slot that holds the conversation's session, else a running one with the fewest."""
        ready = [slot for slot in self.slots if slot.serving is None and slot.has_place]
        slot = min(
            ready,
            key=lambda slot: (
                not slot.is_free,
                conversation not in slot.sessions,
                not slot.is_running,
                slot.session_count,
            ),
        )
        slot.serving = conversation
        return slot

    async def release(self, slot: Slot) -> None:
        """Call with the slot's lock held."""
        await self.room.after_turn(slot)
        if self._cap.should_give_way(self, idle=False):
            await self._give_way(slot)
        slot.serving, slot.idle_since = None, time.monotonic()
        self._slot_came_free()

    def doubt_login(self) -> None:
        """Agents read their credentials once, and a person takes a while to log in again.

        So each worker is replaced just before its next turn: one that was started now would miss the new login.
        """
        for slot in self.slots:
            slot.has_stale_login = True

    def want_place(self, wanted: bool) -> None:
        if wanted:
            self._cap.wait(self, self._equipment.agent.wake_turns)
        else:
            self._cap.stop_waiting(self)

    def retire(self, conversation: str) -> None:
        if live := self.session_of(conversation):
            live.retired = True
            self._changed.set()

    async def run(self) -> None:
        self._cap.holders.add(self._changed)
        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    wake_at = math.inf
                    for slot in self.slots:
                        if slot.is_free and not self._claiming:
                            due, chore = self._next_chore(slot)
                            if chore and due <= time.monotonic():
                                await slot.lock.acquire()
                                group.create_task(self._do(slot, chore), name="worker upkeep")
                            else:
                                wake_at = min(wake_at, due)
                    await pause(self._changed, None if wake_at == math.inf else wake_at - time.monotonic())
        finally:
            self._cap.holders.discard(self._changed)

    async def close(self) -> None:
        self._cap.stop_waiting(self)
        await asyncio.gather(*(self._vacate(slot) for slot in self.slots))

    def _next_chore(self, slot: Slot) -> tuple[float, Chore | None]:
        settings = self._settings
        if not slot.is_running:
            if settings.lazy_pool and slot.has_place and not slot.worker and not slot.tools:
                self._leave_place(slot)
            elif slot.worker or (settings.lazy_pool and slot.has_place):
                return 0, partial(self._vacate, slot)
            # A lazy pool also tries again after a failure, or readiness would report it until the next message.
            if not settings.lazy_pool or slot.start_failure:
                return slot.start_at + settings.lazy_pool * 60, partial(self._start, slot)
            return math.inf, None

        chores: list[tuple[float, Chore | None]] = [(math.inf, None)]
        if self._cap.should_give_way(self, idle=True):
            chores.append((slot.idle_since + _GIVE_WAY_SECONDS, partial(self._give_way, slot)))
        if settings.lazy_pool and settings.idle_pool_sleep:
            chores.append((slot.idle_since + settings.idle_pool_sleep, partial(self._vacate, slot)))
        can_close = slot.worker is not None and slot.worker.info.can_close
        for name, live in slot.sessions.items():
            if live.retired or (can_close and settings.session_idle):
                due = 0 if live.retired else live.used_at + settings.session_idle
                chores.append((due, partial(slot.close_session, name)))
        return min(chores, key=lambda chore: chore[0])

    async def _do(self, slot: Slot, chore: Chore) -> None:
        try:
            await chore()
        finally:
            slot.lock.release()
            self._slot_came_free()

    def _slot_came_free(self) -> None:
        self._changed.set()
        self.room.look_again()
        self._equipment.agent.wake_turns.set()

    async def _start(self, slot: Slot) -> None:
        slot.has_place = slot.has_place or self._cap.take(self)
        if not slot.has_place:
            slot.start_at = time.monotonic()
            return
        with contextlib.suppress(WorkerError):
            await slot.start()

    async def _give_way(self, slot: Slot) -> None:
        # Another idle worker may have given way since this one was chosen.
        if self._cap.should_give_way(self, idle=True):
            self._cap.leaving += 1
            try:
                await self._vacate(slot)
            finally:
                self._cap.leaving -= 1

    async def _vacate(self, slot: Slot) -> None:
        was_running = slot.is_running
        await slot.stop()
        self._leave_place(slot)
        if was_running and not self.worker_count:
            self._equipment.activity.lifecycle("listening")

    def _leave_place(self, slot: Slot) -> None:
        if slot.has_place:
            slot.has_place = False
            self._cap.release(self)
