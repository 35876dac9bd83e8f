"""Reading when a usage limit ends from a provider's words."""

import re
from datetime import datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

LONGEST_WAIT = 35 * 86400
# A clock time that has only just passed is today's, reported late, and not tomorrow's.
JUST_PASSED = timedelta(minutes=10)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

_LEAD = r"(?:resets?|try again|retry|regain access) "
_SPAN = r"(\d{1,7}(?:\.\d{1,9})?) ?(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?(?![a-z])"
_EPOCH = re.compile(r"limit reached\|(\d{10})\b", re.I)
_DURATION = re.compile(rf"{_LEAD}(?:in|after) ((?:{_SPAN},? ?(?:and )?){{1,4}})", re.I)
_ISO = re.compile(
    rf"{_LEAD}(?:at |on )?(\d{{4}}-\d\d-\d\d)(?:T| at | )(\d\d:\d\d(?::\d\d)?)(?:\.\d+)?"
    r" ?(Z|UTC|[+-]\d\d:\d\d)?",
    re.I,
)
_CLOCK = re.compile(
    rf"{_LEAD}(?:at |on )?(?:(?P<weekday>{'|'.join(_WEEKDAYS)})[a-z]*,? )?"
    rf"(?:(?P<month>{'|'.join(_MONTHS)})[a-z]*\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? "
    r"(?:(?P<year>\d{4}),? )?)?"
    r"(?:at )?(?P<hour>\d\d?)(?=:\d\d| ?[ap]m)(?::(?P<minute>\d\d))? ?(?P<half>[ap]m)?"
    r" ?(?:\((?P<zone>[\w/+-]{1,64})\)|(?P<utc>UTC))?",
    re.I,
)


def read_reset_time(text: str, *, now: float, local: tzinfo | None = None) -> float | None:
    """The instant that `text` names, if it is plausible. A time without a zone is `local`, or the host's."""
    try:
        instant = _named_instant(" ".join(text.split()), now, local)
    except (ValueError, LookupError, OSError):  # An impossible date, or an unknown zone.
        return None
    earliest = now - JUST_PASSED.total_seconds()
    return instant if instant is not None and earliest <= instant <= now + LONGEST_WAIT else None


def _named_instant(text: str, now: float, local: tzinfo | None) -> float | None:
    if found := _EPOCH.search(text):
        return float(found[1])
    if found := _DURATION.search(text):
        return now + sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_SPAN, found[1].lower()))
    if found := _ISO.search(text):
        offset = (found[3] or "").upper().replace("UTC", "Z")
        moment = datetime.fromisoformat(f"{found[1]}T{found[2]}{offset}")
        return moment.replace(tzinfo=moment.tzinfo or local).timestamp()
    if found := _CLOCK.search(text):
        zone = "UTC" if found["utc"] else found["zone"]
        return _next_occurrence(found, datetime.fromtimestamp(now, ZoneInfo(zone) if zone else local))
    return None


def _next_occurrence(found: re.Match[str], now: datetime) -> float:
    hour = int(found["hour"])
    if found["half"]:
        hour = hour % 12 + (12 if found["half"].lower() == "pm" else 0)
    moment = now.replace(hour=hour, minute=int(found["minute"] or 0), second=0, microsecond=0)
    if found["month"]:
        month = _MONTHS.index(found["month"].lower()) + 1
        year = int(found["year"] or now.year + (month < now.month))
        return moment.replace(year=year, month=month, day=int(found["day"])).timestamp()
    if found["weekday"]:
        moment += timedelta(days=(_WEEKDAYS.index(found["weekday"].lower()) - now.weekday()) % 7)
    if moment < now - JUST_PASSED:
        moment += timedelta(days=7 if found["weekday"] else 1)
    return moment.timestamp()
