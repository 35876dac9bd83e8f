"""Writing results and messages. Both may hold other people's text."""

import os
import select
from collections.abc import Iterable

STDIN, STDOUT, STDERR = 0, 1, 2

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_DIRECTION_OVERRIDES = (*range(0x202A, 0x202F), *range(0x2066, 0x206A))


def show(text: str) -> None:
    """Print a result: with controls escaped on a terminal, and exact for a program, which may store it."""
    _write_line(STDOUT, _escape_controls(text) if os.isatty(STDOUT) else text)


def report(message: str) -> None:
    _write_line(STDERR, _escape_controls(message))


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known word; empty if none is near."""
    from difflib import get_close_matches

    return "".join(f" Did you mean {word}?" for word in get_close_matches(wrong, list(known), n=1))


def _write_line(descriptor: int, text: str) -> None:
    write_all(descriptor, text.encode(errors="backslashreplace") + b"\n")


def _escape_controls(text: str) -> str:
    """Escapes the characters that a terminal would act on. It uses JSON's escapes, so JSON stays valid."""
    controls = (code for code in (*_CONTROLS, *_DIRECTION_OVERRIDES) if chr(code) not in "\n\t")
    return text.replace("\r\n", "\n").translate({code: f"\\u{code:04x}" for code in controls})
