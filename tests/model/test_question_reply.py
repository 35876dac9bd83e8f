import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.model.question import Decision, Field, Option, Question, QuestionKind
from gateway.model.question_reply import UnclearReply, read_reply


def options(*labels):
    return tuple(Option(label.split()[0].lower(), label) for label in labels)


PLACE = Field("place", "Target: Deploy where?", options=options("Production (Recommended)", "Staging"))
OPEN_PLACE = Field("place", "Where?", options=PLACE.options, free_text_name="other")
CHECKS = Field("checks", "Checks: Run which?", "array", options("Lint", "Tests", "Docs"))
COUNT = Field("count", "How many?", "integer", required=True)
SIZES = Field("size", "Size?", options=options("2", "1", "4"))


def read(text, *fields):
    return read_reply(Question(QuestionKind.ELICITATION, "A question", "A question", fields), text)


@pytest.mark.parametrize(
    "text",
    ["2", " 2. ", "#2", "Option 2", "**2**", "２", "2)", "2. Staging", "STAGING!", "use staging please"],
)
def test_an_option_is_chosen_however_it_is_written(text):
    assert read(text, PLACE) == Decision(True, {"place": "staging"})


@pytest.mark.parametrize(
    ("text", "fields", "content"),
    [
        ("production", [PLACE], {"place": "production"}),
        ("production please", [PLACE], {"place": "production"}),
        ("Staging, but only after 5", [OPEN_PLACE], {"other": "Staging, but only after 5"}),
        ("1", [SIZES], {"size": "1"}),
        ("1, 3", [CHECKS], {"checks": ["lint", "docs"]}),
        ("docs and 2", [CHECKS], {"checks": ["tests", "docs"]}),
        ("1 2", [CHECKS], {"checks": ["lint", "tests"]}),
        ("12", [COUNT], {"count": 12}),
        ("Yes", [Field("go", "Go?", "boolean")], {"go": True}),
        ("2\r\n1, 2", [PLACE, CHECKS], {"place": "staging", "checks": ["lint", "tests"]}),
        ("1. staging\n2. docs", [PLACE, CHECKS], {"place": "staging", "checks": ["docs"]}),
        ("2, 3", [PLACE, CHECKS], {"place": "staging", "checks": ["docs"]}),
        ("checks: lint\nTarget: 1", [PLACE, CHECKS], {"place": "production", "checks": ["lint"]}),
        ("2", [PLACE, CHECKS], {"place": "staging"}),
    ],
)
def test_replies(text, fields, content):
    assert read(text, *fields) == Decision(True, content)


@pytest.mark.parametrize(
    ("text", "fields", "advice"),
    [
        ("3", [PLACE], "from 1 to 2"),
        ("0", [OPEN_PLACE], "from 1 to 2"),
        ("not staging", [PLACE], "from 1 to 2"),
        ("staging or production", [PLACE], "from 1 to 2"),
        ("", [PLACE], "needs an answer"),
        ("a few", [COUNT], "whole number"),
        ("nan", [Field("x", "X?", "number")], "a number"),
        ("2", [PLACE, COUNT], "How many?"),
        ("1\n2\n3", [PLACE, COUNT], "one on each line"),
        ("perhaps", [], "yes or no"),
    ],
)
def test_an_unclear_reply_is_not_guessed_at(text, fields, advice):
    with pytest.raises(UnclearReply, match=advice):
        read(text, *fields)


def test_skip_declines_unless_it_is_an_option():
    assert read("Skip", PLACE) == Decision(False)
    assert read("skip", Field("do", "Do?", options=options("Skip", "Run"))) == Decision(True, {"do": "skip"})


@given(
    st.text("12ab ,;:.\n-#²٣", max_size=12),
    st.lists(st.sampled_from([OPEN_PLACE, CHECKS, COUNT]), max_size=3),
)
def test_any_reply_is_a_decision_or_unclear(text, fields):
    try:
        assert set(read(text, *fields).content) <= {"place", "other", "checks", "count"}
    except UnclearReply as advice:
        assert "nswer" in str(advice)  # noqa: PT017
