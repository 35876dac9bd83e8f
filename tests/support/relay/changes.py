"""Waiting for the double's state without polling."""

import asyncio


class Changes:
    def __init__(self):
        self._signal = asyncio.Event()

    def announce(self):
        self._signal.set()
        self._signal.clear()

    async def wait(self, check, timeout, explain):
        """Return the first true result of `check`, or fail with what `explain` says."""
        try:
            async with asyncio.timeout(timeout):
                while not (result := check()):
                    await self._signal.wait()
        except TimeoutError:
            raise AssertionError(f"after {timeout} s: {explain()}") from None
        return result
