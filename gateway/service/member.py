"""One configured agent: serving it while this process holds its lease, and restarting it if it fails."""

import asyncio
import time
from pathlib import Path
from typing import Any

import structlog

from gateway.config.settings import AgentSettings
from gateway.model.backoff import doubling
from gateway.service.agent import OpenRunner, Runner
from gateway.store import leases, roster
from gateway.store.database import Database
from gateway.store.errors import LeaseLost, StoreError
from gateway.store.locks import AgentLock
from gateway.telemetry.metrics import AgentMetrics, Metrics

log = structlog.get_logger()

_STABLE_SECONDS = 300
_LOCK_RETRY_SECONDS = 2


class Member:
    def __init__(
        self,
        settings: AgentSettings,
        agent_id: int,
        open_runner: OpenRunner,
        registry: Metrics,
        data_dir: Path,
        *,
        started_at: float,
    ) -> None:
        self.settings = settings
        self.id = agent_id
        self.lease: leases.Lease | None = None
        self.runner: Runner | None = None
        self.task: asyncio.Task[None] | None = None
        self.is_leaving = False
        self.fault: str | None = None
        """Why it is not running, though it should be."""
        self.is_locked_out = False
        self.retry_at = 0.0
        self.started_at = started_at
        self.metrics: AgentMetrics | None = None
        """Its series, while it runs here or has failed here."""
        self._open_runner = open_runner
        self._registry = registry
        self._data_dir = data_dir
        self._lock = AgentLock(data_dir, settings.keys.pubkey)
        self._failures = 0
        self._reported: dict[str, Any] | None = None
        self._reported_mark: object = None

    @property
    def problem(self) -> str | None:
        return self.runner.problem if self.runner else self.fault or "starting"

    async def acquire(self, database: Database) -> bool:
        if not database.is_shared:
            self.fault = await asyncio.to_thread(self._take_lock)
            self.is_locked_out = self.fault is not None
            if self.is_locked_out:
                self.retry_at = time.monotonic() + _LOCK_RETRY_SECONDS
                return False
        self.lease = await database.run(
            leases.acquire, database.replica, self.id, by_force=not database.is_shared
        )
        return self.lease is not None

    def _take_lock(self) -> str | None:
        """Returns why not."""
        try:
            if self._lock.acquire():
                return None
        except StoreError as error:
            return str(error)
        return (
            f"another process is already running it on the store in {self._data_dir}. Stop that process first. "
            "To run one key on two relays, give each its own BUZZ_GATEWAY_DATA_DIR."
        )

    async def serve(self, database: Database, lease: leases.Lease) -> None:
        """Returns when the agent has stopped or failed, with its lease given up."""
        settings, began = self.settings, time.monotonic()
        structlog.contextvars.bind_contextvars(agent=settings.name)
        self.fault, self._reported = None, None
        self.metrics = AgentMetrics(self._registry, settings.name)
        try:
            self.runner = await self._open_runner(settings, lease, self.metrics, self.started_at)
            if self.settings is not settings:
                self.runner.reload(self.settings)
            log.info("agent_started", pubkey=settings.keys.pubkey, owner=settings.owner)
            if not self.is_leaving:
                await self.runner.run()
            log.info("agent_stopped")
        except* LeaseLost:
            log.warning("lease_lost")
        except* Exception as errors:
            self._failures = 1 if time.monotonic() - began > _STABLE_SECONDS else self._failures + 1
            self.retry_at = time.monotonic() + doubling(self._failures, first=1, limit=60)
            cause: Exception = errors
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            self.fault = f"it failed with an internal error ({type(cause).__name__}); see the log"
            log.error("agent_failed", exc_info=errors)
        finally:
            self.runner = None
        await database.run(leases.release, lease)

    def reload(self, settings: AgentSettings | None) -> None:
        """For an agent that is running. One that is removed or renamed stops: another may be taking its name."""
        if settings is None or settings.name != self.settings.name:
            self.stop()
            return
        self.settings = settings
        if self.runner:
            with structlog.contextvars.bound_contextvars(agent=settings.name):
                self.runner.reload(settings)

    def stop(self) -> None:
        """Running turns get their grace."""
        self.is_leaving = True
        if self.runner:
            self.runner.stopping.set()

    def note_ended(self) -> None:
        self.task, self.lease, self.is_leaving = None, None, False
        self._lock.release()
        if not self.fault:
            self._remove_metrics()

    def forget_fault(self) -> None:
        """For an agent that is not running here, and has been changed, removed or taken by another replica."""
        if self.fault:
            self.fault, self.retry_at = None, 0.0
            self._remove_metrics()

    @property
    def was_active(self) -> bool:
        """Since its report was last looked at."""
        return self.runner is not None and self.runner.activity_mark != self._reported_mark

    def changed_report(self) -> dict[str, Any] | None:
        if self.runner is None:
            return None
        self._reported_mark, report = self.runner.activity_mark, self.runner.report()
        return None if report == self._reported else report

    async def write_report(self, report: dict[str, Any]) -> None:
        """Tell `status` how the agent is. After a failure the report still counts as changed."""
        if self.runner is None:
            return
        try:
            await self.runner.store.run(roster.change, report=report)
        except LeaseLost:
            return  # The next tick sees that too, and stops the agent.
        except Exception as error:
            log.error("status_not_written", agent=self.settings.name, error=str(error))
        else:
            self._reported = report

    def _remove_metrics(self) -> None:
        if self.metrics:
            self.metrics.remove()
            self.metrics = None
