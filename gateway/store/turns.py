"""The record of turns: a row for each attempt, opened with the claim and closed with the settling."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Connection,
    Integer,
    Select,
    bindparam,
    case,
    cast,
    func,
    insert,
    select,
    update,
)

from gateway.model.budget import DAY_SECONDS
from gateway.model.states import Cause, Trust, TurnOutcome
from gateway.model.text import one_line
from gateway.nostr.ids import Pubkey
from gateway.store.history import Record
from gateway.store.prepared import Prepared
from gateway.store.schema import agents, people, turns
from gateway.store.transaction import AGENT, NOW, Tx, upsert

_MAX_NAME = 100
_BATCH = ("askers", "event_ids", "trust", "model")
_RESULT = ("outcome", "tool_calls", "input_tokens", "output_tokens", "usd")
_is_open = (turns.c.agent == AGENT, turns.c.outcome.is_(None))
_agents_name = select(agents.c.name).where(agents.c.id == turns.c.agent).scalar_subquery().label("agent")
_TURNS = select(*(_agents_name if column is turns.c.agent else column for column in turns.c))
_OPEN = Prepared(
    insert(turns)
    .values(agent=AGENT, started_at=NOW)
    .values({name: bindparam(name) for name in ("id", "cause", "channel", *_BATCH)})
)
_CLOSE = Prepared(
    update(turns)
    .where(turns.c.id == bindparam("turn"), *_is_open)
    .values(ended_at=NOW)
    .values({name: bindparam(name) for name in (*_BATCH, *_RESULT)})
)


def _remember(connection: Connection) -> ClauseElement:
    row = upsert(connection, people).values(
        agent=AGENT, pubkey=bindparam("pubkey"), name=bindparam("name"), seen_at=bindparam("at")
    )
    latest = case((row.excluded.seen_at > people.c.seen_at, row.excluded.seen_at), else_=people.c.seen_at)
    newer = {"name": row.excluded.name, "seen_at": latest}
    return row.on_conflict_do_update(index_elements=["agent", "pubkey"], set_=newer)


_REMEMBER = Prepared(_remember)


def open_turn(
    tx: Tx,
    turn_id: str,
    *,
    cause: Cause,
    channel: str | None,
    askers: Iterable[str],
    event_ids: Iterable[str],
    trust: Trust | None,
    model: str | None,
) -> None:
    """A heartbeat has no channel and no askers. An asker who is given twice is recorded once."""
    _OPEN.run(tx, id=turn_id, cause=cause, channel=channel, **_batch(askers, event_ids, trust, model))


def close_turn(
    tx: Tx,
    turn_id: str,
    *,
    outcome: TurnOutcome,
    askers: Iterable[str],
    event_ids: Iterable[str],
    trust: Trust | None,
    model: str | None,
    tool_calls: int | None,
    input_tokens: int | None,
    output_tokens: int | None,
    usd: float | None,
) -> None:
    """The batch is given again, since steering can lengthen it. A turn that is closed already stays as it is."""
    _CLOSE.run(
        tx,
        turn=turn_id,
        outcome=outcome,
        tool_calls=tool_calls,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        usd=usd,
        **_batch(askers, event_ids, trust, model),
    )


def add_approver(tx: Tx, turn_id: str, approver: Pubkey) -> None:
    listed = func.coalesce(turns.c.approved_by, "")
    is_new = (turns.c.id == turn_id, ~listed.contains(approver))
    tx.execute(update(turns).where(*is_new).values(approved_by=listed + f"{approver} "))


def close_abandoned(tx: Tx) -> None:
    """Close the turns that the agent's last process left open. Call it before any turn starts."""
    tx.execute(update(turns).where(*_is_open).values(outcome=TurnOutcome.INTERRUPTED, ended_at=NOW))


def remember_names(tx: Tx, names: Mapping[Pubkey, str], *, had_turn: bool = True) -> None:
    """An empty name leaves the known one standing. Without a turn, a name lasts as long as its refusals do."""
    for pubkey, name in names.items():
        if line := one_line(name, _MAX_NAME):
            _REMEMBER.run(tx, pubkey=pubkey, name=line, at=tx.now if had_turn else 0)


def newest_first(
    connection: Connection,
    *,
    since: float,
    agent_ids: Collection[int] | None,
    channel: str | None,
    person: str | None,
    after: str | None = None,
    page_size: int = 1000,
) -> Iterator[Record]:
    """`after` is the id of a turn in the list. No transaction stays open between pages, so the caller may be slow."""
    query = _TURNS.where(turns.c.started_at >= since).order_by(turns.c.started_at.desc(), turns.c.id.desc())
    if agent_ids is not None:
        query = query.where(turns.c.agent.in_(agent_ids))
    if channel is not None:
        query = query.where(turns.c.channel == channel)
    if person is not None:
        query = query.where(turns.c.askers.contains(person))

    def older_than(row: Record) -> Select[*tuple[Any, ...]]:
        at = turns.c.started_at
        return query.where(at <= row.started_at, (at < row.started_at) | (turns.c.id < row.id))

    if after is not None:
        if not (found := with_ids(connection, [after])):
            return
        query = older_than(found[0])
    page = query
    while rows := connection.execute(page.limit(page_size)).all():
        connection.rollback()
        yield from rows
        if len(rows) < page_size:
            return
        page = older_than(rows[-1])


def with_ids(connection: Connection, ids: Collection[str]) -> list[Record]:
    return list(connection.execute(_TURNS.where(turns.c.id.in_(ids)).order_by(turns.c.started_at)))


def starting_with(connection: Connection, prefix: str) -> list[Record]:
    """A few of the turns whose id starts so."""
    is_match = turns.c.id.between(prefix, prefix.ljust(64, "f"))
    return list(connection.execute(_TURNS.where(is_match).order_by(turns.c.id).limit(5)))


def still_open(connection: Connection, agent: int) -> list[Record]:
    """Oldest first. They are running, unless no process serves the agent."""
    rows = connection.execute(_TURNS.where(turns.c.agent == agent, turns.c.outcome.is_(None)))
    return sorted(rows, key=lambda row: row.started_at)


def sums(connection: Connection, by: str, *, since: float) -> list[Record]:
    """Rows of a value, its number of turns, and their tokens in, tokens out and dollars.

    The value is an agent's key, a channel, a model, a day since 1970, or for `person` the askers as stored.
    """
    days = turns.c.started_at / DAY_SECONDS
    values: dict[str, ColumnElement[Any]] = {
        "agent": select(agents.c.pubkey).where(agents.c.id == turns.c.agent).scalar_subquery(),
        "channel": turns.c.channel,
        "person": turns.c.askers,
        "model": turns.c.model,
        # PostgreSQL's cast rounds, and SQLite may lack floor().
        "day": cast(days if connection.dialect.name == "sqlite" else func.floor(days), Integer),
    }
    value = values[by].label("value")
    amounts = (func.sum(column) for column in turns.c["input_tokens", "output_tokens", "usd"])
    query = select(value, func.count(), *amounts).select_from(turns).where(turns.c.started_at >= since)
    return list(connection.execute(query.group_by("value")))


def _batch(
    askers: Iterable[str], event_ids: Iterable[str], trust: Trust | None, model: str | None
) -> dict[str, str | None]:
    return {
        "askers": " ".join(dict.fromkeys(askers)),
        "event_ids": " ".join(event_ids),
        "trust": trust,
        "model": one_line(model or "", _MAX_NAME) or None,
    }
