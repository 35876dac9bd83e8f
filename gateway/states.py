"""The words for what can become of a message. They appear in the store, in JSON output and in metrics."""

from enum import StrEnum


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


class Trust(StrEnum):
    """Why an author was admitted."""

    OWNER = "owner"
    SIBLING = "sibling"
    LISTED = "listed"
    GUEST = "guest"
    """Only because the agent answers anyone."""
    WORKFLOW = "workflow"
    """As the workflow's owner, but its text can come from anyone."""

    @property
    def is_full(self) -> bool:
        return self in (Trust.OWNER, Trust.SIBLING)


class Held(StrEnum):
    AUTHOR_UNPROVEN = "author_unproven"
    NO_PROFILE = "no_profile"
    CHANNEL_UNKNOWN = "channel_unknown"
    EDIT_TARGET = "edit_target"


class Refusal(StrEnum):
    """A held message that runs out of time is refused with the reason that it was held for."""

    NOT_SIBLING = "not_sibling"
    NOT_ALLOWED = "not_allowed"
    NO_RULE = "no_rule"
    NOT_A_REQUEST = "not_a_request"
    NOT_THE_AUTHOR = "not_the_author"
    BUSY = "busy"
    LOOP_LIMIT = "loop_limit"
    AUTHOR_LIMIT = "author_limit"
    HELD_LIMIT = "held_limit"
    INBOX_FULL = "inbox_full"


class Done(StrEnum):
    ANSWERED = "answered"
    ANSWERED_ITSELF = "answered_itself"
    NO_REPLY = "no_reply"
    EMPTY = "empty"
    REFUSAL = "refusal"
    TOKEN_LIMIT = "token_limit"
    COMMAND = "command"
    STALE_COMMAND = "stale_command"
    EDIT = "edit"


class Cancelled(StrEnum):
    OWNER = "owner"
    DELETED = "deleted"
    LEFT_CHANNEL = "left_channel"
    DROPPED = "dropped"


class Dead(StrEnum):
    AUTH = "auth"
    MODEL = "model"
    SETUP = "setup"
    EXHAUSTED = "exhausted"
    TIMEOUT = "timeout"
    UNDELIVERABLE = "undeliverable"
    EXPIRED = "expired"
    OVERFLOW = "overflow"


class Rerun(StrEnum):
    """Why a message that a worker may already have acted on is queued again."""

    RESTART = "restart"
    FAILURE = "failure"
    SUPERSEDED = "superseded"
    WITHDRAWAL = "withdrawal"
    """Another message of its batch was deleted or cancelled."""


class Wait(StrEnum):
    """Why an agent starts no turn. Messages do not age meanwhile."""

    PAUSED = "paused"
    USAGE_LIMIT = "usage_limit"
    BUDGET = "budget"
