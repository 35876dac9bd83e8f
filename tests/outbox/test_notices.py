from hypothesis import example, given
from hypothesis import strategies as st

from gateway.model.question import Question, QuestionKind
from gateway.outbox import notices
from gateway.outbox.split import split_text

HOSTILE = st.lists(st.sampled_from(["`", "```", "\n", "@all", "nostr:npub1", "NOSTR:", "\u202e", "\r", "\0"]))


@given(HOSTILE.map("".join))
@example("\U000e0001" * 100_000)
def test_a_request_for_approval_is_one_message_with_one_code_block(text):
    request = notices.question(Question(QuestionKind.PERMISSION, "tool", text), 600)

    assert list(split_text(request)) == [request]
    assert request.count("```") == 2
    assert not any(each in request.lower() for each in ("@all", "nostr:", "\u202e", "\r", "\0"))
