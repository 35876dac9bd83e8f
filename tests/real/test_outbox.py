"""Progress cards, attachments and two stores with one key, on the relay and agents that `test_gateway.py` names."""

import json

import pytest

from gateway.nostr import kinds
from gateway.nostr.markers import answered_by
from tests.real.test_gateway import PATIENCE, claude_and_codex, model, name, real_relay_only, team  # noqa: F401
from tests.support.waiting import until

# ruff: noqa: F811
pytestmark = pytest.mark.timeout(300)


async def edit_of(team, card, words):
    async with team.owner.listen({"kinds": [kinds.EDIT], "#h": [team.channel]}) as socket:
        found = await socket.events(1, PATIENCE, lambda e: e.has_tag("e", card.id) and words in e.content)
    return found[0]


@real_relay_only
async def test_cards_tell_of_a_turn_and_a_wait_and_outlive_a_kill(team, tmp_path):
    gateway = await team.start(BUZZ_GATEWAY_PROGRESS_AFTER=1)
    running = await team.ask(f"[[wait {tmp_path / 'gate'}]]")
    card = await team.notice(running)
    waiting = await team.ask(reply_to=await team.owner.say(team.channel, "a thread"))
    waiting_card = await team.notice(waiting)
    assert "not started" in waiting_card.content
    await edit_of(team, card, "silent")

    await gateway.kill()
    (tmp_path / "gate").touch()
    await team.start(BUZZ_GATEWAY_PROGRESS_AFTER=1)

    for question, each in ((running, card), (waiting, waiting_card)):
        assert answered_by(await team.answer(question)) == [question.id]
        await edit_of(team, each, "✅ Finished")
    assert len(await team.owner.query(team._by_agent(team.channel))) == 4


@claude_and_codex
async def test_a_card_shows_a_real_agents_plan_and_command(team, model, name):
    plan = {
        "claude": 'TaskCreate {"subject": "Read it", "description": "All of it"}',
        "codex": 'update_plan {"plan": [{"step": "Read it", "status": "pending"} ]}',
    }[name]
    command = "sleep 12; echo out$((6*7))"
    shell = {
        "claude": f"Bash {json.dumps({'command': command})}",
        "codex": f"exec_command {json.dumps({'cmd': command, 'yield_time_ms': 20_000})}",
    }[name]
    await team.start(BUZZ_GATEWAY_PROGRESS_AFTER=1)
    question = await team.ask(f"[[tool {plan} then {shell}]]")
    card = await team.notice(question)

    assert "Read it" in (await edit_of(team, card, "sleep 12")).content
    await team.answer(question)
    await edit_of(team, card, "✅ Finished")
    edits = await team.owner.query({"kinds": [kinds.EDIT], "#h": [team.channel]})
    assert not any("out42" in edit.content for edit in edits)


@real_relay_only
async def test_the_rest_of_a_9_mb_answer_is_an_attachment_that_names_the_limit(team):
    await team.start()
    await team.answer(await team.ask("[[long 9000000]]"))
    await team.answers()

    posts = await team.owner.query(team._by_agent(team.channel))
    (url,) = (value.removeprefix("url ") for post in posts for value in post.values("imeta"))
    assert len(posts) <= 4
    assert b"at most 2,000,000 characters" in await team.owner.download(url)


@real_relay_only
async def test_a_restored_store_answers_nothing_twice_and_a_second_gateway_is_noticed(team):
    await (await team.start(home="restored")).stop()
    first = await team.start()
    question = await team.ask("[[say once]]")
    await team.answer(question)

    restored = await team.start(home="restored")
    assert (await restored.reaches(question, "done"))["reason"] == "already_answered"
    assert await team.answers() == ["once"]

    await team.ask()
    for gateway in (first, restored):
        await until(lambda gateway=gateway: gateway.logs("another_gateway"), PATIENCE, 0.2)
