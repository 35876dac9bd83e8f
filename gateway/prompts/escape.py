"""Keeping other people's text apart from the prompt's structure.

Structure starts at the left margin, and their text never does. Whatever could still be taken for a tag,
a field or a header has one character written as an HTML entity, and an `@` that could name a file gets an invisible
space before it. All else is left alone, so code stays usable.
"""

import html
import json
import re
from enum import StrEnum

from gateway.model.text import one_line

INDENT = "    "


class Section(StrEnum):
    """The prompt's tags. Buzz's desktop app and some agents parse these names."""

    BASE = "base"
    WORKSPACE = "workspace"
    CHECKOUT = "buzz-checkout"
    AGENT_INSTRUCTIONS = "agent-instructions"
    TEAM_INSTRUCTIONS = "team-instructions"
    MEMORY = "core-memory"
    HUDDLE = "huddle-instructions"
    CANVAS = "channel-canvas"
    CONTEXT = "context"
    THREAD = "thread-context"
    CONVERSATION = "conversation-context"
    EVENT = "buzz-event"
    EVENTS = "buzz-events"
    SUPERSEDED = "previous-request-interrupted-before-completion"
    SUPERSEDING = "new-request-supersedes-previous"
    STEER = "new-message-arrived-while-you-were-working"
    NOTE = "turn-note"
    HEARTBEAT = "heartbeat"


# Tags that buzz-acp, or an agent's own harness, has taught the model to believe.
_FOREIGN_TAGS = (
    r"what-you-were-working-on|(?:buzz|new|system|command|local-command)[-_][\w-]*+|system"
    r"|(?:user_)?instructions|environment_context|function_(?:calls|results)|tool_(?:call|result|response)"
)
_LABELS = (
    "Event ID|Channel|Kind|From|Author|Time|Rerun|Edited|Content|Attachment|Tags|Parsed"
    "|Scope|Description|Thread root|Parent"
)
_HEADERS = (
    "Base|Workspace|Agent Instructions|Team Instructions|Agent Memory|Huddle Instructions|Channel Canvas|Context"
    "|Thread Context|Conversation Context|Buzz events?|New message|New request|Previous request|What you were|System"
)

# Each pattern starts with one character or class, which lets the search skip ordinary text quickly.
_BREAK = re.compile(r"[\r\v\f\x1c-\x1e\x85\u2028\u2029](?:(?<=\r)\n)?")
_TAG_NAME = rf"(?i:{'|'.join(Section)}|{_FOREIGN_TAGS})(?![A-Za-z0-9_-])"
# It may be one of those, spelt with a look-alike or an invisible character.
_DISGUISED_NAME = r"[A-Za-z_-]*+[^\x00-\x7f]"
_UNSAFE = re.compile(
    r"[<＜﹤&\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]"
    rf"(?:(?<=[<＜﹤])(?=[\s/]*+(?:{_TAG_NAME}|{_DISGUISED_NAME}))|(?<=&)(?=lt;|amp;|#\d)|(?<![<＜﹤&]))"
)
# Each branch ends with the character to replace.
_LINE_START = re.compile(
    r"\n(?:[^\S\n]|[\u200b-\u200f\u2060\ufeff])*+"
    rf"(?:(?:{_LABELS}):|-(?=-- Event)|\[(?=(?:{_HEADERS})\b|\d+\] \[))"
)
# Claude reads the file that `@name` names, unasked, unless the `@` follows a letter or ASCII punctuation.
_FILE_REFERENCE = re.compile(r"@(?<![\w!-~]@)(?=@*+[^\s@])")
_encode_json = json.JSONEncoder(separators=(",", ":")).encode
_NAMED = {"<": "&lt;", "&": "&amp;"}


def defuse(text: str) -> str:
    """The text with plain line breaks, and with nothing that resembles structure or refers to a file."""
    text = without_file_references(_BREAK.sub("\n", text))
    return _LINE_START.sub(_entity, "\n" + _UNSAFE.sub(_entity, text))[1:]


def without_file_references(text: str) -> str:
    """Any word can be a file's name. An entity would do too, but a model would copy it into its own mentions."""
    return _FILE_REFERENCE.sub("\u200b@", text)


def quote(text: str, limit: int) -> str:
    """Text to put after a label, cut to `limit` characters. Its further lines are indented."""
    if len(text) > limit:
        text = f"{text[:limit]}\n[cut: {len(text) - limit} more characters]"
    return defuse(text).replace("\n", "\n" + INDENT)


def inline(text: str, limit: int) -> str:
    return defuse(one_line(text, limit))


def name(text: str) -> str:
    """A name shares its line with keys, which it must not imitate."""
    return inline(text, 64).replace(":", "&#58;")


def as_json(value: object, limit: int) -> str:
    """One line of ASCII."""
    text = _encode_json(value).replace("<", "\\u003c").replace(" @", " \\u0040")
    return text if len(text) <= limit else f"{text[:limit]} [cut]"


def section(tag: Section, body: str, **attributes: object) -> str:
    """`body` must be ours or the operator's, or have been through one of the functions above."""
    pairs = "".join(f' {key}="{html.escape(str(value))}"' for key, value in attributes.items())
    return f"<{tag}{pairs}>\n{body}\n</{tag}>"


def _entity(match: re.Match[str]) -> str:
    kept, last = match[0][:-1], match[0][-1]
    return kept + (_NAMED.get(last) or f"&#{ord(last)};")
