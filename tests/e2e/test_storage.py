"""The running gateway and a store that is locked, full, taken or too new."""

import contextlib
import errno
import os
import shutil
import sqlite3
import tempfile

import pytest

from gateway.service import health
from gateway.store.engine import SQLITE_FILE
from tests.support.waiting import until


def connect(gateway):
    return contextlib.closing(sqlite3.connect(gateway.folder / "data" / SQLITE_FILE, isolation_level=None))


async def survives(chat, gateway, outage, word):
    with outage:
        questions = [chat.say("x" * 20_000) for _ in range(8)]
        (logged, *_) = await until(lambda: gateway.logs("store_unavailable"), 30, 0.1)
        assert (logged["level"], word in logged["error"]) == ("error", True)
        status, body = await gateway.get("/readyz")
        assert (status, word in body, await gateway.metric("store_up")) == (503, True, 0)
        assert (await gateway.get("/healthz"))[0] == 200
        # What the socket does not bring meanwhile is in the relay's store.
        chat.relay.faults.disconnect()
        questions += [chat.say() for _ in range(4)]

    def answered():
        return sorted(word for answer in chat.answers() for word in answer.content.split()[1:])

    await until(lambda: len(answered()) >= len(questions), 30)
    await gateway.ready()
    assert await gateway.metric("store_up") == 1
    await gateway.stop()
    assert answered() == sorted(question.id for question in questions)
    assert gateway.logs("store_recovered")


async def test_a_locked_store_stops_intake_loudly_and_loses_nothing(chat):
    gateway = await chat.start(process=True, BUZZ_ACP_EVENT_BUFFER=2)

    @contextlib.contextmanager
    def locked():
        with connect(gateway) as store:
            store.execute("BEGIN IMMEDIATE")
            yield

    await survives(chat, gateway, locked(), "locked")


@pytest.mark.skipif(
    not os.environ.get("BUZZ_TEST_SMALL_DISK"),
    reason="BUZZ_TEST_SMALL_DISK does not name a small file system, such as a tmpfs, that may be filled",
)
async def test_a_full_disk_stops_intake_loudly_and_loses_nothing(chat):
    disk = os.environ["BUZZ_TEST_SMALL_DISK"]
    assert (size := os.statvfs(disk)).f_blocks * size.f_frsize <= 2**26, f"{disk} is over 64 MiB"

    @contextlib.contextmanager
    def full():
        with tempfile.TemporaryFile(dir=disk, buffering=0) as ballast:
            with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):  # noqa: PT012
                while True:
                    ballast.write(bytes(4096))
            yield

    with tempfile.TemporaryDirectory(dir=disk) as data:
        gateway = await chat.start(process=True, BUZZ_GATEWAY_DATA_DIR=data)
        await survives(chat, gateway, full(), "full")


async def test_a_deleted_data_folder_fails_readiness_while_the_agent_answers_on(chat, monkeypatch):
    monkeypatch.setattr("gateway.store.probe._LOOK_SECONDS", 0.01)
    gateway = await chat.start()

    shutil.rmtree(gateway.folder / "data")

    await until(lambda: gateway.fleet.store_damage)
    is_ready, (problem,) = health.readiness(gateway.fleet)
    assert (is_ready, "was deleted" in problem, await gateway.metric("store_up")) == (False, True, 0)
    await chat.answer(chat.say())


async def test_a_second_process_for_the_same_agent_refuses_to_start(chat):
    gateway = await chat.start()
    code, _, error = await gateway.command("run")

    assert (code, "another process is already running it" in error, "Traceback" in error) == (1, True, False)
    await chat.answer(chat.say())
    assert await gateway.metric("relay_connections_total") == 1


async def test_a_store_from_a_newer_release_is_refused_untouched(chat):
    gateway = await chat.start()
    await gateway.stop()
    with connect(gateway) as store:
        store.execute("UPDATE alembic_version SET version_num = '9999'")
    file = gateway.folder / "data" / SQLITE_FILE
    before = file.read_bytes()

    code, _, error = await gateway.command("run")
    assert (code, "from a newer release" in error, "Traceback" in error) == (1, True, False)
    assert file.read_bytes() == before
