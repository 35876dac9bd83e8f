"""Daily budgets, and sharing an agent among guests."""

import time
from dataclasses import replace

import pytest

from gateway.model.budget import DAY_SECONDS
from gateway.store import spending
from tests.support.people import STRANGER, keys_for
from tests.support.turns import Hold, busy, flushed, named
from tests.support.waiting import until

ANYONE = {"BUZZ_ACP_RESPOND_TO": "anyone"}


@pytest.fixture(autouse=True)
def far_from_midnight():
    if -time.time() % DAY_SECONDS < 60:
        pytest.skip("the budget would start again during the test")


@pytest.mark.parametrize(("budget", "limit"), [("TURNS", 2), ("TOKENS", 150), ("USD", 0.5)])
async def test_at_the_limit_work_waits_with_one_notice(chat, budget, limit):
    gateway = await chat.start(BUZZ_GATEWAY_TIMEZONE="UTC", **{f"BUZZ_GATEWAY_DAILY_{budget}": limit})
    for _ in range(2):
        await chat.answer(chat.say("[[usage 100 0.25]]"))

    assert "00:00 UTC" in (await chat.notice(waiting := chat.say())).content

    assert (gateway.record(waiting)["state"], len(gateway.prompts())) == ("queued", 2)
    assert gateway.rows("SELECT turns, tokens, usd FROM usage") == [{"turns": 2, "tokens": 200, "usd": 0.5}]
    assert (await gateway.metric("tokens_total"), len(chat.notices())) == (200, 1)


async def test_a_spent_budget_survives_a_restart_and_the_next_day_answers(chat):
    gateway = await chat.start(BUZZ_GATEWAY_DAILY_TURNS=1)
    await chat.answer(chat.say())
    await chat.notice(first := chat.say())
    await gateway.stop()

    gateway = await chat.start(BUZZ_GATEWAY_DAILY_TURNS=1)
    await gateway.reaches(second := chat.say(), "queued")
    await gateway.stop()
    assert (len(gateway.prompts()), len(chat.notices())) == (1, 1)
    gateway.write("UPDATE usage SET day = day - 1")

    await chat.start(BUZZ_GATEWAY_DAILY_TURNS=1)
    assert named(await chat.answer(second)) == [first.id, second.id]
    assert "daily budget" in (await chat.notice(chat.say())).content


async def test_a_total_that_is_committed_before_midnight_does_not_count_for_the_next_day(chat, monkeypatch):
    add = spending.add

    def add_yesterday(tx, *arguments):
        return add(replace(tx, now=tx.now - DAY_SECONDS), *arguments)

    monkeypatch.setattr(spending, "add", add_yesterday)
    await chat.start(BUZZ_GATEWAY_DAILY_TURNS=1)
    await chat.answer(chat.say())

    await chat.answer(chat.say())

    assert chat.notices() == []


async def test_several_workers_do_not_overshoot_the_turns_and_failures_are_free(chat):
    gateway = await chat.start(
        BUZZ_GATEWAY_DAILY_TURNS=2, BUZZ_ACP_AGENTS=3, BUZZ_ACP_SESSION_POLICY="thread"
    )
    await gateway.reaches(chat.say("[[error model]]"), "dead")
    for _ in range(5):
        chat.say()

    await chat.notice(count=2)

    await flushed(gateway)
    assert len(chat.answers()) == 2


async def test_a_guest_gets_half_of_the_budget_and_others_get_the_rest(chat):
    gateway = await chat.start(**ANYONE, BUZZ_GATEWAY_DAILY_TURNS=4)
    for _ in range(2):
        await chat.answer(chat.say(author=STRANGER))

    assert "your share" in (await chat.notice(chat.say(author=STRANGER))).content
    over, owners = chat.say(author=STRANGER), chat.say()

    assert named(await chat.answer(owners)) == [owners.id]
    assert (gateway.record(over)["state"], len(chat.notices())) == ("queued", 1)


async def test_a_guest_over_their_share_cannot_get_in_by_steering(chat, tmp_path):
    gateway = await chat.start(**ANYONE, BUZZ_GATEWAY_DAILY_TOKENS=100, SCRIPTED_STEERING=1)
    await chat.answer(chat.say("[[usage 50 0]]", STRANGER))
    first = await busy(chat, gateway, f"{(hold := Hold(tmp_path))}")

    over, follow_up = chat.say(author=STRANGER), chat.say()
    await until(lambda: follow_up.id in str(gateway.received("_session/steering")))
    hold.release()

    assert named(await chat.answer(follow_up)) == [first.id, follow_up.id]
    assert "your share" in (await chat.notice(over)).content


async def test_guests_take_turns(chat, tmp_path):
    other = keys_for("another guest")
    chat.relay.add_member(chat.channel, other)
    gateway = await chat.start(**ANYONE, BUZZ_ACP_SESSION_POLICY="thread")
    await busy(chat, gateway, f"{(hold := Hold(tmp_path))}")
    flood = [chat.say(author=STRANGER) for _ in range(3)]
    await gateway.reaches(patient := chat.say(author=other), "queued")

    hold.release()

    await chat.answer(flood[-1])
    assert [named(answer)[0] for answer in chat.answers()][1:3] == [flood[0].id, patient.id]


async def test_usage_shows_a_spent_budget_and_resume_lifts_it_for_the_owner(chat):
    await chat.start(BUZZ_GATEWAY_MONTHLY_USD=1)
    await chat.answer(chat.say("[[usage 100 1.25]]"))
    await chat.notice(waiting := chat.say())

    assert "$1.25 of $1.00" in (await chat.notice(chat.say("!usage"))).content
    assert "lifted" in (await chat.notice(chat.say("!resume"))).content
    await chat.answer(waiting)
