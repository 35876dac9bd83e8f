import itertools
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.model import timing

BERLIN = ZoneInfo("Europe/Berlin")


def at(text):
    return datetime.fromisoformat(text).timestamp()


def firings(cron, start, end, zone=BERLIN):
    times, now = [], at(start)
    while (now := timing.next_time(cron, zone, after=now)) < at(end):
        times.append(datetime.fromtimestamp(now, zone).strftime("%d %H:%M%z"))
    return times


@pytest.mark.parametrize(
    ("cron", "spring", "autumn"),
    [
        ("30 2 * * *", ["28 03:00+0200"], ["31 02:30+0200"]),
        ("*/30 2 * * *", ["28 03:00+0200"], ["31 02:00+0200", "31 02:30+0200"]),
        ("0 2,3 * * *", ["28 03:00+0200"], ["31 02:00+0200", "31 03:00+0100"]),
        ("0 */2 * * *", ["28 03:00+0200"], ["31 02:00+0200"]),
        ("0 * * * *", ["28 03:00+0200"], ["31 02:00+0200", "31 02:00+0100", "31 03:00+0100"]),
    ],
)
def test_daylight_saving_neither_skips_nor_doubles_a_time(cron, spring, autumn):
    assert firings(cron, "2027-03-28T01:45+01:00", "2027-03-28T03:45+02:00") == spring
    assert firings(cron, "2027-10-31T01:45+02:00", "2027-10-31T03:15+01:00") == autumn


def test_within_the_repeated_hour_the_next_time_is_still_ahead():
    now = at("2027-10-31T02:10+01:00")

    assert timing.next_time("30 2 * * *", BERLIN, after=now) == at("2027-11-01T02:30+01:00")


@pytest.mark.parametrize("zone", ["America/New_York", "America/Santiago", "Australia/Lord_Howe"])
@pytest.mark.parametrize("cron", ["0 0 * * *", "15 2 * * *", "30 23 * * *"])
def test_a_daily_time_comes_once_on_each_day_of_a_year(zone, cron):
    zone = ZoneInfo(zone)
    start = datetime(2027, 1, 1, tzinfo=zone).timestamp() - 1
    times = itertools.accumulate(
        range(365), lambda now, _: timing.next_time(cron, zone, after=now), initial=start
    )

    days = [datetime.fromtimestamp(time, zone).timetuple().tm_yday for time in times]

    assert days[1:] == list(range(1, 366))


@pytest.mark.parametrize(
    "cron", ["* * * * *", "*/4 * * * *", "0,3 9 * * *", "1,58 * * * *", "1,58 0,23 * * *"]
)
def test_a_repeat_under_five_minutes_is_refused(cron):
    with pytest.raises(timing.TooOften, match="at most every 5 minutes"):
        timing.read_cron(cron)


@pytest.mark.parametrize("cron", ["*/5 * * * *", "1,58 9 * * *", "0 9 * * mon-fri", "0 0 L * *"])
def test_other_repeats_are_taken(cron):
    assert timing.read_cron(f" {cron.replace(' ', '  ')}\n") == cron


@pytest.mark.parametrize(
    "cron", ["@daily", "0 0 9 * * *", "0 0 30 2 *", "61 * * * *", "0 9 * * ²L", "0 9 ? * *"]
)
def test_what_is_not_cron_is_refused_with_an_example(cron):
    with pytest.raises(ValueError, match="MON-FRI"):
        timing.read_cron(cron)


_FIELD = st.sampled_from(
    [
        "*",
        "*/2",
        "0",
        "1",
        "5",
        "7",
        "1-5",
        "1-5/2",
        "5/10",
        "1,2",
        "31",
        "L",
        "LW",
        "5L",
        "L/2",
        "1#2",
        "1#2/2",
        "JAN",
        "SUN",
        "*,1",
        "-",
        "/",
    ]
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(["0", "*/20", "5/10", "0-30/15"]),
    st.sampled_from(["*", "*/2", "9", "*,1"]),
    *[_FIELD] * 3,
)
def test_an_expression_that_is_taken_can_be_told_and_followed(minute, hour, day, month, weekday):
    try:
        cron = timing.read_cron(f"{minute} {hour} {day} {month} {weekday}")
    except ValueError:
        return
    now = at("2027-10-31T02:10+01:00")

    assert timing.cron_in_words(cron, BERLIN).endswith(" (Europe/Berlin)")
    assert (timing.next_time(cron, BERLIN, after=now) or now + 1) > now


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("2027-07-01T09:00", "07:00"),
        ("2027-07-01 09:00:00", "07:00"),
        (" 2027-07-01t09:00z", "09:00"),
        ("2027-07-01T09:00-04:00", "13:00"),
        ("2027-03-28T02:30", "01:30"),
    ],
)
def test_a_time_is_in_the_zone_unless_it_has_an_offset(text, utc):
    assert f"{datetime.fromtimestamp(timing.read_time(text, BERLIN), UTC):%H:%M}" == utc


@pytest.mark.parametrize("text", ["tomorrow", "09:00", "2027-07-01", "2027-02-30T09:00", "1800000000"])
def test_any_other_time_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="2030-01-31T09:00"):
        timing.read_time(text, BERLIN)


def test_a_zone_is_found_however_it_is_written_and_is_never_a_path():
    assert timing.zone_named(" america/new york").key == "America/New_York"
    for name in ("../../etc/passwd", "/etc/localtime", "localtime", "Europe", "Berlin", "\0"):
        with pytest.raises(ValueError, match="not a time zone"):
            timing.zone_named(name)


def test_times_are_told_in_words():
    assert timing.in_words(at("2027-07-01T07:00Z"), BERLIN) == "Thursday 1 July 2027 at 09:00 (Europe/Berlin)"
    assert timing.cron_in_words("0 9 * * 1-5", BERLIN) == "at 09:00 on Monday through Friday (Europe/Berlin)"


@pytest.mark.parametrize(
    ("weekdays", "days"),
    [("SAT-SUN", "02 03"), ("mon-sun", "01 02 03 04 05"), ("MON,6-0", "02 03 04"), ("SUN-SUN", "03")],
)
def test_a_range_of_weekdays_may_end_on_sunday(weekdays, days):
    times = firings(
        timing.read_cron(f"0 9 * * {weekdays}"), "2027-01-01T00:00+01:00", "2027-01-06T00:00+01:00"
    )

    assert " ".join(time[:2] for time in times) == days
