"""Opening the store: connecting, checking its format and migrating it."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateTable

from gateway.model.text import one_line
from gateway.store.errors import NoStore, StoreError, is_corruption

REVISIONS = ("0001", "0002", "0003", "0004", "0005", "0006", "0007", "0008", "0009", "0010", "0011")
"""Every format that this release can open, oldest first."""

SQLITE_FILE = "gateway.db"
MOVED_FILE = f"{SQLITE_FILE}.moved"
NEEDS_EXTRA = "PostgreSQL needs the `postgres` extra: pip install '.[postgres]'."


def open_engine(data_dir: Path, database_url: str | None, *, create: bool = True) -> Engine:
    """With `create`, the store is made or upgraded to the newest format. Without, it is left as it is.

    Raises StoreError, having changed nothing, if there is no store that this release can use.
    """
    if create and not database_url:
        refuse_if_moved(data_dir)
    engine = connect(data_dir, database_url, create=create)
    try:
        with explained(engine):
            revision = _revision_as_found(engine)
            if revision is None and not create:
                raise _no_store(describe(engine))
            if create and engine.dialect.name == "sqlite":
                # Also for a store that was restored from a dump, which does not carry the mode.
                _use_write_ahead_log(engine)
            if create and revision != REVISIONS[-1]:
                with engine.begin() as connection:
                    is_new_file = engine.dialect.name == "sqlite" and revision_of(connection) is None
                    (_create_newest if is_new_file else upgrade)(connection)
    except StoreError:
        engine.dispose()
        raise
    return engine


def connect(data_dir: Path, database_url: str | None, *, create: bool) -> Engine:
    """An engine on a database that has not been looked at."""
    return _postgres_engine(database_url) if database_url else _sqlite_engine(data_dir / SQLITE_FILE, create)


def open_read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, check_same_thread=False)


def moved_to(data_dir: Path) -> str | None:
    """Where `move-store` has taken this folder's store, if it has."""
    try:
        return one_line((data_dir / MOVED_FILE).read_text("utf-8", "replace"), 500) or "PostgreSQL"
    except OSError:
        return None


def refuse_if_moved(data_dir: Path) -> None:
    if target := moved_to(data_dir):
        raise StoreError(
            f"The store in {data_dir} was moved to {target}. Set BUZZ_GATEWAY_DATABASE_URL to that database. "
            f"To go back to this copy, which will answer again what was answered since, delete {data_dir / MOVED_FILE}."
        )


@contextlib.contextmanager
def reading(engine: Engine) -> Iterator[Connection]:
    """A connection that takes no write lock."""
    with engine.connect() as connection:
        yield connection.execution_options(read_only=True)


@contextlib.contextmanager
def explained(engine: Engine) -> Iterator[None]:
    """Turn a database failure into a StoreError that names the store and what to check."""
    try:
        yield
    except (DBAPIError, sqlite3.Error) as error:
        if is_corruption(error):
            fix = "It is corrupt: stop the service, then restore a backup"
        elif engine.dialect.name == "sqlite":
            fix = (
                "Check that BUZZ_GATEWAY_DATA_DIR is writable, has room, and is not locked by another program"
            )
        else:
            fix = "Check BUZZ_GATEWAY_DATABASE_URL, and that the database is up and not locked by another program"
        raise StoreError(f"Cannot use the store {describe(engine)}: {cause(error)}. {fix}.") from None


def describe(engine: Engine) -> str:
    url = engine.url
    return (
        str(url.database)
        if engine.dialect.name == "sqlite"
        else f"{url.database} on {url.host or 'this host'}"
    )


def cause(error: Exception) -> str:
    """The driver's first line: the statement and its parameters may hold message text."""
    return one_line(str(getattr(error, "orig", error)).partition("\n")[0], 200)


def _no_store(where: str) -> NoStore:
    return NoStore(
        f"There is no store at {where} yet. If the service has run, give this command the same "
        "BUZZ_GATEWAY_DATA_DIR, BUZZ_GATEWAY_DATABASE_URL or --env-file."
    )


def _sqlite_engine(path: Path, create: bool) -> Engine:
    try:
        if not path.exists():
            if not create:
                raise _no_store(str(path))
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives its journal files the mode of the database.
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError as error:
        raise StoreError(
            f"Cannot open the store {path}: {error.strerror}. Set BUZZ_GATEWAY_DATA_DIR to a writable folder."
        ) from None
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": 3, "isolation_level": None},
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def set_up(connection: sqlite3.Connection, _record: Any) -> None:
        connection.execute("PRAGMA synchronous = FULL")
        # Event ids are random, so a burst touches their whole index. This keeps it in memory, and has a page that
        # is written again and again copied from the log less often.
        connection.execute("PRAGMA cache_size = -8192")
        connection.execute("PRAGMA wal_autocheckpoint = 3000")
        connection.execute("PRAGMA journal_size_limit = 16777216")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that starts as a reader fails at once, without waiting, if it later needs to write.
        read_only = connection.get_execution_options().get("read_only")
        connection.connection.cursor().execute("BEGIN" if read_only else "BEGIN IMMEDIATE")

    return engine


def _postgres_engine(database_url: str) -> Engine:
    try:
        from gateway.store import postgres
    except ImportError:
        raise StoreError(NEEDS_EXTRA) from None
    return postgres.engine_for(database_url)


def _revision_as_found(engine: Engine) -> str | None:
    path = Path(engine.url.database or "")
    if engine.dialect.name == "sqlite" and Path(f"{path}-wal").exists():
        # A connection that may write would fold a crashed process's log into the file as it closed.
        engine = create_engine(engine.url, creator=lambda: open_read_only(path), poolclass=NullPool)
    with reading(engine) as connection:
        return revision_of(connection)


def revision_of(connection: Connection) -> str | None:
    """None for an empty database. Raises StoreError for a format that this release does not know."""
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if revision is not None and revision not in REVISIONS:
        raise StoreError(
            f"The store {describe(connection.engine)} is in format {one_line(revision, 40)}, from a newer release; "
            f"this one reads up to {REVISIONS[-1]}. It was left untouched. Upgrade buzz-gateway, or restore a backup."
        )
    return revision


def require_newest_format(connection: Connection) -> None:
    if (revision := revision_of(connection)) != REVISIONS[-1]:
        raise StoreError(
            f"The store {describe(connection.engine)} is in format {revision}, and this command needs {REVISIONS[-1]}. "
            "Upgrade it with `buzz-gateway migrate`, or start this release's `run`."
        )


def upgrade(connection: Connection, to: str = REVISIONS[-1]) -> None:
    """Bring an older or empty store to this format. The caller's transaction makes it all or nothing."""
    from alembic import command, config  # 11 MiB that an up-to-date store never needs.

    if connection.dialect.name == "postgresql":
        from gateway.store import postgres

        postgres.lock_for_migration(connection)
    # Another process may have migrated while this one waited for the lock.
    if (revision_of(connection) or "") < to:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "gateway.store:migrations")
        command.upgrade(settings, to)


def _create_newest(connection: Connection) -> None:
    """What the migrations give on SQLite, without the time and memory that a first start would spend on them."""
    from gateway.store.schema import metadata

    for table in metadata.sorted_tables:
        connection.execute(CreateTable(table))
        # SQLite chooses between equally good indexes by the order in which they were made.
        for index in sorted(table.indexes, key=lambda index: str(index.name)):
            index.create(connection)
    connection.exec_driver_sql(
        "CREATE TABLE alembic_version "
        "(version_num VARCHAR(32) NOT NULL, CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num))"
    )
    connection.exec_driver_sql("INSERT INTO alembic_version VALUES (?)", (REVISIONS[-1],))


def _use_write_ahead_log(engine: Engine) -> None:
    with contextlib.closing(engine.raw_connection()) as connection:
        for tries_left in reversed(range(20)):
            try:
                connection.cursor().execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError:
                # This switch does not wait for a lock, and another process may be making the same store.
                if not tries_left:
                    raise
                time.sleep(0.1)
