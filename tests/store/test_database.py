"""Group commit, and what it does while the store is failing."""

import asyncio
import contextlib
import threading
from unittest import mock

import pytest
from sqlalchemy import event, select, text

from gateway.model.clock import Clock
from gateway.store import marks, outbox, schema
from gateway.store.database import AgentStore, Database
from gateway.store.engine import open_engine
from gateway.store.errors import StoreError
from gateway.store.leases import Lease
from tests.store.bench import Bench, post
from tests.support.postgres import Cluster, on_postgres
from tests.support.waiting import until


def write(database, name, parts=1):
    """Adding a post is not idempotent, so doing it twice would show."""
    return AgentStore(database, Lease(1, 0), Clock()).run(outbox.add, post(name, parts))


def written(store):
    return [row.post for row in store.rows(schema.outbox)]


@contextlib.contextmanager
def on_connect(engine, statement):
    def run(connection, _record):
        connection.execute(statement)
        connection.commit()

    event.listen(engine, "connect", run)
    engine.dispose()
    try:
        yield
    finally:
        event.remove(engine, "connect", run)
        engine.dispose()


@contextlib.contextmanager
def locked(engine):
    if engine.dialect.name == "sqlite":
        with on_connect(engine, "PRAGMA busy_timeout = 10"), engine.begin():
            yield "lock"
        return
    with mock.patch("gateway.store.postgres._LOCK_TIMEOUT", "10ms"), engine.begin() as other:
        other.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL lock_timeout = 0")
        other.exec_driver_sql("LOCK TABLE outbox")
        yield "lock"


@contextlib.contextmanager
def full(engine):
    if engine.dialect.name == "sqlite":
        with engine.connect() as connection:
            connection.connection.execute("VACUUM")
        with on_connect(engine, "PRAGMA max_page_count = 1"):
            yield "full"
        return
    with engine.begin() as connection:
        body = "BEGIN RAISE 'the disk is full' USING ERRCODE = 'disk_full'; END"
        connection.execute(text(f"CREATE FUNCTION no_room() RETURNS trigger AS $${body}$$ LANGUAGE plpgsql"))
        connection.execute(text("CREATE TRIGGER no_room AFTER INSERT ON outbox EXECUTE FUNCTION no_room()"))
    yield "full"
    with engine.begin() as connection:
        connection.execute(text("DROP FUNCTION no_room CASCADE"))


async def test_waiting_work_shares_one_commit_and_keeps_its_order(store, database):
    commits, names = [], [str(n) for n in range(20)]
    event.listen(store.engine, "commit", count := lambda connection: commits.append(connection))
    jobs = [write(database, name) for name in names]
    jobs[0].cancel()
    await asyncio.gather(*jobs[1:])

    event.remove(store.engine, "commit", count)
    assert len(commits) == 1
    assert written(store) == names


@pytest.mark.parametrize(
    "statement",
    [
        None,
        "INSERT INTO marks (agent) VALUES (1)",
        "SELECT missing FROM marks",
        "SELECT " + "1," * 2500 + "1",
    ],
    ids=["python", "constraint", "bad-sql", "program-limit"],
)
async def test_a_bad_job_fails_alone_and_is_not_taken_for_an_outage(store, database, statement):
    def bad(tx):
        outbox.add(tx, post("bad"))
        tx.connection.exec_driver_sql(statement) if statement else 1 / 0

    jobs = [
        write(database, "a"),
        AgentStore(database, Lease(1, 0), Clock()).run(bad),
        write(database, "b"),
    ]
    _, error, _ = await asyncio.wait_for(asyncio.gather(*jobs, return_exceptions=True), 10)

    assert isinstance(error, RuntimeError if statement else ZeroDivisionError)
    assert (written(store), database.problem) == (["a", "b"], None)


@pytest.mark.parametrize("fault", [locked, full])
async def test_work_waits_out_an_outage_loudly_and_is_done_once(store, database, fault):
    with fault(store.engine) as word:
        jobs = [write(database, "a", parts=40), write(database, "b")]
        assert word in await until(lambda: database.problem)
        assert not any(job.done() for job in jobs)
    await asyncio.gather(*jobs)

    assert (written(store), database.problem) == (["a"] * 40 + ["b"], None)


async def test_closing_during_an_outage_fails_what_waits(store, database):
    with locked(store.engine):
        jobs = [write(database, "a")]
        await until(lambda: database.problem)
        jobs.append(write(database, "b"))
        await database.close()

    for job in (*jobs, write(database, "late")):
        with pytest.raises(StoreError, match="closed"):
            await job
    assert written(store) == []


async def test_a_read_does_not_wait_for_the_writer(store, database):
    busy, go = threading.Event(), threading.Event()
    writing = database.run(lambda _: (busy.set(), go.wait(10)))
    assert await asyncio.to_thread(busy.wait, 10)

    assert await database.read(lambda connection: connection.scalar(select(schema.agents.c.name))) == "ada"
    assert not writing.done()
    go.set()


@on_postgres
@pytest.mark.parametrize("took_effect", [True, False])
async def test_a_connection_lost_during_commit_does_the_work_once(tmp_path, postgres_url, took_effect):
    engine = open_engine(tmp_path, postgres_url)
    store, database = Bench(engine), Database(engine)

    def commit_and_drop(connection):
        del engine.dialect.do_commit
        if took_effect:
            connection.commit()
        connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    engine.dialect.do_commit = commit_and_drop
    first = await AgentStore(database, Lease(1, 0), Clock()).run(marks.first_time, "mark")
    await write(database, "next")

    assert (first, len(store.rows(schema.marks)), written(store)) == (True, 1, ["next"])
    await database.close()


async def test_a_crash_of_postgresql_loses_nothing(tmp_path):
    with Cluster() as cluster:
        engine = open_engine(tmp_path, cluster.url)
        store, database = Bench(engine), Database(engine)
        await write(database, "before")
        assert written(store) == ["before"]

        cluster.stop(crash=True)
        job = write(database, "during")
        await until(lambda: "refused" in (database.problem or ""))
        cluster.start()
        await job

        assert (written(store), database.problem) == (["before", "during"], None)
        await database.close()
