"""One batch's turn: the prompt, what arrives meanwhile, and the answer."""

import asyncio
import random
import time
from dataclasses import replace

import structlog

from gateway.acp.agents import profile_for
from gateway.acp.prompt import Prompt
from gateway.config.settings import Dedup, Handling
from gateway.model.backoff import pause
from gateway.model.message import Entry, Message, Purpose
from gateway.model.outcome import Completed, Failure, Outcome
from gateway.model.question import Decision, Question, QuestionKind
from gateway.model.reasons import Rerun
from gateway.model.states import Trust
from gateway.outbox import notices
from gateway.outbox.compose import Destination, compose, people_who_asked
from gateway.store import outbox
from gateway.turns.claim import Claim, Claimer, guests_of
from gateway.turns.fate import AwaitReset, Bury, Policy, Requeue, Retry, fate_of_failure
from gateway.turns.questions import Approvals
from gateway.turns.reply import Reply, reply_to
from gateway.turns.settle import Settled, Settlement
from gateway.turns.sitting import Sitting, Workshop
from gateway.workers.slot import LiveSession

log = structlog.get_logger()

# "Still working" is said at one, three, nine… times the setting.
_PROGRESS_FACTOR = 3


class Turn(Sitting):
    def __init__(
        self, shop: Workshop, approvals: Approvals, claimer: Claimer, claim: Claim, *, is_probe: bool
    ) -> None:
        super().__init__(shop, claim.batch[0].conversation, claim.turn, is_probe=is_probe)
        self.batch: list[Message] = []
        self._approvals = approvals
        self._claimer = claimer
        self._more = asyncio.Event()
        self._stopped_for: Rerun | None = None
        self._takes_joiners = True
        self._asked_at: float | None = None
        """When the worker was last given one of the batch."""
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
        replaces = not self._takes_joiners and (handling is Handling.INTERRUPT or by_owner)
        if replaces and self._may_take_more():
            self.interrupt(Rerun.SUPERSEDED)

    def _may_take_more(self) -> bool:
        return self._shop.throttle.waiting(now=time.time()) is None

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
                self.forget_session()  # Or the next attempt would go without the first message.
                return outcome
            live.has_instructions = True
        # What came while the worker was starting belongs to this batch.
        self._takes_joiners = False
        if self._more.is_set() and self._may_take_more():
            await self._take_more("joined")
        async with self._stoppable():
            draft = await prompter.turn(
                self.batch, live.told, live.worker, instructions=live.pending_instructions
            )
        prompt = self._send(live, draft.blocks, self._ask)
        self._asked_at = time.time()
        log.info("turn_started", turn=self.info.id, channel=first.channel, event_ids=self.info.event_ids)

        async with asyncio.TaskGroup() as group:
            if self._agent.settings.multiple_event_handling is Handling.STEER:
                group.create_task(self._steer_follow_ups(live, prompt), name="follow-ups")
            progress = group.create_task(self._note_progress(), name="progress notes")
            outcome = await self._outcome_of(prompt)
            progress.cancel()
            # Steering is not cancelled: it has to put back what it took and did not deliver.
            self._more.set()
        if isinstance(outcome, Completed):
            live.told.add(draft)
            # An agent that was given a slash command may have ignored the instructions that came with it.
            live.has_instructions |= not draft.is_command
        return outcome

    async def _ask(self, question: Question) -> Decision:
        if question.kind is QuestionKind.ELICITATION:
            return Decision(False)
        return Decision(await self._approvals.ask(question, Destination.of(self.batch), self.info.id))

    async def _note_progress(self) -> None:
        agent, started = self._agent, time.monotonic()
        seconds = agent.settings.progress_after if people_who_asked(self.batch) else 0
        while seconds:
            await asyncio.sleep(started + seconds - time.monotonic())
            text = notices.progress(seconds)
            post = compose(agent.identity, Purpose.NOTICE, text, Destination.of(self.batch))
            await agent.store.run(outbox.add, post, self.info.id)
            agent.wake_publisher.set()
            seconds *= _PROGRESS_FACTOR

    async def _steer_follow_ups(self, live: LiveSession, prompt: Prompt) -> None:
        while self._prompt is prompt:
            await pause(self._more, None)
            if await prompt.steerable() and self._may_take_more():
                await self._steer(live, prompt)

    async def _steer(self, live: LiveSession, prompt: Prompt) -> None:
        before = self.batch
        if not (more := await self._take_more("steered into")):
            return
        draft = await self._shop.equipment.prompter.steer(more, live.worker)
        offered_at = time.time()
        if await prompt.steer(draft.blocks):
            self._asked_at = offered_at
            log.info("turn_steered", turn=self.info.id, event_ids=[message.event.id for message in more])
            live.told.add(draft)
        else:
            self._set_batch(before)
            await self._agent.store.run(Settlement(self._agent, self.info.id, more).requeue, None)

    async def _take_more(self, how: str) -> list[Message]:
        self._more.clear()
        claim = await self._agent.store.run(self._claimer.claim_more, self.batch, self.info.id, how=how)
        self._set_batch([*self.batch, *claim.batch])
        self._agent.wake_reactions.set()
        if claim.noticed:
            self._agent.wake_publisher.set()
        return claim.batch

    async def _conclude(self, outcome: Outcome) -> None:
        fate = await self._fate(outcome)
        settlement = Settlement(self._agent, self.info.id, self.batch)
        settled = await self._record(outcome, lambda tx: settlement.write(tx, fate), guests_of(self.batch))
        self._agent.wake_publisher.set()
        self._report(outcome, settled)

    async def _fate(self, outcome: Outcome) -> Reply | Retry | Bury | AwaitReset | Requeue:
        if isinstance(outcome, Completed):
            asked_at = self._asked_at or self.info.started_at
            return await reply_to(self._agent, self.batch, outcome, self.scope.sent, asked_at=asked_at)
        if not isinstance(outcome, Failure):
            return Requeue(self._stopped_for if self._asked_at else None)
        fate = fate_of_failure(outcome, self.batch, self._policy(), now=time.time(), chance=random.random())
        if isinstance(fate, Retry) and not self._asked_at:
            # Messages that the worker never saw did not crash it, and need not be tried singly.
            return replace(fate, worker_exited=False)
        return fate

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
