"""Picking the answer out of all that an agent streams during a turn.

The answer is the text after the last tool call, without the agent's own notices. No agent withdraws a
message that broke off, or marks one that is whole, so an earlier message is judged by how it ends.
"""

import re
from dataclasses import dataclass, field

from gateway.acp.agents import AgentProfile
from gateway.acp.events import Event, Notice, Status, Steered, Text, ToolCall, UsageReport

ANSWER_LIMIT = 2_000_000
MESSAGE_LIMIT = 1000
NOTICE_LIMIT = 4000
LONGEST_NARRATION = 200
# An unfinished message of this length met the output limit, and the next one continues it.
SHORTEST_CONTINUED = 16_000

_SENTENCE_END = r"(?:[.!?…。！？][\"'”’)*_`]{0,3}|```)"
_ends_a_sentence = re.compile(_SENTENCE_END + r"\Z").search
_up_to_last_break = re.compile(rf".*(?:{_SENTENCE_END}(?=\s|\Z)|[。！？\n])", re.DOTALL).match


@dataclass
class _Message:
    id: object
    chunks: list[str] = field(default_factory=list)
    steered: bool = False
    """A steer arrived while this was the latest message."""
    billed: bool = False
    """Usage was reported after its last chunk, and before any steer, so the model had finished it."""

    @property
    def text(self) -> str:
        # A chunk can end between the halves of a surrogate pair, and a lone half cannot be encoded.
        return "".join(self.chunks).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Answer:
    def __init__(self, profile: AgentProfile) -> None:
        self._profile = profile
        self._messages: list[_Message] = []
        self._before_steers: list[str] = []
        self._size = 0
        self.notice = ""
        """The latest thing that the agent said in its own voice."""
        self.flagged_as_failed = False
        self.overflowed = False

    def read(self, event: Event) -> None:
        match event:
            case Text(text, message_id):
                self._add_text(text, message_id)
            case Notice(text):
                self.notice = text[:NOTICE_LIMIT]
            case ToolCall(is_new=True):
                self._drop_narration()
            case Steered() if self._messages:
                self._messages[-1].steered = True
            case UsageReport() if self._messages and not self._messages[-1].steered:
                self._messages[-1].billed = True
            case Status("systemError" | "active" as name):
                self.flagged_as_failed = name == "systemError"

    @property
    def text(self) -> str:
        parts = list(self._before_steers)
        continued = ""
        for message in self._messages:
            text, continued = continued + message.text, ""
            if message is self._messages[-1]:
                parts.append(text)
            elif message.steered:
                parts.append(self._kept_from_steered(message))
            elif self._profile.streams_summaries:
                continue
            elif _looks_whole(text):
                parts.append(text)
            elif len(text) >= SHORTEST_CONTINUED:
                continued = text
        parts = [part.strip() for part in parts if part.strip()]
        # A second attempt often begins with the words of the first.
        unrepeated = (part for index, part in enumerate(parts, 1) if not _begins(parts[index:], part))
        return "\n\n".join(unrepeated)

    def text_before(self, error_message: str) -> str:
        """Every piece of an answer that was continued until the agent gave up and streamed its error."""
        texts = [message.text for message in self._messages]
        if texts and error_message.endswith(texts[-1].strip()):
            texts.pop()
        return "\n\n".join([*self._before_steers, "".join(texts)]).strip()

    def _add_text(self, text: str, message_id: object) -> None:
        room = ANSWER_LIMIT - self._size if len(self._messages) < MESSAGE_LIMIT else 0
        self.overflowed |= len(text) > room
        if room:
            if self._starts_message(message_id, text):
                self._messages.append(_Message(message_id))
            self._messages[-1].chunks.append(text[:room])
            self._messages[-1].billed = False
            self._size += min(len(text), room)

    def _starts_message(self, message_id: object, text: str) -> bool:
        if not self._messages or self._messages[-1].id != message_id:
            return True
        last = self._messages[-1]
        if message_id is not None or not last.steered:
            return False
        return self._profile.steer_cuts_text or (_looks_whole(last.chunks[-1]) and text[0].isupper())

    def _drop_narration(self) -> None:
        """Forget what led up to a tool call, but not what had answered the request before a steer."""
        for message in self._messages:
            leads_to_call = message is self._messages[-1] and len(message.text) <= LONGEST_NARRATION
            if message.steered and not leads_to_call and not self._profile.repeats_steered_answers:
                self._before_steers.append(self._kept_from_steered(message))
        self._messages.clear()
        self._size = sum(map(len, self._before_steers))
        self.overflowed = False

    def _kept_from_steered(self, message: _Message) -> str:
        if message.billed or not self._profile.steer_cuts_text:
            return message.text
        whole = _up_to_last_break(message.text)
        text = whole[0] if whole else ""
        return text.rpartition("```")[0] if text.count("```") % 2 else text


def _looks_whole(text: str) -> bool:
    return text.count("```") % 2 == 0 and _ends_a_sentence(text.rstrip()[-4:]) is not None


def _begins(later: list[str], part: str) -> bool:
    return bool(later) and later[0].startswith(part)
