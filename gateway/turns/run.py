"""Running a plan on a worker: its session, its prompts, and the messages that arrive meanwhile."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import cast

import structlog

from gateway.acp.agents import command_identity, profile_for
from gateway.acp.info import WorkerInfo
from gateway.acp.jsonrpc import Json
from gateway.acp.late import LateTurn
from gateway.acp.prompt import Prompt
from gateway.model.backoff import pause
from gateway.model.clock import Clock
from gateway.model.message import UNPUBLISHED, Entry, Message, open_places
from gateway.model.outcome import (
    Cancelled,
    Completed,
    Failure,
    FailureCause,
    FailureKind,
    Outcome,
    TurnResult,
    WorkerError,
)
from gateway.model.plan import SavedSession, TurnPlan, TurnReport
from gateway.model.question import Decision, Question
from gateway.model.reasons import Rerun
from gateway.model.scope import Scope, Work
from gateway.model.seen import Seen
from gateway.model.states import Trust
from gateway.nostr.event import Tag
from gateway.outbox import marks, notices
from gateway.outbox.activity import Activity
from gateway.outbox.attaching import attach
from gateway.outbox.cards import Cards
from gateway.outbox.compose import notice_to
from gateway.outbox.progress import Progress
from gateway.outbox.turn_info import TurnInfo
from gateway.prompts import standing
from gateway.prompts.prompter import Fetched, Prompter
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.store import conversations, outbox
from gateway.store.database import AgentStore
from gateway.turns import repeats
from gateway.turns.plan import Planner
from gateway.turns.questions import Questions
from gateway.turns.settle import requeue
from gateway.turns.tagging import Tagging
from gateway.workers.slot import LiveSession, Slot
from gateway.workspaces.workspaces import Workspaces

log = structlog.get_logger()


class _Interrupted(Exception):
    """The turn was interrupted before its prompt went out."""


class Run:
    """A turn while it runs. What it has to say to later steps is in its `plan` and its report."""

    def __init__(
        self,
        plan: TurnPlan,
        late: tuple[LiveSession, LateTurn] | None = None,
        *,
        store: AgentStore,
        planner: Planner,
        prompter: Prompter,
        questions: Questions,
        activity: Activity,
        cards: Cards,
        tagging: Tagging,
        relay: Relay,
        community: Community,
        workspaces: Workspaces,
        clock: Clock,
    ) -> None:
        self.plan = plan
        self.is_settled = asyncio.Event()
        self._late = late
        self._store = store
        self._planner = planner
        self._prompter = prompter
        self._questions = questions
        self._activity = activity
        self._cards = cards
        self._tagging = tagging
        self._relay = relay
        self._community = community
        self._workspaces = workspaces
        self._clock = clock
        self._scope = Scope(plan.place, plan.trust, plan.id, plan.workspace, messages=plan.messages)
        self._info = TurnInfo(plan.id, 0, plan.place, list(plan.event_ids), plan.started_at)
        self._progress = Progress(plan, clock)
        self._at_end = contextlib.ExitStack()
        self._live: LiveSession | None = None
        self._prompt: Prompt | LateTurn | None = None
        self._results: list[TurnResult] = []
        self._asked_at: float | None = None
        """When the worker was last given one of the batch."""
        self._preparing: asyncio.Timeout | None = None
        self._stopped_for: Rerun | None = None
        self._arrived = asyncio.Event()
        self._is_superseded = False
        self._about_checkout: str | None = None
        """Set once the plan's checkout is ready: what a new session is told of it."""
        self._fetched: Fetched | None = None
        """The history that was fetched while a new session was being opened."""
        if late:
            late[1].ask = self._ask
            self._offer_branch()

    def interrupt(self, why: Rerun) -> None:
        self._stopped_for = self._stopped_for or why
        if self._prompt:
            self._prompt.cancel()
        elif self._preparing and not self._preparing.expired():
            self._preparing.reschedule(0)

    def arrived(self, entry: Entry) -> None:
        """A message has been queued in this turn's conversation."""
        first = self.plan.batch[0]
        # A message that the gateway made has a turn of its own. It neither interrupts nor is interrupted.
        if first.is_unpublished or entry.prompt_tag.startswith(UNPUBLISHED):
            return
        # A message in another thread needs its own answer, so it waits for the next turn.
        if entry.place not in open_places(self.plan.batch):
            return
        if first.trust.is_outsider or (entry.trust and entry.trust.is_outsider):
            is_same_job = (entry.trust, entry.author) == (first.trust, first.author)
        else:
            is_same_job = bool(entry.place) or entry.author == first.author
        if entry.place == first.place and entry.trust in self.plan.interrupted_by:
            # The owner may also cut in on a job that they cannot join. It runs again afterwards.
            self._is_superseded |= is_same_job or entry.trust is Trust.OWNER
        if is_same_job or self._is_superseded:
            self._arrived.set()

    async def on(self, slot: Slot) -> TurnReport:
        self._info.worker, result = slot.index, None
        self._activity.turn_started(self._info)
        self._at_end.enter_context(self._cards.showing(self._progress))
        try:
            outcome = await (self._read_late(slot, *self._late) if self._late else self._attempt(slot))
            if isinstance(outcome, Failure) and _is_of_the_session(outcome) and not self._late:
                await self._start_afresh(outcome)
                outcome = await self._attempt(slot)
            usages = [each.usage for each in self._results if each.usage]
            usage = sum(usages[1:], usages[0]) if usages else None
            tool_calls = sum(each.tool_calls for each in self._results)
            result = TurnResult(outcome, usage, tool_calls, any(each.reached_model for each in self._results))
        finally:
            self._at_end.close()
            if slot.tools:
                slot.tools.scopes.pop(self._scope, None)
            session = self._live.session if self._live else None
            harness = command_identity(self.plan.program.command)
            self._activity.turn_ended(self._info, result, session, harness=harness)
        slot.note_outcome(outcome)
        if self._late and isinstance(origin := self._late[1].origin, Run) and origin._prompt is None:
            # A result must not be posted ahead of the answer that promised it.
            await origin.is_settled.wait()
        return await self._report(result, slot)

    async def _read_late(self, slot: Slot, live: LiveSession, late: LateTurn) -> Outcome:
        self._enter(slot, live, is_new=False)
        self._prompt, self._asked_at = late, self.plan.started_at
        return await self._outcome_of(late)

    async def _attempt(self, slot: Slot) -> Outcome:
        self._live = None
        try:
            live, is_new = await self._session(slot)
            if not self.plan.batch:
                return await self._instruct(
                    live, self._prompter.heartbeat(self._clock.now(), live.pending_instructions)
                )
            if is_new and (opening := self._prompter.first_message(live.pending_instructions)):
                outcome = await self._instruct(live, opening)
                if not isinstance(outcome, Completed):
                    live.retired = True  # Or the next attempt would go without the first message.
                    return outcome
            if command := self.plan.slash_command:
                prompt = self._send(live, self._prompter.command(command))
                self._asked_at = self._clock.now()
                return await self._outcome_of(prompt)
            return await self._ask_batch(live)
        except WorkerError as error:
            return error.failure
        except _Interrupted:
            return Cancelled()

    async def _start_afresh(self, failure: Failure) -> None:
        log.info("session_replaced", turn=self.plan.id, reason=failure.cause or failure.kind)
        await self._store.run(conversations.forget_session, self.plan.session_key)
        self.plan = replace(self.plan, session=None)
        if failure.cause is FailureCause.IMAGE:
            await self._store.run(marks.note_images_refused, self.plan.event_ids)
        if self._asked_at:
            self._set_batch([replace(each, rerun=each.rerun or Rerun.FAILURE) for each in self.plan.batch])

    async def _session(self, slot: Slot) -> tuple[LiveSession, bool]:
        """The conversation's session on this slot, and whether it is a new one."""
        if (live := await slot.session_for(self.plan)) and self.plan.checkout:
            async with self._interruptible():
                await self._prepare_checkout()
            live = await slot.session_for(self.plan)
        is_new = False
        if live is None:
            async with self._interruptible():
                live = await self._open_session(slot)
            is_new = not live.session.resumed
        live.late_turns = 0
        self._enter(slot, live, is_new=is_new)
        return live, is_new

    async def _open_session(self, slot: Slot) -> LiveSession:
        """The worker, the checkout and the context get ready side by side.

        If one fails, the others still finish, since they are of use to the next try.
        """
        plan = self.plan
        results = await asyncio.gather(
            slot.start(plan.program, plan.launch),
            self._prompter.instructions(plan.channel, plan.workspace),
            self._prepare_checkout(),
            self._fetch_ahead(),
            return_exceptions=True,
        )
        for result in results:
            if isinstance(result, BaseException):
                raise result
        parts = [cast("str", results[1]), self._about_checkout]
        return await slot.open_session(self.plan, "\n\n".join(filter(None, parts)))

    async def _fetch_ahead(self) -> None:
        if self.plan.batch and not self.plan.slash_command:
            self._fetched = await self._prompter.fetch(self.plan.batch, Seen())

    async def _prepare_checkout(self) -> None:
        if not self.plan.checkout or self._about_checkout is not None:
            return
        checkout, is_new, left_work = await self._workspaces.prepare(self.plan)
        self.plan = replace(self.plan, checkout=checkout)
        if left_work:
            notice = notice_to(
                self._relay.identity, self.plan.batch, notices.work_left_behind(checkout.branch)
            )
            await self._store.run(outbox.add, notice, self.plan.id)
        if is_new and self.plan.session:
            # That session was opened in a folder that has since been removed.
            await self._store.run(conversations.forget_session, self.plan.session_key)
            self.plan = replace(self.plan, session=None)
        self._about_checkout = standing.checkout(checkout.branch, left_work=left_work)
        self._offer_branch()

    def _offer_branch(self) -> None:
        plan = self.plan
        if plan.repository and plan.checkout:
            self._scope.work = Work(plan.repository, plan.checkout, plan.conversation, self._ask)

    async def tidy(self) -> None:
        """Call once the turn is settled and its worker is free."""
        if self._scope.work:
            await self._workspaces.note_work(self.plan)

    def _enter(self, slot: Slot, live: LiveSession, *, is_new: bool) -> None:
        self._live, live.trust = live, Trust.least([live.trust, self.plan.trust])
        if slot.tools:
            slot.tools.scopes[self._scope] = live.number
        self._at_end.callback(live.session.listen(self._progress.read))
        self._activity.session_ready(self._info, live.session, is_new=is_new)

    async def _instruct(self, live: LiveSession, blocks: list[Json]) -> Outcome:
        """Run a prompt that holds no message."""
        outcome = await self._outcome_of(self._send(live, blocks))
        live.has_instructions |= isinstance(outcome, Completed)
        return outcome

    async def _ask_batch(self, live: LiveSession) -> Outcome:
        # What came while the worker was starting belongs to this batch, and so does not replace it.
        self._is_superseded = False
        if self._arrived.is_set():
            await self._take_more("joined")
        async with self._interruptible():
            fetched, self._fetched = self._fetched, None
            if fetched is None or fetched.batch != self.plan.batch:
                fetched = await self._prompter.fetch(self.plan.batch, live.seen)
            draft = await self._prompter.turn(
                fetched,
                await self._worker_info(live),
                instructions=live.pending_instructions,
                workspace=self.plan.workspace,
            )
        prompt = self._send(live, draft.blocks)
        self._asked_at = self._clock.now()
        log.info("turn_started", turn=self.plan.id, channel=self._info.channel, event_ids=self.plan.event_ids)

        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_up(live, prompt), name="follow-ups")
            outcome = await self._outcome_of(prompt)
            # Steering is woken, not cancelled: it has to put back what it took and did not deliver.
            self._arrived.set()
        if isinstance(outcome, Completed):
            live.seen.add(draft)
            live.has_instructions = True
        return outcome

    async def _worker_info(self, live: LiveSession) -> WorkerInfo:
        """Once a provider has refused a batch over an image or its size, its images go as files."""
        reruns = [message.event.id for message in self.plan.batch if message.rerun]
        is_refused = bool(reruns) and await self._store.run(marks.were_images_refused, reruns)
        return replace(live.worker, takes_images=False) if is_refused else live.worker

    def _send(self, live: LiveSession, blocks: list[Json]) -> Prompt:
        if self._stopped_for:
            raise _Interrupted
        self._prompt = prompt = live.session.prompt(
            blocks,
            idle_timeout=self.plan.idle_timeout,
            max_duration=self.plan.max_duration,
            ask=self._ask,
            origin=self,
        )
        return prompt

    async def _outcome_of(self, prompt: Prompt | LateTurn) -> Outcome:
        self._results.append(await prompt.result())
        self._prompt = None
        return self._results[-1].outcome

    async def _ask(self, question: Question) -> Decision:
        # An opening message is the operator's, and nobody in the chat knows what its questions are about.
        live = self._late[0] if self._late else self._asked_at and self._live
        with self._progress.asking():
            return await self._questions.ask(question, self.plan, live.approvals) if live else Decision(False)

    @contextlib.asynccontextmanager
    async def _interruptible(self) -> AsyncIterator[None]:
        """For work before the prompt that may take long."""
        if not self._stopped_for:
            with contextlib.suppress(TimeoutError):
                try:
                    async with asyncio.timeout(None) as self._preparing:
                        yield
                finally:
                    self._preparing = None
        if self._stopped_for:
            raise _Interrupted

    async def _follow_up(self, live: LiveSession, prompt: Prompt) -> None:
        while await pause(self._arrived, None) and self._prompt is prompt:
            if self._is_superseded and await self._store.run(self._planner.may_take_more):
                self.interrupt(Rerun.SUPERSEDED)
            elif self.plan.steers and await prompt.steerable():
                await self._steer(live, prompt)
            if self._prompt is not prompt:
                return

    async def _steer(self, live: LiveSession, prompt: Prompt) -> None:
        before = list(self.plan.batch)
        if not (more := await self._take_more("steered into")):
            return
        draft = await self._prompter.steer(more, await self._worker_info(live), self.plan.workspace)
        offered_at = self._clock.now()
        if await prompt.steer(draft.blocks):
            self._asked_at = offered_at
            log.info("turn_steered", turn=self.plan.id, event_ids=[message.event.id for message in more])
            live.seen.add(draft)
        else:
            self._set_batch(before)
            await self._store.run(requeue, more, None)

    async def _take_more(self, how: str) -> list[Message]:
        self._arrived.clear()
        more = await self._store.run(self._planner.claim_more, self.plan, how=how)
        self._set_batch([*self.plan.batch, *more])
        return more

    def _set_batch(self, batch: list[Message]) -> None:
        self.plan = self._progress.plan = plan = self.plan.with_batch(batch)
        self._scope.destination, self._scope.trust = plan.place, plan.trust
        self._scope.messages = plan.messages
        self._info.destination, self._info.event_ids = plan.place, list(plan.event_ids)
        if self._live:
            self._live.trust = Trust.least([self._live.trust, plan.trust])

    async def _report(self, result: TurnResult, slot: Slot) -> TurnReport:
        plan, live, outcome = self.plan, self._live, result.outcome
        attachments: list[Tag] = []
        if plan.place and isinstance(outcome, Completed):
            outcome, attachments = await attach(self._relay, outcome, max_bytes=plan.max_attachment_bytes)
        answer = outcome.answer if isinstance(outcome, Completed) else ""
        self_signed = []
        if plan.shares_key and self._asked_at and isinstance(outcome, Completed):
            self_signed = await repeats.self_signed_answers(self._relay, plan.messages, self._asked_at)
        names = await self._community.names_for(plan.channel, answer, plan.askers) if plan.channel else {}
        session = self._to_save(live, result) if live else None
        return TurnReport(
            outcome=outcome,
            usage=result.usage,
            tool_calls=result.tool_calls,
            was_prompted=self._asked_at is not None,
            had_prompt=bool(self._results),
            reached_model=result.reached_model,
            missing_model=live.session.missing_model if live else None,
            stopped_for=self._stopped_for,
            model=(live and live.session.model) or plan.model,
            login_hint=(
                slot.worker.info.profile if slot.worker else profile_for(plan.program.command)
            ).login_hint,
            session=session,
            is_session_spent=live is not None and session is None,
            attachments=attachments,
            sent=tuple(self._scope.sent),
            self_signed=self_signed,
            names=names,
            person_to_tag=await self._tagging.person_to_tag(plan.messages, answer, names),
        )

    def _to_save(self, live: LiveSession, result: TurnResult) -> SavedSession | None:
        """None for a session that must not be used again."""
        plan, session = self.plan, live.session
        saved = plan.session if plan.session and plan.session.session_id == session.id else None
        turns = (saved.turns if saved else 0) + isinstance(result.outcome, Completed)
        if (
            live.retired
            or session.spoiled
            or 0 < plan.max_session_turns <= turns
            or not session.id.isprintable()
        ):
            return None
        usd = result.usage.cumulative_cost_usd if result.usage else None
        usd = saved.usd if usd is None and saved else usd
        return SavedSession(session.id, plan.setup, turns, usd, live.trust, *session.defaults)


def _is_of_the_session(failure: Failure) -> bool:
    """Whether a new session may well succeed. A refused image stays in the old one, and fails each later prompt."""
    return (
        failure.kind in (FailureKind.CONTEXT, FailureKind.SESSION_LOST) or failure.cause is FailureCause.IMAGE
    )
