"""What `!usage` says. It names no other channel, since the people here may not know of it."""

from gateway.config.settings import AgentSettings
from gateway.model.budget import Budget, days_of
from gateway.nostr.ids import ChannelId
from gateway.store import charges, spending
from gateway.store.transaction import Tx
from gateway.turns import budgets


def report(tx: Tx, settings: AgentSettings, channel: ChannelId) -> str:
    in_force = budgets.in_force(settings, channel)
    lines = [
        f"- {title}: {line(tx, in_force, period, where)}"
        for title, period, where in (
            ("Today", "daily", None),
            ("This month", "monthly", None),
            ("Today, here", "daily", channel),
            ("This month, here", "monthly", channel),
        )
    ]
    for budget in in_force:
        if budget.is_for_each_person:
            lines.append(
                f"- Each person but the owner: {budget.written(budget.limit)} a day{' here' * bool(budget.channel)}"
            )
    return "\n".join(["What I have used, by days in UTC:", *lines])


def line(tx: Tx, in_force: tuple[Budget, ...], period: str, channel: ChannelId | None = None) -> str:
    """The turns, tokens and cost of a day or month, each with its budget."""
    days = days_of(period, tx.now)
    spent = charges.used(tx, days, channel, None) if channel else spending.total(tx, days)
    limits = {each.setting: each.limit for each in in_force if each.channel == channel}

    def of(unit: str, form: str = "{:,}") -> str:
        return f" of {form.format(limit)}" if (limit := limits.get(f"{period}_{unit}")) else ""

    is_known = spent.usd or not spent.turns or tx.agent in charges.agents_with_cost(tx.connection, days)
    cost = f"${spent.usd:.2f}{of('usd', '${:.2f}')}" if is_known else "cost unknown"
    # A turn that reaches a model uses tokens, so a sum of 0 means that the agent reported none.
    tokens = f"{spent.tokens:,.0f}" if spent.tokens or not spent.turns else "unknown"
    return f"{spent.turns:,.0f}{of('turns')} turns, {tokens}{of('tokens')} tokens, {cost}"
