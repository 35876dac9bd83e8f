import pytest

from gateway.model.message import Message
from gateway.model.states import Trust
from gateway.nostr.threads import under
from gateway.turns.repeats import is_answered_by, may_answer
from tests.support.people import AGENT, CHANNEL, OWNER, message

LONG = "The cache key leaves out the locale, so the first reader decides for all. " * 4
ROOT, ELSEWHERE = message(OWNER), message(OWNER)
IN_THREAD = message(OWNER, tags=under(ROOT).tags())


@pytest.mark.parametrize(
    ("answer", "posts", "is_held_back"),
    [
        ("Paris.", [], False),
        ("Posted.", [], False),
        ("Let me see…", ["@Alice let me  see…"], True),
        ("Seen Alice that it is Paris.", ["On it…", "Paris."], True),
        (LONG, [LONG.replace("cache", "lookup")], True),
        ("I've posted the answer in the thread.", ["Yes, I'll be there."], True),
        ("Done.", ["On it…"], False),
        ("I sent the invoice to Bob.", ["On it…"], False),
        ("Sentry shows no errors.", ["Checking the logs"], False),
        ("All green.", ["Running the tests now."], False),
        (LONG, ["Found the bug."], False),
    ],
)
def test_last_words_are_held_back_only_if_a_post_has_said_as_much(answer, posts, is_held_back):
    assert is_answered_by(answer, posts) == is_held_back


@pytest.mark.parametrize(
    ("question", "parent", "at", "counts"),
    [
        (ROOT, ROOT, 101, True),
        (ROOT, None, 101, True),
        (ROOT, ELSEWHERE, 101, False),
        (IN_THREAD, ROOT, 101, True),
        (IN_THREAD, None, 101, False),
        (IN_THREAD, IN_THREAD, 100, True),
        (IN_THREAD, ROOT, 100, False),
        (ROOT, None, 100, False),
        (ROOT, ROOT, 99, False),
    ],
)
def test_a_post_counts_after_the_question_and_in_its_place(question, parent, at, counts):
    post = message(AGENT, tags=under(parent).tags() if parent else (), at=at)

    assert may_answer(post, [Message(1, question, CHANNEL, CHANNEL, "", Trust.OWNER)], 100.5) == counts
