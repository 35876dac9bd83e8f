"""Reading a person's reply to an elicitation: numbers or words, for one field or several."""

import math
import re
import unicodedata

from gateway.model.question import Decision, Field, Option, Question

_YES = {"yes", "y", "true", "ok", "okay", "sure", "👍", "✅"}
_NO = {"no", "n", "false", "👎", "❌"}
_SKIP = {"skip", "cancel", "decline"}

_as_number = re.compile(r"(?:option |number |no\. ?|#)?([0-9]{1,4})").fullmatch
_LIST_SEPARATOR = re.compile(r"[,;、&+\n]|\band\b")
_LINE_MARK = re.compile(r"\A(?:[-*]|\w{1,2}[.):])\s+(?=\S)")
_NEGATION = re.compile(r"\b(?:not?|never|except|but|without)\b|n['’]t\b")


class UnclearReply(ValueError):
    """Its text tells the person how to answer instead."""


def read_reply(question: Question, text: str) -> Decision:
    """`text` is the reply without any mention of the agent. Several fields are answered in order, one a line."""
    fields, word = question.fields, _plain(text)
    if word in _SKIP and not any(_named(field, text) for field in fields):
        return Decision(False)
    if not fields:
        return Decision(_boolean(text))
    content: dict[str, object] = {}
    for field, part in zip(fields, _split(text.strip(), fields), strict=True):
        if part:
            content |= _read_field(field, part)
        elif field.required or not word:
            raise UnclearReply(f"This needs an answer: {field.label}")
    return Decision(True, content)


def _split(text: str, fields: tuple[Field, ...]) -> list[str]:
    """The part of the reply for each field, which is empty for a field that was left out."""
    if len(fields) == 1:
        return [text]
    lines = [_LINE_MARK.sub("", line.strip()) for line in text.splitlines() if line.strip()]
    headed = {
        _plain(head): rest.strip() for head, colon, rest in (line.partition(":") for line in lines) if colon
    }
    by_heading = [
        headed.get(_plain(f.label.partition(":")[0])) or headed.get(_plain(f.name), "") for f in fields
    ]
    if sum(map(bool, by_heading)) == len(lines):
        return by_heading
    for parts in (lines, text.split(";")):
        if len(parts) == len(fields):
            return [part.strip() for part in parts]
    for parts in (text.split(","), text.split()):
        if len(parts) == len(fields) and all(map(_chosen, fields, parts)):
            return parts
    if all(field.free_text_name for field in fields) and not _chosen(fields[0], text):
        return [text] * len(fields)  # The model can tell which words answer which question.
    if len(lines) > len(fields):
        raise UnclearReply(f"Answer the {len(fields)} questions in order, one on each line.")
    return lines + [""] * (len(fields) - len(lines))


def _read_field(field: Field, text: str) -> dict[str, object]:
    if not field.options:
        return {field.name: _typed(field, text)}
    chosen = _chosen(field, text)
    if not chosen and field.free_text_name and not _as_number(_plain(text)):
        other = {field.name: field.free_text_option} if field.free_text_option else {}
        return {**other, field.free_text_name: text}
    values = [option.value for option in chosen or _mentioned(field, text)]
    if values and field.type == "array":
        return {field.name: values}
    if len(values) == 1:
        return {field.name: values[0]}
    raise UnclearReply(f"Answer with a number from 1 to {len(field.options)}: {field.label}")


def _chosen(field: Field, text: str) -> list[Option]:
    """The options that the text names, if it says nothing else."""
    if option := _named(field, text):
        return [option]
    if field.type == "array":
        for parts in (_LIST_SEPARATOR.split(text), _LIST_SEPARATOR.sub(" ", text).split()):
            options = [_named(field, part) for part in parts if part.strip()]
            if all(options):
                return [option for option in field.options if option in options]
    return []


def _named(field: Field, text: str) -> Option | None:
    """An option's own words come before its number, since the options may themselves be numbers."""
    word = _plain(text)
    for number, option in enumerate(field.options, 1):
        label = _label(option)
        if word and word in (label, _plain(option.label), _plain(option.value), f"{number}. {label}"):
            return option
    found = _as_number(word)
    return field.options[int(found[1]) - 1] if found and 0 < int(found[1]) <= len(field.options) else None


def _mentioned(field: Field, text: str) -> list[Option]:
    words = _plain(text)
    if _NEGATION.search(words):
        return []
    return [each for each in field.options if re.search(rf"(?<!\w){re.escape(_label(each))}(?!\w)", words)]


def _label(option: Option) -> str:
    return _plain(option.label).removesuffix(" (recommended").strip()


def _typed(field: Field, text: str) -> object:
    if field.type == "boolean":
        return _boolean(text)
    if field.type == "array":
        return [part.strip() for part in text.split(",") if part.strip()]
    if field.type not in ("integer", "number"):
        return text
    try:
        if field.type == "integer":
            return int(text.rstrip("."))
        if math.isfinite(number := float(text.rstrip("."))):
            return number
    except ValueError:
        pass
    raise UnclearReply(f"Answer with a {'whole ' * (field.type == 'integer')}number: {field.label}")


def _boolean(text: str) -> bool:
    if (word := _plain(text)) not in _YES | _NO:
        raise UnclearReply("Answer yes or no.")
    return word in _YES


def _plain(text: str) -> str:
    """Without case, emphasis, quotes or closing punctuation, and with full-width digits as plain ones."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).strip(" *_`\"'“”().!。")
