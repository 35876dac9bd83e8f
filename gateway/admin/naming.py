"""The names that the store knows for keys and channels. They are other people's text, and anyone can take any."""

from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import Connection

from gateway.store import overview
from gateway.store.transaction import in_chunks


def names_of(connection: Connection, keys: Iterable[str | None]) -> dict[str, str]:
    """For people's keys and channels' ids alike."""
    names: dict[str, str] = {}
    for chunk in in_chunks(list(set(filter(None, keys)))):
        names |= overview.channel_names(connection, chunk) | overview.person_names(connection, chunk)
    return names


def names_in(connection: Connection, records: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """For the channel, author and askers of each turn, message or dead letter."""
    keys = ((each.get("channel"), each.get("author"), *each.get("askers", ())) for each in records)
    return names_of(connection, (key for some in keys for key in some))
