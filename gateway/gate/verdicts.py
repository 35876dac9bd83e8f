"""What is known about authors: a verdict, or when to ask again. A failed lookup is never a verdict."""

import math
from dataclasses import dataclass
from enum import StrEnum

from cachetools import Cache

from gateway.model.backoff import doubling
from gateway.nostr.ids import Pubkey

CAPACITY = 256
NOT_SIBLING_SECONDS = 3600
FIRST_RETRY_SECONDS = 5
LONGEST_RETRY_SECONDS = 60


class Verdict(StrEnum):
    SIBLING = "sibling"
    NOT_SIBLING = "not_sibling"
    INDETERMINATE = "indeterminate"


@dataclass(slots=True)
class _Record:
    verdict: Verdict
    until: float
    """When a verdict lapses, or when an indeterminate author may be looked up again."""
    failures: int
    last_use: int


class VerdictCache(Cache[Pubkey, _Record]):
    def __init__(self, capacity: int = CAPACITY) -> None:
        super().__init__(capacity)
        self._uses = 0
        self._now = -math.inf

    def is_sibling(self, author: Pubkey, *, now: float) -> bool | None:
        """None unless one or the other is proven."""
        record = self.get(author)
        if record is None:
            return None
        record.last_use = self._use()
        if record.verdict is Verdict.INDETERMINATE or now >= record.until:
            return None
        return record.verdict is Verdict.SIBLING

    def retry_at(self, author: Pubkey) -> float | None:
        """The author's deadline, or None if their last lookup did not fail."""
        record = self.get(author)
        return record.until if record and record.verdict is Verdict.INDETERMINATE else None

    def remember(self, author: Pubkey, verdict: Verdict, *, now: float) -> None:
        failures, lasts = 0, math.inf
        if verdict is Verdict.INDETERMINATE:
            failures = self[author].failures + 1 if author in self else 1
            lasts = doubling(failures, first=FIRST_RETRY_SECONDS, limit=LONGEST_RETRY_SECONDS)
        elif verdict is Verdict.NOT_SIBLING:
            lasts = NOT_SIBLING_SECONDS
        self._now = now
        self[author] = _Record(verdict, now + lasts, failures, self._use())

    def popitem(self) -> tuple[Pubkey, _Record]:
        """The cache calls this once for a new author at capacity, and never for a known one."""
        author, _ = min(self.items(), key=lambda item: self._worth(item[1]))
        return author, self.pop(author)

    def _worth(self, record: _Record) -> tuple[int, float]:
        if record.verdict is Verdict.INDETERMINATE and record.until <= self._now:
            return 0, record.until
        return (2 if record.verdict is Verdict.SIBLING else 1), record.last_use

    def _use(self) -> int:
        self._uses += 1
        return self._uses
