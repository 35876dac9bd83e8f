"""Taking a store elsewhere: to the newest format, or from SQLite into PostgreSQL."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, Engine, Table, func, insert, inspect, select, text, update

from gateway.store import overview
from gateway.store.engine import (
    MOVED_FILE,
    REVISIONS,
    SQLITE_FILE,
    connect,
    describe,
    explained,
    moved_to,
    open_engine,
    reading,
    refuse_if_moved,
    revision_of,
    upgrade,
)
from gateway.store.errors import StoreError
from gateway.store.locks import AgentLock
from gateway.store.schema import agents, metadata, replicas

_ROWS_AT_ONCE = 500


class Migration(NamedTuple):
    store: str
    old_format: str | None
    format: str
    copy: str | None


def migrate(data_dir: Path, database_url: str | None) -> Migration:
    """A service may be running, of this release or an older one. Raises StoreError, having upgraded nothing."""
    if not database_url:
        refuse_if_moved(data_dir)
    engine, copy = open_engine(data_dir, database_url, create=False), None
    try:
        with explained(engine):
            with reading(engine) as reader:
                found = revision_of(reader)
            if found != REVISIONS[-1]:
                if not database_url:
                    copy = _keep_copy(engine, data_dir / f"{SQLITE_FILE}.{found}.bak")
                with engine.begin() as connection:
                    upgrade(connection)
    finally:
        engine.dispose()
    return Migration(describe(engine), found, REVISIONS[-1], copy)


def _keep_copy(engine: Engine, path: Path) -> str:
    """A copy that was cut short never has the name of a whole one."""
    draft = path.with_suffix(".partial")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        with (
            contextlib.closing(engine.raw_connection()) as old,
            contextlib.closing(sqlite3.connect(draft)) as new,
        ):
            old.backup(new)
        return str(draft.replace(path))
    except (OSError, sqlite3.Error) as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise StoreError(
            f"Cannot copy the store to {path}: {error}. It was not upgraded. "
            "Check that the folder is writable and has room for a copy."
        ) from None


def move_store(data_dir: Path, database_url: str) -> dict[str, int]:
    """Copy everything or nothing, in the format that it has. Returns each table's number of rows."""
    with contextlib.ExitStack() as stack:
        source = open_engine(data_dir, None, create=False)
        stack.callback(source.dispose)
        stack.enter_context(explained(source))
        with reading(source) as connection:
            for name, pubkey in overview.names(connection).values():
                stack.enter_context(_kept_from_starting(data_dir, name, pubkey))
        # Opened after the locks are held, so that it sees the last that a service wrote.
        old = stack.enter_context(reading(source))
        revision, tables = revision_of(old), _tables(old)
        assert revision
        target = connect(data_dir, database_url, create=True)
        stack.callback(target.dispose)
        with explained(target), target.begin() as new:
            upgrade(new, revision)
            _claim_empty(new, _tables(new))
            # A move that was cut short after it had marked the store can be run again.
            if moved_to(data_dir) != describe(target):
                refuse_if_moved(data_dir)
            counts = {table.name: _copy(table, old, new) for table in tables}
            new.execute(update(agents).values(replica=None))
            new.execute(text(f"ANALYZE {', '.join(counts)}"))
            # Before the commit, so that there is never a moment with two stores that a service would run on.
            _mark_as_moved(data_dir / MOVED_FILE, describe(target))
        return counts


def _mark_as_moved(path: Path, target: str) -> None:
    try:
        path.write_text(target + "\n", "utf-8")
    except OSError as error:
        raise StoreError(
            f"Cannot write {path}: {error.strerror}, so nothing was copied. Make the folder writable."
        ) from None


def _tables(connection: Connection) -> list[Table]:
    """Those that this store's format has. Replicas are processes, and none of them moves along."""
    present = inspect(connection).get_table_names()
    return [table for table in metadata.sorted_tables if table.name in present and table is not replicas]


@contextlib.contextmanager
def _kept_from_starting(data_dir: Path, name: str, pubkey: str) -> Iterator[None]:
    lock = AgentLock(data_dir, pubkey)
    if not lock.acquire():
        raise StoreError(f"A service is running agent {name} on this store. Stop it, then move the store.")
    try:
        yield
    finally:
        lock.release()


def _claim_empty(new: Connection, tables: Sequence[Table]) -> None:
    new.execute(text(f"LOCK TABLE {', '.join(table.name for table in tables)} IN EXCLUSIVE MODE"))
    if used := [table.name for table in tables if _count(new, table)]:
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
        columns = [table.c[column["name"]] for column in inspect(old).get_columns(table.name)]
        for rows in old.execute(select(*columns)).partitions(_ROWS_AT_ONCE):
            yield [row._asdict() for row in rows]


def _count(connection: Connection, table: Table) -> int:
    return connection.execute(select(func.count()).select_from(table)).scalar_one()
