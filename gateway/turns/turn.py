"""One batch's turn: the prompt, what arrives meanwhile, and the answer."""

import asyncio
import random
import time
from collections.abc import Sequence

import structlog

from gateway.acp.agents import profile_for
from gateway.acp.outcome import Completed, Failure, Outcome
from gateway.acp.permissions import PermissionRequest
from gateway.acp.prompt import Prompt
from gateway.activity.turn_info import TurnInfo
from gateway.backoff import pause
from gateway.config.settings import Dedup, Handling
from gateway.message import Entry, Message, Post, Purpose
from gateway.nostr.threads import thread_of
from gateway.posts import notices
from gateway.posts.compose import Destination, compose, people_who_asked
from gateway.posts.mentions import names_for
from gateway.states import Rerun, Trust
from gateway.store import backlog, outbox
from gateway.store.spending import Spent
from gateway.store.transaction import Tx
from gateway.tools.scope import Scope
from gateway.turns import repeats
from gateway.turns.approvals import Approvals
from gateway.turns.claim import Claim, guests_of
from gateway.turns.fate import Fate, Policy, Requeue, fate_of_answer, fate_of_failure
from gateway.turns.settle import Settled, Settlement
from gateway.turns.sitting import Sitting, Workshop
from gateway.turns.slot import LiveSession

log = structlog.get_logger()

# "Still working" is said at one, three, nine… times the setting.
_PROGRESS_FACTOR = 3


class Turn(Sitting):
    def __init__(self, shop: Workshop, approvals: Approvals, claim: Claim) -> None:
        self.batch: list[Message] = []
        conversation = claim.batch[0].conversation
        slot = shop.pool.take(conversation)
        info = TurnInfo(claim.turn, slot.index, None, [], time.time())
        super().__init__(shop, slot, conversation, info, Scope(None, trusted=True, turn=claim.turn))
        self._approvals = approvals
        self._more = asyncio.Event()
        self._stopped_for: Rerun | None = None
        self._was_prompted = False
        self._set_batch(claim.batch)

    def interrupt(self, why: Rerun) -> None:
        self._stopped_for = self._stopped_for or why
        self.stop()

    def arrived(self, entry: Entry) -> None:
        """A message has been queued in this turn's conversation."""
        handling = self._agent.settings.multiple_event_handling
        # One that is answered elsewhere can neither join this turn nor replace it.
        if entry.place != self.batch[0].place:
            return
        self._more.set()
        by_owner = handling is Handling.OWNER_INTERRUPT and entry.trust is Trust.OWNER
        if self._was_prompted and (handling is Handling.INTERRUPT or by_owner):
            self.interrupt(Rerun.SUPERSEDED)

    def _set_batch(self, batch: list[Message]) -> None:
        self.batch = batch
        self.info.destination = self.scope.destination = Destination.of(batch)
        self.info.event_ids = [message.event.id for message in batch]
        # Rights that were lowered stay so: a message that was put back may have been seen all the same.
        self.scope.trusted &= all(message.trust.is_full for message in batch)

    async def _attempt(self) -> Outcome:
        prompter, first = self._shop.equipment.prompter, self.batch[0]
        has_own_session = first.conversation != first.channel
        live, is_new = await self._session(
            self._agent.channel(first.channel), first.place if has_own_session else None
        )
        if is_new and (opening := prompter.first_message(live.pending_instructions)):
            outcome = await self._outcome_of(self._send(live, opening))
            if not isinstance(outcome, Completed):
                return outcome
            live.has_instructions = True
        # What came while the worker was starting belongs to this batch.
        if self._more.is_set():
            await self._take_more("joined")
        async with self._stoppable():
            draft = await prompter.turn(
                self.batch, live.told, live.worker, instructions=live.pending_instructions
            )
        prompt = self._send(live, draft.blocks, self._ask)
        self._was_prompted = True
        log.info("turn_started", turn=self.info.id, channel=first.channel, event_ids=self.info.event_ids)

        async with asyncio.TaskGroup() as group:
            group.create_task(self._attend(live, prompt), name="follow-ups")
            outcome = await self._outcome_of(prompt)
            self._more.set()
        if isinstance(outcome, Completed):
            live.told.add(draft)
            # An agent that was given a slash command may have ignored the instructions that came with it.
            live.has_instructions |= not draft.is_command
        return outcome

    async def _ask(self, request: PermissionRequest) -> bool:
        return await self._approvals.ask(request, Destination.of(self.batch), self.info.id)

    async def _attend(self, live: LiveSession, prompt: Prompt) -> None:
        """While the prompt runs, steer follow-ups into it and say now and then that it is still going."""
        settings, started = self._agent.settings, time.monotonic()
        progress_after = settings.progress_after if people_who_asked(self.batch) else 0
        steers = settings.multiple_event_handling is Handling.STEER
        while self._prompt is prompt:
            seconds = started + progress_after - time.monotonic() if progress_after else None
            if not await pause(self._more, seconds):
                text = notices.progress(progress_after)
                post = compose(self._agent.identity, Purpose.NOTICE, text, Destination.of(self.batch))
                await self._agent.store.run(outbox.add, post, self.info.id)
                self._agent.wake_publisher.set()
                progress_after *= _PROGRESS_FACTOR
            elif steers and prompt.can_steer and not self._shop.throttle.waiting(now=time.time()):
                await self._steer(live, prompt)

    async def _steer(self, live: LiveSession, prompt: Prompt) -> None:
        before = self.batch
        if not (more := await self._take_more("steered into")):
            return
        draft = await self._shop.equipment.prompter.steer(more, live.worker)
        if await prompt.steer(draft.blocks):
            log.info("turn_steered", turn=self.info.id, event_ids=[message.event.id for message in more])
            live.told.add(draft)
        else:
            self._set_batch(before)
            await self._agent.store.run(Settlement(self._agent, self.info.id, more).requeue, None)

    async def _take_more(self, how: str) -> list[Message]:
        def take(tx: Tx, batch: Sequence[Message]) -> list[Message]:
            more = backlog.more_for(tx, batch)
            backlog.start(tx, more, self.info.id, how=how)
            return more

        self._more.clear()
        more = await self._agent.store.run(take, self.batch)
        self._set_batch([*self.batch, *more])
        self._agent.wake_reactions.set()
        return more

    async def _conclude(self, outcome: Outcome) -> None:
        agent, reply, stands_for_reply = self._agent, None, None
        fate: Fate = Requeue(self._stopped_for if self._was_prompted else None)
        if isinstance(outcome, Completed):
            fate, reply, stands_for_reply = await self._answer(outcome)
        elif isinstance(outcome, Failure):
            fate = fate_of_failure(
                outcome, self.batch, self._policy(), now=time.time(), chance=random.random()
            )
        session = self._close_out(outcome)

        def write(tx: Tx) -> tuple[Settled, tuple[Spent, float | None]]:
            settled = Settlement(agent, self.info.id, self.batch).write(tx, fate, reply, stands_for_reply)
            return settled, self._account(tx, outcome, session, guests_of(self.batch))

        settled, accounts = await agent.store.run(write)
        self._accounted(outcome, *accounts)
        agent.wake_publisher.set()
        self._report(outcome, settled)

    async def _answer(self, outcome: Completed) -> tuple[Fate, Post | None, str | None]:
        agent, to = self._agent, Destination.of(self.batch)
        # A post counts if it is where the askers will look: in the thread of any of them, or at top level.
        roots = {None, *(thread.root for thread in (to.thread, *to.fallbacks) if thread)}
        sent = [
            each
            for each in self.scope.sent
            if each.destination.channel == to.channel
            and (each.destination.thread and each.destination.thread.root) in roots
        ]
        self_signed = []
        if agent.settings.share_key:
            events = await repeats.self_signed_posts(agent, to.channel, since=self.info.started_at)
            self_signed = [
                event.content for event in events if ((at := thread_of(event)) and at.root) in roots
            ]
        fate = fate_of_answer(
            outcome,
            self.batch,
            has_posted=bool(sent or self_signed),
            is_repeat=repeats.is_answered_by(outcome.answer, self_signed),
        )
        if fate.answer is None:
            return fate, None, sent[-1].post_id if sent else None
        names = await names_for(
            agent, agent.channel(to.channel), fate.answer, (m.event.pubkey for m in self.batch)
        )
        reply = compose(
            agent.identity, Purpose.REPLY, fate.answer, to, tagging=people_who_asked(self.batch), names=names
        )
        return (
            fate,
            reply,
            next((each.post_id for each in sent if repeats.is_same(fate.answer, each.text)), None),
        )

    def _policy(self) -> Policy:
        settings, worker = self._agent.settings, self._slot.worker
        return Policy(
            retry_limit=0 if settings.dedup is Dedup.DROP else settings.retry_limit,
            retry_delay=settings.retry_delay,
            turn_cap=settings.max_turn_duration,
            model=(self._live and self._live.session.model) or settings.model,
            login_hint=(worker.info.profile if worker else profile_for(settings.agent_command)).login_hint,
        )

    def _report(self, outcome: Outcome, settled: Settled) -> None:
        agent, seconds = self._agent, time.time() - self.info.started_at
        agent.count(agent.metrics.turns, settled.outcome)
        agent.metrics.turn_duration.labels(agent.settings.name).observe(seconds)
        agent.metrics.batch_size.labels(agent.settings.name).observe(len(self.batch))
        fields = {"turn": self.info.id, "outcome": settled.outcome, "seconds": round(seconds, 3)}
        if isinstance(outcome, Failure):
            log.warning("turn_failed", **fields, kind=outcome.kind, error=outcome.detail)
        else:
            log.info("turn_ended", **fields)
        for reason in settled.dead_letters:
            agent.count(agent.metrics.dead_letters, reason)
            log.error("dead_letter", reason=reason, turn=self.info.id, event_ids=self.info.event_ids)
