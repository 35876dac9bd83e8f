"""Which session a turn runs in, and how long that lives."""

import asyncio
import json
import threading

import pytest

from gateway.model.changes import ChangedElsewhere
from gateway.workers.slot import Slot
from tests.prompts.rig import PIXEL, imeta
from tests.support.people import AGENT, OWNER
from tests.support.turns import Hold, busy, flushed, sessions_prompted
from tests.support.waiting import until

THREADS = {"BUZZ_ACP_SESSION_POLICY": "thread"}


def titles(gateway):
    return [each["_meta"]["sessionTitle"] for each in gateway.received("session/new")]


async def test_a_channel_is_one_session_and_a_dm_has_the_bare_title(chat):
    dm = chat.relay.open_dm(OWNER, AGENT)
    gateway = await chat.start(BUZZ_ACP_SESSION_TITLE="Ada")
    await chat.answer(root := chat.say())
    await chat.answer(chat.say(reply_to=root))
    await chat.answer(chat.say(channel=dm))

    first, second, private = sessions_prompted(gateway)
    assert first == second != private
    assert titles(gateway) == ["Ada · #general", "Ada"]


async def test_a_thread_has_its_own_session_and_waits_for_the_worker_that_holds_it(chat, tmp_path):
    gateway = await chat.start(
        **THREADS, BUZZ_ACP_AGENTS=2, BUZZ_ACP_LAZY_POOL=True, BUZZ_ACP_SESSION_TITLE="Ada"
    )
    await chat.answer(root := chat.say())
    await until(lambda: gateway.runner.scheduler.is_idle)
    other = await busy(chat, gateway, f"{(hold := Hold(tmp_path))}")
    reply = chat.say(reply_to=root)
    await chat.answer(third := chat.say())

    hold.release()

    await chat.answer(reply)
    sessions = sessions_prompted(gateway)
    assert (sessions[3], len(set(sessions))) == (sessions[0], 3)
    assert titles(gateway) == [f"Ada · #general · {each.id[:8]}" for each in (root, other, third)]


async def test_a_thread_that_has_waited_long_enough_takes_its_session_to_a_free_worker(chat, monkeypatch):
    monkeypatch.setattr("gateway.turns.plan.PATIENCE_SECONDS", 0)
    gateway = await chat.start(**THREADS, BUZZ_ACP_AGENTS=2, BUZZ_ACP_LAZY_POOL=True, SCRIPTED_RESUME=1)
    await chat.answer(root := chat.say())
    await until(lambda: gateway.runner.scheduler.is_idle)
    await busy(chat, gateway, "[[hang]]")

    await chat.answer(chat.say(reply_to=root))

    first, _, moved = gateway.received("session/prompt")
    assert (moved["sessionId"], moved["pid"] != first["pid"]) == (first["sessionId"], True)
    assert gateway.received("session/close") == [{"sessionId": first["sessionId"], "pid": first["pid"]}]


async def test_a_model_that_is_not_offered_falls_back_with_a_warning_in_status(chat):
    gateway = await chat.start(BUZZ_ACP_MODEL="huge", BUZZ_ACP_EFFORT_LEVEL="high")
    await chat.answer(chat.say())

    chosen = [each["value"] for each in gateway.received("session/set_config_option")]
    assert chosen == ["high", "bypassPermissions"]
    assert "The model huge is not available" in gateway.runner.report()["warnings"][0]
    await until(lambda: "huge is not available" in str(gateway.rows("SELECT report FROM agents")))


async def test_each_new_session_gets_the_first_message_and_ends_after_its_turns(chat):
    gateway = await chat.start(
        BUZZ_ACP_MAX_TURNS_PER_SESSION=2, BUZZ_ACP_INITIAL_MESSAGE="[[say Ready.]]", SCRIPTED_RESUME=1
    )
    for _ in range(3):
        await chat.answer(chat.say())

    sessions = sessions_prompted(gateway)
    assert [each == sessions[0] for each in sessions] == [True, True, True, False, False]
    assert [text == "[[say Ready.]]" for text in gateway.prompts()] == [True, False, False, True, False]
    assert len(chat.answers()) == 3


async def test_a_first_message_that_failed_is_sent_again(chat, tmp_path):
    gateway = await chat.start(BUZZ_ACP_INITIAL_MESSAGE=f"[[error server until {tmp_path}/up]]")
    question = chat.say()
    await until(lambda: len(gateway.prompts()) >= 2)
    (tmp_path / "up").touch()

    await chat.answer(question)
    assert [question.id in text for text in gateway.prompts()][:2] == [False, False]


@pytest.mark.parametrize("way", ["1", "load"])
async def test_a_session_is_resumed_after_a_restart_without_its_history_being_posted(chat, way):
    for text in ("One.", "Two."):
        gateway = await chat.start(SCRIPTED_RESUME=way)
        await chat.answer(chat.say(f"[[say {text}]]"))
        await gateway.stop()

    assert len(set(sessions_prompted(gateway))) == 1
    assert [answer.content for answer in chat.answers()] == ["One.", "Two."]


async def test_a_rotation_sticks_across_a_restart_and_so_do_new_instructions(chat):
    gateway = await chat.start(SCRIPTED_RESUME=1)
    await chat.answer(chat.say())
    await chat.notice(chat.say("!rotate"))
    for prompt in (None, "Be brief."):
        await gateway.stop()
        gateway = await chat.start(SCRIPTED_RESUME=1, BUZZ_ACP_SYSTEM_PROMPT=prompt)
        await chat.answer(chat.say())

    assert len(set(sessions_prompted(gateway))) == 3


async def test_a_rotation_sticks_when_it_is_committed_with_the_end_of_a_turn(chat, tmp_path, monkeypatch):
    hold, gateway = Hold(tmp_path), await chat.start(SCRIPTED_RESUME=1)
    await busy(chat, gateway, f"{hold}")
    store, stall, writers = gateway.runner.store, threading.Event(), []
    run = store.run

    def stalling(work, *arguments, **options):
        if work.__module__ == "gateway.commands.table" and not writers:
            writers.append(run(lambda tx: stall.wait(10)))
            hold.release()
        queued = run(work, *arguments, **options)
        if work.__module__ == "gateway.turns.settle":
            stall.set()
        return queued

    monkeypatch.setattr(store, "run", stalling)
    await chat.notice(chat.say("!rotate"))
    await chat.answer(chat.say())

    assert len(set(sessions_prompted(gateway))) == 2


async def test_an_idle_session_is_closed_and_resumed_on_demand(chat):
    gateway = await chat.start(SCRIPTED_RESUME=1, BUZZ_GATEWAY_SESSION_IDLE=0.02)
    await chat.answer(chat.say())
    await until(lambda: gateway.received("session/close"))

    await chat.answer(chat.say())

    assert (len(gateway.received("session/resume")), len(set(sessions_prompted(gateway)))) == (1, 1)


def count_live_sessions(gateway, monkeypatch):
    """Returns a function that gives the most sessions that the workers held at once, by their own log."""
    ended, stop = {}, Slot.stop

    def log():
        lines = (gateway.folder / "agent.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    async def noting_stop(slot):
        pid = slot.worker and slot.worker.pid
        await stop(slot)
        if pid:
            ended[pid] = (gateway.folder / "agent.jsonl").read_bytes().count(b"\n")

    def most():
        live, peak = {}, 0
        for index, entry in enumerate(log()):
            change = {"session/new": 1, "session/close": -1}.get(entry["message"].get("method"), 0)
            live[entry["pid"]] = live.get(entry["pid"], 0) + change
            peak = max(peak, sum(count for pid, count in live.items() if ended.get(pid, index + 1) > index))
        return peak

    monkeypatch.setattr(Slot, "stop", noting_stop)
    return most


@pytest.mark.parametrize(("threads", "workers", "can_close"), [(200, 3, 1), (20, 3, 0)])
async def test_many_threads_never_hold_more_than_eight_sessions(
    chat, monkeypatch, threads, workers, can_close
):
    gateway = await chat.start(
        **THREADS, BUZZ_ACP_AGENTS=workers, SCRIPTED_CLOSE=can_close, BUZZ_ACP_NO_BASE_PROMPT=True
    )
    most = count_live_sessions(gateway, monkeypatch)
    for _ in range(threads):
        chat.say()

    finished = "SELECT seq FROM inbox WHERE state = 'done'"
    await until(lambda: len(gateway.rows(finished)) == threads, timeout=60, interval=0.1)

    assert (most(), len(gateway.prompts())) == (8, threads)


async def test_a_turn_waits_for_room_while_a_busy_worker_that_cannot_close_holds_it_all(
    chat, tmp_path, monkeypatch
):
    gateway = await chat.start(
        **THREADS, BUZZ_ACP_AGENTS=2, BUZZ_ACP_LAZY_POOL=True, BUZZ_GATEWAY_MAX_SESSIONS=2, SCRIPTED_CLOSE=0
    )
    most = count_live_sessions(gateway, monkeypatch)
    await chat.answer(chat.say())
    await until(lambda: gateway.runner.scheduler.is_idle)
    await busy(chat, gateway, f"{(hold := Hold(tmp_path))}")
    third = chat.say()
    await until(lambda: gateway.runner.pool.session_limit._waiting or chat.answers(third))

    hold.release()

    await chat.answer(third)
    assert most() == 2


async def beat(gateway):
    """The shortest interval is too long to wait for."""
    turns, count = gateway.runner.scheduler, len(gateway.prompts())

    async def has_beaten():
        if turns.is_idle and len(gateway.prompts()) == count:
            turns._next_heartbeat = 0
            gateway.runner.store.announce(ChangedElsewhere())
            await asyncio.sleep(0.02)
        return turns.is_idle and len(gateway.prompts()) > count

    await until(has_beaten)


async def test_closing_a_session_on_a_busy_worker_ends_no_turn_and_delays_none(chat, tmp_path):
    gateway = await chat.start(
        **THREADS,
        BUZZ_ACP_AGENTS=2,
        BUZZ_ACP_LAZY_POOL=True,
        BUZZ_GATEWAY_MAX_SESSIONS=2,
        SCRIPTED_CLOSE="idle",
    )
    await chat.answer(chat.say())
    await until(lambda: gateway.runner.scheduler.is_idle)
    bystander = await busy(chat, gateway, f"{(hold := Hold(tmp_path))}")

    await chat.answer(chat.say())
    hold.release()

    await chat.answer(bystander)
    (closed,), (_, running, _) = gateway.received("session/close"), gateway.received("session/prompt")
    assert closed["pid"] == running["pid"]


async def test_a_heartbeat_has_its_own_session_and_posts_nothing(chat):
    gateway = await chat.start(BUZZ_ACP_HEARTBEAT_INTERVAL=600, BUZZ_ACP_HEARTBEAT_PROMPT="[[say Quiet.]]")
    answer = await chat.answer(chat.say())

    await beat(gateway)

    await flushed(gateway)
    assert "[[say Quiet.]]" in gateway.prompts()[1]
    assert (len(set(sessions_prompted(gateway))), chat.answers()) == (2, [answer])


async def test_heartbeats_go_on_after_a_usage_limit(chat, tmp_path):
    prompt = f"[[error quota 0.1 until {tmp_path}/paid]]"
    gateway = await chat.start(BUZZ_ACP_HEARTBEAT_INTERVAL=600, BUZZ_ACP_HEARTBEAT_PROMPT=prompt)
    await beat(gateway)
    assert gateway.rows("SELECT * FROM usage_limits")
    (tmp_path / "paid").touch()

    await beat(gateway)

    assert gateway.rows("SELECT * FROM usage_limits") == []


@pytest.mark.parametrize("kind", ["image", "size"])
async def test_a_refused_image_costs_the_session_and_is_never_sent_inline_again(chat, tmp_path, kind):
    gateway = await chat.start(SCRIPTED_IMAGES=1, BUZZ_GATEWAY_RETRY_LIMIT=1)
    picture = [imeta(chat.relay.add_blob(PIXEL))]
    question = chat.say(f"[[error {kind} until {tmp_path}/ok]]", tags=picture)
    await gateway.reaches(question, "dead")
    (tmp_path / "ok").touch()
    chat.say("!retry")
    await chat.answer(question)
    await chat.answer(chat.say(tags=picture))

    prompts = gateway.received("session/prompt")
    has_image = ["'image'" in str([block["type"] for block in each["prompt"]]) for each in prompts]
    assert has_image == [True, *[False] * (len(prompts) - 2), True]
    assert len({each["sessionId"] for each in prompts}) == len(prompts) - 1
    assert "saved for a day" in gateway.prompts()[1]
