"""Upgrading a store of each earlier format. These tests follow the newest format by themselves."""

import contextlib
import sqlite3
import subprocess
import sys

import pytest
from sqlalchemy import inspect

from gateway.model.states import State
from gateway.store import backlog, channels, conversations, dead_letters, moving, reports
from gateway.store.engine import REVISIONS, SQLITE_FILE, connect, open_engine, reading, revision_of, upgrade
from gateway.store.errors import StoreError
from tests.store.bench import Bench, entry
from tests.store.sample import DUMPS, everything, restore, tables_of
from tests.support.postgres import on_postgres

RELEASED = "0001"

# Migrates again and again, killed after its first table and then after each revision, until it gets through.
KILLED_AGAIN_AND_AGAIN = """
import itertools, os, pathlib, signal, sys
import alembic.command, psycopg
from sqlalchemy import Engine, event
from gateway.store import moving

for kills in itertools.count():
    if os.fork() == 0:
        revisions = itertools.count(1)

        @event.listens_for(Engine, "after_cursor_execute")
        def die(_connection, _cursor, statement, *_):
            is_stamp = statement.startswith("UPDATE alembic_version")
            if (is_stamp and next(revisions) == kills) or (kills == 0 and "CREATE TABLE" in statement):
                os.kill(os.getpid(), signal.SIGKILL)

        assert moving.migrate(pathlib.Path(sys.argv[1]), sys.argv[2] or None).old_format == sys.argv[3]
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        print(kills)
        sys.exit(code)
"""


@pytest.fixture
def engine(tmp_path, database_url):
    """On an empty database."""
    engine = connect(tmp_path, database_url, create=True)
    yield engine
    engine.dispose()


def shape(engine):
    """Each table's columns, indexes and constraints, as text by name."""
    found, shapes = inspect(engine), {}
    for table in found.get_table_names():
        rules = (found.get_check_constraints, found.get_unique_constraints, found.get_foreign_keys)
        shapes[table] = {
            "columns": {
                each["name"]: each | {"type": str(each["type"])} for each in found.get_columns(table)
            },
            "indexes": {
                each["name"]: (each["unique"], each["column_names"]) for each in found.get_indexes(table)
            },
            "rules": [found.get_pk_constraint(table), *(sorted(map(str, get(table))) for get in rules)],
        }
    return shapes


def assert_whole(engine):
    store = Bench(engine)
    assert store.direct(revision_of) == REVISIONS[-1]
    assert store.direct(reports.backlogs)[store.agent].states == dict.fromkeys(State, 1) | {State.DONE: 2}
    assert [message.text for message in store(backlog.next_batch)] == ["queued \0 é"]
    assert [message.text for message in store(backlog.running)] == ["running"]
    assert [part.event.content for part in store.due()] == ["reply to unsent 0"]
    assert [letter.reason for letter in store.direct(dead_letters.find)] == ["auth"]
    assert store(channels.load)[0].channel.name == "general\0"
    assert store(conversations.saved_session, "main").turns == 3
    assert store.row(store.add(entry(id="0" * 64))).seq == 9


@pytest.mark.parametrize("revision", REVISIONS)
def test_each_format_has_a_dump_that_its_migration_still_gives(tmp_path, revision):
    assert (DUMPS / f"{revision}.sql").exists(), "run `make freeze-format`"
    restore(revision, tmp_path)
    frozen, made = open_engine(tmp_path, None, create=False), connect(tmp_path / "new", None, create=True)
    with made.begin() as connection:
        upgrade(connection, revision)

    assert shape(frozen) == shape(made)
    assert [name for name, rows in everything(frozen, tables_of(frozen)).items() if not rows] == []
    frozen.dispose()
    made.dispose()


def test_a_new_store_is_what_the_migrations_give(tmp_path):
    new, migrated = open_engine(tmp_path, None), connect(tmp_path / "migrated", None, create=True)
    with migrated.begin() as connection:
        upgrade(connection)

    def indexes(engine):
        in_order = "SELECT name, sql FROM sqlite_master WHERE type = 'index' ORDER BY tbl_name, rowid"
        with reading(engine) as connection:
            return connection.exec_driver_sql(in_order).all()

    assert (shape(new), indexes(new)) == (shape(migrated), indexes(migrated))
    new.dispose()
    migrated.dispose()


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_store_of_each_format_opens_whole(tmp_path, database_url, engine, revision):
    restore(revision, tmp_path, database_url)
    tables = tables_of(engine)
    before = everything(engine, tables)
    assert [name for name, rows in before.items() if not rows] == ["replicas"] * bool(database_url)

    open_engine(tmp_path, database_url).dispose()

    assert everything(engine, tables) == before
    assert_whole(engine)


def test_an_upgrade_that_is_killed_half_way_leaves_the_old_format(tmp_path, database_url, engine):
    restore(RELEASED, tmp_path, database_url)

    script = [sys.executable, "-c", KILLED_AGAIN_AND_AGAIN, tmp_path, database_url or "", RELEASED]
    kills = int(subprocess.check_output(script))

    assert kills == len(REVISIONS)
    assert_whole(engine)


def test_a_revision_only_adds_what_an_older_replica_can_ignore(engine):
    old = {}
    for revision in REVISIONS:
        with engine.begin() as connection:
            upgrade(connection, revision)
        new = shape(engine)
        for table, before in old.items():
            assert new[table]["rules"] == before["rules"], (revision, table)
            for kind, is_harmless in (
                ("columns", lambda it: it["nullable"]),
                ("indexes", lambda it: not it[0]),
            ):
                after = dict(new[table][kind])
                assert {name: after.pop(name, None) for name in before[kind]} == before[kind], revision
                assert all(map(is_harmless, after.values())), (revision, after)
        old = new


def test_a_connection_of_the_released_format_writes_on_through_an_upgrade(tmp_path, database_url, engine):
    """tests/real/test_upgrade.py runs the release itself, which needs the repository's history."""
    restore(RELEASED, tmp_path, database_url)
    tables = tables_of(engine)
    before = everything(engine, tables)

    def rewrite_every_row(connection):
        with connection.begin():
            for table in tables.values():
                if rows := connection.execute(table.delete().returning(table)).mappings().all():
                    connection.execute(table.insert(), rows)

    with engine.connect() as connection:
        if database_url:
            # The release has the server prepare its statements, and a changed table can invalidate those.
            connection.connection.driver_connection.prepare_threshold = 1
        for _ in range(2):
            rewrite_every_row(connection)
        moving.migrate(tmp_path, database_url)
        rewrite_every_row(connection)

    assert everything(engine, tables) == before


@on_postgres
def test_an_upgrade_gives_way_when_a_table_stays_locked(tmp_path, postgres_url, monkeypatch):
    monkeypatch.setattr("gateway.store.postgres._LOCK_TIMEOUT", "10ms")
    restore(RELEASED, tmp_path, postgres_url)
    engine = open_engine(tmp_path, postgres_url, create=False)

    with reading(engine) as backup:
        backup.exec_driver_sql("LOCK TABLE agents IN ACCESS SHARE MODE")
        with pytest.raises(StoreError, match=r"lock timeout.*not locked by another program"):
            moving.migrate(tmp_path, postgres_url)
        assert revision_of(backup) == RELEASED
    engine.dispose()


def test_migrate_first_keeps_a_private_copy_with_what_is_only_in_the_log(tmp_path):
    restore(RELEASED, tmp_path)
    copy = tmp_path / f"{SQLITE_FILE}.{RELEASED}.bak"
    with contextlib.closing(sqlite3.connect(tmp_path / SQLITE_FILE, isolation_level=None)) as service:
        service.execute("UPDATE agents SET name = 'renamed'")
        before = list(service.iterdump())
        copy.mkdir()
        with pytest.raises(StoreError, match=r"Cannot copy.*not upgraded"):
            moving.migrate(tmp_path, None)
        assert list(service.iterdump()) == before
        copy.rmdir()

        assert moving.migrate(tmp_path, None).copy == str(copy)
        assert moving.migrate(tmp_path, None).copy is None

    with contextlib.closing(sqlite3.connect(copy)) as kept:
        assert list(kept.iterdump()) == before
    assert (copy.stat().st_mode & 0o077, list(tmp_path.glob("*.partial"))) == (0, [])
