"""What the commands that work on the store have in common."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from gateway.cli.output import WRONG_USAGE, fail, printable
from gateway.config.sources import Sources

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

OfAgent = Annotated[
    str | None, typer.Option("--agent", metavar="NAME", help="Only this agent, by name or public key.")
]


class Store(NamedTuple):
    engine: "Engine"
    reader: "Connection"
    data_dir: Path


@contextlib.contextmanager
def opened(sources: Sources, *, may_be_missing: bool = False) -> Iterator[Store]:
    """Never creates a store. A failure exits with 1, except that `may_be_missing` lets NoStore through."""
    from gateway.config.load import load_service
    from gateway.store.engine import explained, open_engine, reading
    from gateway.store.errors import NoStore, StoreError

    service = load_service(sources)
    try:
        engine = open_engine(service.data_dir, service.database_url, create=False)
        try:
            with explained(engine), reading(engine) as reader:
                yield Store(engine, reader, service.data_dir)
        finally:
            engine.dispose()
    except StoreError as error:
        if may_be_missing and isinstance(error, NoStore):
            raise
        fail(str(error))


def agent_ids(store: Store, wanted: str | None) -> list[int]:
    """The agents that `--agent` names, or all of them."""
    from gateway.nostr import nip19
    from gateway.store import overview

    known = overview.names(store.reader)
    if wanted is None:
        return list(known)
    key = wanted.lower()
    if key.startswith("npub1"):
        with contextlib.suppress(ValueError):
            key = nip19.decode(key)[1].hex()
    found = [agent for agent, (name, pubkey) in known.items() if name == wanted or pubkey == key]
    if not found:
        names = ", ".join(sorted({name for name, _ in known.values()})) or "none"
        fail(f"--agent names no agent of this store. It has: {names}.", WRONG_USAGE)
    return found


def id_prefix(text: str) -> str:
    """An id, or its start, in hex. What is refused is not quoted: it may be a key that was pasted by mistake."""
    from gateway.nostr import nip19

    text = text.strip().lower()
    if re.fullmatch("[0-9a-f]{1,64}", text):
        return text
    if not text.removeprefix("nostr:").startswith(("note1", "nevent1")):
        fail("That is not an id. Give it in hex, or its start, or as note1… or nevent1….", WRONG_USAGE)
    try:
        return nip19.decode_event_id(text)
    except ValueError as error:
        fail(f"That is not an event id: {error}. Copy it again.", WRONG_USAGE)


def print_columns(rows: Sequence[Sequence[object]]) -> None:
    """One line for each row. Rich's tables cost more to import and to fill than these commands take in all."""
    cells = [[printable(" ".join(str(cell).split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
