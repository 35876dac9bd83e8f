"""Each way in which a turn can end, through the whole gateway."""

import asyncio
import json
import time
from pathlib import Path

import pytest

from gateway.model.reasons import Dead, Done
from gateway.nostr.markers import is_notice
from gateway.outbox import notices
from tests.support import replay_agent
from tests.support.people import OWNER
from tests.support.person import Person
from tests.support.turns import Hold, busy, flushed, named, sessions_prompted
from tests.support.waiting import until


def fate(row):
    return row["state"], row["reason"], row["attempts"]


def texts(events):
    return [event.content for event in events]


async def test_each_kind_of_completed_turn_is_done(chat):
    gateway = await chat.start()
    for text, reason, answers, told in [
        ("[[say Yes.]]", "answered", ["Yes."], []),
        ("[[say NO_REPLY]]", "no_reply", [], []),
        ("[[empty]]", "empty", [], [Done.EMPTY.notice]),
        ("[[say No]] [[stop refusal]]", "refusal", ["No"], [Done.REFUSAL.notice]),
        ("[[say Half]] [[stop max_tokens]]", "token_limit", ["Half"], [Done.TOKEN_LIMIT.notice]),
    ]:
        question = chat.say(text)
        assert fate(await gateway.reaches(question, "done")) == ("done", reason, 0)
        await flushed(gateway)
        assert (texts(chat.answers(question)), texts(chat.notices(question))) == (answers, told)

    long = chat.say("[[long 70000]]")
    await gateway.reaches(long, "done")
    await flushed(gateway)
    first, second = texts(chat.answers(long))
    assert int(first.split()[-1][1:]) + 1 == int(second.split()[0][1:])


@pytest.mark.parametrize(("kind", "words"), [("auth", "log in again"), ("model", "`small`")])
async def test_a_broken_login_or_model_is_announced_once_for_each_outage(chat, kind, words):
    gateway = await chat.start()
    for _ in range(3):
        assert fate(await gateway.reaches(chat.say(f"[[error {kind}]]"), "dead")) == ("dead", kind, 1)
    await chat.answer(chat.say())
    (notice,) = texts(chat.notices())
    assert words in notice
    assert "Internal error" not in notice

    await chat.notice(chat.say(f"[[error {kind}]]"))


async def test_a_retry_after_logging_in_gets_a_worker_that_started_after_the_login(chat, tmp_path):
    gateway = await chat.start(BUZZ_ACP_AGENTS=2)
    question = chat.say(f"[[error auth until {tmp_path}/login]]")
    await chat.notice(question)
    await until(lambda: gateway.runner.scheduler.is_idle and gateway.runner.pool.worker_count == 2)
    started_before = {each["pid"] for each in gateway.received("initialize")}

    (tmp_path / "login").touch()
    chat.say("!retry")

    await chat.answer(question)
    assert gateway.received("session/prompt")[-1]["pid"] not in started_before


async def test_an_error_is_retried_with_two_notices_that_do_not_quote_it(chat):
    gateway = await chat.start(BUZZ_GATEWAY_RETRY_LIMIT=4, BUZZ_GATEWAY_RETRY_DELAY=0.002)
    question = chat.say("[[error server]]")

    row = await gateway.reaches(question, "dead")

    await flushed(gateway)
    assert (fate(row), len(gateway.prompts())) == (("dead", "exhausted", 5), 5)
    assert "API Error: 500" in row["error"]
    assert texts(chat.notices()) == [notices.RETRYING, Dead.EXHAUSTED.notice]


async def test_a_message_waits_out_its_delay_without_holding_up_others(chat):
    gateway = await chat.start(BUZZ_GATEWAY_RETRY_DELAY=100)
    failed = chat.say("[[error server]]")
    await until(lambda: (row := gateway.record(failed)) and row["attempts"])

    later = chat.say()

    assert named(await chat.answer(later)) == [later.id]
    row = gateway.record(failed)
    failed_at = float(row["story"].splitlines()[-1].split()[0])
    assert 79.99 <= row["state_at"] - failed_at <= 120.01


async def test_a_message_that_crashes_the_worker_dies_alone(chat, tmp_path):
    gate = Hold(tmp_path)
    gateway = await chat.start(SCRIPTED_START_GATE=gate.path, BUZZ_GATEWAY_RETRY_LIMIT=3)
    before, poison, after = chat.say(), chat.say("[[crash]]"), chat.say()
    await gateway.reaches(after, "queued")
    gate.release()

    assert fate(await gateway.reaches(poison, "dead")) == ("dead", "exhausted", 4)
    assert [named(await chat.answer(each)) for each in (before, after)] == [[before.id], [after.id]]


async def test_a_worker_that_exits_as_it_starts_blames_no_message(chat):
    gateway = await chat.start(
        ready=False, BUZZ_ACP_AGENT_COMMAND="false", BUZZ_ACP_LAZY_POOL=True, BUZZ_GATEWAY_RETRY_LIMIT=2
    )

    assert (await gateway.reaches(chat.say(), "dead"))["worker_exits"] == 0


async def test_a_full_context_gets_one_more_try_in_a_new_session_at_no_cost(chat):
    gateway = await chat.start(BUZZ_GATEWAY_RETRY_LIMIT=0, SCRIPTED_RESUME=1)
    await chat.answer(chat.say())

    assert fate(await gateway.reaches(chat.say("[[error context]]"), "dead")) == ("dead", "exhausted", 1)
    warm, full, fresh = sessions_prompted(gateway)
    assert warm == full != fresh
    assert ["Rerun:" in prompt for prompt in gateway.prompts()] == [False, False, True]


async def test_a_usage_limit_holds_across_a_restart_at_no_cost_with_one_notice(chat, tmp_path):
    gateway = await chat.start()
    first = chat.say(f"[[error quota 3600 until {tmp_path}/paid]]")
    assert "usage limit" in (await chat.notice(first)).content
    await gateway.stop()
    (tmp_path / "paid").touch()

    # Both messages are far older than this by the time that they run.
    gateway = await chat.start(BUZZ_GATEWAY_MAX_AGE=1000)
    second = chat.say()
    await gateway.reaches(second, "queued")
    await gateway.stop()
    assert len(gateway.prompts()) == 1
    gateway.write("UPDATE inbox SET aged_from = aged_from - 3600")
    gateway.write("UPDATE agents SET wait_since = wait_since - 3600")
    gateway.write("UPDATE usage_limits SET until = ?", time.time())

    gateway = await chat.start(BUZZ_GATEWAY_MAX_AGE=1000)
    assert named(await chat.answer(second)) == [first.id, second.id]
    assert (gateway.record(first)["attempts"], len(chat.notices())) == (0, 1)
    assert gateway.rows("SELECT * FROM usage_limits") == []


async def test_probes_that_find_the_limit_standing_are_not_announced(chat, tmp_path):
    gateway = await chat.start(BUZZ_GATEWAY_RETRY_LIMIT=0)
    question = chat.say(f"[[error quota 0.1 until {tmp_path}/paid]]")
    await until(lambda: len(gateway.prompts()) >= 3)
    (tmp_path / "paid").touch()

    await chat.answer(question)
    assert len(chat.notices()) <= 1


async def test_what_waited_too_long_expires_with_one_notice(chat):
    gateway = await chat.start()
    await busy(chat, gateway, "[[hang]]")
    waiting = [chat.say(), chat.say()]
    await gateway.reaches(waiting[-1], "queued")
    await gateway.stop()
    gateway.write("UPDATE inbox SET aged_from = aged_from - 86400")

    gateway = await chat.start()

    assert [(await gateway.reaches(each, "dead"))["reason"] for each in waiting] == ["expired"] * 2
    await flushed(gateway)
    assert (texts(chat.notices()), len(gateway.prompts())) == ([Dead.EXPIRED.notice], 1)


async def test_silence_is_retried_and_the_turn_cap_holds_against_a_deaf_worker(chat, monkeypatch):
    monkeypatch.setattr("gateway.acp.prompt.CANCEL_DRAIN", 0.05)
    gateway = await chat.start(BUZZ_GATEWAY_RETRY_LIMIT=1)
    gateway.adjust(idle_timeout=0.05)
    row = await gateway.reaches(chat.say("[[hang]]"), "dead")
    assert (fate(row), "silent" in row["error"]) == (("dead", "exhausted", 2), True)

    gateway.adjust(idle_timeout=60, max_turn_duration=0.1)
    question = chat.say("[[deaf]]")
    assert fate(await gateway.reaches(question, "dead")) == ("dead", "timeout", 1)
    assert "time limit" in (await chat.notice(question)).content

    gateway.adjust(max_turn_duration=60)
    await chat.answer(chat.say())


async def test_cancel_ends_the_turn_and_spares_what_was_waiting(chat):
    gateway = await chat.start()
    question = await busy(chat, gateway, "[[hang]]")
    waiting = chat.say()

    assert "Cancelled" in (await chat.notice(chat.say("!cancel"))).content
    assert named(await chat.answer(waiting)) == [waiting.id]
    assert fate(gateway.record(question)) == ("cancelled", "owner", 0)


async def test_a_deletion_cancels_one_message_and_the_rest_run_again(chat, tmp_path):
    gate = Hold(tmp_path)
    gateway = await chat.start(SCRIPTED_START_GATE=gate.path)
    deleted, kept = chat.say("[[hang]]"), chat.say()
    await gateway.reaches(kept, "queued")
    gate.release()
    await gateway.prompted(kept)

    await Person(OWNER, chat.relay.url).delete(deleted)

    assert named(await chat.answer(kept)) == [kept.id]
    assert fate(gateway.record(deleted)) == ("cancelled", "deleted", 0)
    assert (gateway.record(kept)["attempts"], chat.notices()) == (0, [])


async def test_a_stop_queues_the_turn_again_at_no_cost(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start()
    question = await busy(chat, gateway, f"{hold}")
    await gateway.stop()
    assert (fate(gateway.record(question)), chat.notices()) == (("queued", None, 0), [])
    hold.release()

    gateway = await chat.start()
    await chat.answer(question)
    assert "cut short by a restart" in gateway.prompts()[1]


async def test_a_turn_that_ends_within_the_grace_is_answered_and_no_other_starts(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start(BUZZ_GATEWAY_STOP_GRACE=30)
    question = await busy(chat, gateway, f"{hold}")
    waiting = chat.say()
    await gateway.reaches(waiting, "queued")
    runner, stopping = gateway.runner, asyncio.create_task(gateway.stop())
    await runner.stopping.wait()

    hold.release()
    await stopping

    assert [named(answer) for answer in chat.answers()] == [[question.id]]
    assert (gateway.record(waiting)["state"], len(gateway.prompts())) == ("queued", 1)


async def test_a_refused_answer_is_dead_and_a_replay_resends_it_without_a_turn(chat):
    gateway = await chat.start()
    fault = chat.relay.faults.refuse_events(
        "blocked: no", lambda event: event.kind == 9 and not is_notice(event)
    )
    question = chat.say("[[say Yes.]]")
    assert (await gateway.reaches(question, "dead"))["reason"] == "undeliverable"
    fault.release()

    chat.say("!retry")

    assert ((await chat.answer(question)).content, len(gateway.prompts())) == ("Yes.", 1)


ANSWER = "The answer is 42."


@pytest.mark.parametrize(
    ("recording", "state", "reason", "words"),
    [
        *[
            (f"{agent}/turn", "done", "answered", ANSWER)
            for agent in ("claude", "codex", "gemini", "opencode", "hermes")
        ],
        ("claude/error-auth", "dead", "auth", "claude /login"),
        ("claude/error-overloaded", "dead", "exhausted", "stopped trying"),
        ("codex/no_credentials", "dead", "auth", "codex login"),
        ("codex/error-server", "dead", "exhausted", "stopped trying"),
        ("gemini/error-quota", "queued", None, "usage limit"),
        ("opencode/error-model", "dead", "model", "does not know"),
        ("hermes/error-auth", "dead", "exhausted", "stopped trying"),
    ],
)
async def test_a_recorded_agent_meets_its_fate(chat, recording, state, reason, words):
    gateway = await chat.start(
        BUZZ_ACP_AGENT_COMMAND=replay_agent.__file__,
        BUZZ_ACP_AGENT_ARGS=replay_agent.RECORDINGS / f"{recording}.jsonl",
        BUZZ_GATEWAY_RETRY_LIMIT=0,
    )
    question = chat.say()

    said = await (chat.answer if state == "done" else chat.notice)(question)

    assert words in said.content
    assert fate(gateway.record(question))[:2] == (state, reason)
    assert chat.answers() + chat.notices() == [said]


async def test_a_dead_login_shows_until_a_turn_succeeds_also_after_a_restart(chat):
    gateway = await chat.start()
    await gateway.reaches(chat.say("[[error auth]]"), "dead")
    await gateway.stop()
    gateway = await chat.start()

    assert "(auth, " in (await until(lambda: gateway.runner.report()["warnings"]))[0]
    assert await gateway.metric("agent_failing", reason="auth") == 1
    await chat.answer(chat.say())
    await until(lambda: not gateway.runner.report()["warnings"])
    assert await gateway.metric("agent_failing", reason="auth") == 0


async def test_a_model_that_is_not_offered_is_named_once(chat):
    await chat.start(BUZZ_ACP_MODEL="big-9")

    for _ in range(2):
        await chat.answer(chat.say())

    assert ["`big-9`" in notice.content for notice in chat.notices()] == [True]


async def test_a_fallback_has_its_own_worker_and_secrets_and_gets_the_history(chat, tmp_path):
    (spare := tmp_path / "spare.env").write_text("SCRIPTED_FAIL=0\nANTHROPIC_API_KEY=second-key\n")
    gateway = await chat.start(
        BUZZ_GATEWAY_FALLBACKS=spare, SCRIPTED_FAIL="auth", ANTHROPIC_API_KEY="first-key"
    )
    earlier = chat.say("the word is plum", to=None)

    answer = await chat.answer(chat.say("[[dump]]", reply_to=earlier))

    assert json.loads(Path(answer.content).read_text())["env"]["ANTHROPIC_API_KEY"] == "second-key"
    assert "the word is plum" in gateway.prompts()[-1]


async def test_the_owners_slash_command_is_the_whole_prompt(chat, tmp_path):
    gateway = await chat.start(SCRIPTED_SYSTEM_PROMPT=0)
    await chat.notice(chat.say("!pause"))
    messages = [chat.say(text) for text in ("before", "/compact keep the plan", "after")]
    await gateway.reaches(messages[-1], "queued")

    chat.say("!resume")

    for each in messages:
        await chat.answer(each)
    assert gateway.received("session/prompt")[1]["prompt"] == [
        {"type": "text", "text": "/compact keep the plan"}
    ]
