"""The agents, channels and people of a store, for commands that run beside the service or without it."""

from pathlib import Path

from sqlalchemy import Connection, select

from gateway.model.text import one_line
from gateway.store import leases
from gateway.store.history import Record
from gateway.store.locks import AgentLock
from gateway.store.schema import (
    Delivery,
    agents,
    broken_agents,
    channels,
    has_delivery,
    outbox,
    people,
    replicas,
    usage,
)
from gateway.store.spending import EVERYONE, day_of

# Named one by one, because commands also read a store of the first format, which lacks later columns.
_STANDING = agents.c[
    "id", "name", "pubkey", "paused", "wait", "wait_since", "wait_until", "stopped", "report"
]


def names(connection: Connection) -> dict[int, tuple[str, str]]:
    """Each agent's name and key, by its id."""
    rows = connection.execute(select(agents.c.id, agents.c.name, agents.c.pubkey))
    return {agent: (name, pubkey) for agent, name, pubkey in rows}


def channel_names(connection: Connection) -> dict[str, str]:
    """By id, for the channels that an agent is in now."""
    rows = connection.execute(select(channels.c.id, channels.c.description))
    return {channel: name for channel, fields in rows if (name := one_line(fields["name"], 100))}


def person_names(connection: Connection) -> dict[str, str]:
    """By key: the name that was seen last. An agent of this store goes by its name here."""
    rows = connection.execute(select(people.c.pubkey, people.c.name).order_by(people.c.seen_at))
    return dict(rows.all()) | {key: name for name, key in names(connection).values()}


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
