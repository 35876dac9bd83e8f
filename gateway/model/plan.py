"""A turn as a value: the plan that it runs by, and the report of its run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from gateway.model.budget import Budget
from gateway.model.channel import Channel
from gateway.model.message import Destination, Message
from gateway.model.outcome import Outcome, Usage
from gateway.model.program import LaunchKind, Program
from gateway.model.reasons import Rerun
from gateway.model.repository import Checkout, Repository
from gateway.model.scope import Sent
from gateway.model.states import Cause, Trust
from gateway.nostr.ids import EventId, Pubkey


class SavedSession(NamedTuple):
    session_id: str
    setup: str
    turns: int
    usd: float | None = None
    trust: Trust | None = None
    """The least of any turn that it has run."""
    default_model: str | None = None
    default_effort: str | None = None
    """What it had before another model or effort was chosen, for as long as one is."""


@dataclass(frozen=True, slots=True)
class Owed:
    """Background work, and where its result is awaited."""

    titles: tuple[str, ...]
    place: Destination
    people: tuple[Pubkey, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnPlan:
    """Everything that is decided before a turn runs. No later step reads the settings for these."""

    id: str
    cause: Cause
    started_at: float
    conversation: str
    session_key: str
    batch: tuple[Message, ...]
    follows: tuple[Message, ...] = ()
    """For a late turn, which has no batch: the batch of the turn that started the work."""
    worker: int | None = None
    """For a late turn, which needs no free worker: the one whose session has opened it."""
    slash_command: str | None
    """The whole prompt, if the batch is one command for the agent itself."""
    channel: Channel | None
    trust: Trust

    program: Program
    launch: LaunchKind
    login: str
    is_probe: bool
    """Whether this is the one turn that finds out if the login's usage limit has lifted."""
    is_fallback: bool
    can_fall_back: bool
    """Whether a failure of its program sends the batch to another."""
    follows_outage: bool
    """Whether its program's last turn met an overload or a network failure."""
    model: str | None
    effort: str | None
    permission_mode: str
    workspace: Path
    repository: Repository | None
    checkout: Checkout | None
    """Set along with `repository`. The workspace is then this checkout."""
    mcp_command: str | None
    mcp_servers: Sequence[dict[str, Any]] = field(repr=False)
    setup: str
    """A digest of what a session keeps from its start. A session is resumed only under the same one."""
    session: SavedSession | None

    steers: bool
    interrupted_by: frozenset[Trust]
    """Whose newer message in the same place replaces this turn."""
    follows_thread: bool
    shares_key: bool
    counts_as_loop: bool
    budgets: tuple[Budget, ...]
    owner: Pubkey | None

    idle_timeout: float
    max_duration: float
    retry_limit: int
    retry_delay: float
    max_session_turns: int
    progress_after: float
    max_attachment_bytes: int

    @property
    def messages(self) -> tuple[Message, ...]:
        """What the turn is on behalf of."""
        return self.batch or self.follows

    @property
    def place(self) -> Destination | None:
        """Where the answer goes. A heartbeat's goes nowhere."""
        return Destination.of(self.messages) if self.messages else None

    @property
    def event_ids(self) -> list[EventId]:
        return [message.event.id for message in self.messages]

    @property
    def askers(self) -> list[Pubkey]:
        return [message.asker for message in self.messages]

    def late(self, turn_id: str, *, now: float, trust: Trust, worker: int) -> "TurnPlan":
        """The plan of a late turn that follows this one."""
        return replace(
            self,
            id=turn_id,
            cause=Cause.LATE,
            started_at=now,
            batch=(),
            follows=self.messages,
            worker=worker,
            slash_command=None,
            trust=Trust.least([self.trust, trust]),
            is_probe=False,
            can_fall_back=False,
            counts_as_loop=False,
        )

    def with_batch(self, batch: Sequence[Message]) -> "TurnPlan":
        """Trust never rises again: the worker may have seen a message that was offered and then put back."""
        trust = Trust.least([self.trust, *(message.trust for message in batch)])
        return replace(self, batch=tuple(batch), trust=trust)


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnReport:
    """What came of running a plan. The figures cover all the prompts that it took."""

    outcome: Outcome
    usage: Usage | None = None
    tool_calls: int = 0
    had_prompt: bool = True
    reached_model: bool = False
    was_prompted: bool = True
    """Whether the worker was given the batch."""
    stopped_for: Rerun | None = None
    model: str | None = None
    missing_model: str | None = None
    """The model that was asked for, if the agent does not offer it."""
    login_hint: str = ""
    session: SavedSession | None = None
    """The session as it should be saved. None if the turn opened none, or `is_session_spent`."""
    is_session_spent: bool = False
    attachments: Sequence[Sequence[str]] = ()
    """The `imeta` tags of the files that the answer links to."""
    sent: Sequence[Sent] = ()
    """What the agent posted with the chat tools."""
    self_signed: Sequence[str] = ()
    """The texts that a worker with the key has posted itself, where the askers will look."""
    names: Mapping[Pubkey, str] = field(default_factory=dict)
    """Of the askers, and of the members whom the answer could mention."""
    person_to_tag: Pubkey | None = None
    """Who awaits the answer, if it ends a hand-over between agents."""
