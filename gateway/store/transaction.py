"""What every piece of work on one agent's rows is given."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection, CursorResult, Double, Executable, Integer, Table, bindparam

from gateway.model.changes import Change

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql, sqlite

AGENT = bindparam("this_agent", type_=Integer)
NOW = bindparam("this_time", type_=Double)
_CHUNK = 500

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Tx:
    connection: Connection
    agent: int
    now: float
    ceilings: MutableMapping[object, int] = field(default_factory=dict)
    """Upper bounds on counts of rows, kept between transactions so that limits are cheap to check."""
    changes: list[Change] = field(default_factory=list)

    def announce(self, change: Change) -> None:
        """The agent's listeners hear of it once the transaction has been committed."""
        self.changes.append(change)

    def execute(self, statement: Executable, **parameters: Any) -> CursorResult[*tuple[Any, ...]]:
        """Run a statement, supplying AGENT and NOW. Hot statements are built once: that is most of their cost."""
        return self.connection.execute(statement, {AGENT.key: self.agent, NOW.key: self.now, **parameters})

    def put(self, table: Table, row: Mapping[str, Any], *, updating: Collection[str] = ()) -> None:
        """Insert a row of this agent's. One with the same key gets the `updating` columns, or else all of them."""
        new = {name: row[name] for name in updating or row}
        statement = upsert(self.connection, table).values(agent=self.agent, **row)
        self.connection.execute(statement.on_conflict_do_update(index_elements=table.primary_key, set_=new))


def in_chunks(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """For IN lists: both databases limit the number of a statement's parameters."""
    for start in range(0, len(values), _CHUNK):
        yield values[start : start + _CHUNK]


def upsert(connection: Connection, table: Table) -> "sqlite.Insert | postgresql.Insert":
    """An INSERT with the ON CONFLICT methods, which the two dialects spell alike."""
    if connection.dialect.name == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)
