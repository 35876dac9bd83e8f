"""When a schedule is due. What is wrong raises ValueError, with the cause and the fix."""

import functools
import itertools
import re
import zoneinfo
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from gateway.model.text import one_line

SHORTEST_REPEAT_MINUTES = 5
FURTHEST_YEARS = 10

_YEAR = 366 * 86400
_CRON_FORM = "Give five fields: minute, hour, day of month, month and weekday, as in `0 9 * * MON-FRI`."
_ANY_TIME = datetime(2000, 1, 1, tzinfo=ZoneInfo("UTC"))


class TooOften(ValueError):
    pass


def zone_named(name: str) -> ZoneInfo:
    if (key := _zone_keys().get(name.strip().lower().replace(" ", "_"))) is None:
        raise ValueError(
            f"{one_line(name, 60)!r} is not a time zone. Give a name such as Europe/Berlin, America/New_York or UTC."
        )
    return ZoneInfo(key)


@functools.cache
def _zone_keys() -> dict[str, str]:
    # Some systems list `localtime`, which is another zone on each replica.
    return {key.lower(): key for key in zoneinfo.available_timezones() - {"localtime"}}


def read_time(text: str, zone: ZoneInfo) -> float:
    """A time with no offset is in `zone`."""
    text = text.strip().upper()
    try:
        read = datetime.fromisoformat(text)
        # A date alone would be read as midnight, which is seldom what is meant.
        if len(text) > len("2030-01-31"):
            return (read if read.tzinfo else read.replace(tzinfo=zone)).timestamp()
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{one_line(text, 60)!r} is not a date with a time. Write it like 2030-01-31T09:00.")


def check_ahead(due: float, zone: ZoneInfo, *, now: float) -> None:
    if due <= now:
        raise ValueError(f"That time has passed: it is now {in_words(now, zone)}. Give a later one.")
    if due > now + FURTHEST_YEARS * _YEAR:
        raise ValueError(f"That is more than {FURTHEST_YEARS} years away. Give an earlier time.")


def read_cron(text: str) -> str:
    # cronsim would take a sixth field for seconds.
    if len(fields := text.split()) != 5:
        raise ValueError(f"{one_line(text, 60)!r} is not a cron expression. {_CRON_FORM}")
    # Sunday is both 0 and 7. cronsim reads its name as 0, and refuses a range that runs backwards.
    fields[4] = re.sub(r"(?i)\b(MON|TUE|WED|THU|FRI|SAT|[1-6])-(SUN|0)\b", r"\1-7", fields[4])
    try:
        parsed = CronSim(cron := " ".join(fields), _ANY_TIME)
    except CronSimError as error:
        raise ValueError(f"{error} in {one_line(text, 60)!r}. {_CRON_FORM}") from None
    times = sorted(hour * 60 + minute for hour in parsed.hours for minute in parsed.minutes)
    gap = min(later - earlier for earlier, later in itertools.pairwise([*times, times[0] + 24 * 60]))
    if gap < SHORTEST_REPEAT_MINUTES:
        raise TooOften(
            f"A schedule may repeat at most every {SHORTEST_REPEAT_MINUTES} minutes, and two of these times are "
            f"only {gap} apart. Choose a longer step that divides the hour, such as */5 or */15."
        )
    return cron


def next_time(cron: str, zone: ZoneInfo, *, after: float) -> float | None:
    """None if the expression matches no day in the next 50 years."""
    fields = cron.split()
    if len(CronSim(cron, _ANY_TIME).hours) < 24:
        # With a leading star, cronsim skips an hour that daylight saving removes, and doubles one that it repeats.
        fields[:2] = fields[0].replace("*", "0-59"), fields[1].replace("*", "0-23")
    times = (each.timestamp() for each in CronSim(" ".join(fields), datetime.fromtimestamp(after, zone)))
    # Started within the repeated hour, cronsim can give a time from its first pass.
    return next((time for time in times if time > after), None)


def in_words(at: float, zone: ZoneInfo) -> str:
    local = datetime.fromtimestamp(at, zone)
    return f"{local:%A} {local.day} {local:%B %Y} at {local:%H:%M} ({zone.key})"


def cron_in_words(cron: str, zone: ZoneInfo) -> str:
    words = CronSim(cron, _ANY_TIME).explain()
    return f"{words[0].lower()}{words[1:]} ({zone.key})"
