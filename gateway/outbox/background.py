"""Background work that has a task only while there is something to do."""

import asyncio
import contextlib
import contextvars
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeAlias

import structlog

log = structlog.get_logger()

Job: TypeAlias = Callable[[], Awaitable[None]]


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Log a fault and go on. Its message is left out, since that may quote a conversation."""
    try:
        yield
    except Exception as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        log.error("activity_failed", error=type(error).__name__, at=f"{origin.name}:{origin.lineno}")


class Background:
    """A job returns once it finds nothing to do, without waiting between finding that and returning."""

    def __init__(self) -> None:
        self._context: contextvars.Context | None = None
        """Set while running. A job serves many turns, so it must not log as the one that started it."""
        self._tasks: dict[Job, asyncio.Task[None] | None] = {}

    def start(self, job: Job) -> None:
        """Run the job unless it is running. Before `running` is entered, it is kept for then."""
        if self._tasks.setdefault(job, None) is None and self._context is not None:
            context = self._context.copy()
            self._tasks[job] = asyncio.create_task(self._run(job), name=job.__qualname__, context=context)

    async def finish(self, job: Job) -> None:
        self.start(job)
        if task := self._tasks[job]:
            await asyncio.wait([task])
        else:
            await self._run(job)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._context = contextvars.copy_context()
        for job in list(self._tasks):
            self.start(job)
        try:
            yield
        finally:
            self._context = None
            tasks = [task for task in self._tasks.values() if task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._tasks.clear()

    async def _run(self, job: Job) -> None:
        with contained():
            await job()
        self._tasks.pop(job, None)
