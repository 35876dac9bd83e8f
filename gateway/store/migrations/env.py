"""Alembic's entry point. The caller supplies the connection, already in a transaction that holds the lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
