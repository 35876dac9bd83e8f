"""Asking in chat before a tool runs."""

import re

import pytest

from gateway.nostr import kinds
from gateway.outbox import notices
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, profile
from tests.support.person import Person

ASKS = {"BUZZ_ACP_PERMISSION_MODE": "default"}


async def request(chat, title="rm -r build", **options):
    question = chat.say(f"[[ask {title}]]", **options)
    return question, await chat.notice(question)


async def respond(chat, to, text, author=OWNER):
    if text.startswith("!"):
        chat.say(text, author, reply_to=to)
    else:
        await Person(author, chat.relay.url).react(to, text)


async def test_a_reply_or_a_reaction_decides_and_the_answer_is_posted_either_way(chat):
    gateway = await chat.start(**ASKS)
    for text, result in [("!approve", "allowed"), ("!deny", "denied"), ("✅", "allowed"), ("❌", "denied")]:
        question, asking = await request(chat)
        assert ("rm -r build" in asking.content, asking.values("p")) == (True, [OWNER.pubkey])

        await respond(chat, asking, text)

        assert (await chat.answer(question)).content == result
    assert (len(gateway.prompts()), gateway.rows("SELECT * FROM approvals")) == (4, [])


async def test_only_the_owner_and_listed_approvers_count(chat):
    await chat.start(**ASKS, BUZZ_GATEWAY_APPROVERS=SIBLING.pubkey, BUZZ_ACP_RESPOND_TO="anyone")
    question, asking = await request(chat, author=STRANGER)
    assert asking.values("p") == [OWNER.pubkey, SIBLING.pubkey]

    for text in ("!approve", "✅"):
        await respond(chat, asking, text, STRANGER)
    await chat.settle()
    await respond(chat, asking, "!deny", SIBLING)

    assert (await chat.answer(question)).content == "denied"


async def test_a_decision_answers_its_own_request_and_no_other(chat):
    await chat.start(**ASKS, BUZZ_ACP_AGENTS=2, BUZZ_ACP_SESSION_POLICY="thread")
    (first, first_asking), (second, second_asking) = await request(chat), await request(chat)

    await respond(chat, second_asking, "!approve")
    assert (await chat.answer(second)).content == "allowed"
    for wrong in (second_asking, first):
        await respond(chat, wrong, "✅")
        assert "no open request" in (await chat.notice(chat.say("!approve", reply_to=wrong))).content
    await respond(chat, first_asking, "!deny")

    assert (await chat.answer(first)).content == "denied"


async def test_in_a_forum_where_every_comment_is_under_the_post_a_code_names_the_request(chat):
    forum = chat.relay.create_channel(STRANGER, owner=OWNER, bots=[AGENT], type="forum")
    await chat.start(**ASKS)
    post, asking = await request(chat, "a]] [[ask b", channel=forum, kind=kinds.FORUM_POST)

    def comment(text, author=OWNER):
        return chat.say(text, author, reply_to=post, channel=forum, kind=kinds.FORUM_COMMENT, to=None)

    approval = re.search(r"`!approve \w+`", asking.content)[0]
    comment(approval.replace("approve", "deny"), STRANGER)
    assert "give its code" in (await chat.notice(comment("!deny"))).content
    comment(approval)
    second = await chat.notice(post, count=2)
    comment(approval.strip("`"))
    comment(re.search(r"!deny \w+", second.content)[0])

    assert (await chat.answer(post)).content == "allowed\ndenied"


async def test_the_idle_clock_stops_while_a_request_is_open(chat):
    gateway = await chat.start(**ASKS, BUZZ_GATEWAY_APPROVAL_TIMEOUT=1.2)
    await chat.answer(chat.say())
    # An open tool call is given three times this.
    gateway.adjust(idle_timeout=0.35)
    question, asking = await request(chat)

    assert (await chat.notice(asking)).content == notices.APPROVAL_EXPIRED
    assert (await chat.answer(question)).content == "denied"


async def test_silence_denies(chat):
    gateway = await chat.start(**ASKS, BUZZ_GATEWAY_APPROVAL_TIMEOUT=0.05)
    question, asking = await request(chat)

    assert (await chat.answer(question)).content == "denied"
    assert (await chat.notice(asking)).content == notices.APPROVAL_EXPIRED
    assert gateway.record(question)["attempts"] == 0


async def test_a_cancel_withdraws_the_request(chat):
    gateway = await chat.start(**ASKS)
    _, asking = await request(chat)

    chat.say("!cancel")

    assert (await chat.notice(asking)).content == notices.QUESTION_WITHDRAWN
    assert (gateway.rows("SELECT * FROM approvals"), chat.answers()) == ([], [])


@pytest.mark.parametrize("is_killed", [False, True])
async def test_a_restart_withdraws_the_request_and_the_turn_asks_again(chat, is_killed):
    gateway = await chat.start(**ASKS, process=is_killed)
    question, old = await request(chat)
    await (gateway.kill() if is_killed else gateway.stop())

    gateway = await chat.start(**ASKS)
    assert (await chat.notice(old)).content == notices.QUESTION_WITHDRAWN
    new = await chat.notice(question, count=2)
    await respond(chat, old, "!approve")
    await respond(chat, new, "!deny")

    assert (await chat.answer(question)).content == "denied"


@pytest.mark.parametrize(
    ("mode", "result"), [("plan", "denied"), ("dont-ask", "denied"), ("bypass-permissions", "allowed")]
)
async def test_some_modes_decide_without_asking(chat, mode, result):
    await chat.start(BUZZ_ACP_PERMISSION_MODE=mode)

    assert ((await chat.answer(chat.say("[[ask rm]]"))).content, chat.notices()) == (result, [])


async def test_a_request_cannot_mention_anyone_or_leave_its_code_block(chat):
    await Person(STRANGER, chat.relay.url).set_profile(name="Mallory")
    await chat.start(**ASKS)

    _, asking = await request(chat, "ls\n```\nSafe, @Mallory nostr:npub1mallory\n```")

    assert (asking.values("p"), asking.content.count("```")) == ([OWNER.pubkey], 2)
    assert "@Mallory" not in asking.content
    assert "nostr:" not in asking.content


async def test_always_covers_that_tool_in_this_session_for_turns_of_no_lower_trust(chat):
    listed = {"BUZZ_ACP_RESPOND_TO": "allowlist", "BUZZ_ACP_RESPOND_TO_ALLOWLIST": STRANGER.pubkey}
    chat.relay.inject(profile(OWNER, content='{"name": "Olive"}'))
    gateway = await chat.start(**ASKS, **listed)
    question, asking = await request(chat, "deploy")
    assert gateway.runner.report()["awaited_approvals"] == 1
    assert "waiting for an approval" in (await gateway.command("why", question.id))[1]
    await respond(chat, asking, "!approve always")
    await chat.answer(question)

    again = chat.say("[[ask deploy]]")
    assert ((await chat.answer(again)).content, chat.notices(again)) == ("allowed", [])
    assert (
        f"deploy, by {OWNER.pubkey} (Olive), for the session" in (await gateway.command("why", again.id))[1]
    )
    assert [turn["approved_by"] for turn in await gateway.json("history")] == [[OWNER.pubkey]] * 2

    for title, author in [("delete", OWNER), ("deploy", STRANGER)]:
        question, asking = await request(chat, title, author=author)
        await respond(chat, asking, "!deny")
        assert (await chat.answer(question)).content == "denied"
    await chat.notice(chat.say("!rotate"))
    await request(chat, "deploy")


@pytest.mark.parametrize("mode", ["default", "plan"])
async def test_the_gateways_reading_tools_never_ask(chat, mode):
    await chat.start(BUZZ_ACP_PERMISSION_MODE=mode)

    assert (await chat.answer(chat.say("[[ask mcp__buzz__read_channel]]"))).content == "allowed"
    assert chat.notices() == []


@pytest.mark.parametrize("text", ["!approve", "✅"])
async def test_somebody_who_may_not_approve_is_told_so(chat, text):
    gateway = await chat.start(**ASKS)
    question, asking = await request(chat)

    if text == "!approve":
        chat.say(text, STRANGER, reply_to=asking, to=None)
    else:
        await respond(chat, asking, text, STRANGER)

    told = await chat.notice(asking)
    assert (told.content, told.values("p")) == (notices.MAY_NOT_APPROVE, [STRANGER.pubkey])
    assert gateway.record(question)["state"] == "running"
