"""What a session does between prompts: its background work, and the late turns that report on it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from gateway.acp.events import BackgroundChanged, Event
from gateway.acp.late import LateTurn
from gateway.model.clock import Clock
from gateway.model.message import Destination
from gateway.model.plan import Owed, TurnPlan
from gateway.nostr.identity import Identity
from gateway.outbox import notices
from gateway.outbox.compose import notice_to, people_who_asked
from gateway.store import conversations, outbox
from gateway.store.database import AgentStore
from gateway.store.errors import LeaseLost
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics
from gateway.turns.limits import Limits
from gateway.turns.plan import HEARTBEAT, new_turn_id, open_turn
from gateway.turns.run import Run
from gateway.turns.settle import tell_of_lost_work
from gateway.workers.pool import Pool
from gateway.workers.slot import LiveSession, Slot

log = structlog.get_logger()

MAX_IN_A_ROW = 20
_REPORTING = "my report on work that had finished"


class LateTurns:
    _group: asyncio.TaskGroup

    def __init__(
        self,
        store: AgentStore,
        identity: Identity,
        limits: Limits,
        pool: Pool,
        metrics: AgentMetrics,
        clock: Clock,
        *,
        new_run: Callable[[TurnPlan, tuple[LiveSession, LateTurn]], Run],
        take_turn: Callable[[Run], Awaitable[None]],
    ) -> None:
        self._store = store
        self._identity = identity
        self._limits = limits
        self._pool = pool
        self._metrics = metrics
        self._clock = clock
        self._new_run = new_run
        self._take_turn = take_turn
        self._running: dict[Run, tuple[LiveSession, LateTurn]] = {}
        self._none_running = asyncio.Event()
        self._is_stopping = False
        pool.on_session = self._watch

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._group:
            try:
                await asyncio.Event().wait()
            finally:
                self._let_all_go()

    async def drain(self, *, until: float) -> None:
        """Late turns may go on until then. What they have said is posted, and lost work is told of."""
        if self._running:
            await self._clock.wait(self._none_running, until)
        self._let_all_go()
        for _, late in self._running.values():
            late.finish()
        if self._running:
            await self._none_running.wait()

    def _let_all_go(self) -> None:
        self._is_stopping = True
        for slot in self._pool.slots:
            for live in slot.sessions.values():
                live.let_go()

    def _watch(self, slot: Slot, live: LiveSession) -> None:
        if live.key != HEARTBEAT and not self._is_stopping:
            live.session.on_late = partial(self._start, slot, live)
            live.session.listen(partial(self._on_event, live))
            live.on_close = partial(self._on_close, live)

    def _on_event(self, live: LiveSession, event: Event) -> None:
        if isinstance(event, BackgroundChanged):
            self._save(live)

    def _start(self, slot: Slot, live: LiveSession, late: LateTurn) -> None:
        earlier = _plan_of(late.origin)
        live.late_turns += 1
        if live.late_turns > MAX_IN_A_ROW:
            log.warning("late_turn_limit", conversation=earlier.conversation)
            self._metrics.late_turn_limits.inc()
            late.cancel()
            notice = notice_to(self._identity, earlier.messages, notices.too_many_late_turns(MAX_IN_A_ROW))
            self._write(partial(outbox.add, post=notice))
            self._close(live)
            return
        plan = earlier.late(new_turn_id(), now=self._clock.now(), trust=live.trust, worker=slot.index)
        run = self._new_run(plan, (live, late))
        self._running[run], live.is_in_late_turn = (live, late), True
        self._none_running.clear()
        self._write(partial(open_turn, plan=plan))
        self._save(live)
        self._group.create_task(self._finish(run, live), name=f"turn {plan.id}")

    async def _finish(self, run: Run, live: LiveSession) -> None:
        await self._take_turn(run)
        # No limit can hold back what an agent does by itself, except by closing its session.
        if await self._store.run(self._limits.forbids_more, run.plan):
            self._close(live)
        del self._running[run]
        live.is_in_late_turn = any(each is live for each, _ in self._running.values())
        self._save(live)
        if not self._running:
            self._none_running.set()

    def _close(self, live: LiveSession) -> None:
        live.retired = True
        live.let_go()
        self._pool.look_again()

    def _save(self, live: LiveSession) -> None:
        """Store what a crash would lose, so that the next start can say so."""
        if live.on_close:
            reports = [(_REPORTING, late.origin) for each, late in self._running.values() if each is live]
            owed = _owed([*_work_of(live), *reports])
            self._write(partial(conversations.save_background, key=live.key, owed=owed))
        self._pool.look_again()

    def _on_close(self, live: LiveSession) -> None:
        work = _work_of(live)
        if not (work or live.is_in_late_turn):
            return
        why = "the gateway stopped" if self._is_stopping else "its session had to end"
        if work and live.seconds_left_for_work <= 0:
            why = "it ran for longer than a turn may"
        owed = _owed(work)

        def tell(tx: Tx) -> None:
            conversations.save_background(tx, live.key, owed)
            tell_of_lost_work(tx, self._identity, why, live.key)

        self._write(tell)

    def _write(self, work: Callable[[Tx], object]) -> None:
        """For callers that cannot wait. The store runs work in the order in which it was given."""
        self._store.run(work).add_done_callback(_log_failure)


def _log_failure(written: "asyncio.Future[object]") -> None:
    if (error := written.exception()) and not isinstance(error, LeaseLost):
        log.error("background_not_written", error=str(error))


def _plan_of(origin: object) -> TurnPlan:
    assert isinstance(origin, Run)
    return origin.plan


def _work_of(live: LiveSession) -> list[tuple[str, object]]:
    return [(work.title, work.origin) for work in live.session.background]


def _owed(work: list[tuple[str, object]]) -> list[Owed]:
    titles: dict[object, list[str]] = {}
    for title, origin in work:
        titles.setdefault(origin, []).append(title)
    batches = ((_plan_of(origin).messages, names) for origin, names in titles.items())
    return [
        Owed(tuple(names), Destination.of(batch), tuple(people_who_asked(batch))) for batch, names in batches
    ]
