import subprocess
import sys

import pytest
from sqlalchemy import update

from gateway.model.clock import Clock
from gateway.store import leases, outbox, schema
from gateway.store.database import AgentStore, Database
from gateway.store.engine import open_engine
from gateway.store.errors import LeaseLost
from gateway.store.locks import AgentLock
from tests.store.bench import Bench, post
from tests.support.postgres import on_postgres


def take(store, replica, by_force=False):
    store.direct(leases.renew, replica, [store.agent])
    return store.direct(leases.acquire, replica, store.agent, by_force=by_force)


def let_lapse(store, replica, seconds=leases.LEASE_SECONDS + 1):
    earlier = {"alive_until": schema.replicas.c.alive_until - seconds}
    store(lambda tx: tx.execute(update(schema.replicas).filter_by(id=replica).values(earlier)))


@pytest.fixture
def shared(tmp_path, postgres_url):
    engine = open_engine(tmp_path, postgres_url)
    yield Bench(engine)
    engine.dispose()


def test_an_agent_moves_only_once_its_replica_has_lapsed(store):
    old = take(store, "a")
    assert take(store, "b") is None
    assert store.direct(leases.renew, "b", []).holders == {store.agent: "a"}

    let_lapse(store, "a")
    new = take(store, "b")

    store.direct(leases.fence, new)
    with pytest.raises(LeaseLost):
        store.direct(leases.fence, old)
    store.direct(leases.release, old)
    census = store.direct(leases.renew, "b", [store.agent])
    assert (census.holders, census.serves) == ({store.agent: "b"}, {"b": {store.agent}})


def test_a_release_or_the_file_lock_hands_over_at_once(store):
    first = take(store, "a")
    store.direct(leases.release, first)

    with pytest.raises(LeaseLost):
        store.direct(leases.fence, first)
    assert first.epoch < take(store, "b").epoch < take(store, "c", by_force=True).epoch


def test_replicas_are_forgotten_a_day_after_they_lapse(store):
    for replica, seconds in (("old", 90_000), ("recent", 80_000)):
        take(store, replica)
        let_lapse(store, replica, seconds)

    store.direct(leases.forget_dead_replicas)

    assert store(lambda tx: tx.execute(schema.replicas.select()).scalars().all()) == ["recent"]


@on_postgres
async def test_a_replica_that_wakes_after_a_takeover_writes_nothing(shared):
    database, other = Database(shared.engine), Bench(shared.engine, "bob")
    moved, kept = (
        AgentStore(database, take(shared, "a"), Clock()),
        AgentStore(database, take(other, "a"), Clock()),
    )
    let_lapse(shared, "a")
    take(shared, "b")

    stale, fine = moved.run(outbox.add, post()), kept.run(outbox.add, post())

    with pytest.raises(LeaseLost):
        await stale
    await fine
    assert (len(shared.due()), len(other.due())) == (0, 1)
    await database.close()


@on_postgres
def test_an_agent_cannot_move_in_the_middle_of_a_write(shared):
    lease = take(shared, "a")
    let_lapse(shared, "a")

    with shared.engine.begin() as writing:
        leases.fence(writing, lease)
        assert take(shared, "b") is None
        # The server ends the transaction of a replica that froze here, and does so within the lease.
        patience = writing.exec_driver_sql("SHOW idle_in_transaction_session_timeout").scalar()
        assert 0 < int(patience.removesuffix("s")) < leases.LEASE_SECONDS

    assert take(shared, "b")


def test_the_file_lock_keeps_out_a_second_process_until_the_first_is_killed(tmp_path):
    hold = (
        "import pathlib, sys; from gateway.store.locks import AgentLock\n"
        "print(AgentLock(pathlib.Path(sys.argv[1]), 'key').acquire(), flush=True); input()"
    )
    lock, another_agents = AgentLock(tmp_path, "key"), AgentLock(tmp_path, "other")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path], **pipes) as first:
        assert first.stdout.readline() == b"True\n"
        assert (lock.is_held(), lock.acquire(), another_agents.acquire()) == (True, False, True)
        first.kill()

    assert (lock.is_held(), lock.acquire()) == (False, True)
    lock.release()
    another_agents.release()
