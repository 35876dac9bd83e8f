"""Messages that wait: stopping their clocks and saying why, or burying those that have waited too long."""

import math
import time

import structlog

from gateway.model.reasons import Dead, Wait
from gateway.model.text import moment
from gateway.outbox import marks, notices
from gateway.outbox.agent import Agent
from gateway.outbox.compose import notice_to
from gateway.store import backlog, outbox
from gateway.store.transaction import Tx
from gateway.turns.limits import Throttle, Waiting

log = structlog.get_logger()

# Both jobs read the whole backlog, so neither is done for every message of a burst.
_LEAST_INTERVAL_SECONDS = 0.5


class Waits:
    def __init__(self, agent: Agent, throttle: Throttle) -> None:
        self._agent = agent
        self._throttle = throttle
        self._recorded: tuple[Waiting | None, bool] | None = None
        self._next_notices = 0.0
        self._next_expiry = 0.0

    async def attend(self) -> float:
        """Returns when it next needs to be called, if nothing happens before."""
        store, now = self._agent.store, time.time()
        waiting = self._throttle.waiting(now=now)
        state = (waiting, self._throttle.limited_until is not None)
        if state != self._recorded:
            await store.run(self._record, *state)
            if waiting:
                log.warning(
                    "agent_waiting",
                    reason=waiting.reason,
                    until=waiting.until and moment(waiting.until),
                )
            self._recorded, self._next_notices = state, 0
        if waiting is None:
            if now >= self._next_expiry:
                await self._expire()
            return self._next_expiry
        if now < self._next_notices:
            return self._next_notices
        self._next_notices = now + _LEAST_INTERVAL_SECONDS
        await store.run(self._give_notice, waiting)
        self._agent.wake_publisher.set()
        return waiting.until or math.inf

    def _record(self, tx: Tx, waiting: Waiting | None, is_limited: bool) -> None:
        backlog.set_wait(tx, *waiting or (None, None))
        # A probe that fails is the same wait going on, and is not announced again.
        if waiting is None and not is_limited:
            marks.end_waits(tx)

    def _give_notice(self, tx: Tx, waiting: Waiting) -> None:
        text = Wait.PAUSED.notice
        if waiting.until:
            text = (notices.budget if waiting.reason is Wait.BUDGET else notices.usage_limit)(waiting.until)
        for message in backlog.newest_in_each_channel(tx):
            if marks.is_first_of_wait(tx, waiting.reason, message.channel):
                outbox.add(tx, notice_to(self._agent.identity, [message], text))

    async def _expire(self) -> None:
        agent, max_age = self._agent, self._agent.settings.max_age

        def expire(tx: Tx) -> int:
            groups = backlog.expire(tx, max_age)
            for group in groups:
                if marks.is_first_dead_letter(tx, Dead.EXPIRED, group[0].conversation):
                    outbox.add(tx, notice_to(agent.identity, group, Dead.EXPIRED.notice))
            return len(groups)

        while letters := await agent.store.run(expire):
            log.error("dead_letter", reason=Dead.EXPIRED, conversations=letters)
            agent.count(agent.metrics.dead_letters, Dead.EXPIRED, amount=letters)
            agent.store_changed()
        # Nothing that is admitted from now on can expire before what is here already.
        oldest = await agent.store.run(backlog.oldest_age_origin)
        self._next_expiry = max(oldest + max_age, time.time() + _LEAST_INTERVAL_SECONDS)
