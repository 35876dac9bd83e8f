"""Budgets: which apply, whose messages they hold back, and warning the owner."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import structlog

from gateway.config.settings import AgentSettings
from gateway.model.budget import Budget
from gateway.model.message import Destination, Message
from gateway.model.plan import TurnPlan
from gateway.model.reasons import Postponed
from gateway.model.states import Trust
from gateway.model.text import moment
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.outbox import marks, notices
from gateway.outbox.compose import add_notice, notice_to
from gateway.store import channels, charges, outbox, overview, spending, turns
from gateway.store.transaction import Tx

log = structlog.get_logger()

SETTINGS = ("daily_turns", "daily_tokens", "daily_usd", "monthly_usd", "person_daily_usd")
# One guest may use this much of each budget, so that something is left for everybody else.
GUEST_SHARE = 0.5
WARNING_SHARE = 0.8
# A running turn that takes a channel's last turn may yet fail, and be free.
_LOOK_AGAIN_SECONDS = 2


def in_force(settings: AgentSettings, channel: ChannelId | None = None) -> tuple[Budget, ...]:
    """The agent's budgets, and then those that the channel's file sets."""
    there = settings.for_channel(channel)
    own = [name for name in SETTINGS if there.channel_file and name in there.channel_file.keys]
    return (
        *(Budget(name, limit) for name in SETTINGS if (limit := getattr(settings, name))),
        *(Budget(name, limit, channel) for name in own if (limit := getattr(there, name))),
    )


def used(tx: Tx, budget: Budget) -> float:
    days = budget.days(tx.now)
    if budget.channel or budget.person:
        spent = charges.used(tx, days, budget.channel, budget.person)
    else:
        spent = spending.total(tx, days)
    # Ten turns of $0.10 add up to a little less than a dollar.
    return round(float(getattr(spent, budget.unit)), 9)


def stopping_all(tx: Tx, settings: AgentSettings, *, running: int = 0) -> list[Budget]:
    """The agent's budgets that are spent, or that its running turns will spend, and that are not lifted."""
    return [
        budget
        for budget in in_force(settings)
        if not budget.is_for_each_person
        and used(tx, budget) + running * (budget.unit == "turns") >= budget.limit
        and not marks.is_lifted(tx, budget)
    ]


def spent(tx: Tx, budgets: Sequence[Budget]) -> list[Budget]:
    """The budgets that are used up. Those that count for each person are left out."""
    return [each for each in budgets if not each.is_for_each_person and used(tx, each) >= each.limit]


def lift_for_owner(tx: Tx, settings: AgentSettings) -> bool:
    """Let the owner's messages pass each spent budget until its period ends. Says whether any was spent."""
    every = {budget for channel in (None, *settings.by_channel) for budget in in_force(settings, channel)}
    for budget in (lifted := spent(tx, list(every))):
        marks.lift_for_owner(tx, budget)
    charges.release(tx)
    return bool(lifted)


def holds_back(tx: Tx, settings: AgentSettings, batch: Sequence[Message], identity: Identity) -> bool:
    """Postpone the messages that a budget does not cover, and say so once. Says whether there were any."""
    if not (budgets := in_force(settings, batch[0].channel)):
        return False
    for first in {(message.asker, message.trust): message for message in batch}.values():
        theirs = [each for each in batch if (each.asker, each.trust) == (first.asker, first.trust)]
        if found := _in_the_way(tx, budgets, first):
            until = found.ends(tx.now)
            reason = _reason(found)
            charges.postpone(tx, theirs, reason, until=until, everywhere=not found.channel)
            if marks.is_first_over_budget(tx, found, first.channel):
                text = reason.notice.format(period=found.period, until=moment(until, settings.timezone))
                outbox.add(tx, notice_to(identity, theirs, text))
            return True
    return False


def waits_for_running(tx: Tx, settings: AgentSettings, batch: Sequence[Message]) -> bool:
    """Postpone the batch briefly if the turns that run in its channel will spend that channel's budget of turns."""
    for budget in in_force(settings, batch[0].channel):
        if budget.channel and budget.unit == "turns" and not marks.is_lifted(tx, budget):
            running = sum(
                turn.channel == budget.channel for turn in turns.still_open(tx.connection, tx.agent)
            )
            if used(tx, budget) + running >= budget.limit:
                charges.postpone(tx, batch, None, until=tx.now + _LOOK_AGAIN_SECONDS, everywhere=False)
                return True
    return False


def is_overdrawn(tx: Tx, plan: TurnPlan) -> bool:
    """Whether a budget would hold back another turn for the same people."""
    return any(_in_the_way(tx, plan.budgets, message) for message in plan.messages)


def warn_owner(tx: Tx, plan: TurnPlan, identity: Identity) -> None:
    """Once for each budget and period. Call it when the turn has been charged."""
    for budget in _charged_to(plan):
        share = round((amount := used(tx, budget)) / budget.limit, 9)
        if share < WARNING_SHARE or not marks.is_first_near_budget(tx, budget):
            continue
        log.warning(
            "budget_nearly_spent", budget=budget.setting, channel=budget.channel, person=budget.person
        )
        # The owner's next message gets the notice that the agent waits, and one is enough.
        is_agents_daily = budget.setting.startswith("daily") and not budget.channel
        if share >= 1 and is_agents_daily and plan.owner in plan.askers:
            continue
        if plan.owner and (place := _where_the_owner_is(tx, plan, plan.owner)):
            person = budget.person and overview.person_names(tx.connection, [budget.person]).get(
                budget.person
            )
            channel = plan.channel.name if plan.channel else ""
            text = notices.budget_warning(budget, amount, channel, person)
            add_notice(tx, identity, text, place, tagging=[plan.owner])


def _in_the_way(tx: Tx, budgets: Sequence[Budget], message: Message) -> Budget | None:
    """Of the budgets that leave this message nothing, the one that ends last."""
    author, is_owner = message.asker, message.trust is Trust.OWNER
    is_owners_own = is_owner and not message.is_unpublished
    found = [each for each in spent(tx, budgets) if not (is_owners_own and marks.is_lifted(tx, each))]
    for budget in () if is_owner else budgets:
        if budget.is_for_each_person or message.trust is Trust.GUEST:
            share = 1 if budget.is_for_each_person else GUEST_SHARE
            if used(tx, theirs := replace(budget, person=author)) >= share * budget.limit:
                found.append(theirs)
    return max(found, key=lambda budget: budget.ends(tx.now), default=None)


def _reason(budget: Budget) -> Postponed:
    if budget.person:
        return Postponed.PERSON_BUDGET if budget.is_for_each_person else Postponed.GUEST_SHARE
    return Postponed.CHANNEL_BUDGET if budget.channel else Postponed.AGENT_BUDGET


def _charged_to(plan: TurnPlan) -> Iterator[Budget]:
    for budget in plan.budgets:
        if budget.is_for_each_person:
            yield from (replace(budget, person=asker) for asker in plan.askers if asker != plan.owner)
        else:
            yield budget


def _where_the_owner_is(tx: Tx, plan: TurnPlan, owner: Pubkey) -> Destination | None:
    """Their DM; else the turn's place, if they can read it; else the smallest channel that they are in."""
    shared = [stored.channel for stored in channels.load(tx) if owner in stored.channel.roles]
    shared.sort(key=lambda channel: (len(channel.roles), not channel.is_dm, channel.id))
    has_dm = bool(shared) and shared[0].is_two_person_dm
    if not has_dm and plan.channel and (owner in plan.channel.roles or not plan.channel.roles):
        return plan.place
    return Destination.top_of(shared[0]) if shared else None
