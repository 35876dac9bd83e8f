"""No frame or body, however malformed, raises."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.nostr.event import encode_json, is_authentic
from gateway.relay import frames
from tests.support.people import OWNER, message

EVENT = message(OWNER)
FIELDS = json.loads(encode_json(EVENT))
DELIVERY = encode_json(["EVENT", "s1", EVENT])
VERBS = st.sampled_from(["EVENT", "OK", "EOSE", "CLOSED", "NOTICE", "AUTH", "COUNT"])
TEXT = st.text(st.characters(), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=5,
)


@pytest.mark.parametrize(
    ("frame", "parsed"),
    [
        (["EVENT", "s1", FIELDS | {"later": 1}, "later"], frames.Delivery("s1", EVENT)),
        (["OK", "id", False, "why"], frames.Ok("id", False, "why")),
        (["OK", "id", True], frames.Ok("id", True, "")),
        (["OK", "id", "true", ""], None),
        (["EOSE", "s1"], frames.EndOfStored("s1")),
        (["CLOSED", "s1"], frames.Closed("s1", "")),
        (["NOTICE", "text"], frames.Notice("text")),
        (["AUTH", "challenge"], frames.Challenge("challenge")),
        (["EVENT", "s1"], None),
    ],
)
def test_a_frame_is_read_by_its_shape(frame, parsed):
    found = frames.parse_frame(encode_json(frame))
    assert (type(found), found) == (type(parsed), parsed)


@given(VERBS, st.lists(VALUES, max_size=4))
def test_any_values_give_a_frame_of_the_right_types_or_nothing(verb, values):
    frame = frames.parse_frame(json.dumps([verb, *values]).encode())
    assert frame is None or all(isinstance(value, str | bool) for value in msgspec.structs.astuple(frame))


@given(st.sampled_from(sorted(FIELDS)), VALUES)
def test_an_event_with_any_field_changed_is_not_believed(field, value):
    frame = frames.parse_frame(json.dumps(["EVENT", "s1", FIELDS | {field: value}]).encode())
    assert frame is None or is_authentic(frame.event) == (frame.event == EVENT)


@given(st.integers(0, len(DELIVERY)), st.integers(0, 20), st.binary(max_size=8))
def test_damaged_bytes_are_never_believed(start, length, patch):
    frame = frames.parse_frame(DELIVERY[:start] + patch + DELIVERY[start + length :])
    if isinstance(frame, frames.Delivery) and is_authentic(frame.event):
        assert frame.event == EVENT


@pytest.mark.parametrize("depth", [100, 10_000, 1_000_000])
@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}"), (b"[", b""), (b"9", b"")])
def test_deep_and_huge_values_are_skipped(depth, opening, closing):
    value = opening * depth + b"1" + closing * depth
    for data in (value, b'["EVENT","s1",%b]' % value, b'["EVENT","s1",{"created_at":%b}]' % value):
        assert frames.parse_frame(data) is None
        assert (page := frames.parse_page(data)) is None or page.events == []


def test_a_page_counts_what_it_cannot_read():
    assert frames.parse_page(encode_json([1, EVENT, {"id": "x"}])) == ([EVENT], 3)
