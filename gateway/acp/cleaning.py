"""Taking out of a model's text what it did not mean for people: its reasoning, and the word NO_REPLY."""

import re
import unicodedata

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
    rf"(?<!`)</{_TAG}>|</{_TAG}>(?!`[^`])|◁/think▷|\[/think\]|<\|(?:end_of_thought|end_thinking)\|>|<channel\|>"
    r"|(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)
_continues_a_sentence = re.compile(r" [a-z]|[.,;:)'\"]|`(?![\w`])").match

# "No reply." is a fair answer to a question, so only the underscore or capitals make it the word.
_is_no_reply = re.compile(
    r"[\W_]{0,20}(?:\w{1,20}(?:\": ?\"|>))?(?:(?i:no\\?_reply)|NO[ -]?REPLY)(?:</\w{1,20})?[\W_]{0,20}"
    r"|NO_REPLY (?:\([^()]{1,200}\)\.?|[-–—] .{1,80})|```\w{1,20}\s+NO_REPLY\s+```"
).fullmatch
_is_list_or_table_row = re.compile(r"[-*•|] ").match
_AFTER_LAST_SENTENCE = re.compile(r"(?:(?<=[.!]) |(?<=[。！]))NO_REPLY\Z")


def length_of(text: str) -> int:
    """For telling a remark from an answer. A wide character, as in Chinese, says as much as three letters."""
    return len(text) + 2 * sum(unicodedata.east_asian_width(each) == "W" for each in text[:1000])


def without_reasoning(text: str) -> str:
    """The text after the reasoning that opens it. Text that only talks about such tags stays whole."""
    start = 0
    while opening := _OPENING.match(text, start):
        closing = _CLOSING.search(text, opening.end())
        if not closing:
            is_talked_about = text.startswith(" ", opening.end()) or _continues_a_sentence(
                text, opening.end()
            )
            return text[start:] if is_talked_about else ""
        if _continues_a_sentence(text, opening.end()) and _continues_a_sentence(text, closing.end()):
            return text[start:]
        start = closing.end()
    # Some chat templates put the opening tag in the prompt, so that only the closing one is written.
    if not start and (closing := _CLOSING.search(text)) and _ends_reasoning(text, closing):
        start = closing.end()
    return text[start:]


def _ends_reasoning(text: str, closing: re.Match[str]) -> bool:
    before = text[: closing.start()]
    is_code = before.count("```") % 2 == 1 or before.rpartition("\n")[2].count("`") % 2 == 1
    is_quoted = is_code or before.rstrip().endswith(":") or _OPENING.search(" ".join(before.split()))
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
        if in_code or _is_list_or_table_row(line.lstrip()) or not _is_no_reply(line.strip()):
            kept.append(line)
    rest = "\n".join(kept).strip()
    return ("", True) if len(kept) < len(lines) and length_of(rest) <= LONGEST_REASON else (rest, False)
