"""Showing other people's text safely, and writing times."""

import re
import time
import unicodedata
from datetime import UTC, datetime, tzinfo

from gateway.model.screen import SCREEN

# Controls other than tab and line feed, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str, limit: int) -> str:
    """Text without line breaks, control or invisible characters, cut to `limit` characters.

    Secrets are masked first, since the screen would not know the half of one that a cut leaves.
    """
    text = SCREEN.part(text, 0, limit * 8)
    if len(text) <= limit and text.isprintable() and "  " not in text:
        return text.strip()
    kept = (
        character
        for character in " ".join(text.split())
        if unicodedata.category(character) not in ("Cc", "Cf", "Cs")
    )
    line = "".join(kept).strip()
    return line if len(line) <= limit else line[: limit - 1] + "…"


def printable(text: str) -> str:
    """What a terminal or a browser would obey is written out as an escape."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def several(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which UTF-8 cannot. It becomes `?`."""
    return text.encode(errors="replace").decode()


def moment(at: float, zone: tzinfo = UTC, *, seconds: bool = False) -> str:
    """A time for people to read."""
    return datetime.fromtimestamp(min(at, 2**37) // 1, zone).strftime(f"%Y-%m-%d %H:%M{':%S' * seconds} %Z")


def timestamp(at: float) -> str:
    """A time for a model or a program to read."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    rounded = round(seconds, 1 if seconds < 10 else None)
    return f"{rounded:g} second{'' if rounded == 1 else 's'}"
