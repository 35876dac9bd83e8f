"""Reading the start of a period, as people write it."""

import re
from datetime import UTC, datetime

from gateway.admin.errors import BadRequest
from gateway.model.budget import DAY_SECONDS

_UNITS = {
    spelling: seconds
    for spellings, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": DAY_SECONDS,
        "w wk wks week weeks": 7 * DAY_SECONDS,
        "mo month months": 30 * DAY_SECONDS,
        "y yr yrs year years": 365 * DAY_SECONDS,
    }.items()
    for spelling in spellings.split()
}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-z]+) ?")


def parse_since(text: str | None, *, now: float) -> float:
    """Unix seconds. No text means all time, and a time with no zone is in UTC, like every time that is printed."""
    if text is None:
        return 0.0
    words = " ".join(text.lower().split())
    if words in ("today", "yesterday"):
        return (now // DAY_SECONDS - (words == "yesterday")) * DAY_SECONDS
    if re.fullmatch(r"0|[0-9]{9,10}(\.[0-9]+)?", words):
        return float(words)
    length = re.sub(r"^-|^(last|past) | ago$", "", re.sub(r"^(last|past|an?) (?=[a-z])", "1 ", words))
    parts = _PART.findall(length)
    if parts and not _PART.sub("", length) and all(unit in _UNITS for _, unit in parts):
        return now - sum(float(number) * _UNITS[unit] for number, unit in parts)
    written = re.sub(r" ?UTC$", "", words.upper()).replace("/", "-")
    try:
        start = datetime.fromisoformat(written + "-01" * bool(re.fullmatch("[0-9]{4}-[0-9]{2}", written)))
    except ValueError:
        raise BadRequest(
            "--since is neither a length of time, such as 90m, 24h or 7d, nor today or yesterday, "
            "nor a date, such as 2026-03-01 or 2026-03-01T09:30+01:00."
        ) from None
    return start.replace(tzinfo=start.tzinfo or UTC).timestamp()
