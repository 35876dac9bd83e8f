"""What an agent asks of a person, and what they decide."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from gateway.model.states import Trust
from gateway.nostr.event import Event
from gateway.nostr.ids import Pubkey


class QuestionKind(StrEnum):
    PERMISSION = "permission"
    PLAN = "plan"
    ELICITATION = "elicitation"


@dataclass(frozen=True)
class Option:
    value: str
    label: str
    description: str = ""


@dataclass(frozen=True)
class Field:
    """One thing that an elicitation asks. People see its options numbered from 1."""

    name: str
    label: str
    type: str = "string"
    """`string`, `number`, `integer`, `boolean`, or `array` for a choice of several options."""
    options: tuple[Option, ...] = ()
    required: bool = False
    free_text_name: str | None = None
    """The name under which the agent takes an answer that is none of the options."""
    free_text_option: str | None = None
    """The option that must be chosen along with such an answer."""


@dataclass(frozen=True)
class Question:
    """All its text is the model's, and can hold anything."""

    kind: QuestionKind
    title: str
    """One bounded line."""
    detail: str
    """The tool's whole input, the whole plan, or the elicitation's whole message."""
    fields: tuple[Field, ...] = ()
    tool: str | None = None
    """For a permission: what a standing approval would cover."""


@dataclass(frozen=True)
class Decision:
    accepted: bool
    content: Mapping[str, object] = field(default_factory=dict)
    """The values of an elicitation's fields."""
    by: Pubkey | None = None
    """Who decided on a permission or a plan."""
    stands: bool = False
    """Whether it covers later calls of the tool too."""


class Approval(NamedTuple):
    """One that stands for a tool until its session ends."""

    by: Pubkey
    trust: Trust
    """Of the turn in which it was given."""

    def covers(self, trust: Trust) -> bool:
        return Trust.least([self.trust, trust]) is self.trust


Ask: TypeAlias = Callable[[Question], Awaitable[Decision]]
"""It is cancelled when the question no longer needs an answer."""


class PostedQuestion(NamedTuple):
    post: str
    request: Event
    """It tags those who may answer."""
    kind: QuestionKind
    left_until: float | None
    """Set once no turn waits for the answer. Until then, a reply starts a new turn."""
