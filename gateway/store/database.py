"""The service's way into the store: one thread that commits whatever is waiting, together."""

import asyncio
import contextlib
import contextvars
import queue
import secrets
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import structlog
from cachetools import LRUCache
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from gateway.model.backoff import doubling
from gateway.model.changes import Change, ChangedElsewhere
from gateway.model.clock import Clock
from gateway.store import leases
from gateway.store.engine import cause, explained, reading
from gateway.store.errors import LeaseLost, StoreError, is_outage
from gateway.store.transaction import Tx

log = structlog.get_logger()
P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound=Change)

_MAX_GROUP = 64
_CLOSED = "The store was closed before this could be written."


@dataclass(slots=True)
class _Job:
    work: Callable[[Connection], Any]
    future: asyncio.Future[Any]
    on_commit: Callable[[], None]
    result: Any = None
    error: Exception | None = None


class Database:
    """Work is all or nothing, and is durable when it returns.

    While the store is down, work waits and is tried again, so it must have no effect outside its transaction.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.replica = secrets.token_hex(8)
        self.is_shared = engine.dialect.name != "sqlite"
        self.problem: str | None = None
        """Why writes are waiting, while they are."""
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[list[_Job] | None] = queue.SimpleQueue()
        self._submitted: list[_Job] = []
        self._connection: Connection | None = None
        self._commits = 0
        self._gave_up = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="store", daemon=True)
        self._thread.start()

    def run(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Work runs in the order of these calls. Raises StoreError if the store is closed first."""
        return self.submit(lambda connection: work(connection, *args, **kwargs), on_commit=lambda: None)

    def submit(self, work: Callable[[Connection], T], *, on_commit: Callable[[], None]) -> asyncio.Future[T]:
        """`on_commit` is called on the loop, even if the caller has stopped waiting."""
        future = self._loop.create_future()
        if self._closed.is_set():
            future.set_exception(StoreError(_CLOSED))
        else:
            if not self._submitted:
                self._loop.call_soon(self._hand_over)
            self._submitted.append(_Job(work, future, on_commit))
        return future

    def _hand_over(self) -> None:
        """Waiting for the tasks that are ready to run lets their work share the commit."""
        jobs, self._submitted = self._submitted, []
        for start in range(0, len(jobs), _MAX_GROUP):
            self._jobs.put(jobs[start : start + _MAX_GROUP])

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Read beside the writer, for reports that may be slow. Raises StoreError instead of waiting."""

        def read() -> T:
            with explained(self.engine), reading(self.engine) as connection:
                return work(connection, *args, **kwargs)

        return await asyncio.to_thread(read)

    async def close(self) -> None:
        self._closed.set()
        self._hand_over()
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join, 5)
        self.engine.dispose()

    def _serve(self) -> None:
        while group := self._jobs.get():
            while len(group) < _MAX_GROUP and not self._jobs.empty():
                if not (more := self._jobs.get()):
                    self._jobs.put(None)
                    break
                group += more
            self._commit_patiently(group)
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                self._loop.call_soon_threadsafe(_resolve, group)
        self._disconnect()

    def _commit_patiently(self, group: list[_Job]) -> None:
        self._commits += 1
        failures = 0
        while not self._gave_up:
            try:
                self._commit(group)
            except Exception as error:
                self._disconnect()
                if is_outage(error):
                    failures += 1
                    self._wait_out(error, failures)
                    continue
                self._isolate(group, error)
            if self.problem and not self._gave_up:
                self.problem = None
                log.warning("store_recovered")
            return
        for job in group:
            job.error = StoreError(_CLOSED)

    def _wait_out(self, error: Exception, failures: int) -> None:
        self.problem = cause(error)
        if failures % 30 == 1:
            log.error("store_unavailable", error=self.problem, effect="intake is stopped until it recovers")
        self._gave_up = self._closed.wait(doubling(failures, first=0.05, limit=1))

    def _isolate(self, group: list[_Job], error: Exception) -> None:
        """One job's fault must not fail the others."""
        if len(group) > 1:
            for job in group:
                self._commit_patiently([job])
        elif isinstance(error, DBAPIError):
            group[0].error = RuntimeError(f"the store refused a write: {cause(error)}")
        else:
            group[0].error = error

    def _commit(self, group: list[_Job]) -> None:
        connection = self._connection = self._connection or self.engine.connect()
        with connection.begin():
            # A connection lost during COMMIT leaves it open whether the work was done.
            if self.is_shared and not leases.count_commit(connection, self.replica, self._commits):
                return
            for job in group:
                try:
                    job.result, job.error = job.work(connection), None
                except LeaseLost as error:
                    job.error = error

    def _disconnect(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(DBAPIError, sqlite3.Error):
                self._connection.invalidate()
                self._connection.close()
            self._connection = None


def _resolve(group: list[_Job]) -> None:
    for job in group:
        if not job.error:
            job.on_commit()
        if job.future.cancelled():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result(job.result)


class AgentStore:
    """One agent's part of the store, for as long as this process holds its lease."""

    def __init__(self, database: Database, lease: leases.Lease, clock: Clock) -> None:
        self.database = database
        self.lease = lease
        self.changes_announced = 0
        self._clock = clock
        self._ceilings: LRUCache[object, int] = LRUCache(4096)
        self._listeners: dict[type[Change], list[Callable[[Any], None]]] = {}
        self._signals: dict[type[Change], list[asyncio.Event]] = {}
        # Listeners log under the agent's name, whichever task made the commit.
        self._context = contextvars.copy_context()

    def run(
        self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Listeners hear of its changes before the caller goes on. Raises LeaseLost if the agent has moved."""
        changes: list[Change] = []

        def fenced(connection: Connection) -> T:
            # On SQLite the lease is a file lock, which cannot be taken from a living process.
            if self.database.is_shared:
                leases.fence(connection, self.lease)
            changes.clear()  # An earlier try may have been rolled back.
            tx = Tx(connection, self.lease.agent, self._clock.now(), self._ceilings, changes)
            return work(tx, *args, **kwargs)

        return self.database.submit(fenced, on_commit=lambda: self.announce(*changes))

    def listen(self, kind: type[C], listener: Callable[[C], None]) -> None:
        self._listeners.setdefault(kind, []).append(listener)

    def signal(self, *kinds: type[Change]) -> asyncio.Event:
        """An event that is set by every commit with a change of these kinds, and by `ChangedElsewhere`."""
        event = asyncio.Event()
        for kind in (*kinds, ChangedElsewhere):
            self._signals.setdefault(kind, []).append(event)
        return event

    def announce(self, *changes: Change) -> None:
        """A commit of this agent's calls this by itself. Listeners hear before those who wait on a signal."""
        self.changes_announced += len(changes)
        kinds = [(kind, change) for change in changes for kind in type(change).__mro__]
        for kind, change in kinds:
            for listener in self._listeners.get(kind, ()):
                asyncio.get_running_loop().call_soon(listener, change, context=self._context)
        for kind, _ in kinds:
            for signal in self._signals.get(kind, ()):
                signal.set()
