"""Reading when a usage limit ends from a provider's words."""

import re
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

LONGEST_WAIT = 35 * 86400
# A clock time that has only just passed is today's, reported late, and not tomorrow's.
JUST_PASSED = timedelta(minutes=10)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

# Abbreviations that name one zone. A time with any other, such as CST or IST, is not trusted.
_ZONES = {
    **dict.fromkeys(("Z", "UTC", "GMT"), "UTC"),
    "JST": "Asia/Tokyo",
    "KST": "Asia/Seoul",
    # People write PST all year. Reading it as the region's time is right then, and at worst an hour early.
    **dict.fromkeys(("PT", "PST"), "America/Los_Angeles"),
    **dict.fromkeys(("ET", "EST"), "America/New_York"),
    "CET": "Europe/Berlin",
    "PDT": "-07:00",
    "EDT": "-04:00",
    "CEST": "+02:00",
}

_ZONE_NAME = r"(?:(?-i:[A-Z])[\w/]{0,63}|(?:[aecmp]?[ecmp][sd]t|[bijk]st|utc|gmt|cet)\b|\w{1,20}(?= time\b))"
_ZONE = (
    rf",? ?(?:\((?P<bracketed>[^()]{{1,64}})\)|(?P<zone>{_ZONE_NAME}(?:[+-][\d:]{{1,5}})?|[+-]\d\d:?\d\d))?"
)
_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(\d\d?):?(\d\d)?", re.I)
_WINDOW = re.compile(r"\b(\d{1,3})[ -]hour", re.I)
_DOTTED_HALF = re.compile(r"(?<![a-z])([ap])\.m\.?", re.I)
_LEAD = r"(?:resets?|try again|retry|regain access) "
_SPAN = r"(\d{1,7}(?:\.\d{1,9})?) ?(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?(?![a-z])"
_EPOCH = re.compile(r"limit reached\|(\d{10})\b", re.I)
_DURATION = re.compile(rf"{_LEAD}(?:in|after) ((?:{_SPAN},? ?(?:and )?){{1,4}})", re.I)
_ISO = re.compile(
    rf"{_LEAD}(?:at |on )?(\d{{4}}-\d\d-\d\d)(?:T| at | )(\d\d:\d\d(?::\d\d)?)(?:\.\d+)?" + _ZONE,
    re.I,
)
_CLOCK = re.compile(
    rf"{_LEAD}(?:at |on )?(?:(?P<weekday>{'|'.join(_WEEKDAYS)})[a-z]*,? )?"
    rf"(?:(?P<month>{'|'.join(_MONTHS)})[a-z]*\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? "
    r"(?:(?P<year>\d{4}),? )?)?"
    r"(?:at )?(?P<hour>\d\d?)(?=:\d\d| ?[ap]m)(?::(?P<minute>\d\d))? ?(?P<half>[ap]m)?" + _ZONE,
    re.I,
)


def read_reset_time(text: str, *, now: float, local: str | None = None) -> float | None:
    """The instant that `text` names, if it is plausible. A time without a zone is in `local`, or the host's."""
    try:
        instant = _named_instant(_DOTTED_HALF.sub(r"\1m", " ".join(text.split())), now, local)
    except (ValueError, LookupError, OSError):  # An impossible date, or an unknown zone.
        return None
    earliest = now - JUST_PASSED.total_seconds()
    # A reset beyond the limit's own window was written in some other zone than the one assumed.
    window = _WINDOW.search(_DURATION.sub("", text))
    latest = now + (int(window[1]) * 3600 + JUST_PASSED.total_seconds() if window else LONGEST_WAIT)
    return instant if instant is not None and earliest <= instant <= latest else None


def _named_instant(text: str, now: float, local: str | None) -> float | None:
    if found := _EPOCH.search(text):
        return float(found[1])
    if found := _DURATION.search(text):
        return now + sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_SPAN, found[1].lower()))
    if found := _ISO.search(text):
        # A provider writes this form in a zone of its own, so only a stated window bounds how late it can be.
        if not (found["bracketed"] or found["zone"] or _WINDOW.search(text)):
            return None
        return (
            datetime.fromisoformat(f"{found[1]}T{found[2]}").replace(tzinfo=_zone(found, local)).timestamp()
        )
    if found := _CLOCK.search(text):
        return _next_occurrence(found, datetime.fromtimestamp(now, _zone(found, local)))
    return None


def _zone(found: re.Match[str], local: str | None) -> tzinfo | None:
    stated = found["bracketed"] or found["zone"]
    stated = _ZONES.get((stated or "").upper(), stated)
    if stated and (offset := _OFFSET.fullmatch(stated)):
        span = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-span if offset[1] == "-" else span)
    name = stated or (local or "").removeprefix(":")
    return ZoneInfo(name) if name else None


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
