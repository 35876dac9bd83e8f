"""Waiting: for a growing delay, and for a signal."""

import asyncio
import contextlib


def doubling(failures: int, *, first: float, limit: float) -> float:
    """The wait after this many failures in a row, counted from 1."""
    return min(first * 2.0 ** min(failures - 1, 32), limit)


async def pause(signal: asyncio.Event, seconds: float | None) -> bool:
    """Sleep until the signal is set or the time is up. Clears the signal, and says whether it was set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await signal.wait()
    was_set = signal.is_set()
    signal.clear()
    return was_set
