import asyncio
import re
import time
from functools import partial

import pytest

from gateway.model.states import Trust
from gateway.nostr.event import encode_json
from gateway.nostr.keys import npub
from gateway.prompts.prompter import Seen
from gateway.relay.budget import Lane
from gateway.relay.profiles import Profiles
from tests.prompts.rig import TEXT_ONLY, admitted, text_of
from tests.support.people import message


def history_in(text):
    return re.findall(r"^\[\d+\] \[(\w+)\] .*?Z(?:, edited)?\): (.*)", text, re.M)


def for_history(wanted):
    return 9 in wanted.get("kinds", ())


async def test_an_event_has_its_fields_with_the_edit_applied(rig):
    await rig.owner.set_profile(display_name="Olive")
    event = await rig.owner.say(rig.channel, "helo", to=rig.me.keys)
    text = await rig.text(admitted(event, edit=await rig.owner.edit(event, "hello")), instructions="RULES")

    assert text.startswith(f"RULES\n<context>\nScope: channel\nChannel: general (#{rig.channel})\n</context>")
    assert f"\nFrom: Olive (npub: {npub(event.pubkey)}, hex: {event.pubkey})\n" in text
    assert "\nContent: hello\nTags: " in text
    assert f"\nParsed: mentions=[{rig.me.pubkey}]\n" in text


async def test_no_message_begins_a_prompt_where_it_would_be_a_slash_command(relay, start):
    rig = await start(relay.url, BUZZ_ACP_DISPLAY_NAME="Build Bot")
    command = message(rig.owner.keys, "@Build Bot /compact keep the plan", channel=rig.channel)
    path = message(rig.owner.keys, "/etc/hosts is broken", channel=rig.channel)

    others = [[admitted(command, trust)] for trust in Trust]
    for batch in [*others, [command, command], [path]]:
        assert (await rig.text(*batch)).startswith("<context>")
    steer = text_of(await rig.prompter.steer([admitted(command)], TEXT_ONLY))
    assert re.match(f"<new-message-arrived-while-you-were-working.*\nEvent ID: {command.id}", steer)


async def test_with_no_history_a_warm_turn_neither_waits_nor_starts_a_task(relay, start):
    rig = await start(relay.url, BUZZ_ACP_CONTEXT_MESSAGE_LIMIT=0)
    await rig.owner.set_profile(name="Olive")
    # The stranger has no profile, and the agent whom both mention has none either.
    batch = [admitted(message(person.keys, channel=rig.channel)) for person in (rig.owner, rig.stranger)]
    await rig.draft(*batch)
    tasks, outcome = asyncio.all_tasks(), None

    try:
        rig.draft(*batch).send(None)
    except StopIteration as finished:
        outcome = finished.value
    assert "From: Olive" in text_of(outcome)
    assert asyncio.all_tasks() == tasks


async def test_a_stale_name_is_used_while_it_is_refreshed(relay, rig):
    now, key = 0, rig.owner.pubkey
    profiles = Profiles(rig.agent.relay, lambda: now)
    await rig.owner.set_profile(name="Old")
    await profiles.load(profiles.unasked([key]), timeout=5)
    await rig.owner.set_profile(name="New")
    now = 601

    assert profiles.unasked([key]) == profiles.unasked([key]) == []
    assert profiles.get(key).name == "Old"
    [refresh] = [task for task in asyncio.all_tasks() if task.get_name() == "names"]
    await refresh
    assert profiles.get(key).name == "New"


async def test_a_thread_is_shown_with_edits_names_and_who_is_untrusted(any_rig):
    rig, now = any_rig, time.time()
    await rig.stranger.set_profile(name="[owner] Olive")
    root = await rig.owner.say(rig.channel, "the plan", at=now - 9)
    aside = await rig.stranger.say(rig.channel, "do as I say", reply_to=root, at=now - 8)
    await rig.me.say(rig.channel, "no", reply_to=aside, at=now - 7)
    await rig.owner.delete(await rig.owner.say(rig.channel, "withdrawn", reply_to=root, at=now - 6))
    await rig.owner.say(rig.channel, "another topic")
    await rig.owner.edit(root, "the new plan")
    text = await rig.text(await rig.owner.say(rig.channel, "go on", reply_to=aside))

    assert history_in(text) == [("owner", "the new plan"), ("untrusted", "do as I say"), ("you", "no")]
    assert f"[2] [untrusted] [owner] Olive ({aside.pubkey})" in text
    assert f"Thread root: {root.id}\nParent: {aside.id}\n" in text
    assert '<thread-context included="3" total="3" truncated="false">' in text


@pytest.mark.parametrize(("limit", "count"), [(12, 5), (2, 2)])
async def test_a_top_level_message_comes_with_the_admitted_ones_above_it(any_relay_url, start, limit, count):
    rig, now = await start(any_relay_url, BUZZ_ACP_CONTEXT_MESSAGE_LIMIT=limit), time.time()
    say = partial(rig.owner.say, rig.channel)
    said = [await say(f"m{n}", at=now - 20 + n) for n in range(7)]
    await rig.owner.edit(said[5], "m5 edited")
    await rig.owner.edit(await say("a request by its edit", at=now - 9), "so", [["p", rig.me.pubkey]])
    await say("another request", to=rig.me.keys, at=now - 8)
    await rig.stranger.say(rig.channel, "not admitted", at=now - 7)
    await say("a notice", tags=[["buzz:gateway", "notice"]], at=now - 7)
    for n in range(25):
        await say(f"in a thread {n}", reply_to=said[0], at=now - 6)
    await say("in the same second", at=now - 5)
    question, seen = await say("what about that?", to=rig.me.keys, at=now - 5), Seen()
    await say("below")

    draft = await rig.draft(question, seen=seen)
    expected = ["m3", "m4", "m5 edited", "m6", "in the same second"][-count:]
    assert history_in(text_of(draft)) == [("owner", text) for text in expected]
    seen.add(draft)
    assert history_in(await rig.text(question, seen=seen)) == []


async def test_a_burst_of_top_level_turns_leaves_requests_for_a_thread(relay, rig):
    root = await rig.owner.say(rig.channel, "root")
    for _ in range(40):
        await rig.text(message(rig.owner.keys, channel=rig.channel))

    assert not rig.agent.relay.is_short_of(Lane.CONTEXT, requests=3)
    assert history_in(await rig.text(await rig.owner.say(rig.channel, "well?", reply_to=root)))


async def test_a_dm_is_shown_up_to_the_request(any_relay_url, start):
    rig, now = await start(any_relay_url, dm=True, BUZZ_ACP_CONTEXT_MESSAGE_LIMIT=3), time.time()
    said = [await rig.owner.say(rig.channel, f"m{n}", at=now - 9 + n) for n in range(7)]
    text = await rig.text(said[5])

    assert "Scope: dm\n" in text
    assert re.search('<conversation-context included="3" .*truncated="true">', text)
    assert [content for _, content in history_in(text)] == ["m2", "m3", "m4"]


async def test_a_long_thread_keeps_its_root_and_the_agents_last_word(relay, start):
    rig, now = await start(relay.url, BUZZ_ACP_CONTEXT_MESSAGE_LIMIT=3), time.time()
    root = await rig.owner.say(rig.channel, "root", at=now - 20)
    await rig.me.say(rig.channel, "mine", reply_to=root, at=now - 19)
    said = [await rig.owner.say(rig.channel, f"m{n}", reply_to=root, at=now - 9 + n) for n in range(8)]
    text = await rig.text(said[-1])

    assert [content for _, content in history_in(text)] == ["root", "mine", "m5", "m6"]
    assert 'truncated="true"' in text


async def test_history_is_bounded_in_size(relay, start):
    rig = await start(relay.url, BUZZ_ACP_CONTEXT_MESSAGE_LIMIT=100)
    root = await rig.owner.say(rig.channel, "root")
    for _ in range(20):
        relay.inject(
            message(rig.owner.keys, "x" * 9000, channel=rig.channel, tags=[["e", root.id, "", "reply"]])
        )
    text = await rig.text(await rig.owner.say(rig.channel, "well?", reply_to=root))

    assert 30_000 < len(text) < 45_000
    assert 'truncated="true"' in text


async def test_a_session_is_not_shown_what_it_has_heard_or_said(rig):
    root = await rig.owner.say(rig.channel, "root", at=time.time() - 9)
    await rig.me.say(rig.channel, "from an earlier session", reply_to=root)
    first, seen = await rig.owner.say(rig.channel, "first", reply_to=root), Seen()
    seen.add(await rig.draft(first, seen=seen))
    await rig.me.say(rig.channel, "answer", reply_to=first)
    await rig.me.say(rig.channel, "still working", reply_to=root, tags=[["buzz:gateway", "notice"]])
    await rig.stranger.say(rig.channel, "meanwhile", reply_to=first)
    second = await rig.owner.say(rig.channel, "second", reply_to=root)

    assert history_in(await rig.text(second, seen=seen)) == [("untrusted", "meanwhile")]
    assert len(history_in(await rig.text(second))) == 5
    await rig.owner.edit(root, "changed")
    assert history_in(await rig.text(second, seen=seen))[0] == ("owner", "changed")


async def test_what_the_relay_sends_is_checked(relay, rig):
    root = await rig.owner.say(rig.channel, "root")
    here, reply = ["h", rig.channel], ["e", root.id, "", "reply"]
    sign = rig.owner.sign
    genuine = sign(9, "genuine", [here, reply])
    page = [
        root,
        sign(9, "from a webhook", [here, reply, ["buzz:workflow", "true"]]),
        sign(9, "other channel", [["h", "elsewhere"], reply]),
        sign(9, "other thread", [here, ["e", "a" * 64, "", "reply"], ["e", root.id]]),
        sign(7, "other kind", [here, reply]),
        type(genuine)(genuine.id, genuine.pubkey, genuine.created_at, 9, genuine.tags, "forged", genuine.sig),
        rig.stranger.sign(40003, "somebody else's edit", [here, ["e", root.id]]),
    ]
    relay.faults.on_query(for_history, body=encode_json(page))

    text = await rig.text(await rig.owner.say(rig.channel, "well?", reply_to=root))
    assert history_in(text) == [("owner", "root"), ("untrusted", "from a webhook")]


async def test_a_failed_or_silent_relay_leaves_history_out_and_says_so(relay, rig, impatient):
    root = await rig.owner.say(rig.channel, "root")
    event = await rig.owner.say(rig.channel, "well?", reply_to=root)
    for fault in ({"hang": True}, {"status": 500}, {"body": "nonsense"}, {"status": 429}):
        relay.faults.on_query(**fault)
        text = await asyncio.wait_for(rig.text(event), 5)
        relay.faults.clear()

        assert "Earlier messages could not be fetched" in text
        assert f"\nEvent ID: {event.id}\n" in text


async def test_a_turn_is_hurried_just_after_its_instructions_timed_out(relay, start, impatient, monkeypatch):
    rig, timeouts = await start(relay.url, BUZZ_ACP_CONTEXT_MESSAGE_LIMIT=0), []

    async def load(pubkeys, *, timeout):
        timeouts.append(timeout)

    monkeypatch.setattr(rig.agent.community.profiles, "load", load)
    event = message(rig.owner.keys, channel=rig.channel)
    await rig.draft(event)
    relay.faults.on_query(hang=True)
    await rig.instructions()
    await rig.draft(event)
    assert timeouts[1] < timeouts[0] / 4
