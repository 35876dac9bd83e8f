"""What the commands that work on the store have in common."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.output import warn
from gateway.config.sources import Sources

if TYPE_CHECKING:
    from sqlalchemy import Connection

OfAgent = Annotated[
    str | None, typer.Option("--agent", metavar="NAME", help="Only this agent, by name or public key.")
]


@contextlib.contextmanager
def opened(sources: Sources, *, to_change: bool = False) -> Iterator["Connection"]:
    """A reader of the store as it is: none is created or upgraded. Raises StoreError."""
    from gateway.config.load import load_service
    from gateway.store.engine import explained, moved_to, open_engine, reading, refuse_if_moved

    service = load_service(sources)
    if not service.database_url and (target := moved_to(service.data_dir)):
        if to_change:
            refuse_if_moved(service.data_dir)
        warn(f"this store was moved to {target}, and is out of date. Set BUZZ_GATEWAY_DATABASE_URL.")
    engine = open_engine(service.data_dir, service.database_url, create=False)
    try:
        with explained(engine), reading(engine) as reader:
            yield reader
    finally:
        engine.dispose()
