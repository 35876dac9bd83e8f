import asyncio
from collections import Counter

from gateway.model import backoff


async def test_routine_pauses_end_apart_and_never_late(monkeypatch):
    waits, signal = [], asyncio.Event()

    async def noting(signal, seconds):
        waits.append(seconds)
        await signal.wait()

    monkeypatch.setattr(backoff, "pause", noting)
    monkeypatch.setattr(backoff.time, "monotonic", lambda: 1000.0)
    pauses = asyncio.gather(*(backoff.staggered_pause(signal, 60) for _ in range(2000)))
    await asyncio.sleep(0)
    signal.set()
    await pauses

    assert max(Counter(waits).values()) == 12
    assert 6 <= min(waits) <= max(waits) <= 60
    assert not backoff._booked
