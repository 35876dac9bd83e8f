"""Keeping an agent's live sessions within their cap."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from gateway.workers.slot import Slot


class SessionLimit:
    def __init__(
        self, slots: Sequence[Slot], limit: Callable[[], int], on_unlock: Callable[[], None]
    ) -> None:
        self._slots = slots
        self._limit = limit
        self._on_unlock = on_unlock
        self._making_room = asyncio.Lock()
        self._changed = asyncio.Event()
        self._opening = 0
        self._waiting = 0

    @property
    def count(self) -> int:
        return self._opening + sum(slot.session_count for slot in self._slots)

    @contextlib.asynccontextmanager
    async def opening(self, slot: Slot, key: str) -> AsyncIterator[None]:
        """Close the old session of this key, and others to stay within the cap, and count the new one."""
        while not await self._enter(slot, key):
            self._waiting += 1
            try:
                await self._changed.wait()
            finally:
                self._waiting -= 1
        try:
            yield
        finally:
            self._opening -= 1
            self._changed.set()

    async def after_turn(self, slot: Slot) -> None:
        """Call with the slot's lock held. A worker that is never idle would keep a waiting turn out for ever."""
        if self._waiting and self.count >= self._limit() and not slot.can_close:
            await slot.stop()

    def look_again(self) -> None:
        self._changed.set()

    async def _enter(self, slot: Slot, key: str) -> bool:
        async with self._making_room:
            for each in self._slots:
                await each.close_session(key, is_bystander=each is not slot)
            while self.count >= self._limit():
                if not await self._evict(slot):
                    self._changed.clear()
                    return False
            self._opening += 1
            return True

    async def _evict(self, asking: Slot) -> bool:
        """False, without having waited, if every session is on a worker that is busy and cannot close it."""
        closable = [
            (
                live.has_work,
                not (slot is asking or slot.is_free),
                not live.retired,
                live.used_at,
                slot.index,
                name,
            )
            for slot in self._slots
            if slot.can_close
            for name, live in slot.sessions.items()
            if name != slot.serving
        ]
        if closable:
            *_, index, name = min(closable)
            await self._slots[index].close_session(name, is_bystander=index != asking.index)
            return True
        # An agent that cannot close a session frees them only by ending.
        stoppable = [slot for slot in self._slots if slot.session_count and (slot is asking or slot.is_free)]
        victim = max(stoppable, key=lambda slot: (not slot.has_work, slot.session_count), default=None)
        if victim is asking:
            await asking.stop()
        elif victim is not None:
            try:
                async with victim.lock:
                    await victim.stop()
            finally:
                self._on_unlock()
        return victim is not None
