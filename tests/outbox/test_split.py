import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.outbox.split import MAX_PART_BYTES, split_text

LIMIT = 512
WORDS = ["word", " ", ". ", "\n", "\n\n", "é", "🐝" * 40, "x" * 300, " " * 300]
FENCES = ["\n```\n", "\n```python\n", "\n~~~~\n", "\n" + "`" * 20 + "🐝" * 40 + "\n"]


def texts(pieces):
    return st.lists(st.sampled_from(pieces), min_size=10, max_size=80).map("".join)


@given(texts(WORDS))
def test_nothing_but_blank_space_is_lost_or_added(text):
    parts = split_text(text, LIMIT)

    assert "".join("".join(parts).split()) == "".join(text.split())
    assert all(part.strip() and len(part.encode()) <= LIMIT for part in parts)


@given(texts(WORDS + FENCES))
def test_with_code_blocks_only_fences_are_added(text):
    parts = split_text(text, LIMIT)
    joined = iter("".join(parts))

    assert all(character in joined for character in "".join(text.split()))
    assert re.findall("[xé.]", "".join(parts)) == re.findall("[xé.]", text)
    assert all(len(part.encode()) <= LIMIT for part in parts)


@pytest.mark.parametrize(
    ("middle", "ending"), [("a\n\nb\nc. d e", "a"), ("a\nb. c d", "a"), ("a. b c", "a. "), ("a b", "a ")]
)
def test_the_cut_is_at_the_strongest_break(middle, ending):
    assert split_text("x" * 300 + middle + "y" * 300, LIMIT)[0] == "x" * 300 + ending


def test_a_code_block_that_is_cut_is_closed_and_reopened():
    parts = split_text("```python\n" + "    print()\n" * 100 + "```", LIMIT)

    assert len(parts) == 3
    assert all(re.fullmatch(r"```python\n(    print\(\)\n)+```", part) for part in parts)


def test_text_at_the_limit_is_left_whole():
    assert [len(split_text("é" * (MAX_PART_BYTES // 2) + more)) for more in ("", "x")] == [1, 2]
