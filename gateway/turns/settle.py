"""Writing a turn's end. The new states, the signed reply or notice and the turn's row are one transaction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, assert_never

from gateway.model.message import Destination, Message, Purpose
from gateway.model.outcome import Cancelled, Completed, Failure, FailureKind, Usage
from gateway.model.plan import TurnPlan, TurnReport
from gateway.model.reasons import Dead, Done, Rerun
from gateway.model.states import Cause, State, TurnOutcome
from gateway.model.text import moment
from gateway.nostr.identity import Identity
from gateway.outbox import marks, notices
from gateway.outbox.compose import add_notice, compose, notice_to, people_who_asked
from gateway.outbox.sender import enqueue
from gateway.store import (
    backlog,
    channels,
    charges,
    conversations,
    faults,
    outbox,
    questions,
    schedules,
    spending,
    turns,
)
from gateway.store.spending import Spent
from gateway.store.transaction import Tx
from gateway.store.transitions import bury, move
from gateway.turns.budgets import warn_owner
from gateway.turns.fate import (
    PROBE_SECONDS,
    UNTIL_FIXED,
    AwaitReset,
    Bury,
    FallBack,
    Fate,
    Finish,
    Requeue,
    Retry,
    is_outage,
    limit_ends,
    unanswered,
)
from gateway.turns.limits import lift_limit

_FINISHED_AS = {
    Done.ANSWERED: TurnOutcome.ANSWERED,
    Done.ANSWERED_ITSELF: TurnOutcome.ANSWERED,
    Done.NO_REPLY: TurnOutcome.NO_REPLY,
}


def settle(tx: Tx, plan: TurnPlan, report: TurnReport, fate: Fate, identity: Identity) -> TurnOutcome:
    if len(backlog.still_running(tx, _seqs(plan.batch))) < len(plan.batch):
        # The answer may rest on the message that was taken back, and so may the session.
        requeue(tx, plan.batch, Rerun.WITHDRAWAL)
        conversations.forget_session(tx, plan.session_key)
        outcome = TurnOutcome.CANCELLED
    else:
        outcome = _apply(tx, plan, report, fate, identity)
        _keep_session(tx, plan, report, fate)
    _update_login(tx, plan, report)
    _record(tx, plan, report, outcome)
    warn_owner(tx, plan, identity)
    return outcome


def _apply(tx: Tx, plan: TurnPlan, report: TurnReport, fate: Fate, identity: Identity) -> TurnOutcome:
    batch = plan.batch

    def tell(messages: Sequence[Message], notice: str | None) -> None:
        if notice:
            outbox.add(tx, notice_to(identity, messages, notice), plan.id)

    match fate:
        case Finish():
            fate = _adopt_stand_in(tx, fate, batch)
            move(tx, _seqs(batch), sources=[State.RUNNING], to=State.DONE, reason=fate.reason, error=None)
            tell(plan.messages, _about_the_model(tx, plan, report))
            if fate.answer and (place := plan.place):
                if plan.follows and plan.follows[0].is_unpublished:
                    place = schedules.in_thread_of_answer(tx, place, plan.follows[0].event.id)
                tagging = [report.person_to_tag] if report.person_to_tag else people_who_asked(plan.messages)
                post = compose(
                    identity,
                    Purpose.REPLY,
                    fate.answer,
                    place,
                    tagging=tagging,
                    names=report.names,
                    attachments=report.attachments,
                    answers=[message.event.id for message in batch],
                )
                enqueue(tx, post, plan.id, follow=plan.follows_thread)
            tell(plan.messages, fate.notice)
            outcome = _FINISHED_AS.get(fate.reason, TurnOutcome.INCOMPLETE)
            if plan.counts_as_loop and outcome is TurnOutcome.ANSWERED:
                channels.count_agent_turn(tx, batch[0].channel)
            return outcome
        case Retry():
            exhausted = [message for message in batch if not _retry(tx, message, fate)]
            _bury(tx, exhausted, Dead.EXHAUSTED, fate.error, Rerun.FAILURE)
            tell(exhausted or batch, fate.notice)
            return TurnOutcome.DEAD if exhausted else TurnOutcome.RETRY
        case Bury():
            _bury(tx, batch, fate.reason, fate.error, fate.rerun)
            if marks.is_first_dead_letter(tx, fate.reason, batch[0].channel):
                tell(batch, fate.notice)
            return TurnOutcome.DEAD
        case AwaitReset():
            requeue(tx, batch, Rerun.FAILURE, f"usage limit, until {moment(fate.until)}", error=fate.error)
            return TurnOutcome.USAGE_LIMIT
        case FallBack():
            requeue(tx, batch, fate.why, f"{plan.program.name} failed: {fate.error}", error=fate.error)
            return TurnOutcome.RETRY
        case Requeue():
            requeue(tx, batch, fate.why)
            return TurnOutcome.REQUEUED if batch else TurnOutcome.CANCELLED
        case _:
            assert_never(fate)


def _about_the_model(tx: Tx, plan: TurnPlan, report: TurnReport) -> str | None:
    """What to say, once, of an answer that does not come from the model that people expect."""
    if not plan.batch:
        return None
    first = plan.batch[0]
    if plan.is_fallback and marks.is_first_on_fallback(tx, plan.login, first.channel, first.place):
        return notices.fallback(plan.program.name, report.model)
    if report.missing_model and marks.is_first_without_model(tx, report.missing_model, first.channel):
        return notices.missing_model(report.missing_model, report.model)
    return None


def _keep_session(tx: Tx, plan: TurnPlan, report: TurnReport, fate: Fate) -> None:
    if plan.cause is Cause.LATE:
        if report.session and report.session.usd is not None:
            conversations.save_session_cost(tx, plan.session_key, report.session)
    elif isinstance(fate, FallBack) and plan.session is None:
        return  # A failed try of one program must not cost the conversation its session with another.
    elif isinstance(fate, Retry) and fate.replaces_session:
        conversations.forget_session(tx, plan.session_key)
    elif report.session:
        save = conversations.update_session if plan.session else conversations.save_session
        save(tx, plan.session_key, report.session)
    elif report.is_session_spent:
        conversations.forget_session(tx, plan.session_key)


def _adopt_stand_in(tx: Tx, fate: Finish, batch: Sequence[Message]) -> Finish:
    if fate.stand_in is None:
        return fate
    if outbox.adopt_as_reply(tx, fate.stand_in):
        return Finish(
            Done.ANSWERED_ITSELF if fate.reason is Done.ANSWERED else fate.reason, None, fate.notice
        )
    return unanswered(batch) if fate.reason is Done.ANSWERED_ITSELF else fate


def _retry(tx: Tx, message: Message, fate: Retry) -> bool:
    """False if the message is out of retries."""
    if (delay := fate.delays.get(message.seq)) is None:
        return False
    move(
        tx,
        [message.seq],
        sources=[State.RUNNING],
        to=State.QUEUED,
        detail=f"attempt {message.attempts + 1} failed, next in {delay:.1f} s: {fate.error}",
        state_at=tx.now + delay,
        attempts=message.attempts + 1,
        worker_exits=message.worker_exits + fate.worker_exited,
        rerun=Rerun.FAILURE,
        error=fate.error,
    )
    return True


def requeue(tx: Tx, /, batch: Sequence[Message], why: Rerun | None, detail: str = "", **values: Any) -> None:
    """Each message keeps its place in the line, unless it has given way to a newer one."""
    for message in batch:
        changes = {
            "state_at": tx.now if why is Rerun.SUPERSEDED else message.due_at,
            "rerun": why or message.rerun,
            **values,
        }
        step = detail or why or "not started"
        move(tx, [message.seq], sources=[State.RUNNING], to=State.QUEUED, detail=step, **changes)


def _bury(tx: Tx, messages: Sequence[Message], reason: Dead, error: str, rerun: Rerun | None) -> None:
    """With `rerun`, the prompt after a replay says that some of the work may have been done."""
    if messages:
        backlog.count_attempt(tx, _seqs(messages))
        values = {"rerun": rerun} if rerun else {}
        bury(tx, _seqs(messages), source=State.RUNNING, reason=reason, error=error, **values)


def _update_login(tx: Tx, plan: TurnPlan, report: TurnReport) -> None:
    outcome = report.outcome
    if isinstance(outcome, Completed):
        faults.clear(tx, plan.login)
        marks.end_outage(tx)
        if not plan.is_fallback:
            marks.end_fallback(tx)
    elif isinstance(outcome, Failure) and (outcome.kind in UNTIL_FIXED or is_outage(outcome)):
        kind = faults.OUTAGE if is_outage(outcome) else outcome.kind
        is_avoided = kind != faults.OUTAGE or plan.follows_outage
        until = tx.now + PROBE_SECONDS if is_avoided else 0
        faults.record(tx, plan.login, faults.Fault(kind, outcome.detail, tx.now, until))
    elif isinstance(outcome, Failure) and plan.follows_outage:
        faults.clear(tx, plan.login)  # An outage is two failures of that kind in a row.
    elif plan.is_fallback:
        # If it was a probe it found no fault, so the next turn probes.
        faults.avoid(tx, plan.login, until=tx.now)
    if isinstance(outcome, Failure) and outcome.kind is FailureKind.USAGE_LIMIT:
        spending.limit_login(tx, plan.login, until=limit_ends(outcome, now=tx.now))
    elif plan.is_probe and isinstance(outcome, Cancelled):
        spending.limit_login(tx, plan.login, until=tx.now)  # It found out nothing, so the next turn probes.
    elif plan.is_probe:
        lift_limit(tx, plan.login)


def _record(tx: Tx, plan: TurnPlan, report: TurnReport, outcome: TurnOutcome) -> None:
    usage = report.usage or Usage()
    spending.add(tx, spent := spent_by(report))
    channel = plan.channel.id if plan.channel else None
    charges.add(tx, spent, channel, plan.askers, is_cost_known=usage.cost_usd is not None)
    turns.close_turn(
        tx,
        plan.id,
        outcome=outcome,
        askers=plan.askers,
        event_ids=plan.event_ids,
        trust=plan.trust,
        model=report.model,
        tool_calls=report.tool_calls,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        usd=usage.cost_usd,
    )
    turns.remember_names(tx, {key: report.names[key] for key in plan.askers if key in report.names})


def spent_by(report: TurnReport) -> Spent:
    usage = report.usage or Usage()
    tokens = usage.total_tokens or (usage.input_tokens or 0) + (usage.output_tokens or 0)
    # A turn that the provider turned away does not count against a budget of turns.
    counts = report.had_prompt and (
        tokens > 0 or report.reached_model or not isinstance(report.outcome, Failure)
    )
    return Spent(int(counts), tokens, usage.cost_usd or 0.0)


def recover(tx: Tx, identity: Identity, *, retry_limit: int) -> None:
    """Settle what the agent's last process left running. Call it before anything else touches the inbox."""
    turns.close_abandoned(tx)
    batches: dict[str, list[Message]] = {}
    for message in backlog.running(tx):
        batches.setdefault(message.conversation, []).append(message)
    error = "the gateway ended in the middle of the turn"
    for batch in batches.values():
        # It costs an attempt, or a message that brings the gateway down would do so for ever.
        if exhausted := [message for message in batch if message.attempts >= max(retry_limit, 1)]:
            _bury(tx, exhausted, Dead.EXHAUSTED, error, Rerun.RESTART)
            outbox.add(tx, notice_to(identity, exhausted, Dead.EXHAUSTED.notice))
        # They were taken from the head of the line, so they go back there.
        head = backlog.oldest_age_origin(tx)
        again = [replace(message, due_at=head) for message in batch if message not in exhausted]
        backlog.count_attempt(tx, _seqs(again))
        requeue(tx, again, Rerun.RESTART, error, error=error)
    for request in questions.close_awaited(tx):
        if request.channel:
            to = Destination.under(request.channel, [request])
            add_notice(tx, identity, notices.QUESTION_WITHDRAWN, to)
    tell_of_lost_work(tx, identity, "the gateway stopped")


def tell_of_lost_work(tx: Tx, identity: Identity, why: str, key: str | None = None) -> None:
    for owed in conversations.take_background(tx, key):
        text = notices.background_lost(owed.titles, why)
        add_notice(tx, identity, text, owed.place, tagging=owed.people)


def _seqs(batch: Sequence[Message]) -> list[int]:
    return [message.seq for message in batch]
