"""Sharing one key's allowance of requests, so that nothing can crowd out a reply."""

import math
from collections import deque
from dataclasses import dataclass
from enum import StrEnum


class Lane(StrEnum):
    REPLY = "reply"
    LOOKUP = "lookup"
    CATCH_UP = "catch_up"
    CONTEXT = "context"
    COSMETIC = "cosmetic"


@dataclass(slots=True)
class Bucket:
    """Allows at most `per_minute` in any 60 s, `burst` of them at once."""

    burst: int
    per_minute: int
    _full_at: float = -math.inf

    @property
    def _interval(self) -> float:
        return 60 / (self.per_minute - self.burst)

    def wait(self, *, now: float, requests: int = 1) -> float:
        return max(0.0, self._full_at - (self.burst - requests) * self._interval - now)

    def spend(self, *, now: float) -> None:
        self._full_at = max(self._full_at, now) + self._interval


# The relay allows a key 300 requests a minute. Each share is (burst, per minute). Replies get the rest.
_SHARES = {Lane.LOOKUP: (12, 60), Lane.CATCH_UP: (20, 60), Lane.CONTEXT: (30, 75), Lane.COSMETIC: (24, 60)}
# When a rate limit ends, replies go first and reactions last.
_DELAY_AFTER_LIMIT = {Lane.REPLY: 0.0, Lane.COSMETIC: 10.0}
_BUSY_MINUTE = 150


class HttpBudget:
    def __init__(self) -> None:
        self._buckets = {lane: Bucket(*share) for lane, share in _SHARES.items()}
        self._recent: deque[float] = deque(maxlen=_BUSY_MINUTE)
        self._limited_until: dict[str | None, float] = {}

    def wait(self, lane: Lane, *, now: float, requests: int = 1, channel: str | None = None) -> float:
        """Seconds until this lane may send that many at once. `channel` is where an event is to be posted."""
        # Decoration gives way to any limit, since the relay does not say how far one reaches.
        ends = (
            until
            for where, until in self._limited_until.items()
            if where in (None, channel) or lane is Lane.COSMETIC
        )
        waits = [0.0, *(until + _DELAY_AFTER_LIMIT.get(lane, 1.0) - now for until in ends)]
        if lane in self._buckets:
            waits.append(self._buckets[lane].wait(now=now, requests=requests))
        if lane is Lane.COSMETIC and len(self._recent) == _BUSY_MINUTE:
            waits.append(self._recent[0] + 60 - now)
        return max(waits)

    def spend(self, lane: Lane, *, now: float) -> None:
        self._recent.append(now)
        if lane in self._buckets:
            self._buckets[lane].spend(now=now)

    def limit(self, seconds: float, *, now: float, channel: str | None = None) -> None:
        """A post's refusal may be about its channel alone. If it is not, one request elsewhere finds that out."""
        recent = {where: until for where, until in self._limited_until.items() if until > now - 60}
        self._limited_until = recent | {channel: max(recent.get(channel, now), now + seconds)}
