"""Which process serves which agent. Times are the database's own, so replicas need not agree on a clock."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Double, bindparam, cast, delete, func, or_, select, update

from gateway.store.errors import LeaseLost
from gateway.store.schema import agents, replicas
from gateway.store.transaction import upsert

LEASE_SECONDS = 6.0
_FORGET_SECONDS = 86400

_FENCE = (
    select(agents.c.id)
    .where(agents.c.id == bindparam("agent"), agents.c.epoch == bindparam("epoch"))
    .with_for_update(read=True)
)


@dataclass(frozen=True, slots=True)
class Lease:
    agent: int
    epoch: int


@dataclass(frozen=True, slots=True)
class Census:
    serves: Mapping[str, frozenset[int]]
    """Each living replica, and the agents that it has settings for."""
    holders: Mapping[int, str]
    """Each agent that a living replica holds."""
    epochs: Mapping[int, int]
    stopped: frozenset[int]
    lapsed: frozenset[int] = frozenset()
    """The agents whose replica has stopped renewing without giving them up."""

    def has_outlived(self, lease: Lease) -> bool:
        return self.epochs.get(lease.agent, lease.epoch) != lease.epoch


def fence(connection: Connection, lease: Lease) -> None:
    """Raise LeaseLost if the agent has moved. Otherwise it cannot move until this transaction ends."""
    if connection.execute(_FENCE, {"agent": lease.agent, "epoch": lease.epoch}).first() is None:
        raise LeaseLost


def count_commit(connection: Connection, replica: str, number: int) -> bool:
    """Mark this transaction as the replica's commit `number`. False if that commit has already happened."""
    statement = upsert(connection, replicas).values(id=replica, last_commit=number)
    counted = statement.on_conflict_do_update(
        index_elements=["id"], set_={"last_commit": number}, where=replicas.c.last_commit < number
    )
    return connection.execute(counted.returning(replicas.c.id)).first() is not None


def renew(connection: Connection, replica: str, serves: Collection[int]) -> Census:
    values = {"alive_until": database_time(connection) + LEASE_SECONDS, "serves": sorted(serves)}
    statement = upsert(connection, replicas).values(id=replica, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=values))
    living = {
        row.id: frozenset(row.serves or ())
        for row in connection.execute(select(replicas).where(is_alive(connection)))
    }
    rows = connection.execute(select(agents.c.id, agents.c.replica, agents.c.epoch, agents.c.stopped)).all()
    return Census(
        living,
        {row.id: row.replica for row in rows if row.replica in living},
        {row.id: row.epoch for row in rows},
        frozenset(row.id for row in rows if row.stopped),
        frozenset(row.id for row in rows if row.replica and row.replica not in living),
    )


def acquire(connection: Connection, replica: str, agent: int, *, by_force: bool) -> Lease | None:
    """Take an agent that no living replica holds. `by_force` is for a caller that holds the agent's file lock."""
    free = select(agents.c.id).where(agents.c.id == agent)
    if not by_force:
        living = select(replicas.c.id).where(is_alive(connection), replicas.c.id != replica)
        free = free.where(or_(agents.c.replica.is_(None), agents.c.replica.not_in(living)))
    # A frozen replica may still have the row locked; waiting for it would stall every other write.
    if connection.execute(free.with_for_update(skip_locked=True)).first() is None:
        return None
    taken = update(agents).where(agents.c.id == agent).values(replica=replica, epoch=agents.c.epoch + 1)
    return Lease(agent, connection.execute(taken.returning(agents.c.epoch)).scalar_one())


def release(connection: Connection, lease: Lease) -> None:
    held = (agents.c.id == lease.agent, agents.c.epoch == lease.epoch)
    connection.execute(update(agents).where(*held).values(replica=None, epoch=agents.c.epoch + 1))


def forget_dead_replicas(connection: Connection) -> None:
    connection.execute(
        delete(replicas).where(replicas.c.alive_until.between(1, database_time(connection) - _FORGET_SECONDS))
    )


def is_alive(connection: Connection) -> ColumnElement[bool]:
    return replicas.c.alive_until > database_time(connection)


def database_time(connection: Connection) -> ColumnElement[Any]:
    if connection.dialect.name == "sqlite":
        return (func.julianday("now") - 2440587.5) * 86400
    return cast(func.extract("epoch", func.clock_timestamp()), Double)


def retire(connection: Connection, replica: str) -> None:
    """Say that this replica has gone, and forget those that died long ago."""
    connection.execute(update(replicas).where(replicas.c.id == replica).values(alive_until=1))
    forget_dead_replicas(connection)
