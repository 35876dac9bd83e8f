"""Waiting: for a growing delay, and for a signal."""

import asyncio
import contextlib
import time
from collections import Counter

# Work that is done together shares a commit and warm caches, which more than halves its cost.
_SLOT_SECONDS, _PAUSES_IN_A_SLOT = 0.3, 12
_booked: Counter[int] = Counter()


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


async def staggered_pause(signal: asyncio.Event, seconds: float) -> bool:
    """As `pause`, for routine work. It ends earlier if many such pauses would end with it.

    A process's agents start together. If a thousand of them did their routine work together, a message would
    wait behind it all.
    """
    now = time.monotonic()
    last, first = (int((now + each) / _SLOT_SECONDS) for each in (seconds, seconds / 10))
    slot = next((each for each in range(last, first, -1) if _booked[each] < _PAUSES_IN_A_SLOT), None)
    if slot is None:
        return await pause(signal, seconds)
    _booked[slot] += 1
    try:
        return await pause(signal, slot * _SLOT_SECONDS - now)
    finally:
        _booked[slot] -= 1
        if not _booked[slot]:
            del _booked[slot]
