"""Each agent as a whole, for commands that run beside the service or without it."""

from pathlib import Path

from sqlalchemy import Connection, select

from gateway.store import leases
from gateway.store.history import Record
from gateway.store.locks import AgentLock
from gateway.store.schema import Delivery, agents, broken_agents, has_delivery, outbox, replicas, usage
from gateway.store.spending import EVERYONE, day_of

# Named one by one, because commands also read a store of the first format, which lacks later columns.
_STANDING = agents.c[
    "id", "name", "pubkey", "paused", "wait", "wait_since", "wait_until", "stopped", "report"
]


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


def standings(connection: Connection, *, now: float) -> list[Record]:
    """Each agent's row, with today's use and the first error among its unsent posts."""
    unsent_error = (
        select(outbox.c.error)
        .where(outbox.c.agent == agents.c.id, has_delivery(Delivery.PENDING), outbox.c.error.is_not(None))
        .order_by(outbox.c.seq)
        .limit(1)
    )
    today = (usage.c.agent == agents.c.id) & (usage.c.day == day_of(now)) & (usage.c.author == EVERYONE)
    query = select(*_STANDING, usage.c.turns, usage.c.tokens, usage.c.usd, unsent_error.label("unsent_error"))
    return list(connection.execute(query.outerjoin(usage, today).order_by(agents.c.name, agents.c.id)))


def broken(connection: Connection) -> list[dict[str, str]]:
    """The name and the problem of each agent file that could not be used."""
    rows = connection.execute(select(broken_agents).order_by(broken_agents.c.name))
    return list({row.name: {"name": row.name, "problem": row.problem} for row in rows}.values())
