"""One configured agent: serving it while this process holds its lease, and restarting it if it fails."""

import asyncio
import time
from typing import Any

import structlog

from gateway.config.settings import AgentSettings
from gateway.model.backoff import doubling
from gateway.service.agent import Commons, Runner, Saved
from gateway.store import leases, roster
from gateway.store.database import AgentStore, Database
from gateway.store.errors import LeaseLost, StoreError
from gateway.store.locks import AgentLock

log = structlog.get_logger()

_STABLE_SECONDS = 300
_LOCK_RETRY_SECONDS = 2


class Member:
    def __init__(
        self, settings: AgentSettings, agent_id: int, commons: Commons, *, started_at: float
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
        self._commons = commons
        self._lock = AgentLock(commons.service.data_dir, settings.keys.pubkey)
        self._failures = 0
        self._reported: dict[str, Any] | None = None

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
        folder = self._commons.service.data_dir
        return (
            f"another process is already running it on the store in {folder}. Stop that process first. "
            "To run one key on two relays, give each its own BUZZ_GATEWAY_DATA_DIR."
        )

    async def serve(self, database: Database, lease: leases.Lease) -> None:
        """Returns when the agent has stopped or failed, with its lease given up."""
        settings, metrics, began = self.settings, self._commons.metrics, time.monotonic()
        structlog.contextvars.bind_contextvars(agent=settings.name)
        store, self.fault, self._reported = AgentStore(database, lease), None, None
        metrics.add_agent(settings.name)
        try:
            saved = await store.run(Saved.load, settings)
            self.runner = Runner(settings, self._commons, store, saved, started_at=self.started_at)
            log.info("agent_started", pubkey=settings.keys.pubkey, owner=settings.owner)
            if not self.is_leaving:
                await self.runner.run()
            log.info("agent_stopped")
        except* LeaseLost:
            log.warning("lease_lost")
        except* Exception as errors:
            self._failures = 1 if time.monotonic() - began > _STABLE_SECONDS else self._failures + 1
            self.retry_at = time.monotonic() + doubling(self._failures, first=1, limit=60)
            self.fault = (
                f"it failed with an internal error ({type(errors.exceptions[0]).__name__}); see the log"
            )
            log.error("agent_failed", exc_info=errors)
        finally:
            self.runner = None
        await database.run(leases.release, lease)

    def stop(self) -> None:
        """Running turns get their grace."""
        self.is_leaving = True
        if self.runner:
            self.runner.stopping.set()

    def note_ended(self) -> None:
        self.task, self.lease, self.is_leaving = None, None, False
        self._lock.release()
        if not self.fault:
            self._commons.metrics.remove_agent(self.settings.name)

    def forget_fault(self) -> None:
        """For an agent that is not running here, and has been changed, removed or taken by another replica."""
        if self.fault:
            self.fault, self.retry_at = None, 0.0
            self._commons.metrics.remove_agent(self.settings.name)

    def write_report(self) -> "asyncio.Future[None] | None":
        """Tell `status` how the agent is, if that has changed."""
        if self.runner is None or (report := self.runner.report()) == self._reported:
            return None
        self._reported = report
        return self.runner.agent.store.run(roster.change, report=report)
