"""The agents, channels and people of a store, for commands that run beside the service or without it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, func, inspect, select, tuple_

from gateway.model.budget import day_of
from gateway.model.text import one_line
from gateway.store import leases
from gateway.store.history import Record
from gateway.store.locks import AgentLock
from gateway.store.roster import RETIRED
from gateway.store.schema import (
    Delivery,
    agents,
    broken_agents,
    channels,
    has_delivery,
    outbox,
    people,
    replicas,
    turns,
    usage,
)
from gateway.store.spending import EVERYONE

# Named one by one, because commands also read a store of the first format, which lacks later columns.
_STANDING = agents.c[
    "id", "name", "pubkey", "paused", "wait", "wait_since", "wait_until", "stopped", "report"
]


def names(connection: Connection) -> dict[int, tuple[str, str]]:
    """Each agent's name and key, by its id."""
    rows = connection.execute(select(agents.c.id, agents.c.name, agents.c.pubkey))
    return {agent: (name, pubkey) for agent, name, pubkey in rows}


def channel_names(connection: Connection, ids: Sequence[str] | None = None) -> dict[str, str]:
    """By id, for the channels that an agent is in now."""
    # Every agent in a channel has its own copy of the description, with all the members.
    one_each = select(func.min(channels.c.agent), channels.c.id).group_by(channels.c.id)
    if ids is not None:
        one_each = one_each.where(channels.c.agent.in_(select(agents.c.id)), channels.c.id.in_(ids))
    query = select(channels.c.id, channels.c.description)
    rows = connection.execute(query.where(tuple_(channels.c.agent, channels.c.id).in_(one_each)))
    return {channel: name for channel, fields in rows if (name := _channel_name(fields))}


def person_names(connection: Connection, keys: Sequence[str] | None = None) -> dict[str, str]:
    """By key: the name that was seen last. An agent of this store goes by its name here."""
    query = select(people.c.pubkey, people.c.name).order_by(people.c.seen_at)
    if keys is not None:
        query = query.where(people.c.agent.in_(select(agents.c.id)), people.c.pubkey.in_(keys))
    seen = dict(connection.execute(query).all()) if has_record(connection) else {}
    return seen | {key: name for name, key in names(connection).values()}


def has_record(connection: Connection) -> bool:
    """Whether the store has the record of turns and people as this release reads it. The first format has none."""
    store = inspect(connection)
    return store.has_table(turns.name) and len(store.get_columns(turns.name)) >= len(turns.c)


def channels_of(connection: Connection, agent: int) -> list[dict[str, Any]]:
    """By name, with the DMs last."""
    query = select(*channels.c["id", "description", "agent_turns"]).where(channels.c.agent == agent)
    found = [
        {"id": id, "name": _channel_name(fields), "type": fields["type"], "private": fields["private"]}
        | {"members": len(fields["roles"]), "agent_turns": agent_turns}
        for id, fields, agent_turns in connection.execute(query)
    ]
    return sorted(found, key=lambda each: (each["type"] == "dm", each["name"].casefold(), each["id"]))


def _channel_name(description: Mapping[str, Any]) -> str:
    return one_line(description["name"], 100)


def is_served(connection: Connection, agent: int) -> bool:
    """Whether a living process serves the agent."""
    key = select(agents.c.pubkey).where(agents.c.id == agent)
    if connection.dialect.name == "sqlite":
        data_dir = Path(connection.engine.url.database or "").parent
        return AgentLock(data_dir, connection.execute(key).scalar_one()).is_held()
    living = select(replicas.c.id).where(leases.is_alive(connection))
    return connection.execute(key.where(agents.c.replica.in_(living))).first() is not None


def standings(connection: Connection, *, now: float) -> list[Record]:
    """The row of each agent that is not retired, with today's use and the first error among its unsent posts."""
    unsent_error = (
        select(outbox.c.error)
        .where(outbox.c.agent == agents.c.id, has_delivery(Delivery.PENDING), outbox.c.error.is_not(None))
        .order_by(outbox.c.seq)
        .limit(1)
    )
    today = (usage.c.agent == agents.c.id) & (usage.c.day == day_of(now)) & (usage.c.author == EVERYONE)
    query = select(*_STANDING, usage.c.turns, usage.c.tokens, unsent_error.label("unsent_error"))
    query = query.where(agents.c.stopped.is_distinct_from(RETIRED))
    return list(connection.execute(query.outerjoin(usage, today).order_by(agents.c.name, agents.c.id)))


def broken(connection: Connection) -> list[dict[str, str]]:
    """The name and the problem of each agent file that could not be used."""
    rows = connection.execute(select(broken_agents).order_by(broken_agents.c.name))
    return list({row.name: {"name": row.name, "problem": row.problem} for row in rows}.values())
