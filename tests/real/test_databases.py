"""PostgreSQL as it is deployed: behind PgBouncer, and on a host that vanishes. The second needs root."""

import asyncio
import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import text

from gateway.store.engine import explained, open_engine, reading
from gateway.store.errors import StoreError
from tests.support import postgres as servers
from tests.support.postgres import Cluster
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(300)

CLONE_NEWNET = 0x40000000
DATABASE_HOST, GATEWAY_HOST = "10.0.0.1", "10.0.0.2"


@pytest.fixture
async def pooled_url():
    """PgBouncer in transaction mode, with two server connections that it uses by turns."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        servers.unavailable("PgBouncer is not installed")
    with Cluster() as cluster:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (cluster.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = {make_conninfo(**conninfo_to_dict(cluster.url))}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        url = f"postgresql://gateway@127.0.0.1:{port}/postgres"

        def is_up():
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url):
                return True

        with cluster.spawn(program, "pgbouncer.ini") as pooler:
            try:
                await until(is_up)
                yield url
            finally:
                pooler.terminate()


async def test_the_gateway_works_through_pgbouncer_and_leaves_nothing_on_its_connections(chat, pooled_url):
    for _ in range(2):
        gateway = await chat.start(process=True, BUZZ_GATEWAY_DATABASE_URL=pooled_url)
        for _ in range(4):
            await chat.answer(chat.say())
            with psycopg.connect(pooled_url, prepare_threshold=None) as other:
                query = "SELECT current_setting('lock_timeout'), count(*) FROM pg_prepared_statements"
                assert other.execute(query).fetchone() == ("0", 0)
                await chat.answer(chat.say())
        assert (await gateway.json("status"))["agents"][0]["served"]
        await gateway.stop()
        assert [line for line in gateway.logs() if line["level"] == "error"] == []
    assert len(chat.answers()) == 16


@pytest.fixture
def far_database(monkeypatch):
    """The server and this thread each get a network namespace, joined by a link that is their only one."""
    libc = ctypes.CDLL(None)

    def ip(command, *prefix):
        subprocess.run([*prefix, "ip", *command.split()], check=True)

    def enter_new_namespace():
        if not shutil.which("ip") or libc.unshare(CLONE_NEWNET):
            pytest.skip("cannot make a network namespace")
        ip("link set lo up")

    monkeypatch.setitem(servers._SETTINGS, "listen_addresses", "0.0.0.0")
    with contextlib.ExitStack() as stack:
        stack.callback(libc.setns, stack.enter_context(Path("/proc/thread-self/ns/net").open()).fileno(), 0)
        enter_new_namespace()
        cluster = stack.enter_context(Cluster())
        with (cluster.folder / "data/pg_hba.conf").open("a") as rules:
            rules.write(f"host all all {GATEWAY_HOST}/32 password\n")
        cluster.restart()
        enter_new_namespace()
        there = ("nsenter", "--net", "--target", str(cluster.pid))
        ip(f"link add near type veth peer name far address 02:00:00:00:00:01 netns {cluster.pid}")
        ip(f"address add {GATEWAY_HOST}/24 dev near")
        # With the neighbour fixed, nothing tells the sender that its packets are lost.
        ip(f"neighbour add {DATABASE_HOST} lladdr 02:00:00:00:00:01 dev near")
        ip("link set near up")
        ip("link set far up", *there)

        def set_reachable(is_reachable):
            ip(f"address {'add' if is_reachable else 'del'} {DATABASE_HOST}/24 dev far", *there)

        set_reachable(True)
        yield cluster.url.replace("127.0.0.1", DATABASE_HOST), set_reachable


async def test_a_database_that_vanishes_is_noticed_within_15_seconds(far_database, chat, tmp_path):
    url, set_reachable = far_database
    gateway = await chat.start(process=True, BUZZ_GATEWAY_DATABASE_URL=url)
    await chat.answer(chat.say())
    engine = open_engine(tmp_path, url)

    def wait_for_an_answer():
        with pytest.raises(StoreError), explained(engine), reading(engine) as connection:
            connection.execute(text("SELECT pg_sleep(100)"))

    async def is_unready():
        return (await gateway.get("/readyz"))[0] == 503

    waiting = asyncio.create_task(asyncio.to_thread(wait_for_an_answer))
    with psycopg.connect(url, autocommit=True) as onlooker:
        await until(
            lambda: onlooker.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'").rowcount
        )
    await asyncio.sleep(0.5)  # Until the statement has been acknowledged, its resending would show the loss.
    set_reachable(False)
    cut_at, question = time.monotonic(), chat.say()

    await asyncio.wait_for(asyncio.gather(waiting, until(is_unready, 15, 0.1)), 15)

    print(f"both noticed after {time.monotonic() - cut_at:.1f} s")
    set_reachable(True)
    await chat.answer(question, timeout=60)
    await gateway.stop()
    engine.dispose()
