import asyncio
from dataclasses import replace

from gateway.nostr.threads import thread_of
from gateway.tools import sending
from tests.tools.chat import running_chat, texts


async def test_a_message_goes_to_the_conversation_unless_another_place_is_named(chat):
    forum = await chat.channel("Ideas", type="forum")
    await chat.rediscover()

    here = await chat.send("hello")
    nested = await chat.send("hello", reply_to=here.id)
    top = await chat.send("hello", top_level=True)
    topic = await chat.send("hello", channel="#ideas")
    comment = await chat.send("hello", reply_to=topic.id)

    assert [
        (event.channel, event.kind, thread_of(event)) for event in (here, nested, top, topic, comment)
    ] == [
        (chat.home, 9, (chat.question.id, chat.question.id)),
        (chat.home, 9, (chat.question.id, here.id)),
        (chat.home, 9, None),
        (forum, 45001, None),
        (forum, 45003, (topic.id, topic.id)),
    ]
    assert (chat.scope.sent[0].text, chat.scope.sent[0].destination) == ("hello", chat.scope.destination)


async def test_a_member_is_mentioned_by_name_and_an_unknown_name_is_reported(chat):
    await chat.owner.set_profile(display_name="The Owner")

    result = await chat.do("send_message", text="@the owner, @Nobody, `@code` and a@b.example")

    assert (await chat.stored(result)).values("p") == [chat.owner.pubkey]
    assert result["unresolved_mentions"] == ["@Nobody"]


def test_a_name_that_two_members_share_is_reported():
    names = {"a": "Twin", "b": "twin", "c": "Solo"}

    assert sending.unresolved_names("@Twin @Solo @Solos", names) == ["@Twin", "@Solos"]


async def test_the_same_text_to_the_same_place_is_sent_once(chat):
    results = await asyncio.gather(*(chat.do("send_message", text="once") for _ in range(3)))
    results.append(await chat.do("send_message", text="once\n", reply_to=chat.question.id))

    (event,) = await chat.posted()
    assert [result["message_ids"] for result in results] == [[event.id]] * 4
    assert len(chat.scope.sent) == 1

    chat.scope.turn = None
    chat.scope.sent[0] = replace(chat.scope.sent[0], at=chat.scope.sent[0].at - 61)
    assert await chat.send("once") != event


async def test_a_pending_message_says_not_to_resend_and_arrives_once(faulty_chat, relay, monkeypatch):
    monkeypatch.setattr(sending, "DELIVERY_SECONDS", 0)
    outage = relay.faults.fail_http(500, path="/events")

    results = [await faulty_chat.do("send_message", text="late") for _ in range(2)]
    outage.release()

    assert all(each["status"] == "pending" and "Do not send it again" in each["note"] for each in results)
    (event,) = await relay.wait_for(lambda event: event.content == "late")
    assert [each["message_ids"] for each in results] == [[event.id]] * 2


async def test_a_refused_message_does_not_count_as_sent(faulty_chat, relay):
    relay.faults.refuse_events("invalid: channel is archived", times=1)

    assert "archived" in await faulty_chat.refusal("send_message", text="hello")
    assert faulty_chat.scope.sent == []
    assert (await faulty_chat.send("hello")).content == "hello"


async def test_its_own_message_is_edited_and_deleted_and_the_record_follows(chat):
    event = await chat.send("first")

    for text in ("second", "third", "fourth"):
        await chat.do("edit_message", message_id=event.id, text=text)
    assert texts(await chat.do("read_thread")) == [sent.text for sent in chat.scope.sent] == ["fourth"]
    assert len({edit.created_at for edit in await chat.posted(40003)}) == 3

    await chat.do("delete_message", message_id=event.id)
    assert await chat.posted() == chat.scope.sent == []


async def test_anybodys_message_takes_a_reaction_but_no_edit_or_deletion(chat):
    for _ in range(2):
        assert await chat.do("react", message_id=chat.question.id, emoji="👍") == {"status": "sent"}

    assert [(each.content, each.value("e")) for each in await chat.posted(7)] == [("👍", chat.question.id)]
    assert "only your own" in await chat.refusal("edit_message", message_id=chat.question.id, text="mine")
    assert "only your own" in await chat.refusal("delete_message", message_id=chat.question.id)


async def test_memory_is_replaced_and_read_back_in_pages(chat):
    assert await chat.do("read_memory") == {"text": ""}

    for text in ("short", "é" * 20_000):
        await chat.do("write_memory", text=text)
    assert "too long" in await chat.refusal("write_memory", text="x" * 70_000)

    pages = await chat.every_page("read_memory")
    assert (len(pages), "".join(page["text"] for page in pages)) == (2, "é" * 20_000)


async def test_memory_that_is_switched_off_is_left_alone(relay, tmp_path):
    async with running_chat(relay.url, tmp_path, BUZZ_ACP_NO_MEMORY="true") as chat:
        assert "switched memory off" in await chat.refusal("write_memory", text="kept")


async def test_bad_arguments_are_explained_and_post_nothing(chat):
    twin = await chat.channel("PLANS")
    await chat.rediscover()
    question = chat.question.id

    for tool, arguments, explanation in [
        ("send_message", {}, "missing required field `text`"),
        ("send_message", {"text": "a", "to": "b"}, "channel, reply_to, top_level, text"),
        ("send_message", {"text": " \n"}, "empty"),
        ("send_message", {"text": "a", "channel": "nowhere\ud800"}, "list_channels"),
        ("send_message", {"text": "a", "channel": "plans"}, twin),
        ("send_message", {"text": "a", "reply_to": "12"}, "64 hex digits"),
        ("send_message", {"text": "a", "reply_to": "0" * 64}, "such a message"),
        ("send_message", {"text": "a", "reply_to": question, "top_level": True}, "not both"),
        ("send_message", {"text": "a", "reply_to": question, "channel": chat.other}, "another channel"),
        ("edit_message", {"text": "é" * 40_000, "message_id": question}, "65536 bytes"),
        ("read_channel", {"limit": 101}, "<= 100"),
        ("read_channel", {"cursor": "7"}, "next_cursor"),
        ("list_members", {"cursor": "-1", "channel": None}, "next_cursor"),
    ]:
        assert explanation in await chat.refusal(tool, **arguments)
    chat.scope.destination = None
    assert "give `channel`" in await chat.refusal("send_message", text="a")
    assert await chat.posted() == []
