"""Schedules on a real relay and with real agents. The top of test_gateway.py lists the variables."""

import contextlib
import json
import sqlite3

import pytest

from gateway.nostr import kinds
from gateway.nostr.threads import thread_of
from gateway.store.engine import SQLITE_FILE
from tests.real.test_gateway import ANSWER, PATIENCE, model, name, requests_with, team  # noqa: F401
from tests.support.chat import setting
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
# ruff: noqa: F811


async def posts_saying(team, channel, text):
    wanted = {"kinds": list(kinds.CHAT), "authors": [team.agent.pubkey], "#h": [channel]}
    async with team.owner.listen(wanted) as socket:
        await socket.events(1, PATIENCE, lambda event: event.content == text)
    return [event for event in await team.owner.query(wanted) if event.content == text]


@pytest.mark.parametrize("place", ["stream", "forum", "dm"])
async def test_schedules_outlast_a_kill_and_are_answered_once_where_they_belong(team, place):
    if place == "forum":
        team.channel = await team.owner.create_channel(type="forum")
        await team.owner.add_member(team.channel, team.agent)
    elif place == "dm":
        team.channel = await team.owner.open_dm(team.agent)
    top_level = kinds.FORUM_POST if place == "forum" else kinds.MESSAGE
    gateway = await team.start(process=True, BUZZ_ACP_KINDS=f"{kinds.MESSAGE},{kinds.FORUM_POST}")
    await team.answer(once := await team.ask(setting("[[say Once.]]", in_seconds=3600), kind=top_level))
    await team.answer(await team.ask(setting("[[say Again.]]", cron="0 9 * * *"), kind=top_level))
    await gateway.kill()
    with contextlib.closing(sqlite3.connect(gateway.folder / "data" / SQLITE_FILE)) as store, store:
        store.execute("UPDATE schedules SET due_at = due_at - 4 * 86400")

    gateway = await team.start(process=True)

    (one_off,), (repeat,) = [await posts_saying(team, team.channel, text) for text in ("Once.", "Again.")]
    assert (thread_of(one_off).root, thread_of(repeat), repeat.kind) == (once.id, None, top_level)
    assert ["days late" in prompt for prompt in gateway.prompts()[-2:]] == [True, True]
    assert [each["cron"] for each in await gateway.json("schedules", "list")] == ["0 9 * * *"]


async def test_the_commands_list_and_end_a_schedule_and_leaving_ends_the_rest(team):
    gateway = await team.start()
    first, second = [
        json.loads((await team.answer(await team.ask(setting("Sum up.", cron=cron)))).content)["id"]
        for cron in ("0 9 * * *", "0 17 * * *")
    ]
    assert "is cancelled" in (await team.notice(await team.ask(f"!unschedule {first}"))).content
    listed = (await team.notice(await team.ask("!schedules"))).content
    assert (first in listed, second in listed) == (False, True)

    await team.owner.remove_member(team.channel, team.agent)

    await until(lambda: not gateway.rows("SELECT 1 FROM schedules WHERE state = 'active'"), PATIENCE)


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"], indirect=True)
async def test_a_real_agent_sets_a_one_off_and_answers_it(team, model):
    await team.start(process=True)

    asking = await team.ask(setting("[[say Still green.]]", in_seconds=2))

    await team.post_under(asking, notice=False, saying="Still green.")
    assert await team.answers() == ["Still green.", ANSWER]
    assert requests_with(model, "It comes from your schedule")
