"""What agents have used today, and the logins that their provider has stopped."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import ClauseElement, Connection, and_, bindparam, delete, select, update

from gateway.model.changes import LimitsChanged
from gateway.store.prepared import Prepared
from gateway.store.schema import agents, usage, usage_limits
from gateway.store.transaction import AGENT, Tx, upsert

DAY_SECONDS = 86400
EVERYONE = ""


class Spent(NamedTuple):
    turns: int = 0
    tokens: int = 0
    usd: float = 0.0


def _add(connection: Connection) -> ClauseElement:
    row = upsert(connection, usage).values(agent=AGENT)
    row = row.values({name: bindparam(name) for name in ("day", "author", *Spent._fields)})
    sums = {name: usage.c[name] + row.excluded[name] for name in Spent._fields}
    summed = row.on_conflict_do_update(index_elements=["agent", "day", "author"], set_=sums)
    return summed.returning(*(usage.c[name] for name in Spent._fields))


_ADD = Prepared(_add)
_TODAY = Prepared(
    select(usage.c.turns, usage.c.tokens, usage.c.usd).where(
        usage.c.agent == AGENT, usage.c.day == bindparam("day"), usage.c.author == bindparam("author")
    )
)
_LIMITS = Prepared(
    select(usage_limits.c.login, usage_limits.c.until).where(
        usage_limits.c.login.in_(bindparam("logins", expanding=True))
    )
)


def day_of(now: float) -> int:
    """Days change at midnight UTC."""
    return int(now // DAY_SECONDS)


def today(tx: Tx, author: str = EVERYONE) -> Spent:
    return next((Spent(*row) for row in _TODAY.run(tx, day=day_of(tx.now), author=author)), Spent())


def today_by_agent(connection: Connection, now: float) -> dict[int, tuple[str | None, Spent]]:
    """Why each agent waits, if it does, and what it has used."""
    its_day = and_(usage.c.agent == agents.c.id, usage.c.day == day_of(now), usage.c.author == EVERYONE)
    query = select(agents.c.id, agents.c.wait, *(usage.c[name] for name in Spent._fields)).outerjoin(
        usage, its_day
    )
    return {row.id: (row.wait, Spent(*(used or 0 for used in row[2:]))) for row in connection.execute(query)}


def add(tx: Tx, spent: Spent, author: str = EVERYONE) -> Spent:
    """Returns the day's new total."""
    return Spent(*_ADD.run(tx, day=day_of(tx.now), author=author, **spent._asdict())[0])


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
