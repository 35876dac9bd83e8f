"""What one turn may do with the tools, and what it has done."""

import time
from dataclasses import dataclass, field

from gateway.model.message import Destination


@dataclass(frozen=True, slots=True)
class Sent:
    """A message that a tool put in the outbox. It may still be pending."""

    post_id: str
    text: str
    destination: Destination
    at: float = field(default_factory=time.monotonic, compare=False)


@dataclass(slots=True, eq=False)
class Scope:
    destination: Destination | None
    """Where the turn's answer goes. With None there is no default channel."""
    trusted: bool
    """Whether every message of the turn came from the owner or a sibling. It can turn false at any time."""
    turn: str | None
    sent: list[Sent] = field(default_factory=list)
    """What stands in chat: an edit changes an entry's text, and a deletion or refusal removes it."""
