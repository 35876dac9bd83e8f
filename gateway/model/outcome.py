"""How a turn ends, and what it used."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, TypeAlias

from gateway.model.text import one_line

DETAIL_LIMIT = 500


class StopReason(StrEnum):
    END_TURN = "end_turn"
    REFUSAL = "refusal"
    TOKEN_LIMIT = "token_limit"


class FailureKind(StrEnum):
    AUTH = "auth"
    MODEL = "model"
    SETUP = "setup"
    REPOSITORY = "repository"
    USAGE_LIMIT = "usage_limit"
    CONTEXT = "context"
    SESSION_LOST = "session_lost"
    IDLE_TIMEOUT = "idle_timeout"
    TURN_CAP = "turn_cap"
    WORKER_EXIT = "worker_exit"
    ERROR = "error"


class FailureCause(StrEnum):
    """What lay behind a failure, where that is known and changes what is worth trying next."""

    RATE_LIMIT = "rate_limit"
    OVERLOAD = "overload"
    """The provider is overloaded or has failed: any of its 5xx statuses."""
    NETWORK = "network"
    NO_CREDIT = "no_credit"
    """A usage limit that ends only when someone pays."""
    IMAGE = "image"
    """The provider refused an image, or the request's size. The same images inline would fail again."""


@dataclass(frozen=True)
class AnswerFile:
    name: str
    mime_type: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Completed:
    answer: str
    stop: StopReason = StopReason.END_TURN
    declined: bool = False
    """The model chose not to reply. The answer is then exactly `NO_REPLY`."""
    files: tuple[AnswerFile, ...] = ()


@dataclass(frozen=True)
class Cancelled:
    """The turn ended because the gateway asked for that."""


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    detail: str
    """One bounded line for the operator. It quotes the agent, so it is never posted."""
    reset_at: float | None = None
    """When a usage limit ends, if the agent said so."""
    cause: FailureCause | None = None

    @property
    def transient(self) -> bool:
        """Whether it passes by itself, and says nothing against the session."""
        return self.cause in (FailureCause.RATE_LIMIT, FailureCause.OVERLOAD, FailureCause.NETWORK)

    def __post_init__(self) -> None:
        object.__setattr__(self, "detail", one_line(self.detail, DETAIL_LIMIT))


Outcome: TypeAlias = Completed | Cancelled | Failure


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What one turn used, and its session so far. None is unknown. Input includes both cache counts."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost_usd: float | None = None
    cumulative_input_tokens: int | None = None
    cumulative_output_tokens: int | None = None
    cumulative_total_tokens: int | None = None
    cumulative_cache_read_tokens: int | None = None
    cumulative_cache_write_tokens: int | None = None
    cumulative_cost_usd: float | None = None
    reliable: bool = True
    """False when the turn's figures may be too low."""

    def __add__(self, later: "Usage") -> "Usage":
        """The usage of two prompts in a row. A sum is unknown only if both of its parts are."""
        figures: dict[str, Any] = {}
        for name in (each.name for each in fields(self) if each.name != "reliable"):
            known = [value for value in (getattr(self, name), getattr(later, name)) if value is not None]
            figures[name] = (
                getattr(later, name) if name.startswith("cumulative_") or not known else sum(known)
            )
        return Usage(**figures, reliable=self.reliable and later.reliable)


@dataclass(frozen=True)
class TurnResult:
    outcome: Outcome
    usage: Usage | None = None
    tool_calls: int = 0
    reached_model: bool = False
    """Whether the model wrote anything, called a tool or finished, however the turn then ended."""


class WorkerError(Exception):
    """A worker could not start, log in or open a session."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.detail)
        self.failure = failure
