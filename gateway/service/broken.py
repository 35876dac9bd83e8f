"""Telling `status` which agents this process cannot run."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from gateway.store import locks, roster
from gateway.store.database import Database
from gateway.store.errors import StoreError


class BrokenRecord:
    """Processes that share a store keep their own rows, and clear away those of processes that have gone."""

    def __init__(self, database: Database, data_dir: Path) -> None:
        self._database = database
        self._data_dir = data_dir
        self._lock = locks.process_lock(data_dir, database.replica)
        self._recorded: dict[str, str] | None = {}
        self._replicas: set[str] | None = None

    async def update(self, broken: dict[str, str], replicas: Collection[str]) -> None:
        """`replicas` are the living ones. SQLite has none, so there the clearing is done once."""
        database = self._database
        if self._replicas != set(replicas):
            self._replicas = set(replicas)
            await database.run(lambda connection: roster.forget_broken(connection, living=self._living()))
        if broken != self._recorded:
            if broken and not database.is_shared and not self._lock.is_held():
                with contextlib.suppress(StoreError):
                    self._lock.acquire()
            self._recorded = broken
            await database.run(roster.set_broken, database.replica, broken)

    def doubt(self) -> None:
        """Another replica may have taken this one for dead, and cleared its rows."""
        self._recorded = None

    def close(self) -> None:
        self._lock.release()

    def _living(self) -> Collection[str]:
        return self._replicas or locks.living_processes(self._data_dir)
