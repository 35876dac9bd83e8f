"""The relay's time, for dating what the relay will judge by its own clock."""

import contextlib
import time
from email.utils import parsedate_to_datetime

# `Date` is in whole seconds and takes time to arrive, so within this margin the local clock is the better one.
_AGREEMENT_SECONDS = 2.0
# The relay refuses a signed request that is over 60 s off. The rest allows for the request's duration.
_ACCEPTED_SECONDS = 90.0
# A wrong time zone is less than a day off. A `Date` beyond that is more likely a broken server's.
_PLAUSIBLE_SECONDS = 86_400.0


class RelayClock:
    """Runs on the monotonic clock from the last `Date` header, so a jump of the local clock does not move it."""

    def __init__(self) -> None:
        self._offset: float | None = None

    def now(self) -> float:
        """The local time until the relay has stated its own."""
        local = time.time()
        relay = local if self._offset is None else time.monotonic() + self._offset
        return local if abs(relay - local) <= _AGREEMENT_SECONDS else relay

    def observe(self, date: str, *, accepted_our_time: bool) -> None:
        """If the relay accepted a request that the local clock dated, a far-off `Date` is a proxy's mistake."""
        stated = local = time.time()
        with contextlib.suppress(ValueError, OverflowError):
            stated = parsedate_to_datetime(date).timestamp() + 0.5
        is_credible = abs(stated - local) <= (_ACCEPTED_SECONDS if accepted_our_time else _PLAUSIBLE_SECONDS)
        self._offset = stated - time.monotonic() if date and is_credible else None
