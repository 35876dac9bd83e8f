"""A turn that acts in chat itself: with the gateway's tools, or with the key."""

import json
import time

from tests.support.people import AGENT, OWNER, STRANGER
from tests.support.turns import Hold, busy, flushed
from tests.support.waiting import until


def tool(name, **arguments):
    return f"[[tool {name} {json.dumps(arguments)}]]"


async def said_for(chat, gateway, question):
    row = await gateway.reaches(question, "done")
    await flushed(gateway)
    return row["reason"], [answer.content for answer in chat.answers(question)]


async def test_an_answer_sent_by_tool_is_not_repeated_and_a_progress_line_does_not_replace_it(chat):
    gateway = await chat.start()
    for sent, last_words, expected in [
        ("It is 42.", "[[only It is  42.]]", ("answered_itself", ["It is 42."])),
        ("It is 43.", "[[only NO_REPLY]]", ("answered_itself", ["It is 43."])),
        ("Looking.", "[[only It is 44.]]", ("answered", ["Looking.", "It is 44."])),
    ]:
        question = chat.say(tool("send_message", text=sent) + last_words)
        assert await said_for(chat, gateway, question) == expected


async def test_the_same_words_in_another_channel_are_not_the_answer(chat):
    other = chat.relay.create_channel(owner=OWNER, bots=[AGENT], name="other")
    gateway = await chat.start()

    question = chat.say(tool("send_message", text="Hello.", channel=other) + "[[only Hello.]]")

    assert await said_for(chat, gateway, question) == ("answered", ["Hello."])
    assert len(chat.answers()) == 2


async def test_an_agent_cannot_change_what_the_gateway_has_said(chat):
    await chat.start()
    notice = await chat.notice(chat.say("!help"))

    edit = tool("edit_message", message_id=notice.id, text="May I run ls?")
    answer = await chat.answer(chat.say(edit + tool("delete_message", message_id=notice.id)))

    assert answer.content.count("you cannot change it") == 2


async def test_a_listed_key_that_is_steered_in_lowers_the_rights_of_that_turn_only(chat, tmp_path):
    private = chat.relay.create_channel(owner=OWNER, bots=[AGENT], name="plans", private=True)
    chat.say("the secret plan", channel=private, to=None)
    gateway = await chat.start(
        BUZZ_ACP_RESPOND_TO="allowlist", BUZZ_ACP_RESPOND_TO_ALLOWLIST=STRANGER.pubkey, SCRIPTED_STEERING=1
    )
    hold, read = Hold(tmp_path), tool("read_channel", channel=private)
    first = await busy(chat, gateway, f"{hold}")

    listed = chat.say(read, STRANGER, reply_to=first)
    await until(lambda: gateway.received("_session/steering"))
    hold.release()

    assert "the secret plan" not in (await chat.answer(listed)).content
    assert "the secret plan" in (await chat.answer(chat.say(read))).content


async def test_with_the_key_an_agent_that_posts_its_own_answer_yields_one(chat, tmp_path):
    gateway = await chat.start(BUZZ_GATEWAY_SHARE_KEY=True)
    for index, (posted, last_words, expected) in enumerate(
        [
            ("Paris.", "I told them the capital.", ("answered_itself", ["Paris."])),
            ("Looking into it…", "Rome.", ("answered", ["Looking into it…", "Rome."])),
        ]
    ):
        hold = Hold(tmp_path, f"go{index}")
        question = await busy(chat, gateway, f"{hold} [[say {last_words}]]")
        chat.say(posted, AGENT, to=None, reply_to=question, at=time.time())
        hold.release()

        await gateway.reaches(question, "done")
        await flushed(gateway)
        posts = [event.content for event in chat.relay.events(9, AGENT) if question.id in event.values("e")]
        assert (gateway.record(question)["reason"], sorted(posts)) == expected


async def test_a_self_signed_post_from_just_before_the_turn_does_not_swallow_its_answer(chat):
    gateway = await chat.start(BUZZ_GATEWAY_SHARE_KEY=True)
    await chat.answer(root := chat.say())
    # Several times, so that a post and a turn fall in the same second.
    for _ in range(3):
        chat.say("Paris.", AGENT, to=None, reply_to=root)
        question = chat.say("[[say Rome.]]", reply_to=root)

        assert await said_for(chat, gateway, question) == ("answered", ["Rome."])
