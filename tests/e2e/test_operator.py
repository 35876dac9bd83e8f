"""`pause`, `resume` and `cancel` from outside the service."""

import pytest

from gateway.admin import controls
from gateway.admin.errors import NotFound
from tests.support.turns import Hold, busy
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr("gateway.service.fleet._TICK_SECONDS", 0.05)


async def operate(gateway, action, **options):
    return (await gateway.fleet.database.read(action, None, **options))[0]


async def test_a_pause_holds_messages_until_a_resume(chat):
    gateway = await chat.start()
    await operate(gateway, controls.pause)
    question = chat.say()
    assert "paused" in (await chat.notice(question)).content
    assert gateway.prompts() == []

    await operate(gateway, controls.resume)

    await chat.answer(question)


async def test_a_resume_tries_a_usage_limit_again(chat):
    gateway = await chat.start()
    await chat.notice(question := chat.say("[[error quota]]"))
    assert len(gateway.prompts()) == 1

    await operate(gateway, controls.resume)

    await until(lambda: sum(question.id in prompt for prompt in gateway.prompts()) == 2)


async def test_a_cancel_stops_the_running_turn_and_spares_what_waits_behind_it(chat, tmp_path):
    gateway = await chat.start(BUZZ_ACP_MULTIPLE_EVENT_HANDLING="queue")
    running = await busy(chat, gateway, f"{Hold(tmp_path)}")
    await gateway.reaches(waiting := chat.say(), "queued")
    with pytest.raises(NotFound):
        await operate(gateway, controls.cancel, turn="f00d" * 4)

    result = await operate(gateway, controls.cancel)

    await chat.answer(waiting)
    assert (result["turns"], result["messages"]) == ([gateway.record(running)["turn"]], 1)
    assert (gateway.record(running)["state"], chat.answers(running)) == ("cancelled", [])
    assert gateway.rows("SELECT outcome FROM turns ORDER BY started_at")[0] == {"outcome": "cancelled"}
    assert len(gateway.received("session/cancel")) == 1
