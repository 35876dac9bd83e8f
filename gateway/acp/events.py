"""What happens in a session, as typed events."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from gateway.model.outcome import AnswerFile, TurnResult
from gateway.model.question import Question


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of what the model writes."""

    text: str
    message_id: object = None


@dataclass(frozen=True, slots=True)
class Attached:
    """A part of a message that is not plain text: a link or an embedded text, or else a file."""

    content: str | AnswerFile


@dataclass(frozen=True, slots=True)
class Notice:
    """A remark by the agent's program, and not by its model."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call begins, changes or ends. A field that is None has not changed."""

    id: str
    is_new: bool = False
    status: str | None = None
    title: str | None = None
    kind: str | None = None
    name: str | None = None
    """Of the tool, where the agent gives one. That of an MCP tool is `mcp__SERVER__TOOL`."""
    input: object = None
    content: object = None
    by_subagent: bool = False
    in_background: bool = False
    """The call ends at once, and leaves its work running."""

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "cancelled")


@dataclass(frozen=True, slots=True)
class PlanStep:
    text: str
    status: str
    """`pending`, `in_progress` or `completed`."""


@dataclass(frozen=True, slots=True)
class Plan:
    """The agent's whole to-do list. It replaces the one before."""

    steps: tuple[PlanStep, ...]


@dataclass(frozen=True, slots=True)
class UsageReport:
    totals: dict[str, float] = field(default_factory=dict)
    """The session's running totals, under the names of `Usage`."""
    request: object = None
    """The usage of one model request, from an agent that reports no other."""
    ends_turn: bool = False
    """Claude reports the cost only at the end of a turn."""
    unprompted: bool = False
    """Claude began that turn by itself."""


@dataclass(frozen=True, slots=True)
class TaskList:
    """All of Claude's running background tasks, by id."""

    titles: dict[str, str | None]


@dataclass(frozen=True, slots=True)
class BackgroundWork:
    id: str
    title: str
    started_at: float
    origin: object
    """What was passed with the prompt that started it."""


@dataclass(frozen=True, slots=True)
class BackgroundChanged:
    work: tuple[BackgroundWork, ...]


@dataclass(frozen=True, slots=True)
class Echo:
    """The agent repeats what it was sent, now or in the session's history."""


@dataclass(frozen=True, slots=True)
class Stalled:
    """The agent has been silent for too long, and its turn is being cancelled."""

    seconds: float


@dataclass(frozen=True, slots=True)
class Asked:
    """The agent wants a permission, approval of a plan, or an answer. The mode may settle it unasked."""

    question: Question


@dataclass(frozen=True, slots=True)
class Steered:
    """The agent took a further message into the running turn."""


@dataclass(frozen=True, slots=True)
class SteeringOffer:
    """goose names the run that can be steered, and None when it is over."""

    run_id: str | None


@dataclass(frozen=True, slots=True)
class Status:
    """Codex says whether it is `active`, `idle` or has met a `systemError`."""

    name: str


@dataclass(frozen=True, slots=True)
class Reconnecting:
    """Codex cannot reach its provider, and says so for as long as that lasts."""


@dataclass(frozen=True, slots=True)
class OptionsChanged:
    options: object


@dataclass(frozen=True, slots=True)
class Activity:
    """Any other sign of life, such as reasoning or a keepalive."""


@dataclass(frozen=True, slots=True)
class TurnEnded:
    result: TurnResult
    late: bool = False


Event: TypeAlias = (
    Text
    | Attached
    | Notice
    | ToolCall
    | Plan
    | UsageReport
    | TaskList
    | BackgroundChanged
    | Echo
    | Stalled
    | Asked
    | Steered
    | SteeringOffer
    | Status
    | Reconnecting
    | OptionsChanged
    | Activity
    | TurnEnded
)
Reader: TypeAlias = Callable[[Event], None]
