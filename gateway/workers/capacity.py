"""The cap on workers in one process, shared fairly among its agents."""

import asyncio
from collections import Counter


class WorkerCap:
    """A permit that comes free goes to the waiting agent that has fewest, and among equals to the first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: Counter[object] = Counter()
        self._waiting: dict[object, asyncio.Event] = {}
        self._granted: set[object] = set()
        self.leaving = 0
        """Workers that are being stopped to make room."""
        self.holders: set[asyncio.Event] = set()
        """Set when an agent begins to wait, so that idle workers can give way."""

    def take(self, agent: object) -> bool:
        if agent in self._granted:
            self._granted.remove(agent)
            return True
        if self._held.total() >= self._limit:
            return False
        self._held[agent] += 1
        return True

    def release(self, agent: object) -> None:
        self._held -= Counter([agent])
        if self._waiting:
            winner = min(self._waiting, key=self._held.__getitem__)
            self._held[winner] += 1
            self._granted.add(winner)
            self._waiting.pop(winner).set()

    def wait(self, agent: object, granted: asyncio.Event) -> None:
        """Ask for one permit. `granted` is set when `take` will succeed."""
        if agent in self._granted or self._held.total() < self._limit:
            granted.set()
        elif agent not in self._waiting:
            self._waiting[agent] = granted
            for holder in self.holders:
                holder.set()

    def stop_waiting(self, agent: object) -> None:
        self._waiting.pop(agent, None)
        if agent in self._granted:
            self._granted.remove(agent)
            self.release(agent)

    def should_give_way(self, agent: object, *, idle: bool) -> bool:
        """An idle worker gives way to any other agent; one that may have more to do, only to one with fewer."""
        others = (other for other in self._waiting if other != agent)
        return sum(idle or self._held[other] < self._held[agent] for other in others) > self.leaving
