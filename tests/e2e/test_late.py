"""What an agent says after its turn has ended."""

import pytest

from gateway.turns import late
from tests.support.people import OWNER, STRANGER
from tests.support.waiting import until


async def start_build(chat, done, then="[[say It passed.]]", **options):
    asking = chat.say(f"[[say Building.]] [[background {done}]] {then}", **options)
    assert (await chat.answer(asking)).content == "Building."
    return asking


async def result_of(chat, asking):
    await until(lambda: len(chat.answers(asking)) > 1)
    return chat.answers(asking)[1]


async def test_a_result_goes_to_the_thread_that_asked_and_is_recorded(chat, tmp_path):
    gateway = await chat.start()
    asking = await start_build(chat, done := tmp_path / "done")
    other = chat.say("something else")
    await chat.answer(other)

    done.touch()

    result = await result_of(chat, asking)
    assert (result.content, result.values("p")) == ("It passed.", [OWNER.pubkey])
    await chat.settle()
    assert (len(chat.answers(asking)), len(chat.answers(other))) == (2, 1)
    turn = (await gateway.json("history"))[0]
    assert (turn["cause"], turn["event_ids"], turn["outcome"]) == ("late", [asking.id], "answered")
    assert gateway.rows("SELECT * FROM background") == []


async def test_a_late_turn_has_the_least_trust_that_its_session_has_run(chat, tmp_path):
    gateway = await chat.start(BUZZ_ACP_RESPOND_TO="allowlist", BUZZ_ACP_RESPOND_TO_ALLOWLIST=STRANGER.pubkey)
    asking = await start_build(chat, done := tmp_path / "done")
    await chat.answer(chat.say("hello", STRANGER))

    done.touch()

    await result_of(chat, asking)
    assert (await gateway.json("history"))[0]["trust"] == "listed"


@pytest.mark.parametrize(("mode", "result"), [("bypass-permissions", "allowed"), ("dont-ask", "denied")])
async def test_a_request_between_turns_is_decided_as_in_a_turn(chat, tmp_path, mode, result):
    await chat.start(BUZZ_ACP_PERMISSION_MODE=mode)
    asking = await start_build(chat, done := tmp_path / "done", "[[ask make]]")

    done.touch()

    assert (await result_of(chat, asking)).content == result


async def test_a_result_is_posted_during_a_pause_and_its_session_is_then_closed(chat, tmp_path):
    gateway = await chat.start()
    asking = await start_build(chat, done := tmp_path / "done")
    await chat.notice(chat.say("!pause"))

    done.touch()

    await result_of(chat, asking)
    await until(lambda: gateway.received("session/close"))


async def test_a_session_with_work_outlives_the_idle_limit_until_the_turn_cap(chat, tmp_path):
    gateway = await chat.start()
    gateway.adjust(session_idle=0.05, max_turn_duration=1.5, idle_timeout=1.4)
    asking = await start_build(chat, tmp_path / "never")

    notice = await chat.notice(asking)

    assert "longer than a turn may" in notice.content
    assert "the build" in notice.content


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_the_thread_is_told_of_work_that_ends_with_the_gateway(chat, tmp_path, end):
    gateway = await chat.start(process=end == "kill")
    asking = await start_build(chat, tmp_path / "never")

    await getattr(gateway, end)()
    await chat.start()

    assert "the gateway stopped" in (await chat.notice(asking)).content
    await chat.settle()
    assert len(chat.notices(asking)) == 1


async def test_too_many_late_turns_in_a_row_close_the_session(chat, tmp_path, monkeypatch):
    monkeypatch.setattr(late, "MAX_IN_A_ROW", 0)
    gateway = await chat.start()
    asking = await start_build(chat, done := tmp_path / "done")

    done.touch()

    await until(lambda: any("in a row" in each.content for each in chat.notices(asking)))
    await until(lambda: gateway.received("session/close"))
    assert await gateway.metric("late_turn_limits_total") == 1
