"""Creating and refusing stores."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import CheckConstraint, inspect, text

from gateway.store import schema
from gateway.store.engine import REVISIONS, open_engine
from gateway.store.errors import NoStore, StoreError
from tests.store.bench import Bench
from tests.store.sample import everything, populate


@pytest.fixture
def engine(tmp_path, database_url):
    """Freshly migrated."""
    engine = open_engine(tmp_path, database_url)
    yield engine
    engine.dispose()


def test_the_known_formats_are_the_migrations():
    config = Config()
    config.set_main_option("script_location", "gateway.store:migrations")

    assert (
        tuple(each.revision for each in ScriptDirectory.from_config(config).walk_revisions())[::-1]
        == REVISIONS
    )


def test_the_migrations_give_the_schema(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        # Alembic compares neither checks nor the conditions of indexes.
        found, dialect = inspect(connection), engine.dialect.name
        for table in schema.metadata.sorted_tables:
            checks = {
                each.name: str(each.sqltext)
                for each in table.constraints
                if isinstance(each, CheckConstraint)
            }
            partial = {each.name: str(each.kwargs["sqlite_where"]) for each in table.indexes if each.kwargs}
            found_checks = {each["name"]: each["sqltext"] for each in found.get_check_constraints(table.name)}
            found_partial = {
                each["name"]: str(where)
                for each in found.get_indexes(table.name)
                if (where := each.get("dialect_options", {}).get(f"{dialect}_where")) is not None
            }
            partial = {name: where for name, where in partial.items() if where != "None"}
            # PostgreSQL respells them.
            same = dict if dialect == "sqlite" else set
            assert (same(found_checks), same(found_partial)) == (same(checks), same(partial))


def test_first_starts_at_the_same_moment_all_succeed(tmp_path, database_url):
    together = threading.Barrier(4)

    def start(_):
        together.wait()
        engine = open_engine(tmp_path / "new", database_url)
        agent = Bench(engine).agent
        engine.dispose()
        return agent

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(start, range(4)))) == 1


def test_a_newer_store_is_refused_untouched(engine, tmp_path, database_url):
    populate(engine)
    with engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    before = everything(engine)
    # What a crash leaves: a log that has not been folded into the file.
    crashed = shutil.copytree(tmp_path, tmp_path / "crashed", ignore=shutil.ignore_patterns("*-shm"))
    engine.dispose()

    for folder in (tmp_path, crashed):
        files = {path: path.read_bytes() for path in folder.glob("gateway.db*")}
        with pytest.raises(StoreError, match=r"format 9999, from a newer release.*Upgrade"):
            open_engine(folder, database_url)
        assert {path: path.read_bytes() for path in files} == files
    assert everything(engine) == before


def test_a_store_is_not_created_unless_asked_for(tmp_path, database_url):
    for _ in range(2):
        with pytest.raises(NoStore):
            open_engine(tmp_path / "data", database_url, create=False)

    assert list(tmp_path.iterdir()) == []


def test_a_sqlite_store_is_private_and_its_commits_durable(tmp_path):
    engine = open_engine(tmp_path / "odd ?#% name", None)
    with engine.connect() as connection:
        pragmas = [
            connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "synchronous")
        ]
        open_engine(tmp_path / "odd ?#% name", None).dispose()

    assert pragmas == ["wal", 2]
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    engine.dispose()
