"""A place for one worker: its process, its tool socket and its live sessions."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from gateway.acp.info import WorkerInfo
from gateway.acp.session import Session
from gateway.acp.worker import Worker
from gateway.model.backoff import doubling
from gateway.model.outcome import Failure, FailureKind, WorkerError
from gateway.model.seen import Told
from gateway.outbox.activity import Activity
from gateway.outbox.agent import Agent
from gateway.outbox.sender import Publisher
from gateway.prompts.prompter import Prompter
from gateway.tools.call import PassesGate
from gateway.tools.server import ToolServer
from gateway.workers.isolation import prepare_user
from gateway.workers.launching import worker_launch

log = structlog.get_logger()

_STABLE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Equipment:
    """What the turns of one agent work with."""

    agent: Agent
    activity: Activity
    prompter: Prompter
    publisher: Publisher
    passes_gate: PassesGate
    data_dir: Path


@dataclass(slots=True)
class LiveSession:
    session: Session
    worker: WorkerInfo
    instructions: str
    has_instructions: bool
    turns: int = 0
    usd: float | None = None
    told: Told = field(default_factory=Told)
    used_at: float = field(default_factory=time.monotonic)
    retired: bool = False
    """It will serve no further turn, and waits to be closed."""

    @property
    def pending_instructions(self) -> str | None:
        """For an agent that takes no system prompt, they go in its prompts until one has succeeded."""
        return None if self.has_instructions else self.instructions


class Slot:
    """Whoever starts or stops the worker, or runs a turn on it, holds `lock`."""

    def __init__(self, index: int, equipment: Equipment, on_exit: Callable[[], None]) -> None:
        self.index = index
        self.lock = asyncio.Lock()
        self.serving: str | None = None
        """The conversation whose turn has been given this slot."""
        self.has_place = False
        """Whether it holds a place under the process's cap on workers."""
        self.has_stale_login = False
        """Whether its next turn must have a worker that was started for it."""
        self.worker: Worker | None = None
        self.tools: ToolServer | None = None
        self.sessions: dict[str, LiveSession] = {}
        self.unlisted_sessions = 0
        """Being closed, or kept by an agent that cannot close them."""
        self.idle_since = time.monotonic()
        self.start_at = 0.0
        self.start_failure: Failure | None = None
        self._equipment = equipment
        self._on_exit = on_exit
        self._watch: asyncio.Task[Failure] | None = None
        self._started_at = 0.0
        self._failures = 0

    @property
    def is_free(self) -> bool:
        return self.serving is None and not self.lock.locked()

    @property
    def is_running(self) -> bool:
        return self.worker is not None and self.worker.alive

    @property
    def session_count(self) -> int:
        return len(self.sessions) + self.unlisted_sessions

    async def start(self) -> tuple[Worker, ToolServer]:
        """The running worker, or a new one once the backoff allows. Raises WorkerError."""
        if self.worker and self.tools and self.worker.alive:
            return self.worker, self.tools
        await self.stop()
        await asyncio.sleep(self.start_at - time.monotonic())
        agent, activity = self._equipment.agent, self._equipment.activity
        agent.count(agent.metrics.worker_starts)
        activity.lifecycle("waking")
        self._started_at = time.monotonic()
        try:
            worker, tools = await self._spawn()
        except WorkerError as error:
            self.start_failure = error.failure
            self._note_failure("worker_start_failed", error.failure)
            activity.lifecycle("failed", error.failure.detail)
            raise
        self.worker, self.start_failure, self.idle_since = worker, None, time.monotonic()
        self._watch = asyncio.create_task(worker.exited(), name="worker watch")
        self._watch.add_done_callback(lambda _: self._on_exit())
        log.info("worker_started", worker=self.index, program=worker.info.name, version=worker.info.version)
        activity.worker_started(self.index, worker.info)
        activity.lifecycle("ready")
        return worker, tools

    async def stop(self) -> None:
        """Its sessions end with it. Those that the store remembers can be resumed."""
        if self.worker is not None:
            ended_unasked = not self.worker.alive
            await self.worker.stop()
            failure = await asyncio.shield(self._watch or self.worker.exited())
            if ended_unasked:
                self._note_failure("worker_exited", failure)
        self.worker = self._watch = None
        self.sessions.clear()
        self.unlisted_sessions = 0
        if tools := self.tools:
            self.tools = None
            await tools.close()

    async def close_session(self, conversation: str) -> None:
        worker, live = self.worker, self.sessions.pop(conversation, None)
        if live is not None:
            self.unlisted_sessions += 1
            if await live.session.close() and self.worker is worker:
                self.unlisted_sessions -= 1

    def note_success(self) -> None:
        self._failures = 0

    async def _spawn(self) -> tuple[Worker, ToolServer]:
        equipment = self._equipment
        try:
            if equipment.agent.settings.worker_user:
                await asyncio.to_thread(prepare_user, equipment.agent.settings, equipment.data_dir)
            self.tools = await ToolServer.open(equipment.agent, equipment.publisher, equipment.passes_gate)
            launch = worker_launch(equipment.agent.settings, self.tools, equipment.data_dir)
        except OSError as error:
            raise WorkerError(Failure(FailureKind.ERROR, f"Cannot prepare a worker: {error}")) from None
        return await Worker.start(launch, tap=equipment.activity.tap(self.index)), self.tools

    def _note_failure(self, event: str, failure: Failure) -> None:
        agent, now = self._equipment.agent, time.monotonic()
        self._failures = 1 if now - self._started_at > _STABLE_SECONDS else self._failures + 1
        first = min(agent.settings.retry_delay / 5, 1)
        delay = doubling(self._failures, first=first, limit=30 * first) * random.uniform(0.8, 1.2)
        self.start_at = now + delay
        agent.count(agent.metrics.worker_failures)
        log.warning(event, worker=self.index, error=failure.detail, restart_in=round(delay, 1))
