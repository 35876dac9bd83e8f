"""A place for one worker: its process, its tool socket and its live sessions."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

import structlog

from gateway.acp.info import WorkerInfo
from gateway.acp.jsonrpc import Tap
from gateway.acp.session import Session
from gateway.acp.worker import Worker
from gateway.model.backoff import doubling
from gateway.model.outcome import Completed, Failure, FailureKind, Outcome, WorkerError
from gateway.model.plan import TurnPlan
from gateway.model.program import MAIN, LaunchKind, Program
from gateway.model.question import Approval
from gateway.model.scope import WORKER
from gateway.model.seen import Seen
from gateway.model.states import Trust
from gateway.telemetry.metrics import AgentMetrics
from gateway.workers.launching import Launcher, Started, Tools

log = structlog.get_logger()

_STABLE_SECONDS = 60
# Some agents answer a request to close a session only between turns, and a turn can take hours.
_CLOSE_PATIENCE_SECONDS = 1


class Watcher(Protocol):
    """Whoever shows the workers' life to the owner."""

    def lifecycle(self, state: str, error: str | None = None) -> None: ...

    def worker_started(self, index: int, info: WorkerInfo) -> None: ...

    def tap(self, index: int) -> Tap | None: ...


class SlotPool(Protocol):
    """What a slot needs of its pool."""

    def opening(self, slot: "Slot", key: str) -> AbstractAsyncContextManager[None]: ...

    def opened(self, slot: "Slot", live: "LiveSession") -> None: ...

    def note_session(self, session: Session) -> None: ...

    def doubt_login(self) -> None: ...


@dataclass(slots=True)
class LiveSession:
    key: str
    session: Session
    worker: WorkerInfo
    instructions: str
    has_instructions: bool
    options: tuple[object, ...]
    asked: tuple[str | None, str | None]
    """The model and the effort."""
    number: int
    """Which of its worker's tool connections it has."""
    trust: Trust
    """The least of any turn that it has run."""
    max_work_seconds: float
    approvals: dict[str, Approval] = field(default_factory=dict)
    seen: Seen = field(default_factory=Seen)
    used_at: float = field(default_factory=time.monotonic)
    retired: bool = False
    """It will serve no further turn, and waits to be closed."""
    late_turns: int = 0
    """In a row, with no prompt between."""
    is_in_late_turn: bool = False
    on_close: Callable[[], None] | None = None

    @property
    def has_work(self) -> bool:
        """Whether closing it would lose something that somebody is waiting for."""
        return not self.retired and (self.is_in_late_turn or bool(self.session.background))

    @property
    def seconds_left_for_work(self) -> float:
        if self.is_in_late_turn:
            return math.inf  # A late turn has a cap of its own.
        return min(work.started_at for work in self.session.background) + self.max_work_seconds - time.time()

    def let_go(self) -> None:
        """From now on it opens no late turn, even if the agent cannot close it."""
        self.session.on_late = None
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()

    @property
    def pending_instructions(self) -> str | None:
        """For an agent that takes no system prompt, they go in its prompts until one has succeeded."""
        return None if self.has_instructions else self.instructions


def _options_of(plan: TurnPlan) -> tuple[object, ...]:
    """What a session gets only by being opened or resumed."""
    return (plan.permission_mode, plan.mcp_servers)


class Slot:
    """Whoever starts or stops the worker, or runs a turn on it, holds `lock`."""

    def __init__(
        self,
        index: int,
        pool: SlotPool,
        launcher: Launcher,
        watcher: Watcher,
        metrics: AgentMetrics,
        *,
        first_delay: float,
        on_exit: Callable[[], None],
    ) -> None:
        self.index = index
        self.lock = asyncio.Lock()
        self.serving: str | None = None
        """The key of the session whose turn has been given this slot."""
        self.has_permit = False
        """Whether it counts against the process's cap on workers."""
        self.kind = MAIN
        """Of its worker, or of the one that it is about to start."""
        self.launch: Hashable | None = None
        """What its worker was started with. None if that worker must serve no further turn."""
        self.sessions: dict[str, LiveSession] = {}
        self.idle_since = time.monotonic()
        self.start_at = 0.0
        self.start_failure: Failure | None = None
        self._pool = pool
        self._launcher = launcher
        self._watcher = watcher
        self._metrics = metrics
        self._first_delay = first_delay
        self._on_exit = on_exit
        self._started: Started | None = None
        self._watch: asyncio.Task[Failure] | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._unlisted: set[Session] = set()
        """Sessions that are being closed, or that the agent cannot close."""
        self._started_at = 0.0
        self._failures = 0

    @property
    def worker(self) -> Worker | None:
        return self._started.worker if self._started else None

    @property
    def tools(self) -> Tools | None:
        return self._started.tools if self._started else None

    @property
    def is_free(self) -> bool:
        return self.serving is None and not self.lock.locked()

    @property
    def is_running(self) -> bool:
        return self.worker is not None and self.worker.alive

    @property
    def can_close(self) -> bool:
        return self.worker is not None and self.worker.info.can_close

    @property
    def has_work(self) -> bool:
        return self.is_running and any(live.has_work for live in self.sessions.values())

    @property
    def session_count(self) -> int:
        return len(self.sessions) + len(self._unlisted)

    def has_work_of(self, key: str) -> bool:
        return key in self.sessions and self.sessions[key].has_work

    def runs(self, program: Program, kind: LaunchKind) -> bool:
        """Whether its worker was started as one for this program would be now."""
        return self.is_running and self.launch == self._launcher.launch_of(program, kind)

    async def session_for(self, plan: TurnPlan) -> LiveSession | None:
        """The plan's saved session, if it is live here."""
        live = self.sessions.get(plan.session_key)
        if not (live and plan.session and live.session.id == plan.session.session_id):
            return None
        if live.retired or not live.session.usable or live.options != _options_of(plan):
            return None
        # A worker that was started under earlier settings is not replaced under its own background work.
        if not (self.runs(plan.program, plan.launch) or (self.launch and live.has_work)):
            return None
        if live.asked != (plan.model, plan.effort):
            try:
                await live.session.use(plan.model, plan.effort)
            except WorkerError:
                return None
            live.asked = (plan.model, plan.effort)
            self._pool.note_session(live.session)
        return live

    async def open_session(self, plan: TurnPlan, instructions: str) -> LiveSession:
        """Resume the plan's saved session, or else open a new one. Raises WorkerError."""
        async with self._pool.opening(self, plan.session_key):
            started = await self.start(plan.program, plan.launch)  # Making room may have ended the worker.
            worker, tools = started.worker, started.tools
            await self._launcher.prepare_workspace(plan)
            taken = {live.number for live in self.sessions.values()}
            number = next(each for each in itertools.count(WORKER + 1) if each not in taken)
            connection = WORKER if worker.info.profile.shares_mcp_servers else number
            try:
                await tools.listen(connection)
            except OSError as error:
                raise WorkerError(Failure(FailureKind.ERROR, f"Cannot prepare a session: {error}")) from None
            spec = self._launcher.session_spec(plan, started, connection, instructions)
            session = await worker.open_session(spec, plan.session.session_id if plan.session else None)
            # 0.1.0 did not record who had spoken in a session.
            trust = (
                Trust(plan.session.trust or Trust.LISTED) if plan.session and session.resumed else plan.trust
            )
            live = LiveSession(
                key=plan.session_key,
                session=session,
                worker=worker.info,
                instructions=instructions,
                has_instructions=not session.needs_instructions,
                options=_options_of(plan),
                asked=(plan.model, plan.effort),
                number=number,
                trust=trust,
                max_work_seconds=plan.max_duration,
            )
            self.sessions[plan.session_key] = live
        self._pool.opened(self, live)
        return live

    async def start(self, program: Program, kind: LaunchKind) -> Started:
        """The worker that runs this program, or a new one once the backoff allows. Raises WorkerError."""
        if self._started and self.runs(program, kind):
            return self._started
        self.kind = kind
        await self.stop()
        await asyncio.sleep(self.start_at - time.monotonic())
        self._metrics.worker_starts.inc()
        self._watcher.lifecycle("waking")
        self._started_at, launch = time.monotonic(), self._launcher.launch_of(program, kind)
        try:
            started = await self._launcher.start(program, kind, self._watcher.tap(self.index))
        except WorkerError as error:
            self.start_failure = error.failure
            self._note_failure("worker_start_failed", error.failure)
            self._watcher.lifecycle("failed", error.failure.detail)
            raise
        self._started, self.start_failure, self.idle_since = started, None, time.monotonic()
        self.launch, worker = launch, started.worker
        self._watch = asyncio.create_task(worker.exited(), name="worker watch")
        self._watch.add_done_callback(lambda _: self._on_exit())
        log.info("worker_started", worker=self.index, program=worker.info.name, version=worker.info.version)
        self._watcher.worker_started(self.index, worker.info)
        self._watcher.lifecycle("ready")
        return started

    async def stop(self) -> None:
        """Its sessions end with it. Those that the store remembers can be resumed."""
        if self.worker is not None:
            ended_unasked = not self.worker.alive
            await self.worker.stop()
            failure = await asyncio.shield(self._watch or self.worker.exited())
            if ended_unasked:
                self._note_failure("worker_exited", failure)
        if self._closing:
            await asyncio.wait(self._closing)
        started, self._started, self._watch = self._started, None, None
        for live in self.sessions.values():
            live.let_go()
        self.sessions.clear()
        self._unlisted.clear()
        if started:
            await started.services.aclose()

    async def close_session(self, key: str, *, is_bystander: bool = False) -> None:
        """A bystander is running another conversation's turn. A close that it puts off counts as done."""
        if live := self.sessions.pop(key, None):
            live.let_go()
            self._unlisted.add(live.session)
            self._closing.add(closing := asyncio.create_task(self._close(live.session), name="session close"))
            closing.add_done_callback(self._closing.discard)
            await asyncio.wait([closing], timeout=_CLOSE_PATIENCE_SECONDS if is_bystander else None)
            if not closing.done():
                self._unlisted.discard(live.session)

    def note_outcome(self, outcome: Outcome) -> None:
        if isinstance(outcome, Completed):
            self._failures = 0
        elif isinstance(outcome, Failure) and outcome.kind in (FailureKind.AUTH, FailureKind.SETUP):
            self._pool.doubt_login()

    async def _close(self, session: Session) -> None:
        (self._unlisted.discard if await session.close() else self._unlisted.add)(session)

    def _note_failure(self, event: str, failure: Failure) -> None:
        now, first = time.monotonic(), self._first_delay
        self._failures = 1 if now - self._started_at > _STABLE_SECONDS else self._failures + 1
        delay = doubling(self._failures, first=first, limit=30 * first) * random.uniform(0.8, 1.2)
        self.start_at = now + delay
        self._metrics.worker_failures.inc()
        log.warning(event, worker=self.index, error=failure.detail, restart_in=round(delay, 1))
