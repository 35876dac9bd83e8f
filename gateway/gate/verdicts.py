"""What is known about authors: a verdict, or when to ask again. A failed lookup is never a verdict."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from gateway.model.backoff import doubling
from gateway.nostr.ids import Pubkey

CAPACITY = 256
SIBLING_SECONDS = 86400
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

    def priority(self, now: float) -> tuple[int, float]:
        if self.verdict is Verdict.INDETERMINATE and self.until <= now:
            return 0, self.until
        return (2 if self.verdict is Verdict.SIBLING else 1), 0


class VerdictCache:
    """When it is full, overdue failures are evicted first and siblings last, each by least recent use."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._records: OrderedDict[Pubkey, _Record] = OrderedDict()
        # A turn's messages are judged again on the store's thread, and reading a verdict reorders the records.
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Pubkey]:
        return iter(self._records)

    def is_sibling(self, author: Pubkey, *, now: float) -> bool | None:
        """None if there is no verdict on the author, or it has lapsed."""
        with self._lock:
            if (record := self._records.get(author)) is None:
                return None
            self._records.move_to_end(author)
        if record.verdict is Verdict.INDETERMINATE or now >= record.until:
            return None
        return record.verdict is Verdict.SIBLING

    def retry_at(self, author: Pubkey) -> float | None:
        """When the author may be looked up again, or None if their last lookup did not fail."""
        record = self._records.get(author)
        return record.until if record and record.verdict is Verdict.INDETERMINATE else None

    def remember(self, author: Pubkey, verdict: Verdict, *, now: float) -> Verdict:
        """Returns the verdict that stands. A failed lookup leaves a sibling one, until it is tried again."""
        with self._lock:
            earlier = self._records.pop(author, None)
            failures, lasts = 0, SIBLING_SECONDS if verdict is Verdict.SIBLING else float(NOT_SIBLING_SECONDS)
            if verdict is Verdict.INDETERMINATE and earlier and earlier.verdict is Verdict.SIBLING:
                verdict, lasts = Verdict.SIBLING, LONGEST_RETRY_SECONDS
            elif verdict is Verdict.INDETERMINATE:
                failures = earlier.failures + 1 if earlier else 1
                lasts = doubling(failures, first=FIRST_RETRY_SECONDS, limit=LONGEST_RETRY_SECONDS)
            if len(self._records) >= self._capacity:
                # Of records with equal priority `min` takes the first, which is the least recently used.
                del self._records[min(self._records, key=lambda other: self._records[other].priority(now))]
            self._records[author] = _Record(verdict, now + lasts, failures)
        return verdict
