"""People who are managed in a private channel, and people who are refused."""

import time

from gateway.nostr.keys import npub
from gateway.outbox import marks
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, keys_for, profile
from tests.support.waiting import until

ANN, BOB, CY = keys_for("ann"), keys_for("bob"), keys_for("cy")


async def start(chat, team, **more):
    for person in (ANN, BOB, CY, STRANGER):
        chat.relay.inject(profile(person))
    return await chat.start(BUZZ_ACP_RESPOND_TO="allowlist", BUZZ_GATEWAY_TEAM_CHANNEL=team, **more)


async def test_joining_admits_and_leaving_ends_that_at_once_but_never_for_bots_or_guests(chat):
    team = chat.relay.create_channel(ANN, owner=OWNER, bots=[AGENT, CY], private=True)
    chat.relay.add_member(team, STRANGER, "guest")
    gateway = await start(chat, team, BUZZ_ACP_CHANNELS=chat.channel)
    assert (await gateway.reaches(chat.say("hello", ANN), "done"))["trust"] == "listed"
    for outsider in (BOB, CY, STRANGER):
        await gateway.reaches(chat.say("hello", outsider), "refused")

    chat.relay.add_member(team, BOB)
    chat.relay.remove_member(team, ANN)
    joined, left = chat.say("I am new", BOB), chat.say("one more thing", ANN)

    await chat.answer(joined)
    await gateway.reaches(left, "refused")
    assert (await gateway.json("why", left.id))["next"].startswith("Add them as a member")


async def test_a_channel_that_is_made_open_admits_nobody(chat):
    team = chat.relay.create_channel(ANN, owner=OWNER, bots=[AGENT], private=True)
    gateway = await start(chat, team)

    chat.relay.edit_channel(team, visibility="open")

    await gateway.reaches(chat.say("hello", ANN), "refused")
    assert "it is open" in " ".join(gateway.runner.report()["warnings"])


async def test_an_unknown_membership_holds_a_message_until_it_is_known(chat):
    team = chat.relay.create_channel(ANN, owner=OWNER, private=True)
    gateway = await start(chat, team)
    hers, his = chat.say("hello", ANN), chat.say("hello", BOB)
    for each in (hers, his):
        await until(lambda each=each: (gateway.record(each) or {}).get("reason") == "team_unknown")
    assert "the agent is not in it" in " ".join(gateway.runner.report()["warnings"])

    chat.relay.add_member(team, AGENT, "bot")

    await chat.answer(hers)
    await gateway.reaches(his, "refused")


async def test_a_held_command_stays_a_command_and_an_untagged_reply_is_held_too(chat):
    team = chat.relay.create_channel(ANN, owner=OWNER, private=True)
    gateway = await start(chat, team, BUZZ_GATEWAY_FOLLOW_THREADS=True)
    root = chat.say("hello")
    await chat.answer(root)
    await until(lambda: gateway.rows("SELECT 1 FROM threads"))
    job, cancel = chat.say("[[hang]]", ANN), chat.say("!cancel", ANN)
    reply = chat.say("and this", ANN, reply_to=root, to=None)
    await gateway.reaches(reply, "held")

    chat.relay.add_member(team, AGENT, "bot")

    await chat.answer(reply)
    assert [gateway.record(each)["reason"] for each in (job, cancel)] == ["author", "command"]


async def test_a_refused_member_is_told_whom_to_ask_once_and_only_so_many_are(chat, monkeypatch):
    monkeypatch.setattr(marks, "MAX_TOLD_REFUSED", 2)
    chat.relay.inject(profile(OWNER, content='{"name": "Olive"}'))
    for person in (STRANGER, BOB, CY, SIBLING):
        chat.relay.inject(profile(person))
    chat.relay.inject(profile(BOB, content='{"name": "Bob"}', at=time.time() + 1))
    for person in (ANN, BOB):
        chat.relay.add_member(chat.channel, person)
    gateway = await chat.start(
        BUZZ_GATEWAY_TELL_REFUSED=True, BUZZ_GATEWAY_SIBLING_HOLD=0, BUZZ_ACP_SUBSCRIBE="all"
    )

    unaddressed, said = chat.say("chatter", BOB, to=None), []
    await gateway.reaches(unaddressed, "refused")
    # In turn: no member, a bot, a member, the same again, one with no profile, and one too many.
    for person in (CY, SIBLING, STRANGER, STRANGER, ANN, BOB):
        said.append(chat.say(f"request {len(said)}", person))
        await gateway.reaches(said[-1], "refused")

    notice = await chat.notice(said[2])
    assert f"`Olive` ({npub(OWNER.pubkey)})" in notice.content
    assert notice.values("p") == [STRANGER.pubkey]
    await chat.notice(said[4])
    assert len(gateway.rows("SELECT 1 FROM outbox")) == 2
    assert (await gateway.json("refusals"))[0]["author_name"] == "Bob"
