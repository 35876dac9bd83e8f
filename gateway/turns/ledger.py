"""What one turn used, and what it found out about the agent's login."""

from collections.abc import Iterable
from typing import NamedTuple

from gateway.model.outcome import Cancelled, Completed, Failure, FailureKind, Outcome, TurnResult
from gateway.nostr.ids import Pubkey
from gateway.outbox import marks
from gateway.outbox.agent import Agent
from gateway.store import spending
from gateway.store.spending import Spent
from gateway.store.transaction import Tx
from gateway.turns.fate import limit_ends
from gateway.turns.limits import Throttle


class Balance(NamedTuple):
    spent_today: Spent
    limited_until: float | None
    at: float
    """Midnight can pass before it is applied, and one day's total must not count for the next."""


class Ledger:
    def __init__(self, agent: Agent, throttle: Throttle, *, is_probe: bool) -> None:
        """A probe is the turn that finds out whether a usage limit has lifted."""
        self._agent = agent
        self._throttle = throttle
        self._is_probe = is_probe
        self._used = Spent()

    def add(self, result: TurnResult) -> None:
        """However many prompts it takes, it counts as one turn."""
        tokens, usd = 0, 0.0
        if usage := result.usage:
            tokens = usage.total_tokens or (usage.input_tokens or 0) + (usage.output_tokens or 0)
            usd = usage.cost_usd or 0.0
        # A turn that the provider turned away has not been had.
        turned_away = isinstance(result.outcome, Failure) and not tokens
        used = self._used
        self._used = Spent(max(used.turns, int(not turned_away)), used.tokens + tokens, used.usd + usd)

    def write(self, tx: Tx, outcome: Outcome, guests: Iterable[Pubkey]) -> Balance:
        """Once this is committed, pass the result to `apply`."""
        throttle = self._throttle
        if throttle.has_budget:
            for guest in guests:
                spending.add(tx, self._used, guest)
        if throttle.may_be_in_outage and isinstance(outcome, Completed):
            marks.end_outage(tx)

        limited_until = None
        if isinstance(outcome, Failure) and outcome.kind is FailureKind.USAGE_LIMIT:
            limited_until = limit_ends(outcome, now=tx.now)
        elif self._is_probe and isinstance(outcome, Cancelled):
            limited_until = tx.now  # It found out nothing, so the next turn probes.
        if limited_until is not None:
            spending.limit_login(tx, throttle.login, until=limited_until)
        elif self._is_probe:
            spending.lift_limit(tx, throttle.login)
        return Balance(spending.add(tx, self._used), limited_until, tx.now)

    def apply(self, outcome: Outcome, balance: Balance) -> None:
        agent, throttle = self._agent, self._throttle
        throttle.note_spent(balance.spent_today, now=balance.at)
        if self._is_probe or balance.limited_until is not None:
            throttle.limited_until = balance.limited_until
        if not isinstance(outcome, Cancelled):
            throttle.may_be_in_outage = isinstance(outcome, Failure)
        agent.count(agent.metrics.tokens, amount=self._used.tokens)
        agent.count(agent.metrics.cost, amount=self._used.usd)
