"""Alembic's entry point. The caller supplies the connection, already in a transaction that holds the lock."""

from typing import Any

from alembic import context
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import CreateIndex


@compiles(CreateIndex, "postgresql")
def _with_sqlites_condition(create: CreateIndex, compiler: Any, **options: Any) -> Any:
    """A partial index is declared once, with `sqlite_where`."""
    dialects = create.element.dialect_options
    dialects["postgresql"]["where"] = dialects["sqlite"]["where"]
    return compiler.visit_create_index(create, **options)


context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
