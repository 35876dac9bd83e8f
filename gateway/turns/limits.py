"""Which program may run next, or why messages wait: a pause, a usage limit or a budget. And for how long."""

import hashlib
import math
import random
import re
from typing import NamedTuple

import structlog

from gateway.acp.agents import command_identity
from gateway.config.live import LiveSettings
from gateway.config.settings import AgentSettings
from gateway.model.changes import LimitsChanged, Queued
from gateway.model.clock import Clock
from gateway.model.program import Program
from gateway.model.reasons import Dead, Wait
from gateway.model.text import moment
from gateway.nostr.identity import Identity
from gateway.nostr.ids import Pubkey
from gateway.outbox import marks
from gateway.outbox.compose import notice_to
from gateway.store import backlog, faults, outbox, roster, spending
from gateway.store.database import AgentStore
from gateway.store.faults import Fault
from gateway.store.spending import DAY_SECONDS, Spent, day_of
from gateway.store.transaction import Tx

log = structlog.get_logger()

# One guest may use this much of each daily budget, so that something is left for everybody else.
GUEST_SHARE = 0.5
# Agents that all resumed at once would run straight into the provider's rate limit.
_STAGGER_SECONDS = 10
# How long the other agents on a login wait for the one that is trying it.
_PROBE_SECONDS = 300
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

    @property
    def _budgets(self) -> tuple[float | None, ...]:
        settings = self._settings.now
        return (settings.daily_turns, settings.daily_tokens, settings.daily_usd)

    def shares_used(self, spent: Spent) -> list[float]:
        """Of turns, tokens and dollars; 0 where there is no budget."""
        return [used / budget if budget else 0.0 for used, budget in zip(spent, self._budgets, strict=True)]

    def is_over_share(self, tx: Tx, guest: Pubkey) -> bool:
        return max(self.shares_used(self._spent(tx, guest))) >= GUEST_SHARE

    def waiting(self, tx: Tx) -> Waiting | None:
        """Why no turn may start. It is recorded, for `status` and so that messages do not age meanwhile."""
        return self._update(tx, self._choose(tx)[1])

    def clearance(self, tx: Tx, *, running: int) -> Clearance | None:
        """Running turns are counted when they end, and together must not overshoot the budget."""
        (clearance, limited_until), turns = self._choose(tx), self._settings.now.daily_turns
        if self._update(tx, limited_until) or (turns and self._spent(tx).turns + running >= turns):
            return None
        return clearance

    def claim(self, tx: Tx, clearance: Clearance) -> bool:
        """One turn tries a program whose wait is over. False if another agent's has just begun to."""
        if clearance.can_fall_back:
            faults.avoid(tx, clearance.login, until=tx.now + _PROBE_SECONDS)
        return not clearance.is_probe or spending.claim_probe(tx, clearance.login, seconds=_PROBE_SECONDS)

    def lift(self, tx: Tx) -> None:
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
            text = waiting.reason.notice.format(until=moment(waiting.until or 0, self._settings.now.timezone))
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

    def _spent(self, tx: Tx, author: str = spending.EVERYONE) -> Spent:
        return spending.today(tx, author) if any(self._budgets) else Spent()

    def _update(self, tx: Tx, limited_until: float | None) -> Waiting | None:
        agent, waiting = roster.load(tx), None
        if limited_until is None and agent.wait == Wait.USAGE_LIMIT and agent.wait_until:
            # Another agent has lifted the limit. A wait that ends soon anyway has been staggered already.
            is_staggered = agent.wait_until <= tx.now + _STAGGER_SECONDS
            limited_until = agent.wait_until if is_staggered else tx.now + random.uniform(0, _STAGGER_SECONDS)
        if agent.paused:
            waiting = Waiting(Wait.PAUSED, None)
        elif max(self.shares_used(self._spent(tx))) >= 1:
            waiting = Waiting(Wait.BUDGET, next_day(tx.now))
        elif limited_until and limited_until > tx.now:
            waiting = Waiting(Wait.USAGE_LIMIT, limited_until)
        if (wait := waiting or (None, None)) != (agent.wait, agent.wait_until):
            backlog.set_wait(tx, *wait)
        return waiting


async def attend_waiting(limits: Limits, store: AgentStore, clock: Clock) -> None:
    """Keeps `Limits.attend` up to date until cancelled."""
    changed, arrived_or_changed = store.signal(LimitsChanged), store.signal(LimitsChanged, Queued)
    waiting = None
    while True:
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


def next_day(now: float) -> float:
    return (day_of(now) + 1) * DAY_SECONDS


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
