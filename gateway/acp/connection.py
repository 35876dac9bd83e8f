"""The ACP connection to one process: it routes what arrives to sessions, and knows why it ended."""

import asyncio
import time
from collections.abc import Awaitable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from gateway.acp.classify import classify_error
from gateway.acp.jsonrpc import METHOD_NOT_FOUND, ConnectionClosed, Json, Peer, RpcError, Tap, call_guarded
from gateway.acp.process import Process
from gateway.acp.questions import WITHDRAWN
from gateway.model.outcome import Failure, FailureKind, WorkerError

_T = TypeVar("_T")

# How long a worker whose output has ended gets to exit by itself, and so to show its own status.
EXIT_WAIT = 0.5

# The notifications that carry a session's updates, and the key that holds the update.
_UPDATE_KEYS = {
    "session/update": "update",
    "_goose/unstable/session/update": "update",
    "_claude/sdkMessage": "message",
}


class Listener(Protocol):
    def on_update(self, update: Json) -> None: ...

    def on_request(self, method: str, params: Json) -> Awaitable[Json]: ...

    def on_disconnect(self) -> None: ...


class Connection:
    def __init__(self, process: Process, tap: Tap | None, zone: str | None) -> None:
        self.process = process
        self.zone = zone
        """The worker's TZ, in which it writes the times of its errors."""
        self.listeners: dict[str, Listener] = {}
        self.peer = Peer(
            process.reader,
            process.writer,
            on_request=self._on_request,
            on_notification=self._on_notification,
            tap=tap,
        )
        self._tasks: set[asyncio.Task[Any]] = set()
        self._running_turns = 0
        self._seconds_left: dict[asyncio.Timeout, float] = {}
        """For the time limit of each open request, what was left of it when it last started or stopped."""
        self._life = self.own(self._live())

    @property
    def alive(self) -> bool:
        return self.process.running and not self.peer.closed

    async def ended(self) -> Failure:
        """Wait until the process and all its descendants are gone."""
        return await asyncio.shield(self._life)

    async def stop(self) -> None:
        self.peer.close()
        self.process.terminate()
        await self.ended()

    def own(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Run work that must finish even if its caller leaves. It has to end once the connection has."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def call(self, method: str, params: Json, *, timeout: float) -> Json:
        """Make a request. A refusal is a WorkerError caused by an RpcError; any other stops the worker.

        The time limit counts only while no turn runs, because some agents answer only between turns.
        """
        try:
            async with asyncio.timeout(None if self._running_turns else timeout) as limit:
                self._seconds_left[limit] = timeout
                try:
                    result = await self.peer.request(method, params)
                finally:
                    del self._seconds_left[limit]
        except RpcError as error:
            raise WorkerError(classify_error(error, now=time.time(), zone=self.zone)) from error
        except ConnectionClosed:
            raise WorkerError(await self.ended()) from None
        except TimeoutError:
            await self.stop()
            detail = f"The worker did not answer {method} within {timeout:g} s"
            raise WorkerError(Failure(FailureKind.ERROR, detail)) from None
        return result if isinstance(result, dict) else {}

    @contextmanager
    def running_turn(self) -> Iterator[None]:
        self._running_turns += 1
        self._reschedule_limits()
        try:
            yield
        finally:
            self._running_turns -= 1
            self._reschedule_limits()

    def _reschedule_limits(self) -> None:
        now = asyncio.get_running_loop().time()
        for limit in self._seconds_left:
            if (deadline := limit.when()) is not None:
                self._seconds_left[limit] = deadline - now
            if not limit.expired():
                limit.reschedule(None if self._running_turns else now + self._seconds_left[limit])

    async def _live(self) -> Failure:
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self.process.watch())
            await self.peer.run()
            for listener in list(self.listeners.values()):
                call_guarded(listener.on_disconnect)
            await asyncio.wait([watching], timeout=EXIT_WAIT)
            self.process.terminate()
        if self.peer.fault:
            return Failure(FailureKind.WORKER_EXIT, f"The worker was stopped: {self.peer.fault}")
        return watching.result()

    def _listener(self, params: Json) -> Listener | None:
        session_id = params.get("sessionId")
        return self.listeners.get(session_id) if isinstance(session_id, str) else None

    def _on_notification(self, method: str, params: Json) -> None:
        if method == "$/cancel_request":
            self.peer.cancel_request(params.get("requestId"))
        elif method in _UPDATE_KEYS:
            listener, update = self._listener(params), params.get(_UPDATE_KEYS[method])
            if listener and isinstance(update, dict):
                listener.on_update(update)

    def _on_request(self, method: str, params: Json) -> Awaitable[Json]:
        if method not in WITHDRAWN:
            raise RpcError(METHOD_NOT_FOUND, "Method not found")
        listener = self._listener(params)
        return listener.on_request(method, params) if listener else asyncio.sleep(0, WITHDRAWN[method])
