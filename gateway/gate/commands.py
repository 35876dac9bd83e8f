"""Recognising `!commands`."""

import re
from collections.abc import Iterable
from enum import StrEnum


class Command(StrEnum):
    CANCEL = "cancel"
    ROTATE = "rotate"
    SHUTDOWN = "shutdown"
    STATUS = "status"
    PAUSE = "pause"
    RESUME = "resume"
    RETRY = "retry"
    HELP = "help"
    APPROVE = "approve"
    DENY = "deny"

    @property
    def is_decision(self) -> bool:
        return self in (Command.APPROVE, Command.DENY)


_LONGEST = 400
_COMMAND = re.compile(rf"(.*?)[\s,:]*!({'|'.join(Command)})", re.IGNORECASE | re.ASCII | re.DOTALL)
_ANY_MENTION = r"nostr:n(?:pub|profile)1\w+|@[\w.-]+"


def parse_command(text: str, names: Iterable[str]) -> Command | None:
    """A command stands alone, or after the mentions that the app puts first. `names` are the agent's own."""
    match = _COMMAND.fullmatch(text.strip()) if len(text) <= _LONGEST else None
    if match is None or after_mentions(match[1], names):
        return None
    return Command(match[2].lower())


def after_mentions(text: str, names: Iterable[str]) -> str:
    """The text without the mentions at its start. A name with spaces in it is a mention only if it is known."""
    known = [rf"@{re.escape(name)}(?!\w)" for name in sorted(names, key=len, reverse=True)]
    leading = re.match(rf"\s*(?:(?:{'|'.join([*known, _ANY_MENTION])})[\s,:]*)*", text, re.IGNORECASE)
    return text[leading.end() :] if leading else text
