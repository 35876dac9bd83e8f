"""Taking out of a model's text what it did not mean for people: its reasoning, and the word NO_REPLY."""

import re

NO_REPLY = "NO_REPLY"
LONGEST_REASON = 200
"""Text up to this length beside NO_REPLY only explains why there is no reply."""

_TAG = r"(?:\w{1,12}:)?(?:(?:ant)?think(?:ing)?|thoughts?|reasoning(?:_\w{1,12})?|reflection|scratchpad)"
_OPENING = re.compile(
    rf"[\s\ufeff]*(?:<{_TAG}>|◁think▷|\[think\]|<\|(?:begin_of_thought|start_thinking)\|>"
    r"|<\|channel\|>analysis<\|message\|>|<\|channel>thought)",
    re.IGNORECASE,
)
_CLOSING = re.compile(
    rf"</{_TAG}>(?!`[^`])|◁/think▷|\[/think\]|<\|(?:end_of_thought|end_thinking)\|>|<channel\|>"
    r"|(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)
_continues_a_sentence = re.compile(r" [a-z]|[.,;:)`'\"]").match

# "No reply." is a fair answer to a question, so only the underscore or capitals make it the word.
_is_no_reply = re.compile(
    r"[\W_]{0,20}(?:\w{1,20}(?:\": ?\"|>))?(?:(?i:no\\?_reply)|NO[ -]?REPLY)(?:</\w{1,20})?[\W_]{0,20}"
    r"|NO_REPLY \([^()]{1,200}\)\.?"
).fullmatch
_AFTER_LAST_SENTENCE = re.compile(r"(?:(?<=[.!]) |(?<=[。！]))NO_REPLY\Z")


def without_reasoning(text: str) -> str:
    """The text after the reasoning that opens it. Text that only talks about such tags stays whole."""
    start = 0
    while opening := _OPENING.match(text, start):
        closing = _CLOSING.search(text, opening.end())
        if _continues_a_sentence(text, opening.end()) and (
            not closing or _continues_a_sentence(text, closing.end())
        ):
            return text[start:]
        if not closing:
            return ""
        start = closing.end()
    # Some chat templates put the opening tag in the prompt, so that only the closing one is written.
    if not start and (closing := _CLOSING.search(text)) and _ends_reasoning(text, closing):
        start = closing.end()
    return text[start:]


def _ends_reasoning(text: str, closing: re.Match[str]) -> bool:
    before = text[: closing.start()]
    is_quoted = before.count("`") % 2 == 1 or _OPENING.search(" ".join(before.split())) is not None
    follows_a_word = before.endswith(" ") and not before.rstrip(" ").endswith((".", "!", "?", "\n"))
    is_last = not text[closing.end() :].strip()
    return not (is_quoted or follows_a_word or is_last or _continues_a_sentence(text, closing.end()))


def without_no_reply(text: str) -> tuple[str, bool]:
    """The text without lines that hold only the word, and whether it declines to answer."""
    if _is_no_reply(text.strip()):
        return "", True
    lines, kept, in_code = _AFTER_LAST_SENTENCE.sub("\n" + NO_REPLY, text).split("\n"), [], False
    for line in lines:
        in_code ^= line.count("```") % 2 == 1
        if in_code or not _is_no_reply(line.strip()):
            kept.append(line)
    rest = "\n".join(kept).strip()
    return ("", True) if len(kept) < len(lines) and len(rest) <= LONGEST_REASON else (rest, False)
