import pytest

from gateway.store.database import Database
from gateway.store.engine import open_engine
from tests.store.bench import Bench
from tests.support.postgres import database_url, postgres, postgres_url  # noqa: F401


@pytest.fixture
def engine(tmp_path, database_url):  # noqa: F811
    engine = open_engine(tmp_path, database_url)
    yield engine
    engine.dispose()


@pytest.fixture
def store(engine):
    return Bench(engine)


@pytest.fixture
async def database(engine):
    database = Database(engine)
    yield database
    await database.close()
