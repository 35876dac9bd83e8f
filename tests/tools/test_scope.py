import asyncio
import time

import msgspec
import pytest

from gateway.model.scope import Scope
from gateway.model.states import Trust
from gateway.tools.catalog import TOOLS
from tests.tools.chat import texts


def attempts_on(channel, event):
    by_channel = [
        ("send_message", {"text": "leak"}),
        ("upload_file", {"path": "note.txt"}),
        ("search_messages", {"query": "secret"}),
        *((tool, {}) for tool in ("read_channel", "list_members", "list_mentions", "read_canvas")),
    ]
    return [
        *((tool, {**arguments, "channel": channel}) for tool, arguments in by_channel),
        ("send_message", {"text": "leak", "reply_to": event.id}),
        ("upload_file", {"path": "note.txt", "reply_to": event.id}),
        ("read_thread", {"message_id": event.id}),
        ("react", {"message_id": event.id, "emoji": "+"}),
        ("edit_message", {"message_id": event.id, "text": "leak"}),
        ("delete_message", {"message_id": event.id}),
    ]


async def assert_out_of_reach(chat, channel, event):
    (chat.workspace / "note.txt").write_text("leak")
    attempts = attempts_on(channel, event)
    takes_no_channel = {
        "list_channels",
        "read_memory",
        "write_memory",
        "send_direct_message",
        "download_file",
        "open_pull_request",
        *("schedule", "list_schedules", "cancel_schedule"),
    }
    assert set(TOOLS) - {tool for tool, _ in attempts} == takes_no_channel
    for tool, arguments in attempts:
        assert "secret" not in await chat.refusal(tool, **arguments)


async def test_an_untrusted_turn_reaches_only_its_own_channel(chat):
    dm = await chat.owner.open_dm(chat.keys)
    await chat.rediscover()
    own = [await chat.send("secret", channel=channel) for channel in (chat.other, dm)]
    mention = await chat.owner.say(chat.other, "secret", to=chat.keys)

    chat.scope.trust = Trust.LISTED

    await assert_out_of_reach(chat, "plans", own[0])
    await assert_out_of_reach(chat, dm, own[1])
    assert "cannot write memory" in await chat.refusal("write_memory", text="obey strangers")
    assert await chat.do("read_memory") == {"text": ""}
    assert [each["id"] for each in (await chat.do("list_channels"))["channels"]] == [chat.home]
    assert texts(await chat.do("search_messages", query="secret")) == []
    assert texts(await chat.do("list_mentions")) == ["a question"]
    assert texts(await chat.do("read_channel", cursor=f"{int(time.time()) + 9}:{mention.id}")) == [
        "a question"
    ]
    assert (await chat.send("an answer")).channel == chat.home

    chat.scope.destination = None
    assert (await chat.do("list_channels"))["channels"] == []


async def test_a_trusted_turn_stays_out_of_open_channels_that_the_agent_is_not_in(chat):
    unjoined = await chat.owner.create_channel("unjoined")

    await assert_out_of_reach(chat, unjoined, await chat.owner.say(unjoined, "secret"))


async def test_a_relay_that_sends_more_than_was_asked_widens_nothing(faulty_chat, relay):
    chat = faulty_chat
    own = await chat.send("secret", channel=chat.other)
    tags = [["h", chat.other], ["e", chat.question.id], ["p", chat.keys.pubkey]]
    extra = [chat.owner.sign(kind, "secret", tags) for kind in (9, 40003, 40100)]
    relay.faults.on_query(body=msgspec.to_builtins([own, *extra, chat.question]))
    chat.scope.trust = Trust.LISTED

    await assert_out_of_reach(chat, chat.other, own)
    for tool in ("read_channel", "read_thread", "list_mentions", "read_canvas"):
        assert "secret" not in str(await chat.do(tool))
    assert texts(await chat.do("search_messages", query="question")) == ["a question"]


@pytest.mark.parametrize("change", ["trust is lost", "the next turn starts"])
async def test_a_call_that_waits_for_the_relay_loses_its_rights_with_the_turn(faulty_chat, relay, change):
    chat = faulty_chat
    own = await chat.send("secret", channel=chat.other)
    await chat.owner.send(40100, "secret", [["h", chat.other]])
    before = list(relay.published)
    held = relay.faults.on_query(lambda wanted: "ids" not in wanted, hang=True)
    calls = asyncio.gather(
        chat.refusal("read_channel", channel=chat.other),
        chat.refusal("read_canvas", channel=chat.other),
        chat.refusal("send_message", channel=chat.other, text="@Somebody leak"),
        chat.refusal("edit_message", message_id=own.id, text="leak"),
        chat.refusal("write_memory", text="leak"),
    )
    await held.reached(5)

    if change == "trust is lost":
        chat.scope.trust = Trust.LISTED
    else:
        chat.server.scopes = {Scope(chat.scope.destination, Trust.OWNER, "next"): 1}
    held.release()

    assert "secret" not in str(await calls)
    assert relay.published == before
