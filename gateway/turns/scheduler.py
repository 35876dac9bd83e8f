"""Starting a turn whenever there is a batch, a free worker and nothing that says wait."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection

from gateway.model.changes import Arriving, LimitsChanged, Queued, SessionForgotten, Withdrawn
from gateway.model.clock import Clock
from gateway.model.message import AFTER_ALL_DATES
from gateway.model.plan import TurnPlan
from gateway.model.reasons import Rerun
from gateway.model.states import Cause
from gateway.nostr.ids import ChannelId
from gateway.store import amendments, conversations
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.turns.plan import HEARTBEAT, Claim, Planner, Switch
from gateway.turns.run import Run
from gateway.workers.pool import Pool


class Scheduler:
    def __init__(
        self,
        store: AgentStore,
        planner: Planner,
        pool: Pool,
        clock: Clock,
        *,
        new_run: Callable[[TurnPlan], Run],
        take_turn: Callable[[Run], Awaitable[None]],
        heartbeat_interval: float,
    ) -> None:
        self.last_active = clock.now()
        """When a turn last started or ended. Heartbeats do not count."""
        self._store = store
        self._planner = planner
        self._pool = pool
        self._clock = clock
        self._new_run = new_run
        self._take_turn = take_turn
        self._heartbeat_interval = self._next_heartbeat = math.inf
        self.set_heartbeat(heartbeat_interval)
        self._running: dict[str, Run] = {}
        self._none_running = asyncio.Event()
        self.is_draining = False
        self._wake = pool.on_free = store.signal(Arriving, Queued, LimitsChanged)
        store.listen(Queued, self._on_queued)
        store.listen(Withdrawn, self._on_withdrawn)
        store.listen(SessionForgotten, lambda forgotten: pool.retire(forgotten.key))

    @property
    def is_idle(self) -> bool:
        return not self._running and not self._pool.has_work

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                self._wake.clear()
                await self._clock.wait(self._wake, await self._start_turns(group))

    def set_heartbeat(self, interval: float) -> None:
        if (interval := interval or math.inf) != self._heartbeat_interval:
            self._heartbeat_interval, self._next_heartbeat = interval, self._clock.now() + interval

    def start_no_more(self) -> None:
        self.is_draining = True
        self._pool.want_permit(False)

    async def drain(self, grace: float) -> None:
        """Start no more turns. Those that do not end within `grace` are cancelled and queued again."""
        self.start_no_more()
        # A claim may be on its way back from the store. This empty commit returns after it.
        await self._store.run(lambda tx: None)
        if heartbeat := self._running.get(HEARTBEAT):
            heartbeat.interrupt(Rerun.RESTART)
        if self._running and not await self._clock.wait(self._none_running, self._clock.now() + grace):
            for run in self._running.values():
                run.interrupt(Rerun.RESTART)
            await self._none_running.wait()

    async def cancel_in_channel(self, channel: ChannelId) -> bool:
        """Says whether a turn was running there."""
        runs = self._runs_in(channel)
        for run in runs:
            await self._store.run(_cancel_turn, run.plan.conversation)
        return bool(runs)

    def stop_turns(self, ids: Collection[str]) -> None:
        """For turns whose messages another process has cancelled."""
        for run in self._running.values():
            if run.plan.id in ids:
                run.interrupt(Rerun.WITHDRAWAL)

    def switch_model(self, channel: ChannelId, model: str) -> str:
        """Returns the status for the live view. A running turn starts again with the new model."""
        runs, offered = self._runs_in(channel), self._pool.offered_models
        if offered is None and not runs:
            return "no_active_turn"
        if offered is not None and model not in offered:
            return "unsupported_model"
        self._planner.switched = Switch(model, channel, self._clock.now())
        for run in runs:
            run.interrupt(Rerun.RESTART)
        return "sent" if runs else "switched"

    async def _start_turns(self, group: asyncio.TaskGroup) -> float:
        """Returns when to look again, if nothing wakes the scheduler before."""
        claim, pinned, is_due = Claim(), list[str](), self._next_heartbeat <= self._clock.now()
        if is_due:
            self._next_heartbeat = self._clock.now() + self._heartbeat_interval
        while not self.is_draining and self._pool.has_free_slot:
            # A heartbeat never wakes a sleeping pool.
            is_due = is_due and self._pool.worker_count > 0 and HEARTBEAT not in self._running
            with self._pool.reserving() as has_worker:
                claim = await self._store.run(
                    self._planner.claim,
                    running=list(self._running),
                    held=self._pool.held,
                    pinned=(pinned := self._pool.pinned),
                    has_worker=has_worker,
                    or_heartbeat=is_due,
                    is_fallback_running=any(run.plan.is_fallback for run in self._running.values()),
                )
                if claim.plan is None:
                    break
                self._start(group, claim.plan)
        self._pool.want_permit(claim.needs_worker and not self.is_draining)
        # A conversation that is waiting for its own worker may move to another soon.
        return min(
            claim.next_due or math.inf, self._clock.now() + 1 if pinned else math.inf, self._next_heartbeat
        )

    def _start(self, group: asyncio.TaskGroup, plan: TurnPlan) -> None:
        """Nothing waits between the claim's commit and this, so the run hears of every later change."""
        self._pool.assign(plan)
        run = self._running[plan.conversation] = self._new_run(plan)
        self._none_running.clear()
        self._note_activity(plan)
        group.create_task(self._finish(run), name=f"turn {plan.id}")

    async def _finish(self, run: Run) -> None:
        await self._take_turn(run)
        del self._running[run.plan.conversation]
        self._note_activity(run.plan)
        if not self._running:
            self._none_running.set()
        self._wake.set()

    def _note_activity(self, plan: TurnPlan) -> None:
        if plan.cause is not Cause.HEARTBEAT:
            self.last_active = self._clock.now()

    def _on_queued(self, queued: Queued) -> None:
        for entry in queued.arrivals:
            if run := self._running.get(entry.conversation):
                run.arrived(entry)

    def _on_withdrawn(self, withdrawn: Withdrawn) -> None:
        seqs = set(withdrawn.seqs)
        for run in self._running.values():
            if any(message.seq in seqs for message in run.plan.batch):
                run.interrupt(Rerun.WITHDRAWAL)

    def _runs_in(self, channel: ChannelId) -> list[Run]:
        return [run for run in self._running.values() if run.plan.channel and run.plan.channel.id == channel]


def _cancel_turn(tx: Tx, conversation: str) -> None:
    conversations.forget_sessions(tx, conversation)
    amendments.cancel_work(tx, conversation, sent_by=AFTER_ALL_DATES)
