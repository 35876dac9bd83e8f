"""Testing a store without changing it: once for `doctor`, and again and again for the service."""

import asyncio
import contextlib
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import Engine, false, update

from gateway.store.engine import (
    REVISIONS,
    SQLITE_FILE,
    cause,
    connect,
    describe,
    explained,
    open_engine,
    open_read_only,
    reading,
    refuse_if_moved,
    revision_of,
    upgrade,
)
from gateway.store.errors import NoStore, StoreError, is_corruption
from gateway.store.locks import AgentLock
from gateway.store.schema import agents

_LOOK_SECONDS = 1.0
_LEAST_SECONDS_BETWEEN_CHECKS = 10.0
# Checking reads the whole file, so a large store is checked less often.
_SHARE_OF_A_CORE = 1 / 5000
_DELETED_LOCK = "store-deleted"


def examine(data_dir: Path, database_url: str | None) -> str:
    """Says how the store is. Raises StoreError if a service could not rely on it."""
    if not database_url:
        refuse_if_moved(data_dir)
        if AgentLock(data_dir, _DELETED_LOCK).is_held():
            raise StoreError(_gone(data_dir / SQLITE_FILE, "deleted"))
    try:
        engine = open_engine(data_dir, database_url, create=False)
    except NoStore:
        return _try_creating(data_dir, database_url)
    try:
        with explained(engine):
            if not database_url:
                with contextlib.closing(open_read_only(data_dir / SQLITE_FILE)) as reader:
                    if damage := _corruption(reader, data_dir / SQLITE_FILE):
                        raise StoreError(damage)
            with engine.begin() as connection:
                connection.execute(update(agents).where(false()).values(name=agents.c.name))
            with reading(engine) as connection:
                revision = revision_of(connection)
    finally:
        engine.dispose()
    older = f" It is in format {revision}, which `run` or `migrate` will upgrade." * (
        revision != REVISIONS[-1]
    )
    return f"{describe(engine)} is writable.{older}"


async def watch(engine: Engine, report: Callable[[str], None]) -> None:
    """Reports what writing would not show: that a SQLite store is gone or corrupt. It runs until it is cancelled."""
    if engine.dialect.name == "sqlite":
        path = Path(describe(engine))
        await asyncio.gather(_watch_file(path, report), _watch_pages(path, report))


def _try_creating(data_dir: Path, database_url: str | None) -> str:
    if not database_url:
        return f"The first run will make it in {data_dir}."
    engine = connect(data_dir, database_url, create=True)
    try:
        with explained(engine), engine.connect() as connection:
            upgrade(connection, REVISIONS[0])
            connection.rollback()
    finally:
        engine.dispose()
    return f"{describe(engine)} is writable. The first run will make the store there."


async def _watch_file(path: Path, report: Callable[[str], None]) -> None:
    # The folder is held and not the file, because closing any descriptor of that would drop SQLite's locks.
    try:
        opened, folder = path.stat(), os.open(path.parent, os.O_RDONLY)
    except OSError:
        report(_gone(path, "deleted or moved"))
        return
    lock = AgentLock(path.parent, _DELETED_LOCK)

    def is_at(name: Path | str, folder: int | None = None) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.stat(name, dir_fd=folder), opened)
        return False

    try:
        while is_at(path):
            await asyncio.sleep(_LOOK_SECONDS)
        was_moved = is_at(path.name, folder)
        # Whatever is deleting the folder gets time to finish before the lock makes it anew.
        await asyncio.sleep(_LOOK_SECONDS)
        if not was_moved:
            # This is how `doctor` tells a deleted store from one that was never made.
            with contextlib.suppress(OSError, StoreError):
                path.parent.mkdir(mode=0o700, exist_ok=True)
                lock.acquire()
        report(_gone(path, "moved" if was_moved else "deleted or replaced"))
        await asyncio.Future()
    finally:
        lock.release()
        os.close(folder)


async def _watch_pages(path: Path, report: Callable[[str], None]) -> None:
    def check(reader: sqlite3.Connection) -> tuple[str | None, float]:
        began = time.thread_time()
        with contextlib.closing(reader):
            return _corruption(reader, path), time.thread_time() - began

    while True:
        damage, took = None, 0.0
        # Any other failure also stops the writer, which reports it.
        with contextlib.suppress(sqlite3.Error):
            # A connection that stayed open would check its cache and not the file.
            reader = open_read_only(path)
            try:
                damage, took = await asyncio.to_thread(check, reader)
            finally:
                with contextlib.suppress(sqlite3.Error):
                    reader.interrupt()
        if damage:
            report(damage)
            return
        await asyncio.sleep(max(_LEAST_SECONDS_BETWEEN_CHECKS, took / _SHARE_OF_A_CORE))


def _corruption(reader: sqlite3.Connection, path: Path) -> str | None:
    try:
        # Each thread that runs this keeps the memory of the cache, which a single pass has little use for.
        reader.execute("PRAGMA cache_size = 16")
        found = reader.execute("PRAGMA quick_check(1)").fetchone()[0].splitlines()[-1]
    except sqlite3.DatabaseError as error:
        if not is_corruption(error):
            raise
        found = cause(error)
    if found == "ok":
        return None
    return (
        f"The store {path} is corrupt: {found}. Stop the service, then restore a backup, "
        "or save what is left with sqlite3's .recover."
    )


def _gone(path: Path, how: str) -> str:
    return (
        f"The store {path} was {how} while the service was using it, so what it writes now will not be found "
        "at the next start. Let waiting messages finish, stop the service, and put back the store or a backup."
    )
