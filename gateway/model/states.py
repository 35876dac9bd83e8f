"""The words for where a message stands and who sent it. They appear in the store, in JSON output and in metrics."""

from collections.abc import Iterable
from enum import StrEnum

AWAITING_APPROVAL = "awaiting_approval"
"""A step in the story of a running message."""


class State(StrEnum):
    """
    held ─► queued ─► running ─► done | cancelled | dead        dead ─(replay)─► queued
      └─► refused       └─(retry, restart)─► queued
    """

    HELD = "held"
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    CANCELLED = "cancelled"
    DEAD = "dead"
    REFUSED = "refused"


UNFINISHED = (State.HELD, State.QUEUED, State.RUNNING)


class Trust(StrEnum):
    """Why an author was admitted, from the most trusted to the least."""

    OWNER = "owner"
    SIBLING = "sibling"
    LISTED = "listed"
    WORKFLOW = "workflow"
    """Admitted as the workflow's owner, but its text can come from anyone."""
    GUEST = "guest"
    """Admitted only because the agent answers anyone."""

    @property
    def is_full(self) -> bool:
        return self in (Trust.OWNER, Trust.SIBLING)

    @property
    def is_outsider(self) -> bool:
        """Whether the text can be anybody's. Such a turn runs on a guests' worker."""
        return self in (Trust.WORKFLOW, Trust.GUEST)

    def session_key(self, conversation: str) -> str:
        """Which of the conversation's sessions serves this trust. The owner, siblings and listed keys share one."""
        return f"{conversation} {self}" if self.is_outsider else conversation

    @classmethod
    def least(cls, trusts: Iterable["Trust"]) -> "Trust":
        return max(trusts, key=_BY_TRUST.index, default=cls.OWNER)


_BY_TRUST = tuple(Trust)


class Cause(StrEnum):
    """What started a turn."""

    MESSAGE = "message"
    HEARTBEAT = "heartbeat"
    SCHEDULE = "schedule"
    LATE = "late"
    """The agent spoke with no prompt running."""


class TurnOutcome(StrEnum):
    """How a turn ended, as `history` and the metrics name it."""

    ANSWERED = "answered"
    NO_REPLY = "no_reply"
    INCOMPLETE = "incomplete"
    RETRY = "retry"
    USAGE_LIMIT = "usage_limit"
    DEAD = "dead"
    CANCELLED = "cancelled"
    REQUEUED = "requeued"
    INTERRUPTED = "interrupted"
    """Its process ended first. The next start writes this in the record, and no metric counts it."""
