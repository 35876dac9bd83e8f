"""Nothing can crowd out a reply, and every refusal is read for what it means."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.relay.bridge import _status_error
from gateway.relay.budget import Bucket, HttpBudget, Lane
from gateway.relay.errors import RateLimited, Refused, RelayError


def flood(budget, lanes, seconds=60):
    """Each lane sends whenever it may. Returns the lanes of the requests."""
    sent = []
    for tick in range(seconds * 10):
        for lane in lanes:
            while budget.wait(lane, now=tick / 10) == 0:
                budget.spend(lane, now=tick / 10)
                sent.append(lane)
    return sent


@given(st.lists(st.floats(0, 20), max_size=80))
def test_a_bucket_never_allows_more_than_its_share_of_any_minute(gaps):
    bucket, now, times = Bucket(4, 10), 0.0, []
    for gap in [0] * 12 + gaps:
        now += gap
        now += bucket.wait(now=now)
        bucket.spend(now=now)
        times.append(now)

    assert times[:4] == [0] * 4
    assert all(later - earlier > 59.999 for earlier, later in zip(times, times[10:], strict=False))


def test_all_other_lanes_together_leave_room_for_replies_and_keep_their_own_shares():
    budget = HttpBudget()
    sent = flood(budget, [lane for lane in Lane if lane is not Lane.REPLY])

    assert len(sent) <= 300 - 60
    assert min(sent.count(lane) for lane in (Lane.CATCH_UP, Lane.LOOKUP, Lane.CONTEXT)) >= 59
    assert budget.wait(Lane.REPLY, now=60) == 0


def test_decoration_stops_while_replies_are_many():
    budget = HttpBudget()
    for _ in range(150):
        budget.spend(Lane.REPLY, now=0)

    assert [budget.wait(lane, now=10) for lane in (Lane.REPLY, Lane.CATCH_UP, Lane.COSMETIC)] == [0, 0, 50]


def test_after_a_rate_limit_replies_go_first_and_decoration_last():
    budget = HttpBudget()
    budget.limit(20, now=0)
    budget.limit(1, now=1)

    assert [budget.wait(lane, now=5) for lane in (Lane.REPLY, Lane.LOOKUP, Lane.COSMETIC)] == [15, 16, 25]


@pytest.mark.parametrize(
    ("status", "reason", "header", "kind", "wait"),
    [
        (429, "rate-limited: quota exceeded; retry in 7s", "", RateLimited, 8),
        (429, "", "30", RateLimited, 31),
        (429, "", "86400", RateLimited, 300),
        (429, "", "Fri, 31 Dec 1999 23:59:59 GMT", RateLimited, 5),
        (503, "rate-limited: shared admission unavailable", "", RateLimited, 5),
        (403, "restricted: you are timed out until 1", "", RateLimited, 1),
        (400, "invalid: channel is archived", "", Refused, None),
        (413, "", "", Refused, None),
        (400, "invalid: db error looking up parent", "", RelayError, None),
        (403, "relay_membership_required", "", RelayError, None),
        (403, "", "", RelayError, None),
        (404, "relay: no community is configured for this host", "", RelayError, None),
    ],
)
def test_only_the_relays_own_refusal_is_final(status, reason, header, kind, wait):
    error = _status_error(status, f'{{"error": "{reason}"}}'.encode() if reason else b"<html>", header)

    assert (type(error), getattr(error, "retry_after", None)) == (kind, wait)
    assert (reason or str(status)) in str(error)
