import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.gate.expression import ExpressionError, compile_expression
from gateway.gate.operations import BINARY, FUNCTIONS

EVENT = {"content": "é", "author": "ab", "channel_id": "c", "kind": 9, "timestamp": 100}


@pytest.mark.parametrize(
    "source",
    [
        "str_len(content) == 2 && len content == 2 && len((1, 2, 3)) == 3",
        'kind >= 9 && author != "" && timestamp < 100.5 && channel_id > "b"',
        'kind != "9" && 9 != 9.0 && true != 1 && (1, 2) != (1, 2.0)',
        "7 / 2 == 3 && -7 / 2 == -3 && -7 % 2 == -1 && 7.0 / 2 == 3.5",
        "-2 ^ 2 == -4.0 && 2 ^ 3 ^ 2 == 64.0 && 2 ^ -1 == 0.5 && 1 + 2 * 3 == 7",
        "true || false && false",
        "0x10 == 16 && 1e-2 == .01 /* note */ && true // end",
        r'len("\"\\") == 2 && "a" + "//" == "a//"',
        "contains((45001, 9), kind) && !contains((9.0, true), kind) && contains_any((1, 2), (3, 2))",
        'str_contains("abc", "b") && str_starts_with("abc", "a") && !str_ends_with("abc", "C")',
        'str::to_uppercase(str::trim(" é ")) == "É" && str::substring("éab", 2) == "ab"',
        'str::from((1.0, "a", true)) == "(1, \\"a\\", true)" && typeof(min(1, 1.0)) == "float"',
        "round(2.5) == 3.0 && floor(-0.5) == -1.0 && max(1, 3, 2) == 3 && math::abs(-2) == 2",
        "math::is_nan(math::sqrt(-1)) && math::is_infinite(1.0 / 0) && math::sinh(-1000) < 0",
        "shl(1, 63) < 0 && shr(-8, 1) == -4 && bitand(6, 3) == 2",
        'str_len(if(author == "ab", "x", 1)) == 1',
        "false; true",
        " || ".join(["kind==1"] * 350) + " || true",
        "1" + "+1" * 2000 + " == 2001",
    ],
    ids=lambda source: source[:30],
)
def test_filter_holds_as_it_does_in_evalexpr(source):
    assert compile_expression(source).holds(EVENT) is True
    assert compile_expression(f"!({source}\n)").holds(EVENT) is False


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("(kind == 9", "ends too soon"),
        ("", "ends too soon"),
        (r'content == "a\n"', "escape only"),
        ("content == 'a'", "double quotes"),
        ("kind = 9", "Compare with =="),
        ("kind", "must be true or false"),
        ("nope == 1", "not a variable"),
        ('str_contain(content, "a")', "Did you mean `str_contains`?"),
        ("str_contains(content)", "takes 2 arguments"),
        ("content > 3", "needs string, not int"),
        ("true || kind", "needs boolean, not int"),
        ("true + 1 == 2", "not boolean"),
        ("!" * 4000 + "true", "64 deep"),
        ("(" * 2000 + "true" + ")" * 2000, "64 deep"),
        ('"' + "é" * 2046 + '"==""', "4096 bytes"),
    ],
    ids=lambda text: text[:30],
)
def test_mistake_is_caught_when_the_filter_is_compiled(source, cause):
    with pytest.raises(ExpressionError) as caught:
        compile_expression(source)

    assert cause in str(caught.value)


@pytest.mark.parametrize(
    "source",
    [
        "true || 1 / 0 == 0",
        "9223372036854775807 + kind > 0",
        'str::substring(content, 0, 1) == ""',
        'str::substring(content, 0, 3) == ""',
        "if(kind == 9, 1, true)",
    ],
)
def test_failure_that_depends_on_values_shows_when_it_runs(source):
    expression = compile_expression(source)

    with pytest.raises(ExpressionError):
        expression.holds(EVENT)


_expressions = st.recursive(
    st.sampled_from(["0", "-1", "2.5", "1e308", "nan", "9223372036854775807", "true", "()", *EVENT]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(list(BINARY)), inner)
        | st.builds(
            "{}({})".format, st.sampled_from(list(FUNCTIONS)), st.lists(inner, max_size=3).map(", ".join)
        )
    ),
    max_leaves=4,
)


@given(_expressions)
def test_any_filter_gives_a_verdict_or_an_expression_error(source):
    try:
        verdict = compile_expression(f'typeof({source}) != ""').holds(EVENT)
    except ExpressionError:
        return
    assert verdict is True
