"""Picking the answer out of all that an agent streams during a turn.

A passage is the text between two tool calls. The answer is the last passage that has text, together with an
earlier one if the last is only a closing remark. No agent withdraws a message that broke off, or marks one
that is whole, so within a passage an earlier message is judged by how it ends.
"""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from gateway.acp.agents import AgentProfile
from gateway.acp.cleaning import NO_REPLY, length_of, without_no_reply, without_reasoning
from gateway.acp.events import (
    Asked,
    Attached,
    Event,
    Notice,
    Plan,
    Status,
    Steered,
    Text,
    ToolCall,
    UsageReport,
)
from gateway.model.outcome import AnswerFile, Completed, StopReason

ANSWER_LIMIT = 2_000_000
MESSAGE_LIMIT = 1000
NOTICE_LIMIT = 4000
FILE_LIMIT = 10
FILE_BYTES_LIMIT = 25_000_000
# Before a tool call, a passage up to the first length is short, and one past the second is never narration.
SHORT_PASSAGE, LONGEST_NARRATION = 120, 200
# A model often updates its to-do list or its memory once it has answered, so less counts as short before that.
SHORT_BEFORE_NOTES = 60
# A closing remark is at most this long, and the passage that it closes is this many times longer.
LONGEST_REMARK, REMARK_RATIO = 400, 2
# An unfinished message of this length met the output limit, and the next one continues it.
SHORTEST_CONTINUED = 16_000

_SENTENCE_END = r"(?:[.!?…。！？][\"'”’)*_`]{0,3}|```)"
_ends_a_sentence = re.compile(_SENTENCE_END + r"\Z").search
_up_to_last_break = re.compile(rf".*(?:{_SENTENCE_END}(?=\s|\Z)|[。！？\n])", re.DOTALL).match
_ends_a_list = re.compile(r"(?:[-*•]|\d+[.)]) .*|\|.*\||.*https?://\S+").fullmatch

_has_no_gap = re.compile(r"[a-z0-9.,!?][A-Z]").fullmatch
_names_notes = re.compile(r"to.?do|memory", re.IGNORECASE).search

_CUT_NOTE = (
    f"(The rest was left out: the gateway takes at most {ANSWER_LIMIT:,} characters "
    f"and {MESSAGE_LIMIT:,} messages for one answer.)"
)
_FILES_NOTE = (
    f"(Some files were left out: the gateway attaches at most {FILE_LIMIT} files "
    f"and {FILE_BYTES_LIMIT // 1_000_000} MB to one answer.)"
)


@dataclass
class _Message:
    id: object
    chunks: list[str] = field(default_factory=list)
    steered: bool = False
    """A steer arrived while this was the latest message."""
    billed: bool = False
    """Usage was reported after its last chunk, and before any steer, so the model had finished it."""
    before_plan: bool = False
    """The agent's plan was updated after its last chunk."""
    has_link: bool = False

    @property
    def text(self) -> str:
        # A chunk can end between the halves of a surrogate pair, and a lone half cannot be encoded.
        return "".join(self.chunks).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Answer:
    def __init__(self, profile: AgentProfile) -> None:
        self._profile = profile
        self._messages: list[_Message] = []
        """The passage that is being written."""
        self._kept: list[str] = []
        """What is posted whatever follows: answers from before a steer, and plans."""
        self._substance = ""
        """The latest earlier passage that is too long to be narration."""
        self._short_answer = ""
        """A short passage since then, which is the answer if no other follows."""
        self._files: list[AnswerFile] = []
        self._size = 0
        self._message_count = 0
        self._overflowed = self._has_too_many_files = False
        self.notice = ""
        """The latest thing that the agent said in its own voice."""
        self.flagged_as_failed = self.has_tool_call = False

    def read(self, event: Event) -> None:
        match event:
            case Text(text, message_id):
                if self._follows_hidden_call(message_id):
                    self._end_passage(leads_to_notes=self._messages[-1].before_plan)
                self._add_text(text, message_id)
            case Attached(AnswerFile() as file):
                self._add_file(file)
            case Attached(str(text)):
                self._add_text(f"\n{text}\n", self._messages[-1].id if self._messages else None)
                for message in self._messages[-1:]:
                    message.has_link = True
            case Notice(text):
                self.notice = text[:NOTICE_LIMIT]
            case ToolCall(is_new=True, by_subagent=False):
                self.has_tool_call = True
                awaits_result = _model_awaits_result(event)
                takes_notes = not awaits_result and _names_notes(event.name or event.title or "") is not None
                self._end_passage(leads_to_result=awaits_result, leads_to_notes=takes_notes)
            case Asked():
                self._end_passage(leads_to_result=True)
                self._short_answer = ""
            case Steered() if self._messages:
                self._messages[-1].steered = True
            case UsageReport() if self._messages and not self._messages[-1].steered:
                self._messages[-1].billed = True
            case Plan() if self._messages:
                self._messages[-1].before_plan = True
            case Status("systemError" | "active" as name):
                self.flagged_as_failed = name == "systemError"

    def keep(self, text: str) -> None:
        """Make `text` part of the answer, whatever follows."""
        if text not in self._kept and self._size + len(text) <= ANSWER_LIMIT:
            self._kept.append(text)
            self._size += len(text)

    @property
    def has_model_text(self) -> bool:
        return self._message_count > 0 or bool(self._files)

    @property
    def text(self) -> str:
        last = self._passage(self._messages) or self._short_answer
        earlier = self._substance if _is_remark(last, on=self._substance) else ""
        return _joined([*self._kept, earlier, last, _FILES_NOTE * self._has_too_many_files])

    def completed(self, stop: StopReason = StopReason.END_TURN) -> Completed:
        text, declined = without_no_reply(self.text)
        if declined and not self._files:
            return Completed(NO_REPLY, stop, declined=True)
        return Completed(text, stop, files=tuple(self._files))

    def take_error_text(self) -> str | None:
        """Remove and return the provider's error, if the agent sent one as the end of its message."""
        if not (self._profile.error_texts and self._messages):
            return None
        last = self._messages[-1]
        # After other text, an error is a chunk of its own, which that text does not lead up to as to a quote.
        before, appended = "".join(last.chunks[:-1]), last.chunks[-1]
        is_set_off = appended.startswith("\n\n") or _has_no_gap(before[-1:] + appended[:1])
        appended = appended if is_set_off and not before.rstrip().endswith(":") else ""
        for text in (last.text.strip(), appended.strip()):
            if any(re.fullmatch(pattern, text) for pattern in self._profile.error_texts):
                if text == last.text.strip():
                    self.drop_last_message()
                return text
        return None

    def drop_last_message(self) -> None:
        if self._messages:
            self._messages.pop()
            self._message_count -= 1

    def text_before(self, error_message: str) -> str:
        """Every piece of an answer that was continued until the agent gave up and streamed its error."""
        texts = [message.text for message in self._messages]
        if texts and error_message.endswith(texts[-1].strip()):
            texts.pop()
        return _joined([*self._kept, without_reasoning("".join(texts))])

    def _add_text(self, text: str, message_id: object) -> None:
        room = ANSWER_LIMIT - self._size if len(self._messages) < MESSAGE_LIMIT else 0
        self._overflowed |= len(text) > room
        if room > 0:
            if self._starts_message(message_id, text):
                self._messages.append(_Message(message_id))
                self._message_count += 1
            self._messages[-1].chunks.append(text[:room])
            self._messages[-1].billed = self._messages[-1].before_plan = False
            self._size += min(len(text), room)

    def _add_file(self, file: AnswerFile) -> None:
        files = [*self._files, file]
        if len(files) > FILE_LIMIT or sum(len(each.data) for each in files) > FILE_BYTES_LIMIT:
            self._has_too_many_files = True
        elif file not in self._files:
            self._files = files

    def _follows_hidden_call(self, message_id: object) -> bool:
        """Whether the model goes on after a finished response, which it does only on a tool's result or a steer."""
        if not self._messages or (last := self._messages[-1]).steered:
            return False
        # Claude shows a call of its to-do tools only as the plan that results.
        if last.before_plan and message_id not in (None, last.id):
            return True
        return (
            self._profile.hides_tool_calls and last.billed and (message_id is None or message_id != last.id)
        )

    def _starts_message(self, message_id: object, text: str) -> bool:
        if not self._messages or self._messages[-1].id != message_id:
            return True
        last = self._messages[-1]
        if message_id is not None or not last.steered:
            return False
        return self._profile.steer_cuts_text or (_looks_whole(last.chunks[-1]) and text[0].isupper())

    def _end_passage(self, *, leads_to_result: bool = False, leads_to_notes: bool = False) -> None:
        unsteered = []
        for message in self._messages:
            leads_to_call = message is self._messages[-1] and len(message.text) <= LONGEST_NARRATION
            if not message.steered or leads_to_call:
                unsteered.append(message)
            elif not self._profile.repeats_steered_answers:
                self._kept.append(self._kept_from_steered(message))
        text = self._passage(unsteered)
        introduces = text.endswith((":", "：", "…", "..."))
        short = SHORT_BEFORE_NOTES if leads_to_notes else SHORT_PASSAGE
        is_long = length_of(text) > (LONGEST_NARRATION if introduces else short)
        if is_long and not _is_remark(text, on=self._substance):
            self._substance, self._short_answer = text, ""
        elif is_long or (text and not introduces and not leads_to_result):
            self._short_answer = text
        self._messages.clear()
        self._size = sum(map(len, self._kept))
        self._overflowed = False

    def _passage(self, messages: list[_Message]) -> str:
        if self._profile.message_ids != "unknown" and any(message.id is not None for message in messages):
            messages = [message for message in messages if message.id is not None or message.has_link]
        # A last message with nothing to post in it must not make the one before look broken off.
        messages = [message for message in messages if without_reasoning(message.text).strip()]
        parts, continued = [], ""
        for message in messages:
            text, continued = continued + message.text, ""
            if message is messages[-1] or message.has_link:
                parts.append(without_reasoning(text))
            elif message.steered:
                parts.append(self._kept_from_steered(message))
            elif self._profile.streams_summaries:
                continue
            elif _looks_whole(text):
                parts.append(without_reasoning(text))
            elif len(text) >= SHORTEST_CONTINUED:
                continued = text
            elif length_of(text) > SHORT_PASSAGE and _is_remark(messages[-1].text, on=text):
                parts.append(without_reasoning(text))
        passage = _joined([*parts, _CUT_NOTE * self._overflowed])
        return (
            "" if any(re.fullmatch(pattern, passage) for pattern in self._profile.notice_texts) else passage
        )

    def _kept_from_steered(self, message: _Message) -> str:
        if message.billed or not self._profile.steer_cuts_text:
            return without_reasoning(message.text)
        whole = _up_to_last_break(without_reasoning(message.text))
        text = whole[0] if whole else ""
        return text.rpartition("```")[0] if text.count("```") % 2 else text


def _model_awaits_result(call: ToolCall) -> bool:
    """Whether the words before this call only announce it: it looks something up, or posts the real answer."""
    return call.kind in ("read", "search", "fetch") or "send_message" in (call.title or "")


def _is_remark(text: str, *, on: str) -> bool:
    return (length := length_of(text)) <= LONGEST_REMARK and length * REMARK_RATIO <= length_of(on)


def _looks_whole(text: str) -> bool:
    _, line_break, last_line = text.rstrip()[-500:].rpartition("\n")
    ends_well = _ends_a_sentence(last_line[-4:]) or (line_break and _ends_a_list(last_line.strip()))
    return text.count("```") % 2 == 0 and bool(ends_well)


def _joined(parts: list[str]) -> str:
    parts = [part.strip() for part in parts if part.strip()]
    # A second attempt often begins with the words of the first.
    return "\n\n".join(part for part, later in pairwise([*parts, ""]) if not later.startswith(part))
