"""Asking people in chat: for permission, for approval of a plan, or for an answer. One post, row and timeout each."""

import asyncio
import secrets
from dataclasses import dataclass, field
from enum import StrEnum

import structlog

from gateway.config.live import LiveSettings
from gateway.model.changes import QuestionsChanged
from gateway.model.channel import Channel
from gateway.model.clock import Clock
from gateway.model.handover import signer_for
from gateway.model.message import Destination, Entry, Post, Purpose
from gateway.model.plan import TurnPlan
from gateway.model.question import Approval, Decision, PostedQuestion, Question, QuestionKind
from gateway.model.question_reply import UnclearReply, read_reply
from gateway.model.states import AWAITING_APPROVAL
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId, Pubkey, is_hex_id
from gateway.nostr.threads import thread_of, under
from gateway.outbox import notices
from gateway.outbox.compose import add_notice, compose, people_who_asked
from gateway.store import admission, backlog, outbox, questions, turns
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics
from gateway.workers.pool import Pool

log = structlog.get_logger()

# How long other work waits for a worker whose turn is waiting for a person's answer.
GIVE_WAY_SECONDS = 30
_LOOK_SECONDS = 2
# How many people who may not decide a request are told so.
_MOST_TOLD = 10
# How long a question can still be answered after its turn has gone on without the answer.
LEFT_SECONDS = 7 * 86400


class _End(StrEnum):
    APPROVED = "approved"
    DENIED = "denied"
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"
    LEFT = "left"


@dataclass(slots=True)
class _Awaited:
    question: Question
    post: Post
    to: Destination
    code: str | None
    decision: Decision | None = None
    told: set[Pubkey] = field(default_factory=set)
    """Who has tried to decide it without the right."""
    decided: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_approval(self) -> bool:
        return self.question.kind is not QuestionKind.ELICITATION

    @property
    def below(self) -> Destination:
        to = self.to
        return Destination(to.channel, to.kind, under(self.post.parts[0]), (to.thread,) if to.thread else ())

    def decide(self, decision: Decision) -> None:
        self.decision = decision
        self.decided.set()


class Questions:
    def __init__(
        self,
        store: AgentStore,
        identity: Identity,
        pool: Pool,
        metrics: AgentMetrics,
        clock: Clock,
        settings: LiveSettings,
    ) -> None:
        self._store = store
        self._identity = identity
        self._pool = pool
        self._metrics = metrics
        self._clock = clock
        self._settings = settings
        self._awaited: dict[str, _Awaited] = {}
        self._elicitations: list[PostedQuestion] = []
        store.listen(QuestionsChanged, self._on_changed)

    @property
    def awaited_approvals(self) -> int:
        return sum(each.is_approval for each in self._awaited.values())

    async def ask(self, question: Question, plan: TurnPlan, standing: dict[str, Approval]) -> Decision:
        """`standing` has the session's standing approvals, by tool. Cancelling this withdraws the question."""
        earlier = standing.get(question.tool or "")
        if earlier and earlier.by in self._settings.now.deciders and earlier.covers(plan.trust):
            decision = Decision(True, by=earlier.by, stands=True)
            await self._store.run(_record_decision, question, decision, plan.id)
            return decision
        decision = await self._ask(question, plan)
        if decision.accepted and decision.stands and decision.by and question.tool:
            standing[question.tool] = Approval(decision.by, plan.trust)
        return decision

    async def _ask(self, question: Question, plan: TurnPlan) -> Decision:
        is_approval = question.kind is not QuestionKind.ELICITATION
        people = self._settings.now.deciders if is_approval else people_who_asked(plan.messages)
        if not people or (to := plan.place) is None:
            return Decision(False)
        # In a forum the app can neither react to a comment nor reply to one, so a code names the request.
        code = secrets.token_hex(3) if is_approval and to.kind in kinds.FORUM else None
        text = notices.question(question, self._settings.now.approval_timeout, code)
        post = compose(signer_for(self._identity, plan.trust), Purpose.NOTICE, text, to, tagging=people)
        awaited = self._awaited[post.id] = _Awaited(question, post, to, code)
        end = _End.WITHDRAWN
        try:
            await self._store.run(_open, awaited, plan.id)
            end = await self._wait(awaited, plan, gives_way=not is_approval)
        finally:
            del self._awaited[post.id]
            if is_approval:
                self._metrics.approvals.inc(end)
            else:
                self._metrics.questions.inc({_End.APPROVED: "answered", _End.DENIED: "skipped"}.get(end, end))
            log.info("approval_closed" if is_approval else "question_closed", turn=plan.id, result=end)
            await self._store.run(self._close, awaited, plan, end)
        return awaited.decision or Decision(False)

    async def decide(self, request: str, decision: Decision) -> bool:
        """Answer the open approval that has this event id or code, and no other. Says whether there was one."""
        if not self._awaited:
            return False
        post = next((key for key, each in self._awaited.items() if each.code == request), None)
        if is_hex_id(request):
            post = await self._store.run(outbox.post_with, request, list(self._awaited))
        if (awaited := self._awaited.get(post or "")) is None or awaited.decision or not awaited.is_approval:
            return False
        if decision.by in self._settings.now.deciders:
            log.info("approval_decided", request=request, allowed=decision.accepted, by=decision.by)
            awaited.decide(decision)
        elif decision.by and decision.by not in awaited.told and len(awaited.told) < _MOST_TOLD:
            awaited.told.add(decision.by)
            text = notices.MAY_NOT_APPROVE
            await self._store.run(add_notice, self._identity, text, awaited.below, tagging=[decision.by])
        return True

    def awaits_approval_in(self, channel: ChannelId | None) -> bool:
        """A reaction may name no channel."""
        return any(each.is_approval and channel in (None, each.to.channel) for each in self._awaited.values())

    def is_asking_in(self, root: str) -> bool:
        return any(under(each.post.parts[0]).root == root for each in self._awaited.values())

    def expects_reply_in(self, channel: ChannelId) -> bool:
        return any(posted.request.channel == channel for posted in self._elicitations)

    def replied_to_by(self, event: Event, channel: Channel) -> PostedQuestion | None:
        """The open elicitation that this message would answer. One that a turn awaits comes first."""
        found = (posted for posted in self._elicitations if _is_reply(event, posted.request, channel))
        current = (each for each in found if each.left_until is None or each.left_until > self._clock.now())
        return min(
            current, key=lambda each: (each.left_until is not None, each.request.created_at), default=None
        )

    async def take_reply(self, posted: PostedQuestion, entry: Entry, text: str) -> bool | None:
        """Answer the turn that awaits this. Says whether the reply was new; None if no turn awaits it."""
        awaited = self._awaited.get(posted.post)
        if awaited is None or awaited.decision:
            return None
        decision, hint = None, None
        try:
            decision = read_reply(awaited.question, text)
        except UnclearReply as unclear:
            to = Destination.under(entry.channel, [entry.event])
            hint = compose(self._identity, Purpose.NOTICE, f"❓ {unclear}", to)
        # A reply that is on record has been read before, and must not answer a later question too.
        if await self._store.run(admission.known_ids, [entry.event.id]):
            return False
        if posted.post not in self._awaited:
            return None
        if decision:
            awaited.decide(decision)
        await self._store.run(_record_reply, entry, hint)
        return True

    async def _wait(self, awaited: _Awaited, plan: TurnPlan, *, gives_way: bool) -> _End:
        deadline, unwanted_at = self._clock.now() + self._settings.now.approval_timeout, self._clock.now()
        while awaited.decision is None:
            if (now := self._clock.now()) >= deadline:
                return _End.EXPIRED
            if gives_way:
                # A late turn holds up only its own conversation.
                holds_worker = bool(plan.batch)
                unwanted_at = unwanted_at if holds_worker and self._pool.is_wanted else now
                since = await self._store.run(
                    backlog.waiting_since,
                    plan.conversation,
                    or_any_idle=holds_worker and not self._pool.has_free_slot,
                )
                if now - min(since or now, unwanted_at) >= GIVE_WAY_SECONDS and awaited.decision is None:
                    return _End.LEFT
            await self._clock.wait(
                awaited.decided, min(deadline, now + _LOOK_SECONDS) if gives_way else deadline
            )
        return _End.APPROVED if awaited.decision.accepted else _End.DENIED

    def _on_changed(self, changed: QuestionsChanged) -> None:
        self._elicitations = [each for each in changed.posted if each.kind is QuestionKind.ELICITATION]

    def _close(self, tx: Tx, awaited: _Awaited, plan: TurnPlan, end: _End) -> None:
        post = awaited.post
        if awaited.is_approval:
            _record_decision(tx, awaited.question, awaited.decision or Decision(False), plan.id)
        if end is _End.LEFT:
            questions.leave(tx, post.id, until=tx.now + LEFT_SECONDS)
        elif not questions.close(tx, post.id):
            return
        notice = {
            _End.EXPIRED: notices.APPROVAL_EXPIRED if awaited.is_approval else notices.QUESTION_EXPIRED,
            _End.WITHDRAWN: notices.QUESTION_WITHDRAWN,
            _End.LEFT: notices.QUESTION_LEFT,
        }.get(end)
        if notice:
            signer = signer_for(self._identity, plan.trust)
            outbox.add(tx, compose(signer, Purpose.NOTICE, notice, awaited.below), plan.id)


def _open(tx: Tx, awaited: _Awaited, turn: str) -> None:
    outbox.add(tx, awaited.post, turn)
    questions.add(tx, awaited.post, awaited.question.kind, turn)
    if awaited.is_approval:
        backlog.add_step(tx, turn, AWAITING_APPROVAL, awaited.question.tool or awaited.question.kind)


def _record_decision(tx: Tx, question: Question, decision: Decision, turn: str) -> None:
    detail = (question.tool or question.kind) + (f", by {decision.by}" if decision.by else "")
    if decision.accepted and decision.by:
        turns.add_approver(tx, turn, decision.by)
        backlog.add_step(tx, turn, "approved", detail + (", for the session" if decision.stands else ""))
    else:
        backlog.add_step(tx, turn, "not_approved", detail)


def _record_reply(tx: Tx, entry: Entry, hint: Post | None) -> None:
    if admission.record(tx, [entry]) and hint:
        outbox.add(tx, hint)


def _is_reply(event: Event, request: Event, channel: Channel) -> bool:
    if event.channel != request.channel or not request.has_tag("p", event.pubkey):
        return False
    thread = thread_of(event)
    if thread and thread.parent == request.id:
        return True
    # Catching up repeats what was said in the thread before the question.
    is_there = thread.root == under(request).root if thread else channel.is_dm and not channel.is_group_dm
    others = set(event.values("p")) - {request.pubkey, event.pubkey}
    is_for_others = bool(others) and not event.has_tag("p", request.pubkey)
    return is_there and not is_for_others and event.created_at >= request.created_at
