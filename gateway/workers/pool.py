"""An agent's workers: which one takes a conversation, and starting and stopping them between turns."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial

import structlog

from gateway.acp.options import offered
from gateway.acp.session import Session
from gateway.config.live import LiveSettings
from gateway.model.backoff import pause
from gateway.model.outcome import WorkerError
from gateway.model.plan import TurnPlan
from gateway.model.program import MAIN
from gateway.telemetry.metrics import AgentMetrics
from gateway.workers.capacity import WorkerCap
from gateway.workers.launching import Launcher
from gateway.workers.session_limit import SessionLimit
from gateway.workers.slot import LiveSession, Slot, Watcher

log = structlog.get_logger()

# Long enough for the agent's own next turn to be claimed, if it has one.
_GIVE_WAY_SECONDS = 0.25

Upkeep = Callable[[], Awaitable[None]]


class Pool:
    def __init__(
        self,
        settings: LiveSettings,
        cap: WorkerCap,
        launcher: Launcher,
        watcher: Watcher,
        metrics: AgentMetrics,
        *,
        max_workers: int,
    ) -> None:
        self.on_free = asyncio.Event()
        """Set when a slot or a permit may have come free."""
        self.on_session: Callable[[Slot, LiveSession], None] | None = None
        """Called with each session as it opens."""
        self.model: str | None = None
        self.session_warnings: list[str] = []
        """These two are of the session that was last opened, for `status`."""
        self.offered_models: list[str] | None = None
        """By the agent's own program. None until one of its sessions has opened."""
        self._settings = settings
        self._cap = cap
        self._max_workers = max_workers
        self._watcher = watcher
        self._changed = asyncio.Event()
        self._claiming = False
        self._new_slot = partial(
            Slot, pool=self, launcher=launcher, watcher=watcher, metrics=metrics, on_exit=self._changed.set
        )
        self.slots: list[Slot] = []
        """It only grows, so that a slot's index stays its place in it."""
        self.session_limit = SessionLimit(self.slots, lambda: settings.now.max_sessions, self.look_again)
        self.look_again()

    def follow_settings(self) -> None:
        """Call after a reload. Surplus workers, and those that would now be started otherwise, end once idle."""
        for slot in self.slots:
            if slot.start_failure:
                slot.start_at = 0  # The change may have been the remedy.
        self.look_again()

    @property
    def _size(self) -> int:
        # Each running turn has a session, so more workers than sessions could not be used.
        return min(self._settings.now.agents, self._settings.now.max_sessions)

    @property
    def _max_processes(self) -> int:
        """Each kind of launch has workers of its own, so there can be more of them than of running turns."""
        return max(self._size, min(self._max_workers, self._settings.now.max_sessions))

    @property
    def _in_service(self) -> list[Slot]:
        """The slots that take new turns: up to the pool's size for each kind. An empty one counts as the main kind."""
        current = [slot for slot in self.slots if not (slot.has_work and self._is_outdated(slot))]
        chosen, of_kind, size = list[Slot](), Counter[object](), self._size
        if len(current) > size:
            current.sort(
                key=lambda slot: (
                    _is_empty(slot),
                    not (slot.is_running or slot.serving),
                    self._is_outdated(slot),
                )
            )
        for slot in current:
            kind = MAIN if _is_empty(slot) else slot.kind
            of_kind[kind] += 1
            if of_kind[kind] <= size:
                chosen.append(slot)
        return chosen[: self._max_processes]

    def _is_outdated(self, slot: Slot) -> bool:
        if not (slot.is_running and slot.launch):
            return False
        return not any(slot.runs(program, slot.kind) for program in self._settings.now.programs)

    @property
    def has_free_slot(self) -> bool:
        turns = sum(slot.serving is not None for slot in self.slots)
        return turns < self._size and any(slot.is_free for slot in self._in_service)

    @property
    def has_turn(self) -> bool:
        """Whether a turn is running, or may be about to. Late turns count."""
        is_late = any(live.is_in_late_turn for slot in self.slots for live in slot.sessions.values())
        return is_late or self._claiming or any(slot.serving for slot in self.slots)

    @property
    def has_work(self) -> bool:
        return any(slot.has_work for slot in self.slots)

    @property
    def worker_count(self) -> int:
        return sum(slot.is_running for slot in self.slots)

    @property
    def session_count(self) -> int:
        return self.session_limit.count

    @property
    def problem(self) -> str | None:
        failure = next((slot.start_failure for slot in self._in_service if slot.start_failure), None)
        return f"no worker can start: {failure.detail}" if failure and not self.worker_count else None

    @property
    def pinned(self) -> list[str]:
        """The keys of the sessions that are on a worker which is doing something else."""
        return [
            name
            for slot in self.slots
            if not slot.is_free
            for name, live in slot.sessions.items()
            if name != slot.serving and not live.retired
        ]

    @property
    def held(self) -> list[str]:
        """The keys of the sessions that must wait: for a late turn, or for the worker with their background work."""
        return [
            name
            for slot in self.slots
            for name, live in slot.sessions.items()
            if name != slot.serving and live.has_work and (live.is_in_late_turn or not slot.is_free)
        ]

    @property
    def is_wanted(self) -> bool:
        """Whether another agent is waiting for a worker."""
        return self._cap.should_give_way(self, idle=True)

    @contextlib.contextmanager
    def reserving(self) -> Iterator[bool]:
        """Says whether a slot is ready for a turn. While this is open, it stays so."""
        free = [slot for slot in self._in_service if slot.is_free]
        if free and not any(slot.has_permit for slot in free):
            free[0].has_permit = self._cap.take(self)
        self._claiming = True
        try:
            yield any(slot.has_permit for slot in free)
        finally:
            self._claiming = False
            self._changed.set()

    def assign(self, plan: TurnPlan) -> None:
        """Call while `reserving`. It prefers the slot that holds the plan's session, then one with its launch.

        An idle worker of another kind gives way only if there is no room for one more process.
        """
        in_service, key = self._in_service, plan.session_key

        def fits(slot: Slot) -> bool:
            return slot.runs(plan.program, plan.launch) or slot.has_work_of(key)

        def is_of_use(slot: Slot) -> bool:
            return slot.has_work or (slot.is_running and slot.kind != plan.launch and bool(slot.launch))

        slot = min(
            (slot for slot in self.slots if slot.serving is None and slot.has_permit),
            key=lambda slot: (
                not (slot in in_service or slot.has_work_of(key)),
                not slot.is_free,
                not fits(slot),
                key not in slot.sessions,
                slot.has_work,
                not fits(slot) and is_of_use(slot),
                slot.session_count,
            ),
        )
        if not fits(slot):
            slot = (is_of_use(slot) and self._one_more()) or slot
            slot.kind = plan.launch
        slot.serving = key

    def _one_more(self) -> Slot | None:
        """An empty slot with a permit, if the limits leave room for another process."""
        if sum(slot.has_permit for slot in self.slots) >= self._max_processes or not self._cap.take(self):
            return None
        slot = next((slot for slot in self.slots if _is_empty(slot) and not slot.has_permit), None)
        slot = slot or self._add_slot()
        slot.has_permit = True
        return slot

    def _add_slot(self) -> Slot:
        first_delay = min(self._settings.now.retry_delay / 5, 1)
        self.slots.append(self._new_slot(len(self.slots), first_delay=first_delay))
        return self.slots[-1]

    @contextlib.asynccontextmanager
    async def worker_for(self, plan: TurnPlan) -> AsyncIterator[Slot]:
        """The slot that the plan was assigned, for the length of its turn."""
        if plan.worker is not None:
            yield self.slots[plan.worker]
            return
        slot = next(slot for slot in self.slots if slot.serving == plan.session_key)
        async with slot.lock:
            yield slot
            if live := slot.sessions.get(plan.session_key):
                live.used_at = time.monotonic()
            await self.session_limit.after_turn(slot)
            if self._cap.should_give_way(self, idle=False) and not slot.has_work:
                await self._give_way(slot)
            slot.serving, slot.idle_since = None, time.monotonic()
        self.look_again()

    def opening(self, slot: Slot, key: str) -> AbstractAsyncContextManager[None]:
        return self.session_limit.opening(slot, key)

    def opened(self, slot: Slot, live: LiveSession) -> None:
        self.note_session(live.session)
        if slot.kind.fallback is None:
            self.offered_models = offered(live.session.config, "model")
        if self.on_session:
            self.on_session(slot, live)

    def note_session(self, session: Session) -> None:
        for warning in set(session.warnings) - set(self.session_warnings):
            log.warning("session_warning", warning=warning)
        self.model, self.session_warnings = session.model, session.warnings

    def doubt_login(self) -> None:
        """Agents read their credentials once, and a person takes a while to log in again.

        So each worker is replaced just before its next turn: one that was started now would miss the new login.
        """
        for slot in self.slots:
            slot.launch = None

    def want_permit(self, wanted: bool) -> None:
        if wanted:
            self._cap.wait(self, self.on_free)
        else:
            self._cap.stop_waiting(self)

    def retire(self, key: str) -> None:
        for slot in self.slots:
            if live := slot.sessions.get(key):
                live.retired = True
                self._changed.set()

    async def run(self) -> None:
        self._cap.holders.add(self._changed)
        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    wake_at, in_service = math.inf, self._in_service
                    for slot in self.slots:
                        if slot.is_free and not self._claiming:
                            due, upkeep = self._next_upkeep(slot, is_spare=slot not in in_service)
                            if upkeep and due <= time.monotonic():
                                await slot.lock.acquire()
                                group.create_task(self._do(slot, upkeep), name="worker upkeep")
                            else:
                                wake_at = min(wake_at, due)
                    await pause(self._changed, None if wake_at == math.inf else wake_at - time.monotonic())
        finally:
            self._cap.holders.discard(self._changed)

    async def close(self) -> None:
        self._cap.stop_waiting(self)
        await asyncio.gather(*(self._vacate(slot) for slot in self.slots))

    def _next_upkeep(self, slot: Slot, *, is_spare: bool) -> tuple[float, Upkeep | None]:
        settings = self._settings.now
        is_spare |= slot.is_running and slot.kind != MAIN and not slot.session_count
        if not slot.has_work and (is_spare or self._is_outdated(slot)):
            return (0, partial(self._vacate, slot)) if slot.worker or slot.has_permit else (math.inf, None)
        if not slot.is_running:
            if settings.lazy_pool and slot.has_permit and not slot.worker:
                self._release_permit(slot)
            elif slot.worker or (settings.lazy_pool and slot.has_permit):
                return 0, partial(self._vacate, slot)
            # A lazy pool also tries again after a failure, or readiness would report it until the next message.
            if not settings.lazy_pool or slot.start_failure:
                return slot.start_at + settings.lazy_pool * 60, partial(self._start, slot)
            return math.inf, None

        options: list[tuple[float, Upkeep | None]] = [(math.inf, None)]
        if self.is_wanted and not slot.has_work:
            options.append((slot.idle_since + _GIVE_WAY_SECONDS, partial(self._give_way, slot)))
        if settings.lazy_pool and settings.idle_pool_sleep and not slot.has_work:
            options.append((slot.idle_since + settings.idle_pool_sleep, partial(self._vacate, slot)))
        for name, live in slot.sessions.items():
            if live.has_work:
                due = time.monotonic() + live.seconds_left_for_work
                options.append((due, partial(slot.close_session, name)))
            elif live.retired or (slot.can_close and settings.session_idle):
                due = 0 if live.retired else live.used_at + settings.session_idle
                options.append((due, partial(slot.close_session, name)))
        return min(options, key=lambda upkeep: upkeep[0])

    async def _do(self, slot: Slot, upkeep: Upkeep) -> None:
        try:
            await upkeep()
        finally:
            slot.lock.release()
            self.look_again()

    def look_again(self) -> None:
        """Call when a slot may have come free, or a session's background work or late turn has begun or ended."""
        in_service = self._in_service
        main = sum(_is_empty(slot) or slot.kind == MAIN for slot in in_service)
        for _ in range(min(self._size - main, self._max_processes - len(in_service))):
            self._add_slot()
        self._changed.set()
        self.session_limit.look_again()
        self.on_free.set()

    async def _start(self, slot: Slot) -> None:
        slot.has_permit = slot.has_permit or self._cap.take(self)
        if not slot.has_permit:
            slot.start_at = time.monotonic()
            return
        with contextlib.suppress(WorkerError):
            await slot.start(self._settings.now.programs[0], MAIN)

    async def _give_way(self, slot: Slot) -> None:
        # Another idle worker may have given way since this one was chosen.
        if self.is_wanted:
            self._cap.leaving += 1
            try:
                await self._vacate(slot)
            finally:
                self._cap.leaving -= 1

    async def _vacate(self, slot: Slot) -> None:
        was_running = slot.is_running
        await slot.stop()
        self._release_permit(slot)
        if was_running and not self.worker_count:
            self._watcher.lifecycle("listening")

    def _release_permit(self, slot: Slot) -> None:
        if slot.has_permit:
            slot.has_permit = False
            self._cap.release(self)


def _is_empty(slot: Slot) -> bool:
    return slot.is_free and not slot.is_running
