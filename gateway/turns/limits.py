"""Which program may run next, or why messages wait: a pause, a usage limit or a budget. And for how long."""

import hashlib
import math
import random
import re
from collections.abc import Sequence
from typing import NamedTuple

import structlog

from gateway.acp.agents import command_identity
from gateway.config.live import LiveSettings
from gateway.config.settings import AgentSettings
from gateway.model.changes import LimitsChanged, Queued, SettingsChanged
from gateway.model.clock import Clock
from gateway.model.message import Message
from gateway.model.plan import TurnPlan
from gateway.model.program import Program
from gateway.model.reasons import Dead, Wait
from gateway.model.text import moment
from gateway.nostr.identity import Identity
from gateway.outbox import marks
from gateway.outbox.compose import notice_to
from gateway.store import backlog, charges, faults, outbox, roster, spending
from gateway.store.database import AgentStore
from gateway.store.faults import Fault
from gateway.store.spending import Spent
from gateway.store.transaction import Tx
from gateway.turns import budgets

log = structlog.get_logger()

# Agents that all resumed at once would run straight into the provider's rate limit.
_STAGGER_SECONDS = 10
# How long the other agents on a login wait for the one that is trying it.
_PROBE_SECONDS = 300
_CLOCK_SKEW_SECONDS = 5
# Giving notices and expiring both read the whole backlog, so neither is done for every message of a burst.
_LEAST_INTERVAL_SECONDS = 0.5
_NAMES_A_LOGIN = re.compile(r"API_KEY|AUTH_TOKEN|BASE_URL|CREDENTIALS|PROFILE|PROVIDER|HOME$|CONFIG_DIR")


class Waiting(NamedTuple):
    reason: Wait
    until: float | None


class Clearance(NamedTuple):
    """What the next turn may run with."""

    program: Program
    login: str
    is_probe: bool = False
    is_fallback: bool = False
    can_fall_back: bool = False
    follows_outage: bool = False


class Limits:
    """It holds no state: each answer is read from the store, where other agents and commands may change it."""

    def __init__(self, settings: LiveSettings, identity: Identity) -> None:
        self._settings = settings
        self._identity = identity
        self._known = (settings.now, _by_login(settings.now))

    @property
    def _programs(self) -> dict[str, Program]:
        # Every claim asks, and naming a login reads its whole environment.
        if (settings := self._settings.now) is not self._known[0]:
            self._known = (settings, _by_login(settings))
        return self._known[1]

    def shares_used(self, spent: Spent) -> list[float]:
        """Of the day's turns, tokens and dollars; 0 where there is no budget."""
        settings = self._settings.now
        limits = (settings.daily_turns, settings.daily_tokens, settings.daily_usd)
        return [used / limit if limit else 0.0 for used, limit in zip(spent, limits, strict=True)]

    def holds_back(self, tx: Tx, batch: Sequence[Message], *, is_joining: bool = False) -> bool:
        """Whether a budget has postponed any of these. Joining a running turn takes no turn of a budget."""
        settings = self._settings.now
        return budgets.holds_back(tx, settings, batch, self._identity) or (
            not is_joining and budgets.waits_for_running(tx, settings, batch)
        )

    def allows_heartbeat(self, tx: Tx) -> bool:
        """A budget that is lifted for the owner's messages stays spent for everything else."""
        return not budgets.spent(tx, budgets.in_force(self._settings.now))

    def forbids_more(self, tx: Tx, plan: TurnPlan) -> bool:
        """Whether another turn like this one would have to wait."""
        return self.waiting(tx) is not None or budgets.is_overdrawn(tx, plan)

    def waiting(self, tx: Tx) -> Waiting | None:
        """Why no turn may start. It is recorded, for `status` and so that messages do not age meanwhile."""
        return self._update(tx, self._choose(tx)[1])

    def clearance(self, tx: Tx, *, running: int) -> Clearance | None:
        """Running turns are counted when they end, and together must not overshoot the budget."""
        clearance, limited_until = self._choose(tx)
        if self._update(tx, limited_until) or (
            running and budgets.stopping_all(tx, self._settings.now, running=running)
        ):
            return None
        return clearance

    def is_last_resort(self, tx: Tx, clearance: Clearance) -> bool:
        """Whether the program is failing, and no other would take over from it."""
        return not clearance.can_fall_back and clearance.login in faults.load(tx)

    def claim(self, tx: Tx, clearance: Clearance) -> bool:
        """One turn tries a program whose wait is over. False if another agent's has just begun to."""
        if clearance.can_fall_back:
            faults.avoid(tx, clearance.login, until=tx.now + _PROBE_SECONDS)
        return not clearance.is_probe or spending.claim_probe(tx, clearance.login, seconds=_PROBE_SECONDS)

    def lift(self, tx: Tx) -> bool:
        """Try every login again. Says whether a spent budget was lifted for the owner's messages."""
        self._lift_logins(tx)
        return budgets.lift_for_owner(tx, self._settings.now)

    def _lift_logins(self, tx: Tx) -> None:
        for login in self._programs:
            lift_limit(tx, login)
            faults.avoid(tx, login, until=tx.now)

    def failing(self, tx: Tx) -> list[tuple[Program, Fault]]:
        known = faults.load(tx)
        return [(program, known[login]) for login, program in self._programs.items() if login in known]

    def _choose(self, tx: Tx) -> tuple[Clearance, float | None]:
        """The first program that is not failing, and until when its usage limit lasts, if it has one."""
        logins = list(programs := self._programs)
        first, limits = logins[0], spending.limited_until(tx, logins)
        if len(logins) == 1:
            return Clearance(programs[first], first, is_probe=first in limits), limits.get(first)
        failing = faults.load(tx)
        usable_at = {
            login: max(limits.get(login, 0), failing[login].avoid_until if login in failing else 0)
            for login in logins
        }
        usable = [login for login, at in usable_at.items() if at <= tx.now]
        # When all have failed, the first is run or waited for as if there were no other.
        login = usable[0] if usable else first
        clearance = Clearance(
            programs[login],
            login,
            is_probe=login in limits,
            is_fallback=login != first,
            can_fall_back=login != first or len(usable) > 1,
            follows_outage=login in failing and failing[login].kind == faults.OUTAGE,
        )
        if not usable and limits.get(first, 0) > tx.now:
            return clearance, min(usable_at.values())
        return clearance, limits.get(login)

    def attend(self, tx: Tx) -> tuple[Waiting | None, float]:
        """Tell the channels of a wait, or else bury what has waited too long. Also returns when to call again."""
        limited_until = self._choose(tx)[1]
        if waiting := self._update(tx, limited_until):
            spent = budgets.stopping_all(tx, self._settings.now)
            period = "monthly" if any(budget.period == "monthly" for budget in spent) else "daily"
            text = waiting.reason.notice.format(
                period=period, until=moment(waiting.until or 0, self._settings.now.timezone)
            )
            for message in backlog.newest_in_each_channel(tx):
                if marks.is_first_of_wait(tx, waiting.reason, message.channel):
                    outbox.add(tx, notice_to(self._identity, [message], text))
            return waiting, waiting.until or math.inf
        # A probe that fails is the same wait going on, and is not announced again.
        if limited_until is None:
            marks.end_waits(tx)
        while groups := backlog.expire(tx, self._settings.now.max_age):
            for group in groups:
                if marks.is_first_dead_letter(tx, Dead.EXPIRED, group[0].conversation):
                    outbox.add(tx, notice_to(self._identity, group, Dead.EXPIRED.notice))
        # Nothing that is admitted from now on can expire before what is here already.
        return None, max(
            backlog.oldest_age_origin(tx) + self._settings.now.max_age, tx.now + _LEAST_INTERVAL_SECONDS
        )

    def _update(self, tx: Tx, limited_until: float | None) -> Waiting | None:
        agent, waiting = roster.load(tx), None
        if agent.wait == Wait.USAGE_LIMIT and (agent.wait_since or 0) > tx.now + _CLOCK_SKEW_SECONDS:
            # The clock was ahead when the limit was dated. If it still holds, the next turn dates it again.
            roster.change(tx, wait_since=tx.now)  # Or the jump would be added to each message's age.
            self._lift_logins(tx)
            agent, limited_until = roster.load(tx), None
        if limited_until is None and agent.wait == Wait.USAGE_LIMIT and agent.wait_until:
            # Another agent has lifted the limit. A wait that ends soon anyway has been staggered already.
            is_staggered = agent.wait_until <= tx.now + _STAGGER_SECONDS
            limited_until = agent.wait_until if is_staggered else tx.now + random.uniform(0, _STAGGER_SECONDS)
        if agent.paused:
            waiting = Waiting(Wait.PAUSED, None)
        elif spent := budgets.stopping_all(tx, self._settings.now):
            waiting = Waiting(Wait.BUDGET, max(budget.ends(tx.now) for budget in spent))
        elif limited_until and limited_until > tx.now:
            waiting = Waiting(Wait.USAGE_LIMIT, limited_until)
        if (wait := waiting or (None, None)) != (agent.wait, agent.wait_until):
            backlog.set_wait(tx, *wait)
        return waiting


async def attend_waiting(limits: Limits, store: AgentStore, clock: Clock) -> None:
    """Keeps `Limits.attend` up to date until cancelled."""
    changed, arrived_or_changed = store.signal(LimitsChanged), store.signal(LimitsChanged, Queued)
    # A budget may have been raised while the agent was stopped, or by a reload.
    waiting, reloaded = None, store.signal(SettingsChanged)
    reloaded.set()
    while True:
        if reloaded.is_set():
            reloaded.clear()
            await store.run(charges.release)
        earlier, (waiting, until) = waiting, await store.run(limits.attend)
        if waiting is None:
            await clock.wait(changed, until)
            continue
        if waiting != earlier:
            log.warning("agent_waiting", reason=waiting.reason, until=waiting.until and moment(waiting.until))
        if not await clock.wait(changed, min(until, clock.now() + _LEAST_INTERVAL_SECONDS)):
            await clock.wait(arrived_or_changed, until)


def lift_limit(tx: Tx, login: str) -> None:
    """The agent that lifts a limit goes on at once."""
    spending.lift_limit(tx, login)
    if roster.load(tx).wait == Wait.USAGE_LIMIT:
        backlog.set_wait(tx, None, None)


def _by_login(settings: AgentSettings) -> dict[str, Program]:
    first, *others = settings.programs
    # The first login is named as 0.1.0 names it, so that old and new replicas share its usage limit.
    programs = {login_of(first, settings.worker_user): first}
    return programs | {f"{login_of(each, settings.worker_user)} {each.model or ''}": each for each in others}


def login_of(program: Program, user: str | None) -> str:
    """Agents share a login if they run the same program, as the same user, with the same credentials."""
    credentials = sorted(item for item in program.env.items() if _NAMES_A_LOGIN.search(item[0]))
    parts = (command_identity(program.command), program.args, user, credentials)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
