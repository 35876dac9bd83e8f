"""Finding a store that is corrupt or gone."""

import asyncio
import contextlib
import shutil
import sqlite3

import pytest

from gateway.store import probe
from gateway.store.engine import SQLITE_FILE, open_engine
from gateway.store.errors import NoStore, StoreError
from tests.store.sample import populate
from tests.support.waiting import until


@pytest.fixture
async def reports(tmp_path, monkeypatch):
    """What a service would be told about the store in `data`."""
    for name in ("_LOOK_SECONDS", "_LEAST_SECONDS_BETWEEN_CHECKS"):
        monkeypatch.setattr(probe, name, 0.01)
    monkeypatch.setattr(probe, "_SHARE_OF_A_CORE", 1)
    engine, reports = populate(open_engine(tmp_path / "data", None)).engine, []
    assert "is writable" in probe.examine(tmp_path / "data", None)
    watching = asyncio.create_task(probe.watch(engine, reports.append))
    await asyncio.sleep(0.05)
    assert reports == []
    yield reports
    assert watching.cancel()
    await asyncio.wait([watching])
    engine.dispose()


@pytest.mark.parametrize("name", ["inbox", "turns_by_start"])
async def test_one_corrupt_page_is_found(tmp_path, reports, name):
    path = tmp_path / "data" / SQLITE_FILE
    with contextlib.closing(sqlite3.connect(path)) as store:
        store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (page,) = store.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [name]).fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)

    assert "is corrupt" in (await until(lambda: reports))[0]
    with pytest.raises(StoreError, match=r"is corrupt.*restore a backup"):
        probe.examine(path.parent, None)


@pytest.mark.parametrize("delete", [shutil.rmtree, lambda folder: (folder / SQLITE_FILE).unlink()])
async def test_a_store_that_is_deleted_under_the_service_is_missed(tmp_path, reports, delete):
    delete(tmp_path / "data")

    assert "was deleted" in (await until(lambda: reports))[0]
    with pytest.raises(StoreError, match="was deleted while the service was using it"):
        probe.examine(tmp_path / "data", None)


async def test_a_folder_that_was_moved_is_not_made_again(tmp_path, reports):
    (tmp_path / "data").rename(tmp_path / "elsewhere")

    assert "was moved" in (await until(lambda: reports))[0]
    assert not (tmp_path / "data").exists()


def test_examining_makes_no_store(tmp_path, database_url):
    assert "The first run will make" in probe.examine(tmp_path, database_url)

    with pytest.raises(NoStore):
        open_engine(tmp_path, database_url, create=False)
