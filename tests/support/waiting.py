"""Waiting for state that offers no signal, such as a row written by another process."""

import asyncio
import inspect
import time


async def until(condition, timeout=10, interval=0.02):
    """Return the first true result of `condition`, which may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if time.monotonic() >= deadline:
            raise AssertionError(f"after {timeout} s, {_describe(condition)} still gives {result!r}")
        await asyncio.sleep(interval)


def _describe(condition):
    try:
        return f"`{inspect.getsource(condition).strip()}`"
    except (OSError, TypeError):
        return repr(condition)
