"""Running a short command's coroutine."""

import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

from gateway.cli.output import fail

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """The service's log is silenced. A signal unwinds the work, so that no worker or folder is left behind."""
    import asyncio

    from gateway.telemetry.logs import configure_logs
    from gateway.workers.privacy import hide_memory

    async def cancellable() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    hide_memory()
    configure_logs("critical", "text")
    try:
        return asyncio.run(cancellable())
    except asyncio.CancelledError:
        fail("stopped before it was done.")
