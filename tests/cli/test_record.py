"""`history`, `usage` and `refusals`, and what `why` and `status` take from the record."""

import csv
import io
import time

import pytest

from gateway.admin import record as admin
from gateway.admin.errors import BadRequest
from gateway.admin.periods import parse_since
from gateway.model.channel import Channel, ChannelType
from gateway.model.reasons import Refusal
from gateway.model.states import State, Trust
from gateway.store import channels, charges, spending, turns
from tests.store.bench import Bench, entry, hex_of
from tests.store.sample import add_turn
from tests.support.people import AGENT, CHANNEL

ANN, BEN = hex_of("ann"), hex_of("ben")
OTHER_CHANNEL = "11111111-2222-4333-8444-555555555555"
DAY = 86400
NOW = 1_772_366_400  # 2026-03-01 12:00 UTC


@pytest.fixture
def record(store):
    """Two agents' turns, oldest first: a, b, c and d."""
    bob = Bench(store.engine, "bob")
    store(channels.save, [Channel(CHANNEL, ChannelType.STREAM, "general")], {CHANNEL: 0})
    store(turns.remember_names, {ANN: "Ann"})
    add_turn(store, "a", at=NOW, askers=[ANN], model="big", input_tokens=100, output_tokens=10, usd=0.1)
    add_turn(store, "b", at=NOW + DAY / 2 - 1, askers=[ANN, BEN], model="big", input_tokens=51, usd=0.2)
    add_turn(bob, "c", at=NOW + DAY / 2, askers=[BEN], channel=OTHER_CHANNEL)
    add_turn(bob, "d", at=time.time() - 60, cause="heartbeat", channel=None, outcome=None, ended_at=None)
    return store


def test_history_has_the_documented_fields_newest_first(cli, record):
    *newer, oldest = cli("history", "--json")

    assert [turn["id"] for turn in newer] == ["d", "c", "b"]
    assert oldest == {
        "id": "a",
        "agent": "ada",
        "cause": "message",
        "channel": CHANNEL,
        "askers": [ANN],
        "event_ids": [hex_of("a")],
        "trust": "owner",
        "model": "big",
        "started_at": NOW,
        "ended_at": NOW + 5,
        "outcome": "answered",
        "tool_calls": None,
        "input_tokens": 100,
        "output_tokens": 10,
        "usd": 0.1,
    }
    assert (newer[0]["askers"], newer[0]["outcome"]) == ([], None)
    assert f"general Ann, {BEN[:12]}" in " ".join(cli("history").split())


def test_history_is_narrowed_by_id_or_by_name(cli, record):
    for options, expected in {
        ("--agent", "bob"): "dc",
        ("--channel", OTHER_CHANNEL.upper()): "c",
        ("--channel", "#General"): "ba",
        ("--person", BEN): "cb",
        ("--person", "@ann"): "ba",
        ("--since", "1h"): "d",
        ("--since", "2026-03-02", "--person", BEN): "c",
        ("--person", AGENT.pubkey): "",
    }.items():
        assert "".join(turn["id"] for turn in cli("history", *options, "--json")) == expected, options
    record(turns.remember_names, {BEN: "ann"})
    assert "2 share" in cli("history", "--person", "Ann", code=2)
    assert AGENT.nsec not in cli("history", "--person", AGENT.nsec, code=2)


def test_turns_that_began_together_are_each_listed_once_across_pages(store):
    for number, at in enumerate([1, 2, 2, 2, 2, 3]):
        add_turn(store, str(number), at=NOW + at)

    with store.engine.connect() as connection:
        for after, expected in {None: "543210", "3": "210", "pruned": ""}.items():
            found = admin.history(connection, since=0, after=after, page_size=2)
            assert "".join(turn["id"] for turn in found) == expected


def test_why_takes_a_link_or_a_turn_and_shows_names_beside_keys(cli, record):
    id = record.add(entry(author="ann", trust=Trust.LISTED)).event.id
    add_turn(record, "f00d", askers=[ANN], event_ids=id, usd=0.5)
    (reply,) = record.answer("f00d").parts
    link = f"buzz://message?channel={CHANNEL}&id={id}&thread={hex_of('root')}"

    told = cli("why", id, "--json")

    assert (told["author_name"], told["channel_name"], told["turns"][0]["usd"]) == ("Ann", "general", 0.5)
    for spelling in (link, f" <{link}> ", f"buzz://message?id={id.upper()}", reply.id):
        assert cli("why", spelling, "--json") == told
    assert "not a link to a message" in cli("why", f"buzz://channel?id={CHANNEL}", code=2)
    del told["others"]
    assert cli("why", "f00d", "--json") == told["turns"][0] | {"messages": [told]}
    assert f"{ANN} (Ann)" in cli("why", "f00d")


def test_refusals_are_listed_newest_first_with_names_and_reasons(cli, record):
    assert "No refusals" in cli("refusals")
    for author, reason in (("ann", Refusal.NOT_SIBLING), ("ben", Refusal.NO_RULE), ("ann", Refusal.BUSY)):
        record.now += 1
        record.add(entry(author=author, state=State.REFUSED, reason=reason), entry())

    def refusals(*options):
        return [(each["author_name"], each["reason"]) for each in cli("refusals", *options, "--json")]

    assert refusals() == [("Ann", "busy"), (None, "no_rule"), ("Ann", "not_sibling")]
    assert refusals("--person", "ann", "--limit", "1") == refusals("--reason", "busy") == [("Ann", "busy")]
    assert refusals("--agent", "bob") == refusals("--since", "1s") == []
    assert f"general {ANN} Ann" in " ".join(cli("refusals").split())
    assert "no_rule: It matches no subscription rule." in cli("refusals")


def test_a_cost_that_was_not_reported_is_unknown_and_one_of_nothing_is_not(cli, store):
    store.now = time.time()
    store(spending.add, spending.Spent(1, 100, 0.0))
    store(charges.add, spending.Spent(1), CHANNEL, [ANN], is_cost_known=False)
    assert cli("status", "--json")["agents"][0]["today"]["usd"] is None
    assert "unknown USD" in cli("status")

    store(charges.add, spending.Spent(1), CHANNEL, [ANN], is_cost_known=True)
    assert "0.00 USD" in cli("status")


def test_usage_sums_what_is_known_and_splits_a_shared_turn(cli, record):
    def usage(by, *options):
        return [tuple(row.values()) for row in cli("usage", "--by", by, *options, "--json")]

    unknown = (None, None, None)
    assert list(cli("usage", "--json")[0]) == ["key", "name", "turns", "input_tokens", "output_tokens", "usd"]
    assert usage("agent") == [(hex_of("ada"), "ada", 2, 151, 10, 0.3), (hex_of("bob"), "bob", 2, *unknown)]
    assert usage("person") == [
        *((ANN, "Ann", 2, 125.5, 10, 0.2), (BEN, None, 2, 25.5, None, 0.1), (None, None, 1, *unknown))
    ]
    assert usage("channel")[0] == (CHANNEL, "general", 2, 151, 10, 0.3)
    assert usage("model") == [("big", None, 2, 151, 10, 0.3), (None, None, 2, *unknown)]
    assert [row[:3] for row in usage("day")[:2]] == [("2026-03-01", None, 2), ("2026-03-02", None, 1)]
    assert usage("agent", "--since", "2026-03-02") == [(hex_of("bob"), "bob", 2, *unknown)]


def test_a_name_stays_text_in_a_spreadsheet_and_a_terminal(cli, store):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", '＝1;=2,"x"', "\x1b[2Jplain"]
    for number, name in enumerate(names):
        store(turns.remember_names, {hex_of(number): name})
        add_turn(store, name, askers=[hex_of(number)], usd=9 - number)

    header, *rows = csv.reader(io.StringIO(cli("usage", "--by", "person", "--csv")))

    assert header == ["key", "name", "turns", "input_tokens", "output_tokens", "usd"]
    assert [row[1] for row in rows] == [*(f"'{name}" for name in names[:-1]), "[2Jplain"]
    assert rows[0][2:] == ["1", "", "", "9"]
    assert "\x1b" not in cli("usage", "--by", "person") + cli("history")


@pytest.mark.parametrize(
    ("text", "ago"),
    [
        *(("90m", 5400), (" 7D ", 7 * DAY), ("1h30m", 5400), ("2 days ago", 2 * DAY), ("last week", 7 * DAY)),
        *(("today", DAY / 2), ("yesterday", 1.5 * DAY), ("2026-03-01", DAY / 2), ("2026/03", DAY / 2)),
        *(("2026-03-01T12:00+01:00", 3600), ("2026-03-01 11:00:00 UTC", 3600), (str(NOW - 5), 5)),
    ],
)
def test_a_period_is_read_as_people_write_it(text, ago):
    assert NOW - parse_since(text, now=NOW) == ago


@pytest.mark.parametrize("text", ["", "7", "7x", "soon", "2026-13-01", "nan", "1e9", "9" * 10_000 + "d"])
def test_what_is_no_period_is_refused(text):
    with pytest.raises(BadRequest, match="such as 90m"):
        parse_since(text, now=NOW)
