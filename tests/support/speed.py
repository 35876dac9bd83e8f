"""What keeps the suite quick. Neither changes what a test sees."""

import gc

from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite
from sqlalchemy.util import LRUCache

# The modules and the collected tests live for the whole run, so walking them finds no garbage.
gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()


# Each test has an engine of its own, and would spend a quarter of its time compiling the same statements.
# SQLAlchemy's cache is keyed by the dialect object, so those must count as equal.
_compiled = LRUCache(2000)
SQLiteDialect_pysqlite.__eq__ = lambda one, other: type(one) is type(other)
SQLiteDialect_pysqlite.__hash__ = lambda _: 0
SQLiteDialect_pysqlite.engine_created = staticmethod(
    lambda engine: engine.update_execution_options(compiled_cache=_compiled)
)
