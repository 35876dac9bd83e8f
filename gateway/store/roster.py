"""The agents that a store knows, and the state that each has as a whole."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, select, update

from gateway.model.changes import LimitsChanged, Stopped
from gateway.model.text import one_line
from gateway.store.prepared import Prepared
from gateway.store.schema import agents, broken_agents, usage_limits
from gateway.store.transaction import AGENT, Tx, upsert

RETIRED = "retired"
"""The reason for a stop that also hides the agent from `status`."""

_MARK_LISTED = Prepared(update(agents).where(agents.c.id == AGENT).values(channels_at=bindparam("at")))
_STOPPED = select(agents.c.id).where(agents.c.stopped.is_not(None))
_NUDGED = select(agents.c.id).where(agents.c.nudged)
_USAGE_LIMITS = select(usage_limits.c.login, usage_limits.c.until)


class AgentRecord(NamedTuple):
    floor: int
    channels_at: float
    paused: bool
    switched_at: float | None
    wait: str | None
    wait_until: float | None
    wait_since: float | None


_LOAD = Prepared(select(*(agents.c[name] for name in AgentRecord._fields)).where(agents.c.id == AGENT))


def register(connection: Connection, pubkey: str, name: str, *, started_at: float) -> int:
    """Returns the agent's id. Its first start sets its floor."""
    found = connection.execute(select(agents).where(agents.c.pubkey == pubkey)).first()
    if found and found.floor > started_at:
        # The clock was ahead then. Such a floor would hide every message until the clock had caught up.
        corrected = {"floor": int(started_at), "channels_at": started_at}
        connection.execute(update(agents).where(agents.c.id == found.id).values(corrected))
    if found and found.name == name:
        return int(found.id)
    new = upsert(connection, agents).values(
        pubkey=pubkey, name=name, floor=int(started_at), channels_at=started_at
    )
    named = new.on_conflict_do_update(index_elements=["pubkey"], set_={"name": name})
    return int(connection.execute(named.returning(agents.c.id)).scalar_one())


def load(tx: Tx) -> AgentRecord:
    return AgentRecord(*_LOAD.run(tx)[0])


def change(tx: Tx, /, **values: Any) -> None:
    tx.execute(update(agents).where(agents.c.id == AGENT).values(values))


def mark_listed(tx: Tx, at: float) -> None:
    """`at` is when the whole list of the agent's channels was last read."""
    _MARK_LISTED.run(tx, at=at)


def set_paused(tx: Tx, paused: bool, *, at: float) -> None:
    """`at` orders it among other such commands. A date in the future would make every later one stale."""
    change(tx, paused=paused, switched_at=min(at, int(tx.now)))
    tx.announce(LimitsChanged())


def stop(tx: Tx, why: str) -> None:
    change(tx, stopped=why)
    tx.announce(Stopped())


def stopped(connection: Connection) -> frozenset[int]:
    return frozenset(connection.execute(_STOPPED).scalars())


def retired(connection: Connection, pubkey: str) -> int | None:
    """The agent's id, if it is retired."""
    query = select(agents.c.id).where(agents.c.pubkey == pubkey, agents.c.stopped == RETIRED)
    return connection.execute(query).scalar()


def restart_stopped(connection: Connection, ids: Collection[int]) -> None:
    stopped = (agents.c.id.in_(ids), agents.c.stopped.is_not(None))
    connection.execute(update(agents).where(*stopped).values(stopped=None))


def set_broken(connection: Connection, replica: str, problems: Mapping[str, str]) -> None:
    connection.execute(delete(broken_agents).where(broken_agents.c.replica == replica))
    for name, problem in problems.items():
        row = upsert(connection, broken_agents).values(
            replica=replica, name=one_line(name, 100), problem=one_line(problem, 1000)
        )
        connection.execute(row.on_conflict_do_nothing())


def forget_broken(connection: Connection, *, living: Collection[str]) -> None:
    connection.execute(delete(broken_agents).where(broken_agents.c.replica.not_in(living)))


def news(connection: Connection, held: Collection[int]) -> tuple[list[int], dict[str, float]]:
    """Which of these agents a command has given work, and until when each limited login must wait."""
    nudged = [agent for agent in connection.execute(_NUDGED).scalars() if agent in held]
    if nudged:
        connection.execute(update(agents).where(agents.c.id.in_(nudged)).values(nudged=False))
    return nudged, {row.login: row.until for row in connection.execute(_USAGE_LIMITS)}
