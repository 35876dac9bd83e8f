"""What agents have used each day, and the logins that their provider has stopped."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import ClauseElement, Connection, and_, bindparam, delete, func, select, update

from gateway.model.budget import day_of
from gateway.model.changes import LimitsChanged
from gateway.store.prepared import Prepared
from gateway.store.schema import agents, usage, usage_limits
from gateway.store.transaction import AGENT, Tx, upsert

EVERYONE = ""


class Spent(NamedTuple):
    turns: int = 0
    tokens: int = 0
    usd: float = 0.0


def _add(connection: Connection) -> ClauseElement:
    row = upsert(connection, usage).values(agent=AGENT)
    row = row.values({name: bindparam(name) for name in ("day", "author", *Spent._fields)})
    sums = {name: usage.c[name] + row.excluded[name] for name in Spent._fields}
    return row.on_conflict_do_update(index_elements=["agent", "day", "author"], set_=sums)


_ADD = Prepared(_add)
_TOTAL = Prepared(
    select(*(func.sum(usage.c[name]) for name in Spent._fields)).where(
        usage.c.agent == AGENT,
        usage.c.day.between(bindparam("first"), bindparam("last")),
        usage.c.author == EVERYONE,
    )
)
_LIMITS = Prepared(
    select(usage_limits.c.login, usage_limits.c.until).where(
        usage_limits.c.login.in_(bindparam("logins", expanding=True))
    )
)


def total(tx: Tx, days: range) -> Spent:
    turns, tokens, usd = _TOTAL.run(tx, first=days[0], last=days[-1])[0]
    return Spent(int(turns or 0), int(tokens or 0), usd or 0.0)


def dollars_by_agent(connection: Connection, days: range) -> dict[int, float]:
    """For the agents that have had a turn."""
    query = select(usage.c.agent, func.sum(usage.c.usd)).having(func.sum(usage.c.turns + usage.c.usd) > 0)
    query = query.where(usage.c.author == EVERYONE, usage.c.day >= days[0])
    return dict(connection.execute(query.group_by(usage.c.agent)).all())


def today_by_agent(connection: Connection, now: float) -> dict[int, tuple[str | None, Spent]]:
    """Why each agent waits, if it does, and what it has used."""
    its_day = and_(usage.c.agent == agents.c.id, usage.c.day == day_of(now), usage.c.author == EVERYONE)
    query = select(agents.c.id, agents.c.wait, *(usage.c[name] for name in Spent._fields)).outerjoin(
        usage, its_day
    )
    return {row.id: (row.wait, Spent(*(used or 0 for used in row[2:]))) for row in connection.execute(query)}


def add(tx: Tx, spent: Spent) -> None:
    _ADD.run(tx, day=day_of(tx.now), author=EVERYONE, **spent._asdict())


def limited_until(tx: Tx, logins: Sequence[str]) -> dict[str, float]:
    return {row[0]: row[1] for row in _LIMITS.run(tx, logins=logins)}


def limit_login(tx: Tx, login: str, *, until: float) -> None:
    row = upsert(tx.connection, usage_limits).values(login=login, until=until)
    tx.connection.execute(row.on_conflict_do_update(index_elements=["login"], set_={"until": until}))
    tx.announce(LimitsChanged())


def claim_probe(tx: Tx, login: str, *, seconds: float) -> bool:
    """Be the one agent that tries a login whose wait is over. The others wait `seconds` more."""
    is_over = (usage_limits.c.login == login, usage_limits.c.until <= tx.now)
    return tx.execute(update(usage_limits).where(*is_over).values(until=tx.now + seconds)).rowcount > 0


def lift_limit(tx: Tx, login: str) -> None:
    tx.execute(delete(usage_limits).where(usage_limits.c.login == login))
    tx.announce(LimitsChanged())
