"""Recognising `!commands`, which are the gateway's, and `/commands`, which are the agent's."""

import re
from collections.abc import Iterable
from enum import StrEnum

from gateway.model.message import Message
from gateway.model.states import Trust
from gateway.nostr.event import Event
from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import npub


class Command(StrEnum):
    CANCEL = "cancel"
    ROTATE = "rotate"
    SHUTDOWN = "shutdown"
    STATUS = "status"
    USAGE = "usage"
    PAUSE = "pause"
    RESUME = "resume"
    RETRY = "retry"
    HELP = "help"
    APPROVE = "approve"
    DENY = "deny"
    MODEL = "model"
    SCHEDULES = "schedules"
    UNSCHEDULE = "unschedule"


_LONGEST = 400
_COMMAND = re.compile(
    rf"(.*?)[\s,:]*!({'|'.join(Command)})(?:(?:(?<=!model)|(?<=!unschedule)) +(\S+))?",
    re.IGNORECASE | re.ASCII | re.DOTALL,
)
_DECISION = re.compile(
    r"(.*?)`?(!(?:approve|deny))((?: +(?:always|[0-9a-f]{6})){1,2})`?", re.IGNORECASE | re.ASCII | re.DOTALL
)
ALWAYS = "always"
_ANY_MENTION = r"nostr:n(?:pub|profile)1\w+|@[\w.-]+"
_is_slash_command = re.compile(r"/[A-Za-z0-9][\w:.-]*(?:\s|$)").match


def parse_command(text: str, names: Iterable[str]) -> Command | None:
    """A command stands alone, or after the mentions that the app puts first. `names` are the agent's own."""
    match = _COMMAND.fullmatch(text.strip()) if len(text) <= _LONGEST else None
    if match is None or after_mentions(match[1], names):
        return None
    return Command(match[2].lower())


def argument_of(command: str) -> str | None:
    """What follows a command's word. Copied from a list of choices, it comes with backticks."""
    match = _COMMAND.fullmatch(command.strip())
    return match[3].strip("`") if match and match[3] else None


def slash_command(message: Message, names: Iterable[str]) -> str | None:
    """The only chat text that may begin a prompt, where agents take it as a command."""
    if message.trust is not Trust.OWNER or message.is_unpublished or "/" not in message.text:
        return None
    text = after_mentions(message.text, names)
    return text.rstrip() if _is_slash_command(text) else None


def split_decision(text: str) -> tuple[str, set[str]]:
    """A decision may end with `always` and its request's code. Copied from the request, it comes with backticks."""
    match = _DECISION.fullmatch(text.strip()) if len(text) <= _LONGEST else None
    return (match[1] + match[2], set(match[3].lower().split())) if match else (text, set())


def is_for_others(command: Event, me: Pubkey, names: Iterable[str]) -> bool:
    """Whether a command names somebody else and not this agent.

    A tag alone does not say who is meant: the app also tags the author of a reply's parent, and everyone in a DM.
    """
    others = set(command.values("p")) - {me, command.pubkey}
    return bool(others) and names_anybody(command.content) and not names_agent(command.content, me, names)


def names_anybody(text: str) -> bool:
    return re.search(rf"(?<!\w)(?:{_ANY_MENTION})", text) is not None


def names_agent(text: str, me: Pubkey, names: Iterable[str]) -> bool:
    own = "|".join([npub(me), *(f"@{re.escape(name)}" for name in names)])
    return re.search(rf"(?<!\w)(?:{own})(?![\w-]|\.\w)", text, re.IGNORECASE) is not None


def after_mentions(text: str, names: Iterable[str]) -> str:
    """The text without the mentions at its start. A name with spaces in it is a mention only if it is known."""
    known = [rf"@{re.escape(name)}(?!\w)" for name in sorted(names, key=len, reverse=True)]
    leading = re.match(rf"\s*(?:(?:{'|'.join([*known, _ANY_MENTION])})[\s,:]*)*", text, re.IGNORECASE)
    return text[leading.end() :] if leading else text
