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
from gateway.model.question import Decision, PostedQuestion, Question, QuestionKind
from gateway.model.question_reply import UnclearReply, read_reply
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId, Pubkey, is_hex_id
from gateway.nostr.threads import thread_of, under
from gateway.outbox import notices
from gateway.outbox.compose import compose, people_who_asked
from gateway.store import admission, backlog, outbox, questions
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics
from gateway.workers.pool import Pool

log = structlog.get_logger()

# How long other work waits for a worker whose turn is waiting for a person's answer.
GIVE_WAY_SECONDS = 30
_LOOK_SECONDS = 2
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
    decided: asyncio.Event = field(default_factory=asyncio.Event)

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

    async def ask(self, question: Question, plan: TurnPlan) -> Decision:
        """Cancelling this withdraws the question."""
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

    async def approve(self, request_id: str, *, allow: bool, by: Pubkey) -> bool:
        """Answer the open request that has this event id, and no other. Says whether there was one."""
        if not self._awaited or not is_hex_id(request_id):
            return False
        post = await self._store.run(outbox.post_with, request_id, list(self._awaited))
        return self._approve(self._awaited.get(post or ""), request_id, allow=allow, by=by)

    def approve_by_code(self, code: str, *, allow: bool, by: Pubkey) -> bool:
        awaited = next((each for each in self._awaited.values() if each.code == code), None)
        return self._approve(awaited, code, allow=allow, by=by)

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
            hint = compose(
                self._identity,
                Purpose.NOTICE,
                f"❓ {unclear}",
                Destination.under(entry.channel, [entry.event]),
            )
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

    def _approve(self, awaited: _Awaited | None, name: str, *, allow: bool, by: Pubkey) -> bool:
        if by not in self._settings.now.deciders or awaited is None or awaited.decision:
            return False
        if awaited.question.kind is QuestionKind.ELICITATION:
            return False
        log.info("approval_decided", request=name, allowed=allow, by=by)
        awaited.decide(Decision(allow))
        return True

    def _on_changed(self, changed: QuestionsChanged) -> None:
        self._elicitations = [each for each in changed.posted if each.kind is QuestionKind.ELICITATION]

    def _close(self, tx: Tx, awaited: _Awaited, plan: TurnPlan, end: _End) -> None:
        post, to = awaited.post, awaited.to
        if end is _End.LEFT:
            questions.leave(tx, post.id, until=tx.now + LEFT_SECONDS)
        elif not questions.close(tx, post.id):
            return
        is_elicitation = awaited.question.kind is QuestionKind.ELICITATION
        notice = {
            _End.EXPIRED: notices.QUESTION_EXPIRED if is_elicitation else notices.APPROVAL_EXPIRED,
            _End.WITHDRAWN: notices.QUESTION_WITHDRAWN,
            _End.LEFT: notices.QUESTION_LEFT,
        }.get(end)
        if notice:
            below = Destination(to.channel, to.kind, under(post.parts[0]), (to.thread,) if to.thread else ())
            outbox.add(
                tx, compose(signer_for(self._identity, plan.trust), Purpose.NOTICE, notice, below), plan.id
            )


def _open(tx: Tx, awaited: _Awaited, turn: str) -> None:
    outbox.add(tx, awaited.post, turn)
    questions.add(tx, awaited.post, awaited.question.kind, turn)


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
