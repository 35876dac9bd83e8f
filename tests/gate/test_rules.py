import pytest
from structlog.testing import capture_logs

from gateway.gate.expression import compile_expression
from gateway.gate.rules import EVERYTHING, MENTIONS, Interest, Rule, Rules
from tests.support.people import CHANNEL, OWNER, message


def rule(name, source=None, **fields):
    return Rule(name=name, prompt_tag=name, filter=source and compile_expression(source), **fields)


@pytest.mark.parametrize(
    ("kind", "mentioned", "tag"),
    [
        *((kind, True, "@mention") for kind in (9, 46010, 40007, 45001, 45003)),
        (9, False, None),
        (7, True, None),
    ],
)
def test_the_default_rule_wants_mentions_in_chat_and_forums(kind, mentioned, tag):
    assert Rules().match(message(OWNER, kind=kind), CHANNEL, mentioned=mentioned) == tag


def test_the_first_rule_that_matches_wins():
    rules = Rules(
        (
            rule("elsewhere", channels={"other"}),
            rule("reactions", kinds={7}),
            rule("filtered", 'content == "no"'),
            rule("ours", f'author == "{OWNER.pubkey}" && timestamp == 5', channels={CHANNEL}),
            EVERYTHING,
        )
    )

    assert rules.match(message(OWNER, at=5), CHANNEL.upper(), mentioned=False) == "ours"


def test_a_failing_filter_stops_the_search_and_is_logged_without_the_text():
    rules = Rules((rule("cut", 'str::substring(content, 0, 50) == ""'), EVERYTHING))

    with capture_logs() as logs:
        assert rules.match(message(OWNER, "private"), CHANNEL, mentioned=True) is None

    assert [(log["log_level"], log["rule"]) for log in logs] == [("warning", "cut")]
    assert "private" not in str(logs)


def test_interest_is_the_union_of_the_rules_for_a_channel():
    reactions = rule("reactions", channels={CHANNEL}, kinds={7})

    assert Rules((MENTIONS, reactions)).interest(CHANNEL) == Interest(MENTIONS.kinds | {7}, False)
    assert Rules((MENTIONS, reactions)).interest("other") == Interest(MENTIONS.kinds, True)
    assert Rules((MENTIONS, EVERYTHING)).interest(CHANNEL) == Interest(None, False)
    assert Rules((reactions,)).interest("other") is None
