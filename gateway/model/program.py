"""What a worker runs, and with which login."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Program:
    """The agent's own command, model and login, or those of one of its fallbacks."""

    name: str
    """For people: a fallback's file name without its extension, or the name of the agent's own command."""
    command: str
    args: tuple[str, ...] = field(repr=False)
    model: str | None
    effort: str | None
    env: Mapping[str, str] = field(repr=False, hash=False)
    """A worker's whole environment. It holds the login, and never a signing key."""


class LaunchKind(NamedTuple):
    """What sets one of an agent's workers apart from the others. It serves only plans of its own kind."""

    fallback: str | None = None
    """The name of the fallback whose command and login it has."""
    is_guest: bool = False
    channel_file: str | None = None
    """The name of the file whose folders and egress it has. Only the sandbox makes these differ."""


MAIN = LaunchKind()
