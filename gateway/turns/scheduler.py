"""Starting turns whenever there is a batch, a worker and nothing that says wait."""

import asyncio
import math
import time
from collections.abc import Collection, Sequence

import structlog

from gateway.acp.options import offered
from gateway.gate.loops import LoopGuard
from gateway.model.backoff import pause
from gateway.model.message import Entry
from gateway.model.reasons import Dead, Refusal, Rerun
from gateway.nostr.ids import ChannelId
from gateway.store import amendments, conversations
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import EventOutcome
from gateway.turns import heartbeat
from gateway.turns.claim import Claim, Claimer, Wish
from gateway.turns.questions import Approvals
from gateway.turns.settle import recover
from gateway.turns.sitting import Sitting, Workshop
from gateway.turns.turn import Turn
from gateway.turns.waits import Waits

log = structlog.get_logger()


class Dispatcher:
    def __init__(self, shop: Workshop, loops: LoopGuard, approvals: Approvals) -> None:
        self.approvals = approvals
        self.throttle = shop.throttle
        self.last_active = time.monotonic()
        """When a channel's turn last started or ended. Heartbeats do not count."""
        self._shop = shop
        self._agent = agent = shop.equipment.agent
        self._pool = shop.pool
        self._loops = loops
        self._claimer = Claimer(agent, loops, shop.throttle)
        self._waits = Waits(agent, shop.throttle)
        self._running: dict[str, Sitting] = {}
        self._none_running = asyncio.Event()
        self._is_draining = False
        self._next_heartbeat = time.time() + (agent.settings.heartbeat_interval or math.inf)

    @property
    def is_idle(self) -> bool:
        return not self._running

    def is_busy(self, conversation: str) -> bool:
        return conversation in self._running

    def arrived(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if isinstance(turn := self._running.get(entry.conversation), Turn):
                turn.arrived(entry)
        if entries:
            self._agent.wake_turns.set()
            self._agent.wake_reactions.set()

    def withdraw(self, cancelled: Collection[int]) -> None:
        """Stop the turns that hold any of these messages, which the store has already cancelled."""
        if cancelled:
            self._agent.wake_reactions.set()
            for turn in self._turns():
                if any(message.seq in cancelled for message in turn.batch):
                    turn.interrupt(Rerun.WITHDRAWAL)

    def rotate(self, conversation: str) -> None:
        self._pool.retire(conversation)
        if sitting := self._running.get(conversation):
            sitting.forget_session()

    async def cancel_in_channel(self, channel: ChannelId) -> bool:
        turns = self._turns(channel)
        for turn in turns:
            self.withdraw(await self._agent.store.run(_cancel_turn, turn.conversation))
            self.rotate(turn.conversation)
        return bool(turns)

    def switch_model(self, channel: ChannelId, model: str) -> str:
        """Returns the status for the live view. A running turn starts again with the new model."""
        configs = [live.session.config for slot in self._pool.slots for live in slot.sessions.values()]
        if not configs and not self._turns(channel):
            return "no_active_turn"
        if configs and not any(model in offered(config, "model") for config in configs):
            return "unsupported_model"
        self._shop.chosen_model = model
        for turn in self._turns(channel):
            turn.interrupt(Rerun.RESTART)
        return "sent" if self._turns(channel) else "switched"

    async def recover(self) -> None:
        """Call before anything else touches the inbox."""
        letters = await self._agent.store.run(recover, self._agent)
        self._agent.count(self._agent.metrics.dead_letters, Dead.EXHAUSTED, amount=letters)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                self._agent.wake_turns.clear()
                wake_at = math.inf if self._is_draining else await self._dispatch(group)
                await pause(self._agent.wake_turns, None if wake_at == math.inf else wake_at - time.time())

    async def drain(self, grace: float) -> None:
        """Start no more turns. Those that do not end within `grace` are cancelled and queued again."""
        self._is_draining = True
        self._pool.want_place(False)
        if isinstance(beat := self._running.get(heartbeat.CONVERSATION), heartbeat.Heartbeat):
            beat.stop()
        # A claim may be on its way back from the store; this is behind it.
        await self._agent.store.run(lambda tx: None)
        if self._running and not await pause(self._none_running, grace):
            for turn in self._turns():
                turn.interrupt(Rerun.RESTART)
            await self._none_running.wait()

    async def _dispatch(self, group: asyncio.TaskGroup) -> float:
        """Start what can start. Returns when to look again, if nothing wakes the dispatcher before."""
        wake_at = await self._waits.attend()
        claim = None
        while not self._is_draining and self._may_start():
            tied = self._pool.tied
            with self._pool.reserving() as has_worker:
                wish = Wish(list(self._running), tied, has_worker, self.throttle.limited_until is not None)
                claim = await self._agent.store.run(self._claimer.claim, wish)
                self._note(claim, wish)
                if claim.batch:
                    turn = Turn(self._shop, self.approvals, self._claimer, claim, is_probe=wish.must_probe)
                    self._launch(group, turn)
                    continue
                if has_worker and self._is_heartbeat_due():
                    is_probe = self.throttle.limited_until is not None
                    self._launch(group, heartbeat.Heartbeat(self._shop, is_probe=is_probe))
            # A conversation that is waiting for its own worker may move on soon.
            wake_at = min(wake_at, claim.next_due or math.inf, time.time() + 1 if tied else math.inf)
            break
        self._pool.want_place(claim is not None and claim.needs_worker and not self._is_draining)
        if self._next_heartbeat <= time.time():
            self._next_heartbeat = time.time() + self._agent.settings.heartbeat_interval
        return min(wake_at, self._next_heartbeat)

    def _may_start(self) -> bool:
        has_slot = any(slot.is_free for slot in self._pool.slots)
        return has_slot and self.throttle.allows_another(running=len(self._running), now=time.time())

    def _is_heartbeat_due(self) -> bool:
        is_awake = self._pool.worker_count > 0 and not self._is_draining and self._may_start()
        return is_awake and self._next_heartbeat <= time.time() and not self.is_busy(heartbeat.CONVERSATION)

    def _note(self, claim: Claim, wish: Wish) -> None:
        agent = self._agent
        if wish.must_probe and self.throttle.follow_login(claim.limited_until, now=time.time()):
            agent.wake_turns.set()
        for message in claim.refused:
            agent.count(agent.metrics.events, EventOutcome.REFUSED)
            log.info(
                "event_refused",
                author=message.event.pubkey,
                event_id=message.event.id,
                reason=Refusal.LOOP_LIMIT,
            )
        if claim.noticed:
            agent.wake_publisher.set()
        if claim.batch or claim.refused:
            agent.wake_reactions.set()
        if claim.batch:
            self.last_active = time.monotonic()
            waited = time.time() - min(message.due_at for message in claim.batch)
            agent.metrics.queue_wait.labels(agent.settings.name).observe(max(waited, 0))
            if self._loops.counts(claim.batch):
                self._loops.watch(claim.batch[0].channel)

    def _launch(self, group: asyncio.TaskGroup, sitting: Sitting) -> None:
        self._running[sitting.conversation] = sitting
        self._none_running.clear()
        group.create_task(self._see_through(sitting), name=f"turn {sitting.info.id}")

    async def _see_through(self, sitting: Sitting) -> None:
        await sitting.run()
        del self._running[sitting.conversation]
        if isinstance(sitting, Turn):
            self.last_active = time.monotonic()
        if not self._running:
            self._none_running.set()
        self._agent.wake_turns.set()
        self._agent.wake_reactions.set()

    def _turns(self, channel: ChannelId | None = None) -> list[Turn]:
        turns = (sitting for sitting in self._running.values() if isinstance(sitting, Turn))
        return [turn for turn in turns if channel in (None, turn.batch[0].channel)]


def _cancel_turn(tx: Tx, conversation: str) -> list[int]:
    conversations.forget_session(tx, conversation)
    return amendments.cancel_work(tx, conversation, sent_by=2**40)
