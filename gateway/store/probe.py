"""Testing a store without changing it."""

from sqlalchemy import Engine, false, update

from gateway.store.engine import explained
from gateway.store.schema import agents


def try_writing(engine: Engine) -> None:
    """Raises StoreError if a write would be refused."""
    with explained(engine), engine.begin() as connection:
        connection.execute(update(agents).where(false()).values(name=agents.c.name))
