"""What becomes of a batch after its turn. This is the whole policy, and it does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from gateway.model.backoff import doubling
from gateway.model.message import Message
from gateway.model.outcome import Completed, Failure, FailureKind, StopReason
from gateway.model.reasons import Dead, Done, Rerun
from gateway.outbox import notices

NO_REPLY = "NO_REPLY"
PROBE_SECONDS = 900
_LONGEST_RETRY_FACTOR = 60


@dataclass(frozen=True, slots=True)
class Policy:
    retry_limit: int
    retry_delay: float
    turn_cap: float
    model: str | None
    login_hint: str

    def delay(self, failures: int, *, chance: float) -> float:
        """The wait after a message's `failures`th failure, give or take a fifth. `chance` is from 0 to 1."""
        longest = self.retry_delay * _LONGEST_RETRY_FACTOR
        return doubling(failures, first=self.retry_delay, limit=longest) * (0.8 + 0.4 * chance)


@dataclass(frozen=True, slots=True)
class Finish:
    reason: Done
    answer: str | None = None
    notice: str | None = None


@dataclass(frozen=True, slots=True)
class Retry:
    delays: dict[int, float]
    """By sequence number. A message that has none is out of retries."""
    error: str
    worker_exited: bool
    notice: str | None


@dataclass(frozen=True, slots=True)
class Bury:
    reason: Dead
    error: str
    notice: str


@dataclass(frozen=True, slots=True)
class AwaitReset:
    until: float
    error: str


@dataclass(frozen=True, slots=True)
class Requeue:
    """At once, and at no cost in attempts."""

    why: Rerun | None


def fate_of_answer(
    outcome: Completed, batch: Sequence[Message], *, has_posted: bool, is_repeat: bool
) -> Finish:
    """`has_posted`: the agent wrote in chat during the turn. `is_repeat`: that was this very answer."""
    text = outcome.answer.strip()
    declines = text.strip("`*. ") == NO_REPLY
    answer = None if declines or is_repeat or not text else text
    if outcome.stop is StopReason.REFUSAL:
        return Finish(Done.REFUSAL, answer, _for_people(batch, Done.REFUSAL.notice))
    if outcome.stop is StopReason.TOKEN_LIMIT:
        return Finish(Done.TOKEN_LIMIT, answer, _for_people(batch, Done.TOKEN_LIMIT.notice))
    if answer:
        return Finish(Done.ANSWERED, answer)
    if has_posted:
        return Finish(Done.ANSWERED_ITSELF)
    return Finish(Done.NO_REPLY) if declines else unanswered(batch)


def unanswered(batch: Sequence[Message]) -> Finish:
    return Finish(Done.EMPTY, None, _for_people(batch, Done.EMPTY.notice))


def _for_people(batch: Sequence[Message], notice: str) -> str | None:
    return notice if any(message.from_person for message in batch) else None


def fate_of_failure(
    failure: Failure, batch: Sequence[Message], policy: Policy, *, now: float, chance: float
) -> Retry | Bury | AwaitReset:
    match failure.kind:
        case FailureKind.AUTH:
            # Only a person can log in again, and retrying would delay telling them.
            return Bury(Dead.AUTH, failure.detail, notices.auth(policy.login_hint))
        case FailureKind.MODEL:
            return Bury(Dead.MODEL, failure.detail, notices.model(policy.model))
        case FailureKind.SETUP:
            return Bury(Dead.SETUP, failure.detail, Dead.SETUP.notice)
        case FailureKind.TURN_CAP:
            return Bury(Dead.TIMEOUT, failure.detail, notices.timeout(policy.turn_cap))
        case FailureKind.USAGE_LIMIT:
            return AwaitReset(limit_ends(failure, now=now), failure.detail)
        case (
            FailureKind.CONTEXT
            | FailureKind.SESSION_LOST
            | FailureKind.IDLE_TIMEOUT
            | FailureKind.WORKER_EXIT
            | FailureKind.ERROR
        ):
            return _retry(failure, batch, policy, chance)
        case _:
            assert_never(failure.kind)


def limit_ends(failure: Failure, *, now: float) -> float:
    # A reset that has just passed is one that the provider has yet to apply.
    if failure.reset_at is None:
        return now + PROBE_SECONDS
    return failure.reset_at if failure.reset_at > now else now + 60


def _retry(failure: Failure, batch: Sequence[Message], policy: Policy, chance: float) -> Retry:
    retried = [message for message in batch if message.attempts < policy.retry_limit]
    notice = None
    if len(retried) < len(batch):
        notice = Dead.EXHAUSTED.notice
    elif max(message.attempts for message in batch) == 1:
        notice = notices.RETRYING
    delays = {message.seq: policy.delay(message.attempts + 1, chance=chance) for message in retried}
    return Retry(delays, failure.detail, failure.kind is FailureKind.WORKER_EXIT, notice)
