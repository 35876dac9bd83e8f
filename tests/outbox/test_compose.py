import pytest

from gateway.model.message import Destination, Purpose
from gateway.nostr import kinds
from gateway.nostr.event import is_authentic
from gateway.nostr.identity import Identity
from gateway.nostr.keys import npub
from gateway.nostr.threads import thread_of
from gateway.outbox.compose import compose, signed_again
from gateway.outbox.mentions import named_in
from tests.support.people import AGENT, CHANNEL, OWNER, SIBLING, STRANGER, message

ME = Identity(AGENT, None)
NAMES = {SIBLING.pubkey: "Scout", STRANGER.pubkey: "Scout Two", AGENT.pubkey: "Me"}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("@scout, and again @Scout.", [SIBLING]),
        ("@Scout Two", [STRANGER]),
        (f"nostr:{npub(OWNER.pubkey)}", [OWNER]),
        (f"nostr:npub1{'q' * 58}", []),
        ("Scout, @Scouts, @Scout-3, mail@scout", []),
        ("`@Scout`\n```\n@Scout\n```\n~~~\n@Scout\n~~~\n```\n@Scout", []),
        ("~~~\ncode\n~~~\n@Scout", [SIBLING]),
        ("https://example.com/@scout", []),
        *(
            (text, [SIBLING])
            for text in ("@Scout请看一下", "请@Scout看", "@Scoutさん", "@Scout님", "@Scoutครับ")
        ),
        *((text, [SIBLING]) for text in ("_@Scout_", "__@Scout__, hi", "**@Scout**", "（@Scout）")),
        ("@Scoutê @Scoutов @Scout_bot a_@scout 张三@scout.com", []),
    ],
)
def test_only_a_whole_name_in_prose_is_a_mention(text, named):
    assert named_in(text, NAMES) == [keys.pubkey for keys in named]


def test_a_shared_name_names_nobody():
    assert named_in("@Scout", {SIBLING.pubkey: "Scout", STRANGER.pubkey: "scout"}) == []


def test_each_key_is_tagged_once_by_the_first_part_that_names_it_and_never_the_agent_itself():
    text = ("@Me " + "x" * 60_000 + "\n\n") + ("@Scout " + "x" * 60_000 + "\n\n") * 2
    post = compose(ME, Purpose.REPLY, text, Destination(CHANNEL), tagging=[OWNER.pubkey] * 2, names=NAMES)

    assert [part.values("p") for part in post.parts] == [[OWNER.pubkey], [SIBLING.pubkey], []]


def test_characters_that_the_relay_cannot_store_are_replaced():
    (part,) = compose(ME, Purpose.REPLY, "a\0b\ud800c", Destination(CHANNEL)).parts

    assert (part.content, is_authentic(part)) == ("a\ufffdb?c", True)


def test_equal_answers_in_one_second_are_different_events():
    assert len({compose(ME, Purpose.REPLY, "Yes.", Destination(CHANNEL)).parts[0].id for _ in range(3)}) == 3


def test_a_forum_comment_that_loses_its_parent_becomes_a_post():
    to = Destination.under(CHANNEL, [message(OWNER, kind=kinds.FORUM_POST)])
    (comment,) = compose(ME, Purpose.REPLY, "text", to, tagging=[OWNER.pubkey]).parts
    post = signed_again(ME, comment, None, at=5)

    assert (comment.kind, post.kind, thread_of(post)) == (kinds.FORUM_COMMENT, kinds.FORUM_POST, None)
    assert (post.channel, post.values("p"), post.content) == (CHANNEL, [OWNER.pubkey], "text")
