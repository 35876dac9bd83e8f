"""Reaching PostgreSQL. tests/real/test_databases.py has PgBouncer, and a host that really vanishes."""

import asyncio
import contextlib
import socket
from urllib.parse import quote, urlencode

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import text

from gateway.config import parsers
from gateway.store import postgres as client
from gateway.store import roster
from gateway.store.database import Database
from gateway.store.engine import connect, describe, open_engine, reading
from gateway.store.errors import StoreError
from tests.store.bench import Bench, entry
from tests.support.postgres import on_postgres
from tests.support.waiting import until

pytestmark = on_postgres


class Proxy:
    """Can go silent while its connections stay open, as a pooler does when the database behind it vanishes."""

    def __init__(self, url):
        self._server = conninfo_to_dict(url)
        self.is_silent = False

    async def serve(self, reader, writer):
        upstream = await asyncio.open_connection(self._server["host"], self._server["port"])
        await asyncio.gather(self._copy(reader, upstream[1]), self._copy(upstream[0], writer))

    async def _copy(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if not self.is_silent:
                    writer.write(data)


async def test_every_form_of_address_that_libpq_takes_connects(postgres, tmp_path_factory, monkeypatch):
    server, folder = conninfo_to_dict(postgres.url), tmp_path_factory.mktemp("socket")
    login, at, name = (
        f"{server['user']}:{server['password']}",
        f"{server['host']}:{server['port']}",
        server["dbname"],
    )
    for key, value in server.items():
        monkeypatch.setenv("PGDATABASE" if key == "dbname" else f"PG{key.upper()}", value)

    def database_at(url):
        engine = connect(folder, parsers.database_url(url), create=False)
        with reading(engine) as connection:
            found = connection.scalar(text("SELECT current_database()"))
        engine.dispose()
        return found, server["password"] in describe(engine)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{closed.getsockname()[1]}"
        async with await asyncio.start_unix_server(Proxy(postgres.url).serve, folder / ".s.PGSQL.5432"):
            for url in (
                f"postgres://{login}@{down},{at}/{name}?target_session_attrs=read-write&connect_timeout=9",
                f"postgresql://{login}@{quote(str(folder), safe='')}:5432/{name}",
                f"postgresql:///?{urlencode(server)}",
                "postgresql://",
                make_conninfo(**server),
                # Only 0.1.0's grammar has these two.
                f"postgresql+psycopg://{login}@/{name}?host={down}&host={at}",
                f"postgresql://{login}@{at}/{name}?options=-c+work_mem%3D1MB",
            ):
                assert await asyncio.to_thread(database_at, url) == (name, False), url


@pytest.mark.parametrize(
    ("rest", "problem"),
    [
        ("u:hunter2@db/x?sslmod=require", 'parameter: "sslmod"'),
        ("u:hunter2@db/x?sslmode=yes", "invalid sslmode value"),
        ("u:hunter2@db/x?target_session_attrs=any+", "invalid target_session_attrs"),
        ("u:hunter2@db/x?connect_timeout=soon", "connect_timeout is not a number"),
        ("u:hunter2@db/x?sslmode", "missing key/value separator"),
        ("u:hunter2@[::1/x", "IPv6"),
        ("u:hunter2@db:port/x", "port is not a number"),
        ("u:hunter2@db:70000/x", "invalid port number"),
        ("u:hunter2@a,b,c/x?port=1,2", "could not match 2 port numbers to 3 hosts"),
        ('u:"hunter2"%zz"hunter2@db/x', "invalid percent-encoded token"),
        ("u:hunter2/hunter2@db/x", "port is not a number"),
        ("u:a@hunter2@db/x", "an @"),
        ("u:hunter2 hunter2@db/x", "spaces"),
        ("u:hunter2%ff@db/x", "not UTF-8"),
    ],
)
def test_what_libpq_would_refuse_is_refused_without_its_password(rest, problem):
    with pytest.raises(StoreError, match=problem) as caught:
        client.parameters(f"postgresql://{rest}")

    assert "hunter2" not in str(caught.value)


def test_a_password_that_only_the_first_release_took_still_works():
    assert client._as_either_release_reads("postgresql://u:a/b%@db/x")["password"] == "a/b%"


def test_nothing_stays_on_a_connection_between_transactions(tmp_path, postgres_url):
    store = Bench(open_engine(tmp_path, postgres_url))
    for _ in range(7):
        store.add(entry())
    timeouts = "current_setting('lock_timeout'), current_setting('idle_in_transaction_session_timeout')"

    with store.engine.connect() as connection:
        assert connection.execute(text(f"SELECT {timeouts}")).one() == ("6s", "5s")
        connection.commit()
        query = f"SELECT {timeouts}, count(*) FROM pg_prepared_statements"
        assert connection.connection.driver_connection.execute(query).fetchone() == ("0", "0", 0)
    store.engine.dispose()


async def test_a_database_that_goes_silent_is_reported_and_the_write_is_made_once_it_is_back(
    tmp_path, postgres_url, monkeypatch
):
    proxy = Proxy(postgres_url)
    async with await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as server:
        url = make_conninfo(postgres_url, host="127.0.0.1", port=server.sockets[0].getsockname()[1])
        database = Database(await asyncio.to_thread(open_engine, tmp_path, f"{url} connect_timeout=2"))
        monkeypatch.setattr(client, "_SILENCE_SECONDS", 0.5)
        await database.run(roster.stopped)

        proxy.is_silent = True
        write = database.run(roster.register, "key", "ada", started_at=0)
        assert "no answer" in await until(lambda: database.problem)
        proxy.is_silent = False

        assert (await write, database.problem) == (1, None)
        await database.close()
