"""The time, as one object that a test can replace."""

import asyncio
import math
import time

from gateway.model.backoff import pause


class Clock:
    def now(self) -> float:
        """Unix seconds."""
        return time.time()

    async def wait(self, signal: asyncio.Event, until: float = math.inf) -> bool:
        """Sleep until the signal is set or `now` reaches `until`. Clears the signal, and says whether it was set."""
        return await pause(signal, None if until == math.inf else until - self.now())

    async def sleep(self, seconds: float) -> None:
        await self.wait(asyncio.Event(), self.now() + seconds)
