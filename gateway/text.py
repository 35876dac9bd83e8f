"""Making other people's text safe to show."""

import unicodedata


def one_line(text: str, limit: int) -> str:
    """Text without line breaks, control or invisible characters, cut to `limit` characters."""
    if len(text) <= limit and text.isprintable() and "  " not in text:
        return text.strip()
    kept = (
        character
        for character in " ".join(text[: limit * 8].split())
        if unicodedata.category(character) not in ("Cc", "Cf", "Cs")
    )
    line = "".join(kept).strip()
    return line if len(line) <= limit else line[: limit - 1] + "…"
