"""A due schedule becomes an inbox row, in the transaction that moves it on to its next time."""

import math
from collections.abc import Callable
from dataclasses import replace

import structlog

from gateway.intake.unpublished import unpublished_entry
from gateway.model import timing
from gateway.model.changes import Buried, ScheduleFired, ScheduleRefused, SchedulesChanged
from gateway.model.clock import Clock
from gateway.model.message import Entry
from gateway.model.reasons import Origin
from gateway.model.schedule import (
    FIRING,
    LATE_SECONDS,
    MAX_FAILURES,
    STANDING,
    Firing,
    FiringResult,
    Schedule,
    ScheduleState,
)
from gateway.model.states import UNFINISHED, State
from gateway.model.text import duration, moment
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId
from gateway.outbox import notices
from gateway.outbox.compose import add_notice
from gateway.store import admission, schedules
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics

log = structlog.get_logger()

# Timers stand still while the machine sleeps, and do not follow a clock that is set.
_LONGEST_WAIT_SECONDS = 30


class Schedules:
    def __init__(
        self,
        store: AgentStore,
        identity: Identity,
        metrics: AgentMetrics,
        clock: Clock,
        *,
        has_thread_sessions: Callable[[ChannelId], bool],
    ) -> None:
        self._store = store
        self._identity = identity
        self._metrics = metrics
        self._clock = clock
        self._has_thread_sessions = has_thread_sessions
        self._changed = store.signal(SchedulesChanged, Buried)
        store.listen(ScheduleFired, self._on_fired)
        store.listen(ScheduleRefused, lambda refused: metrics.schedule_refusals.inc(refused.limit))

    async def run(self) -> None:
        while True:
            standing = await self._store.run(self.attend)
            for state in STANDING:
                self._metrics.schedules.set(sum(each.state is state for each in standing), state)
            times = [each.due_at for each in standing if each.state is ScheduleState.ACTIVE]
            until = min(*times, self._clock.now() + _LONGEST_WAIT_SECONDS) if times else math.inf
            await self._clock.wait(self._changed, until)

    def attend(self, tx: Tx) -> list[Schedule]:
        """Returns the schedules that stand afterwards."""
        if not (standing := schedules.standing(tx)):
            return []
        last_firings = schedules.last_firings(tx)
        for schedule in standing:
            last = last_firings.get(schedule.id)
            if last is State.DEAD and not schedule.has_last_failed:
                schedule = self._count_failure(tx, schedule)
            if schedule.state is ScheduleState.ACTIVE and schedule.due_at <= tx.now:
                self._fire(tx, schedule, last)
        return schedules.standing(tx)

    def _count_failure(self, tx: Tx, schedule: Schedule) -> Schedule:
        failures, state = schedule.failures + 1, schedule.state
        if failures >= MAX_FAILURES:
            state = ScheduleState.SUSPENDED
            text = notices.schedule_suspended(schedule.id, schedule.text, failures)
            people = [] if schedule.from_agent else [schedule.creator]
            add_notice(tx, self._identity, text, schedule.to, tagging=people)
        schedules.change(
            tx, schedule.id, failures=failures, has_last_failed=True, state=state, state_at=tx.now
        )
        return replace(schedule, failures=failures, has_last_failed=True, state=state)

    def _fire(self, tx: Tx, schedule: Schedule, last: State | None) -> None:
        if last in UNFINISHED:
            schedules.change(tx, schedule.id, skipped=schedule.skipped + 1)
            tx.announce(ScheduleFired(schedule.id, FiringResult.SKIPPED, None))
        else:
            entry, delay = self._entry(tx, schedule), tx.now - schedule.due_at
            result = FiringResult.LATE if delay >= LATE_SECONDS else FiringResult.ON_TIME
            detail = f"{schedule.id}, due {moment(schedule.due_at, seconds=True)}"
            detail += f", {duration(delay)} late" if result is FiringResult.LATE else ""
            admission.record(tx, [replace(entry, origin=(Origin.SCHEDULE, detail))])
            # A dead letter that was replayed and answered ends a run of failures too.
            failures = schedule.failures if schedule.has_last_failed and last is not State.DONE else 0
            schedules.change(
                tx, schedule.id, last_event=entry.event.id, has_last_failed=False, failures=failures
            )
            tx.announce(ScheduleFired(schedule.id, result, entry.event.id))
        # Counting from now, and not from the time that was due, makes one firing of all that were missed.
        if schedule.cron and (due_at := timing.next_time(schedule.cron, schedule.zone, after=tx.now)):
            schedules.change(tx, schedule.id, due_at=due_at)
        else:
            schedules.end(tx, schedule.id, ScheduleState.FIRED)

    def _entry(self, tx: Tx, schedule: Schedule) -> Entry:
        to = schedule.to if schedule.cron else schedules.in_thread_of_answer(tx, schedule.to, schedule.origin)
        return unpublished_entry(
            self._identity,
            schedule.text,
            what=FIRING,
            key=Firing(schedule.id, schedule.created_at, schedule.due_at, schedule.link, schedule.zone).key,
            at=tx.now,
            author=schedule.creator,
            trust=schedule.trust,
            to=to,
            conversation=f"{to.channel}/{schedule.session}"
            if self._has_thread_sessions(to.channel)
            else to.channel,
            from_agent=schedule.from_agent,
            sibling_of=schedule.sibling_of,
        )

    def _on_fired(self, fired: ScheduleFired) -> None:
        self._metrics.schedule_firings.inc(fired.result)
        log.info("schedule_due", schedule=fired.schedule, result=fired.result, event_id=fired.event_id)
