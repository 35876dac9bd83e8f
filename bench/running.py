"""Running a measurement so that it leaves no process and no file behind, even if it is stopped."""

import asyncio
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def run_in(out: Path, work: Callable[[Path], Awaitable[T]]) -> T:
    """`work` gets a scratch folder inside `out`. The system's is often in memory, where a commit is free."""

    async def until_stopped(scratch: Path) -> T:
        task = asyncio.ensure_future(work(scratch))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.resolve()) as scratch:
        try:
            return asyncio.run(until_stopped(Path(scratch)))
        except (asyncio.CancelledError, KeyboardInterrupt):
            sys.exit("Stopped before it was done.")
