"""Cutting long text into messages."""

import math
import re

# The relay takes four times this, but Buzz's own clients stop here.
MAX_PART_BYTES = 65536

_BREAKS = ("\n\n", "\n", ". ", " ")
_FENCE = re.compile(r"^ {0,3}(`{3,20}|~{3,20})([^`\n]{0,40})$", re.MULTILINE)
_FENCE_ROOM = 32


def split_text(text: str, limit: int = MAX_PART_BYTES, *, most: float = math.inf) -> list[str]:
    """Cut at the best break in the second half of each part. A code block that is cut is closed and reopened.

    Once there are `most` parts, the last holds all the rest.
    """
    parts: list[str] = []
    while len(parts) + 1 < most and (len(text) > limit or len(text.encode(errors="replace")) > limit):
        room = text[:limit].encode(errors="replace")[: limit - _FENCE_ROOM].decode(errors="ignore")
        cuts = (
            room.rfind(mark, len(room) // 2) + len(mark) for mark in _BREAKS if mark in room[len(room) // 2 :]
        )
        cut = next(cuts, len(room))
        part, text = text[:cut].rstrip("\n"), text[cut:]
        if fence := _open_fence(part):
            part, text = f"{part}\n{fence[1]}", f"{fence[0].strip()}\n{text}"
        parts.append(part)
    return [part for part in (*parts, text) if part.strip()]


def _open_fence(text: str) -> re.Match[str] | None:
    opening = None
    for fence in _FENCE.finditer(text):
        if opening is None:
            opening = fence
        elif fence[1].startswith(opening[1]) and not fence[2].strip():
            opening = None
    return opening
