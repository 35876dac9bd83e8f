"""What one turn may do with the tools, and what it has done."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gateway.model.message import Destination, Message
from gateway.model.question import Ask
from gateway.model.repository import Checkout, Repository
from gateway.model.states import Trust

WORKER = 0
"""In place of a session's number: the worker as a whole."""


@dataclass(frozen=True, slots=True)
class Sent:
    """A message that a tool put in the outbox. It may still be pending."""

    post_id: str
    text: str
    destination: Destination
    at: float = field(default_factory=time.monotonic, compare=False)


@dataclass(frozen=True, slots=True)
class Work:
    """What a turn needs to propose the commits in its checkout."""

    repository: Repository
    checkout: Checkout
    conversation: str
    ask: Ask
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(slots=True, eq=False)
class Scope:
    destination: Destination | None
    """Where the turn's answer goes. With None there is no default channel."""
    trust: Trust
    """The least of the turn's messages. It can fall at any time."""
    turn: str | None
    workspace: Path | None = None
    """The folder that the turn works in. None stands for the agent's own."""
    messages: Sequence[Message] = ()
    """What the turn is on behalf of."""
    work: Work | None = None
    sent: list[Sent] = field(default_factory=list)
    """What stands in chat: an edit changes an entry's text, and a deletion or refusal removes it."""

    @property
    def trusted(self) -> bool:
        return self.trust.is_full


def least_of(turns: Sequence[Scope]) -> Scope:
    """For a call that could come from any of these turns. It must not use one's channel or branch for another.

    Among equals it is the newest: a late turn runs ahead of a prompt that is waiting for it.
    """
    trust = Trust.least(turn.trust for turn in turns)
    if (
        len(
            {
                (turn.destination and turn.destination.channel, turn.work and turn.work.checkout)
                for turn in turns
            }
        )
        > 1
    ):
        return Scope(None, trust, None)
    return next(turn for turn in reversed(turns) if turn.trust is trust)
