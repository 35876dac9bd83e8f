"""Why an agent may not start a turn: a pause, its provider's usage limit, or its budget."""

import hashlib
import random
import re
from typing import NamedTuple

from gateway.acp.agents import command_identity
from gateway.config.settings import AgentSettings
from gateway.model.reasons import Wait
from gateway.store.spending import DAY_SECONDS, Spent, day_of

# One guest may use this much of each daily budget, so that something is left for everybody else.
GUEST_SHARE = 0.5
_STAGGER_SECONDS = 10
_NAMES_A_LOGIN = re.compile(r"API_KEY|AUTH_TOKEN|BASE_URL|CREDENTIALS|PROFILE|PROVIDER|HOME$|CONFIG_DIR")


class Waiting(NamedTuple):
    reason: Wait
    until: float | None


class Throttle:
    """A copy of what the store says, so that deciding costs no query."""

    def __init__(self, settings: AgentSettings, *, paused: bool, limited_until: float | None) -> None:
        self.login = login_of(settings)
        self.paused = paused
        self.limited_until = limited_until
        """Once this has passed, one turn of one agent on the login finds out whether the limit has lifted."""
        self.may_be_in_outage = True
        """Whether a notice about a broken login or model may be standing."""
        self._budgets = (settings.daily_turns, settings.daily_tokens, settings.daily_usd)
        self._not_before = 0.0
        self._spent = (0, Spent())

    @property
    def has_budget(self) -> bool:
        return any(self._budgets)

    def spent(self, *, now: float) -> Spent:
        day, spent = self._spent
        return spent if day == day_of(now) else Spent()

    def note_spent(self, spent: Spent, *, now: float) -> None:
        self._spent = (day_of(now), spent)

    def shares_used(self, spent: Spent) -> list[float]:
        """Of turns, tokens and dollars; 0 where there is no budget."""
        return [used / budget if budget else 0.0 for used, budget in zip(spent, self._budgets, strict=True)]

    def waiting(self, *, now: float) -> Waiting | None:
        if self.paused:
            return Waiting(Wait.PAUSED, None)
        if max(self.shares_used(self.spent(now=now))) >= 1:
            return Waiting(Wait.BUDGET, next_day(now))
        until = max(self.limited_until or 0, self._not_before)
        return Waiting(Wait.USAGE_LIMIT, until) if until > now else None

    def allows_another(self, *, running: int, now: float) -> bool:
        """Running turns are counted when they end, and together must not overshoot the budget."""
        turns = self._budgets[0]
        return self.waiting(now=now) is None and (not turns or self.spent(now=now).turns + running < turns)

    def follow_login(self, limited_until: float | None, *, now: float) -> bool:
        """Take up what other agents on this login have found. Says whether that changed anything."""
        if limited_until == self.limited_until:
            return False
        if limited_until is None:
            # Agents that all resumed at once would run straight into the provider's rate limit.
            self._not_before = now + random.uniform(0, _STAGGER_SECONDS)
        self.limited_until = limited_until
        return True

    def resume(self) -> None:
        self.paused, self.limited_until, self._not_before = False, None, 0.0


def next_day(now: float) -> float:
    return (day_of(now) + 1) * DAY_SECONDS


def login_of(settings: AgentSettings) -> str:
    """Agents share a login if they run the same program, as the same user, with the same credentials."""
    credentials = sorted(item for item in settings.worker_env.items() if _NAMES_A_LOGIN.search(item[0]))
    parts = (command_identity(settings.agent_command), settings.agent_args, settings.worker_user, credentials)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
