"""Marks: names that are set for an agent until a time. `outbox/marks.py` says what most of them mean."""

from sqlalchemy import Integer, Text, bindparam, func, select

from gateway.store.prepared import Prepared
from gateway.store.schema import marks
from gateway.store.transaction import AGENT, Tx, upsert

FOREVER = 2.0**62
_CLEAR_MARKS = Prepared(
    marks.delete().where(
        marks.c.agent == AGENT,
        func.substr(marks.c.name, 1, bindparam("length", type_=Integer)) == bindparam("prefix", type_=Text),
    )
)


def first_time(tx: Tx, mark: str, *, until: float = FOREVER) -> bool:
    """Set a mark, and say whether it was clear. This is what keeps a notice from being repeated."""
    statement = upsert(tx.connection, marks).values(agent=tx.agent, name=mark, until=until)
    renewed = statement.on_conflict_do_update(
        index_elements=["agent", "name"], set_={"until": until}, where=marks.c.until <= tx.now
    )
    return tx.connection.execute(renewed.returning(marks.c.name)).first() is not None


def count(tx: Tx, prefix: str) -> int:
    these = (marks.c.agent == AGENT, marks.c.name.startswith(prefix), marks.c.until > tx.now)
    return int(tx.execute(select(func.count()).where(*these)).scalar_one())


def is_set(tx: Tx, mark: str) -> bool:
    query = select(marks.c.name).where(marks.c.agent == AGENT, marks.c.name == mark, marks.c.until > tx.now)
    return tx.execute(query).first() is not None


def clear(tx: Tx, *prefixes: str) -> None:
    for prefix in prefixes:
        _CLEAR_MARKS.run(tx, prefix=prefix, length=len(prefix))
