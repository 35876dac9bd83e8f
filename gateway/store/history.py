"""Looking up what became of one event, and listing the messages in a state."""

from collections.abc import Collection
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, select

from gateway.model.states import State
from gateway.model.text import one_line
from gateway.store.schema import agents, inbox, is_in, outbox

Record = Row[*tuple[Any, ...]]

_MOST_CANDIDATES = 5
# Named one by one, because `why` also reads a store of the first format, which lacks later columns.
_MESSAGES = select(
    *inbox.c["seq", "agent", "event_id", "author", "created_at", "channel", "trust", "story"],
    *inbox.c["state", "state_at", "reason", "attempts", "rerun", "turn", "error", "letter"],
    *agents.c["name", "pubkey", "wait", "wait_until", "stopped"],
).join(agents, agents.c.id == inbox.c.agent)
_POSTS = select(
    *outbox.c["agent", "event_id", "purpose", "turn", "state", "state_at", "added_at", "attempts", "error"],
    *agents.c["name", "pubkey"],
).join(agents, agents.c.id == outbox.c.agent)


class Step(NamedTuple):
    at: float
    name: str
    detail: str


def ids_starting(connection: Connection, prefix: str, agent_ids: Collection[int]) -> list[str]:
    """A few of the ids that these agents received, or else of those that they sent."""

    def search(table: Table) -> list[str]:
        is_match = table.c.event_id.between(prefix.ljust(64, "0"), prefix.ljust(64, "f"))
        query = select(table.c.event_id).where(is_match, _belongs(table, agent_ids)).distinct()
        return list(connection.scalars(query.order_by(table.c.event_id).limit(_MOST_CANDIDATES)))

    return search(inbox) or search(outbox)


def received(connection: Connection, event_id: str, agent_ids: Collection[int]) -> list[Record]:
    return list(connection.execute(_MESSAGES.where(inbox.c.event_id == event_id, _belongs(inbox, agent_ids))))


def sent(connection: Connection, event_id: str) -> Record | None:
    return connection.execute(_POSTS.where(outbox.c.event_id == event_id).limit(1)).first()


def prompted(connection: Connection, post: Record) -> list[Record]:
    """The messages of the turn that made this post, newest first, for a turn that is not on record."""
    if post.turn is None:
        return []
    query = _MESSAGES.where(inbox.c.agent == post.agent, inbox.c.turn == post.turn)
    # Turns have no index. But a reply is added as its turn ends, and the times of states have one.
    ended_then = (inbox.c.state.in_(State), inbox.c.state_at.between(post.added_at - 1, post.added_at + 1))
    rows = connection.execute(query.where(*ended_then)).all() or connection.execute(query).all()
    return sorted(rows, key=lambda row: (row.created_at, row.seq), reverse=True)


def posts_of(connection: Connection, turn: str | None) -> list[Record]:
    if turn is None:
        return []
    return list(connection.execute(_POSTS.where(outbox.c.turn == turn).order_by(outbox.c.seq)))


def refused(
    connection: Connection, agent_ids: Collection[int], *, since: float, offset: int, limit: int, **equal: str
) -> list[Record]:
    """Newest first. `equal` names columns and the values that they must have."""
    newest = (inbox.c.state_at.desc(), inbox.c.seq.desc())
    # The rows are chosen from the index of states, and only the chosen ones are read.
    chosen = select(inbox.c.seq).filter_by(**equal).order_by(*newest).offset(offset).limit(limit)
    chosen = chosen.where(inbox.c.agent.in_(agent_ids), is_in(State.REFUSED), inbox.c.state_at >= since)
    return list(
        connection.execute(_MESSAGES.where(inbox.c.seq.in_(chosen.correlate(None))).order_by(*newest))
    )


def waiting(connection: Connection, agent: int, *, offset: int, limit: int) -> list[Record]:
    """Queued messages in the order in which they are due, then held ones."""
    query = _MESSAGES.where(inbox.c.agent == agent, inbox.c.state.in_([State.QUEUED, State.HELD]))
    in_order = query.order_by(inbox.c.state.desc(), inbox.c.state_at, inbox.c.seq)
    return list(connection.execute(in_order.offset(offset).limit(limit)))


def step(now: float, name: str, detail: str = "") -> str:
    """One line of a message's story."""
    is_plain = not detail or isinstance(detail, StrEnum)
    return f"{now:.3f}\t{name}\t{detail if is_plain else one_line(detail, 300)}\n"


def steps(story: str) -> list[Step]:
    lines = (line.split("\t", 2) for line in story.split("\n") if line)
    return [Step(float(at), name, detail) for at, name, detail in lines]


def _belongs(table: Table, agent_ids: Collection[int]) -> ColumnElement[bool]:
    # The sum keeps SQLite from walking all of an agent's rows through the index of states.
    return (table.c.agent + 0).in_(agent_ids)
