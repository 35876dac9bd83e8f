"""Agents that keep each other talking."""

import time

import pytest

from gateway.nostr import kinds
from gateway.nostr.attestation import attest
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, keys_for, profile

LIMIT = 2


def from_sibling(chat, **options):
    return chat.say(author=SIBLING, tags=[attest(OWNER, SIBLING.pubkey)], **options)


async def test_two_agents_stop_at_the_limit_stay_stopped_and_go_on_when_a_person_writes(chat):
    for keys, name in ((AGENT, "Ping"), (SIBLING, "Pong")):
        chat.relay.inject(profile(keys, owner=OWNER, content=f'{{"name": "{name}"}}'))

    async def start_both():
        return [
            await chat.start(
                keys=keys, home=other, SCRIPTED_REPLY=f"@{other} go", BUZZ_GATEWAY_LOOP_LIMIT=LIMIT
            )
            for keys, other in ((AGENT, "Pong"), (SIBLING, "Ping"))
        ]

    def posts():
        return [
            len(found(author=keys)) for keys in (AGENT, SIBLING) for found in (chat.answers, chat.notices)
        ]

    ping, pong = await start_both()
    chat.say()
    assert "looks like a loop" in (await chat.notice(author=SIBLING)).content
    assert pong.record(chat.answers()[-1])["reason"] == "loop_limit"
    assert posts() == [LIMIT + 1, 0, LIMIT, 1]
    for gateway in (ping, pong):
        await gateway.stop()

    ping, pong = await start_both()
    chat.say(author=STRANGER, to=None, at=time.time() + 1)
    again = chat.say(author=AGENT, to=SIBLING, tags=[attest(OWNER, AGENT.pubkey)])
    assert (await pong.reaches(again, "refused"))["reason"] == "loop_limit"
    assert posts() == [LIMIT + 1, 0, LIMIT, 1]

    # This mentions only one of them, and frees both.
    chat.say(at=time.time() + 1)
    await chat.notice(author=SIBLING, count=2)
    assert posts() == [2 * (LIMIT + 1), 0, 2 * LIMIT, 2]


@pytest.mark.parametrize("way", ["mention", "edit", "!resume"])
async def test_a_person_who_addresses_the_agent_ends_a_run_of_agent_turns_in_that_channel(chat, way):
    elsewhere = chat.relay.create_channel(owner=OWNER, bots=[AGENT, SIBLING])
    earlier = chat.say(to=None, at=time.time() - 60)
    gateway = await chat.start(BUZZ_GATEWAY_LOOP_LIMIT=1)
    await chat.answer(from_sibling(chat))
    await chat.settle()
    await gateway.reaches(from_sibling(chat), "refused")
    await chat.answer(from_sibling(chat, channel=elsewhere))

    options = {"kind": kinds.EDIT, "tags": [["e", earlier.id]]} if way == "edit" else {}
    spoken = chat.say(way, **options)
    await gateway.reaches(earlier if way == "edit" else spoken, "done")
    await chat.answer(from_sibling(chat))
    assert (await gateway.reaches(from_sibling(chat), "refused"))["reason"] == "loop_limit"


async def test_three_agents_that_all_fail_post_two_notices_each_and_wake_nobody(chat):
    third = keys_for("third agent")
    chat.relay.add_member(chat.channel, third, "bot")
    team = (AGENT, SIBLING, third)
    settings = {"SCRIPTED_FAIL": "server", "BUZZ_ACP_SUBSCRIBE": "all", "BUZZ_GATEWAY_RETRY_LIMIT": 3}
    gateways = [await chat.start(keys=keys, home=keys.pubkey[:8], **settings) for keys in team]
    question = chat.say(to=None)
    for keys in team:
        await chat.notice(question, keys, count=2, timeout=20)
    status = chat.say("!status", to=None, tags=[["p", keys.pubkey] for keys in team])
    for keys in team:
        await chat.notice(status, keys)

    for keys, gateway in zip(team, gateways, strict=True):
        assert [notice.values("p") for notice in chat.notices(question, keys)] == [[OWNER.pubkey]] * 2
        assert (len(chat.notices(author=keys)), chat.answers(author=keys)) == (3, [])
        assert gateway.rows("SELECT event_id FROM inbox WHERE trust IS NOT NULL") == [
            {"event_id": question.id}
        ]


async def test_a_channel_is_read_in_full_only_while_its_count_runs(chat):
    gateway = await chat.start()
    watched = gateway.runner._intake._loops.channels

    await chat.answer(from_sibling(chat))
    assert watched == {chat.channel}
    await chat.answer(chat.say())
    assert watched == set()


async def test_a_siblings_dead_letters_are_all_answered_after_a_retry(chat, tmp_path):
    gateway = await chat.start(BUZZ_GATEWAY_LOOP_LIMIT=LIMIT, SCRIPTED_FAIL=f"auth {tmp_path}/logged-out")
    (tmp_path / "logged-out").touch()
    asked = []
    for _ in range(LIMIT + 2):
        asked.append(from_sibling(chat, reply_to=chat.say(to=None)))
        await gateway.reaches(asked[-1], "dead")
    (tmp_path / "logged-out").unlink()

    chat.say("!retry")

    for each in asked:
        await chat.answer(each)


async def test_the_answer_that_ends_a_hand_over_tags_the_threads_newest_admitted_person(chat):
    ann, now = keys_for("ann"), time.time()
    chat.relay.add_member(chat.channel, ann)
    chat.relay.inject(profile(SIBLING, owner=OWNER, content='{"name": "Pong"}'))
    await chat.start(BUZZ_ACP_RESPOND_TO="allowlist", BUZZ_ACP_RESPOND_TO_ALLOWLIST=ann.pubkey)
    root = chat.say(to=SIBLING, at=now - 9)

    async def tagged_by(text, **options):
        question = chat.say(f"[[say {text}]]", SIBLING, tags=[attest(OWNER, SIBLING.pubkey)], **options)
        return (await chat.answer(question)).values("p")

    assert await tagged_by("Reviewed.", reply_to=root) == [OWNER.pubkey]
    chat.say(author=ann, to=None, reply_to=root, at=now - 8)
    chat.say(author=STRANGER, to=None, reply_to=root, at=now - 7)
    assert await tagged_by("Reviewed again.", reply_to=root) == [ann.pubkey]
    assert await tagged_by("@Pong mend it.", reply_to=root) == [SIBLING.pubkey]
    assert await tagged_by("No person is here.") == []
    chat.relay.faults.on_query(lambda query: root.id in query.get("#e", ()), status=500)
    assert await tagged_by("The relay fails.", reply_to=root) == []
