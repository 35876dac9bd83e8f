"""Copying a SQLite store into PostgreSQL."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection, Table, func, insert, select, text, update

from gateway.store import overview
from gateway.store.engine import describe, explained, open_engine, reading
from gateway.store.errors import StoreError
from gateway.store.locks import AgentLock
from gateway.store.schema import agents, metadata, replicas

# Replicas are processes, and none of them moves along.
_TABLES = [table for table in metadata.sorted_tables if table is not replicas]
_ROWS_AT_ONCE = 500


def move_store(data_dir: Path, database_url: str) -> dict[str, int]:
    """Copy everything or nothing. Returns each table's number of rows; raises StoreError."""
    with contextlib.ExitStack() as stack:
        source = open_engine(data_dir, None, create=False)
        stack.callback(source.dispose)
        stack.enter_context(explained(source))
        with reading(source) as connection:
            for name, pubkey in overview.names(connection).values():
                stack.enter_context(_kept_from_starting(data_dir, name, pubkey))
        # Opened after the locks are held, so that it sees the last that a service wrote.
        old = stack.enter_context(reading(source))
        target = open_engine(data_dir, database_url)
        stack.callback(target.dispose)
        with explained(target), target.begin() as new:
            _claim_empty(new)
            counts = {table.name: _copy(table, old, new) for table in _TABLES}
            new.execute(update(agents).values(replica=None))
            new.execute(text(f"ANALYZE {', '.join(counts)}"))
        return counts


@contextlib.contextmanager
def _kept_from_starting(data_dir: Path, name: str, pubkey: str) -> Iterator[None]:
    lock = AgentLock(data_dir, pubkey)
    if not lock.acquire():
        raise StoreError(f"A service is running agent {name} on this store. Stop it, then move the store.")
    try:
        yield
    finally:
        lock.release()


def _claim_empty(new: Connection) -> None:
    new.execute(text("SET LOCAL idle_in_transaction_session_timeout = '60s'"))
    new.execute(text(f"LOCK TABLE {', '.join(table.name for table in _TABLES)} IN EXCLUSIVE MODE"))
    if used := [table.name for table in _TABLES if _count(new, table)]:
        raise StoreError(
            f"The store {describe(new.engine)} already has rows in {', '.join(used)}, so nothing was copied. "
            "Set BUZZ_GATEWAY_DATABASE_URL to an empty database."
        )


def _copy(table: Table, old: Connection, new: Connection) -> int:
    for rows in _read(table, old):
        new.execute(insert(table), rows)
    if (serial := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(table.name, serial.name)
        new.execute(select(func.setval(sequence, func.coalesce(func.max(serial), 0) + 1, False)))
    expected, copied = _count(old, table), _count(new, table)
    if copied != expected:
        raise StoreError(
            f"Only {copied} of the {expected} rows of {table.name} arrived, so nothing was kept."
        )
    return copied


def _read(table: Table, old: Connection) -> Iterator[list[dict[str, object]]]:
    with explained(old.engine):
        for rows in old.execute(select(table)).partitions(_ROWS_AT_ONCE):
            yield [row._asdict() for row in rows]


def _count(connection: Connection, table: Table) -> int:
    return connection.execute(select(func.count()).select_from(table)).scalar_one()
