"""The real process: its signals and its exit codes."""

import contextlib
import signal
import socket
import sqlite3
import sys

from gateway.store.engine import SQLITE_FILE
from tests.support.gateway import GatewayProcess
from tests.support.waiting import until


async def test_sigterm_lets_a_running_turn_finish_and_post(chat, tmp_path):
    gateway = await chat.start(process=True, BUZZ_GATEWAY_STOP_GRACE=60)
    question = chat.say(f"[[wait {tmp_path}/go]]")
    await gateway.prompted(question)

    gateway.process.terminate()
    await until(lambda: gateway.logs("stopping"))
    assert [(await gateway.get(path))[0] for path in ("/healthz", "/readyz")] == [200, 503]
    (tmp_path / "go").touch()

    assert await gateway.exit_code() == 0
    assert len(chat.answers(question)) == 1


async def test_while_starting_sighup_does_no_harm_and_sigterm_is_a_clean_stop(chat, tmp_path):
    # A listener that never answers holds the start where it opens the store.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://gateway@127.0.0.1:{silent.getsockname()[1]}/store"
        gateway = await chat.start(process=True, ready=False, BUZZ_GATEWAY_DATABASE_URL=url)
        await until(lambda: gateway.logs("starting"), 30)
        gateway.process.send_signal(signal.SIGHUP)
        await gateway.stop()


async def test_with_the_store_down_it_is_not_ready_and_a_second_signal_ends_it_with_nothing_lost(chat):
    gateway = await chat.start(process=True, BUZZ_GATEWAY_STOP_GRACE=600)
    with contextlib.closing(sqlite3.connect(gateway.folder / "data" / SQLITE_FILE)) as other:
        other.execute("BEGIN IMMEDIATE")
        question = chat.say()
        await until(lambda: gateway.logs("store_unavailable"), 30)
        assert await gateway.get("/readyz") == (503, "not ready\nstore: database is locked\n")
        assert await gateway.metric("store_up") == 0

        gateway.process.terminate()
        await until(lambda: gateway.logs("stopping"))
        await gateway.stop()

    await chat.start()
    await chat.answer(question)


async def test_one_signal_ends_it_by_the_deadline_though_the_store_stays_down(chat, monkeypatch):
    impatient = "import runpy, sys, gateway.service.process as app; app._STOP_SECONDS = 0.2; del sys.argv[0]"
    prefix = (sys.executable, "-c", f"{impatient}; runpy.run_module('gateway', run_name='__main__')")
    monkeypatch.setattr(GatewayProcess, "prefix", prefix)
    gateway = await chat.start(process=True, BUZZ_GATEWAY_STOP_GRACE=0)
    with contextlib.closing(sqlite3.connect(gateway.folder / "data" / SQLITE_FILE)) as other:
        other.execute("BEGIN IMMEDIATE")
        await gateway.stop()


async def test_sighup_applies_a_changed_file_and_shutdown_then_exits_0(chat, tmp_path):
    file = tmp_path / "agent.env"
    file.write_text("BUZZ_ACP_AGENTS=1\n")
    gateway = await chat.start("--env-file", file, process=True)

    file.write_text("BUZZ_ACP_AGENTS=2\n")
    gateway.process.send_signal(signal.SIGHUP)
    await until(lambda: [entry for entry in gateway.logs("worker_started") if entry["worker"] == 1], 30)

    await chat.notice(chat.say("!shutdown"))
    assert await gateway.exit_code() == 0
    await chat.start()
    await chat.answer(chat.say())


async def test_inactivity_ends_a_single_agents_process(chat):
    gateway = await chat.start(ready=False, BUZZ_ACP_EXIT_AFTER_INACTIVITY=1)
    await gateway.task
    assert gateway.rows("SELECT stopped FROM agents") == [{"stopped": "inactivity"}]


async def test_a_second_process_for_the_agent_exits_1_and_leaves_the_first_alone(chat):
    await chat.start()
    second = await chat.start(process=True, ready=False)
    assert await second.exit_code() == 1
    assert "already running" in second.log_file.read_text()
    await chat.answer(chat.say())


async def test_bad_settings_are_named_together_with_exit_2(chat):
    gateway = await chat.start(process=True, ready=False, BUZZ_PRIVATE_KEY="no", BUZZ_GATEWAY_LISTEN="no:no")
    assert await gateway.exit_code() == 2
    assert all(name in gateway.log_file.read_text() for name in ("BUZZ_PRIVATE_KEY", "BUZZ_GATEWAY_LISTEN"))
