import contextlib

import pytest

from gateway.store.database import Database
from gateway.store.engine import open_engine
from gateway.store.schema import metadata
from tests.store.bench import Bench
from tests.support.postgres import BOTH, database_url, postgres, postgres_url  # noqa: F401


@pytest.fixture(scope="session")
def engines(request, tmp_path_factory):
    """One store of each kind. Migrating, and compiling statements afresh, would be most of a test's time."""
    opened = {}
    with contextlib.ExitStack() as stack:

        def get(kind):
            if kind not in opened:
                url = (
                    stack.enter_context(request.getfixturevalue("postgres").schema())
                    if kind != "sqlite"
                    else None
                )
                opened[kind] = open_engine(tmp_path_factory.mktemp("store"), url)
                stack.callback(opened[kind].dispose)
            return opened[kind]

        yield get


@pytest.fixture(params=BOTH)
def store(request, engines):
    """Agent 1 of an otherwise empty store."""
    engine = engines(request.param)
    with engine.begin() as connection:
        for table in metadata.sorted_tables:
            connection.execute(table.delete())
        if request.param != "sqlite":
            connection.exec_driver_sql("SELECT setval('agents_id_seq', 1, false)")
    return Bench(engine)


@pytest.fixture
async def database(store):
    database = Database(store.engine)
    yield database
    await database.close()
