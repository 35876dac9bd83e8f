"""What becomes of a batch after its turn. This is the whole policy, and it does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, assert_never

from gateway.model.backoff import doubling
from gateway.model.message import Message
from gateway.model.outcome import Cancelled, Completed, Failure, FailureCause, FailureKind, StopReason
from gateway.model.plan import TurnPlan, TurnReport
from gateway.model.reasons import Dead, Done, Rerun
from gateway.outbox import notices
from gateway.turns import repeats

PROBE_SECONDS = 900
_LONGEST_RETRY_FACTOR = 60
UNTIL_FIXED = (FailureKind.AUTH, FailureKind.MODEL, FailureKind.SETUP)
_OF_THE_PROGRAM = (*UNTIL_FIXED, FailureKind.USAGE_LIMIT)


@dataclass(frozen=True, slots=True)
class Finish:
    reason: Done
    answer: str | None = None
    notice: str | None = None
    stand_in: str | None = None
    """A tool's post that is the reply in place of `answer`, unless the relay has refused it."""


@dataclass(frozen=True, slots=True)
class Retry:
    delays: dict[int, float]
    """By sequence number. A message that has none is out of retries."""
    error: str
    worker_exited: bool
    notice: str | None
    replaces_session: bool


@dataclass(frozen=True, slots=True)
class Bury:
    reason: Dead
    error: str
    notice: str
    rerun: Rerun | None = None


@dataclass(frozen=True, slots=True)
class AwaitReset:
    until: float
    error: str


@dataclass(frozen=True, slots=True)
class Requeue:
    """At once, and at no cost in attempts."""

    why: Rerun | None


@dataclass(frozen=True, slots=True)
class FallBack:
    """Queued at once, and at no cost in attempts, for the next program."""

    why: Rerun | None
    error: str


Fate: TypeAlias = Finish | Retry | Bury | AwaitReset | FallBack | Requeue


def decide_fate(plan: TurnPlan, report: TurnReport, *, now: float, chance: float) -> Fate:
    """`chance` is a random number from 0 to 1."""
    match outcome := report.outcome:
        case Completed():
            return _fate_of_completion(outcome, plan, report)
        case Cancelled():
            return Requeue(report.stopped_for if report.was_prompted else None)
        case Failure():
            return _fate_of_failure(outcome, plan, report, now=now, chance=chance)
        case _:
            assert_never(outcome)


def _fate_of_completion(outcome: Completed, plan: TurnPlan, report: TurnReport) -> Finish:
    if (place := plan.place) is None:
        return Finish(Done.ANSWERED_ITSELF if report.sent else Done.NO_REPLY)
    sent = [each for each in report.sent if repeats.is_in_sight(each.destination, place)]
    fate = fate_of_answer(
        outcome,
        plan.messages,
        has_posted=bool(sent or report.self_signed),
        is_repeat=repeats.is_answered_by(outcome.answer, report.self_signed),
    )
    if fate.reason is Done.EMPTY and not plan.batch:
        return Finish(Done.NO_REPLY)
    if fate.reason is Done.EMPTY and plan.slash_command:
        return Finish(Done.ANSWERED, notice=notices.COMMAND_DONE)
    if answer := fate.answer:
        sent = [each for each in sent if repeats.is_same(answer, each.text)]
    return replace(fate, stand_in=sent[-1].post_id) if sent and (answer or not report.self_signed) else fate


def fate_of_answer(
    outcome: Completed, batch: Sequence[Message], *, has_posted: bool, is_repeat: bool
) -> Finish:
    """`has_posted`: the agent wrote in chat during the turn. `is_repeat`: that was this very answer."""
    text = outcome.answer.strip()
    answer = None if outcome.declined or is_repeat or not text else text
    if outcome.stop is StopReason.REFUSAL:
        return Finish(Done.REFUSAL, answer, _for_people(batch, Done.REFUSAL.notice))
    if outcome.stop is StopReason.TOKEN_LIMIT:
        return Finish(Done.TOKEN_LIMIT, answer, _for_people(batch, Done.TOKEN_LIMIT.notice))
    if answer:
        return Finish(Done.ANSWERED, answer)
    if has_posted:
        return Finish(Done.ANSWERED_ITSELF)
    return Finish(Done.NO_REPLY) if outcome.declined else unanswered(batch)


def unanswered(batch: Sequence[Message]) -> Finish:
    return Finish(Done.EMPTY, None, _for_people(batch, Done.EMPTY.notice))


def _for_people(batch: Sequence[Message], notice: str) -> str | None:
    return notice if any(message.from_person for message in batch) else None


def _fate_of_failure(
    failure: Failure, plan: TurnPlan, report: TurnReport, *, now: float, chance: float
) -> Fate:
    if plan.follows:
        return Finish(Done.EMPTY, notice=notices.LATE_FAILED)
    rerun = Rerun.FAILURE if report.tool_calls else None
    if plan.can_fall_back and (
        failure.kind in _OF_THE_PROGRAM or (plan.follows_outage and is_outage(failure))
    ):
        return FallBack(rerun, failure.detail)
    if not plan.batch and failure.kind is not FailureKind.USAGE_LIMIT:
        return Finish(Done.EMPTY)
    match failure.kind:
        case FailureKind.AUTH:
            # Only a person can log in again, and retrying would delay telling them.
            return Bury(Dead.AUTH, failure.detail, notices.auth(report.login_hint), rerun)
        case FailureKind.MODEL:
            return Bury(Dead.MODEL, failure.detail, notices.model(report.model), rerun)
        case FailureKind.SETUP:
            return Bury(Dead.SETUP, failure.detail, Dead.SETUP.notice, rerun)
        case FailureKind.REPOSITORY:
            return Bury(Dead.REPOSITORY, failure.detail, Dead.REPOSITORY.notice, rerun)
        case FailureKind.TURN_CAP:
            return Bury(Dead.TIMEOUT, failure.detail, notices.timeout(plan.max_duration), Rerun.FAILURE)
        case FailureKind.USAGE_LIMIT:
            return AwaitReset(limit_ends(failure, now=now), failure.detail)
        case (
            FailureKind.CONTEXT
            | FailureKind.SESSION_LOST
            | FailureKind.IDLE_TIMEOUT
            | FailureKind.WORKER_EXIT
            | FailureKind.ERROR
        ):
            return _retry(failure, plan, report, chance)
        case _:
            assert_never(failure.kind)


def is_outage(failure: Failure) -> bool:
    return failure.cause in (FailureCause.OVERLOAD, FailureCause.NETWORK)


def limit_ends(failure: Failure, *, now: float) -> float:
    if failure.reset_at is None:
        return now + PROBE_SECONDS
    # A reset that has just passed is one that the provider has yet to apply.
    return failure.reset_at if failure.reset_at > now else now + 60


def retry_delay(first: float, failures: int, *, chance: float) -> float:
    """The wait after a message's `failures`th failure, give or take a fifth."""
    return doubling(failures, first=first, limit=first * _LONGEST_RETRY_FACTOR) * (0.8 + 0.4 * chance)


def _retry(failure: Failure, plan: TurnPlan, report: TurnReport, chance: float) -> Retry:
    retried = [message for message in plan.batch if message.attempts < plan.retry_limit]
    attempts, notice = max(message.attempts for message in plan.batch), None
    if len(retried) < len(plan.batch):
        notice = Dead.EXHAUSTED.notice
    elif failure.kind is FailureKind.IDLE_TIMEOUT:
        # The asker has waited through a long silence already, so the first failure is told.
        notice = None if attempts else notices.STALLED
    elif attempts == 1:
        notice = notices.RETRYING
    delays = {each.seq: retry_delay(plan.retry_delay, each.attempts + 1, chance=chance) for each in retried}
    # Messages that the worker never saw did not crash it, and need not be tried singly.
    worker_exited = failure.kind is FailureKind.WORKER_EXIT and report.was_prompted
    # A live session counts its own failures, but that count ends with its worker, and the session would be resumed.
    exited_again = worker_exited and any(message.worker_exits == 1 for message in plan.batch)
    stalled_again = failure.kind is FailureKind.IDLE_TIMEOUT and not failure.transient and attempts % 2 == 1
    return Retry(delays, failure.detail, worker_exited, notice, exited_again or stalled_again)
