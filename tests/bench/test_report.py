import json
from xml.etree import ElementTree

import pytest

from bench import flatness, floor, report, traffic
from bench.plan import Plan
from bench.results import Check, Figure, NoWork, Row, percentile
from bench.stage import Stamps
from gateway.nostr.event import encode_json, is_authentic

GATEWAY = Figure("buzz-gateway", "µs", [300, 100, 120])
FLOOR = Figure("floor", "µs", [60, 50, 70])


def row(limit):
    return Row("CPU <each> | event", [GATEWAY, FLOOR], [Check.ratio("to the floor", GATEWAY, FLOOR, limit)])


def test_a_row_is_met_only_if_every_check_is_within_its_limit():
    assert row(2).verdict == "met"
    assert row(1.99).verdict == "missed"
    assert Row("both", checks=[*row(2).checks, *row(1).checks]).verdict == "missed"
    assert Row("no target", [FLOOR]).verdict == "not judged"


def test_the_table_shows_median_spread_target_and_verdict():
    line = report.as_markdown({"intake": row(1.5)}, "here").splitlines()[4]

    assert line.split(" | ")[1:] == [
        "buzz-gateway: 120 µs (100 to 300)<br>floor: 60 µs (50 to 70)",
        "to the floor: 2×, at most 1.5× (missed)",
        "missed |",
    ]


def test_a_row_that_did_no_work_is_shown_as_failed_in_every_form(tmp_path):
    report.write(tmp_path, "bench", {"idle": Row("idle", failure="it ended:\nno key")}, "here")

    assert "| it ended: no key |  | FAILED |" in (tmp_path / "bench.md").read_text()
    assert json.loads((tmp_path / "bench.json").read_text())["rows"]["idle"]["verdict"] == "FAILED"
    assert "idle: FAILED" in (tmp_path / "bench.svg").read_text()


def test_bars_are_in_proportion_to_the_medians():
    chart = ElementTree.fromstring(report.as_svg({"intake": row(2)}))
    _, gateway, base = chart.findall("{*}rect")

    assert float(gateway.get("width")) == 2 * float(base.get("width")) > 0


def test_no_figure_comes_from_too_few_samples():
    assert percentile(range(200, 0, -1), 99) == 198
    with pytest.raises(NoWork, match="too few"):
        percentile(range(99), 99)
    with pytest.raises(NoWork, match="nothing was measured"):
        Figure("floor", "ms", [])


def test_each_program_goes_first_in_turn(tmp_path):
    assert "".join(Plan(tmp_path, rounds=3).alternating("abc")) == "abcbcacab"


def test_events_have_the_stated_size_and_the_floor_refuses_a_changed_one():
    event, other = traffic.mentions(2, traffic.channel_ids(2))
    fields = json.loads(encode_json(event))

    assert len(encode_json(event)) == 600
    assert is_authentic(event)
    assert floor.is_genuine(floor.Event(**fields))
    assert not floor.is_genuine(floor.Event(**fields | {"content": "changed"}))
    assert not floor.is_genuine(floor.Event(**fields | {"sig": other.sig}))


def test_the_first_stamp_counts_and_a_half_written_one_waits(tmp_path):
    stamps = Stamps(file := tmp_path / "stamps")
    file.write_text("prompt 1.5 a\nprompt 2.5 a b\ndone 3")
    assert (stamps.read().prompted, stamps.finished) == ({"a": 1.5, "b": 2.5}, {})

    file.write_text(file.read_text() + ".5 a b\n")
    assert (stamps.read().turns, stamps.finished) == (2, {"a": 3.5, "b": 3.5})


def missed_by(name, value_at, seconds=1800):
    level = dict.fromkeys(flatness.ALLOWANCES, 100)
    samples = [level | {"seconds": at, name: value_at(at)} for at in range(0, seconds, 5)]
    _, checks = flatness.judge(samples, plateau=300)
    return [check.label for check in checks if not check.is_met] if checks else None


@pytest.mark.parametrize("name", flatness.ALLOWANCES)
def test_a_soak_finds_steady_growth_but_not_filling_up_or_a_spike(name):
    assert missed_by(name, lambda at: 100 + at / 30) == [f"growth of {name}"]
    assert missed_by(name, lambda at: min(at / 3, 100)) == []
    assert missed_by(name, lambda at: 900 if at > 1780 else 100) == []


def test_a_short_soak_does_not_judge_growth():
    assert missed_by("memory", lambda at: 100, seconds=320) is None
