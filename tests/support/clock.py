"""A clock that moves only when a test moves it."""

import asyncio
import math

from gateway.model.clock import Clock


class FakeClock(Clock):
    def __init__(self, now=1_800_000_000.0):
        self._now = now
        self._sleepers = []

    def now(self):
        return self._now

    async def wait(self, signal, until=math.inf):
        rung = asyncio.Event()
        sleeper = (until, rung)
        self._sleepers.append(sleeper)
        waits = [asyncio.create_task(event.wait()) for event in (signal, rung)]
        try:
            if until > self._now:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            else:
                await asyncio.sleep(0)
        finally:
            self._sleepers.remove(sleeper)
            for each in waits:
                each.cancel()
        was_set = signal.is_set()
        signal.clear()
        return was_set

    def advance(self, seconds):
        self._now += seconds
        for until, rung in self._sleepers:
            if until <= self._now:
                rung.set()
