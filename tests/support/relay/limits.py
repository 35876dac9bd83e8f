"""The relay's three budgets: fixed windows for each key, opened by its first request."""

import time
from collections import Counter

from tests.support.relay.refusal import Refused


class RateLimits:
    """Off until `enable` is called. `refusals` counts by budget: burst, messages, http."""

    def __init__(self):
        self.ok_false = False
        self.refusals = Counter()
        self._budgets = {}
        self._windows = {}

    def enable(self, *, burst=50, messages=60, agent_messages=None, http=300, window=None, ok_false=False):
        """The defaults are the real relay's. `window` replaces its 5 s and 60 s.

        An EVENT over budget gets a bare NOTICE, or with `ok_false` the answer of later relays.
        """
        self.ok_false = ok_false
        self._windows.clear()
        self._budgets = {
            "burst": (burst, burst, window or 5),
            "messages": (messages, 2 * messages if agent_messages is None else agent_messages, window or 60),
            "http": (http, http, window or 60),
        }

    def disable(self):
        self._budgets = {}

    def spend(self, budget, pubkey, *, is_agent=False):
        if not self._budgets:
            return
        for_people, for_agents, length = self._budgets[budget]
        now = time.monotonic()
        ends_at, used = self._windows.get((budget, pubkey), (now, 0))
        if now >= ends_at:
            ends_at, used = now + length, 0
        self._windows[budget, pubkey] = (ends_at, used + 1)
        if used >= (for_agents if is_agent else for_people):
            self.refusals[budget] += 1
            raise Refused(f"rate-limited: quota exceeded; retry in {round(ends_at - now)}s", 429)
