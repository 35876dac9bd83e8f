"""Each agent as a whole, for commands that run beside the service or without it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, select

from gateway.store import leases
from gateway.store.locks import AgentLock
from gateway.store.reports import Backlog, backlogs
from gateway.store.schema import Delivery, agents, broken_agents, has_delivery, outbox, replicas, usage
from gateway.store.spending import EVERYONE, Spent, day_of


@dataclass(frozen=True, slots=True)
class Overview:
    name: str
    pubkey: str
    served: bool
    report: dict[str, Any]
    """What the service last said about the agent. It is stale unless the agent is served."""
    backlog: Backlog
    unsent_error: str | None
    paused: bool
    wait: str | None
    wait_since: float | None
    wait_until: float | None
    stopped: str | None
    spent: Spent


def names(connection: Connection) -> dict[int, tuple[str, str]]:
    """Each agent's name and key, by its id."""
    rows = connection.execute(select(agents.c.id, agents.c.name, agents.c.pubkey))
    return {agent: (name, pubkey) for agent, name, pubkey in rows}


def is_served(connection: Connection, agent: int) -> bool:
    """Whether a living process serves the agent."""
    key = select(agents.c.pubkey).where(agents.c.id == agent)
    if connection.dialect.name == "sqlite":
        data_dir = Path(connection.engine.url.database or "").parent
        return AgentLock(data_dir, connection.execute(key).scalar_one()).is_held()
    living = select(replicas.c.id).where(leases.is_alive(connection))
    return connection.execute(key.where(agents.c.replica.in_(living))).first() is not None


def served(connection: Connection, data_dir: Path) -> set[int]:
    return {agent for agent in names(connection) if is_served(connection, agent)}


def overviews(connection: Connection, data_dir: Path, *, now: float) -> list[Overview]:
    unsent_error = (
        select(outbox.c.error)
        .where(outbox.c.agent == agents.c.id, has_delivery(Delivery.PENDING), outbox.c.error.is_not(None))
        .order_by(outbox.c.seq)
        .limit(1)
    )
    today = (usage.c.agent == agents.c.id) & (usage.c.day == day_of(now)) & (usage.c.author == EVERYONE)
    rows = connection.execute(
        select(agents, usage.c.turns, usage.c.tokens, usage.c.usd, unsent_error.label("unsent_error"))
        .outerjoin(usage, today)
        .order_by(agents.c.name, agents.c.id)
    ).all()
    in_service, work = served(connection, data_dir), backlogs(connection)
    return [
        Overview(
            name=row.name,
            pubkey=row.pubkey,
            served=row.id in in_service,
            report=row.report or {},
            backlog=work[row.id],
            unsent_error=row.unsent_error,
            paused=row.paused,
            wait=row.wait,
            wait_since=row.wait_since,
            wait_until=row.wait_until,
            stopped=row.stopped,
            spent=Spent() if row.turns is None else Spent(row.turns, row.tokens, row.usd),
        )
        for row in rows
    ]


def broken(connection: Connection) -> dict[str, str]:
    """The problem of each agent file that could not be used, by name."""
    rows = connection.execute(select(broken_agents).order_by(broken_agents.c.name))
    return {row.name: row.problem for row in rows}
