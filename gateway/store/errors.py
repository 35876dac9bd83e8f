"""Failures of the store: which ones pass by themselves, and the others, worded for the operator."""

import sqlite3

_SQLITE_CORRUPTION = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_POSTGRES_CORRUPTION = ("XX001", "XX002")
_SQLITE_OUTAGES = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_NOMEM),
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY),
    *(sqlite3.SQLITE_PERM, *_SQLITE_CORRUPTION),
}
# Connection, read-only standby, idle too long, deadlock, resources, lock, shutdown, I/O, corruption.
_POSTGRES_OUTAGES = ("08", "25006", "25P03", "40", "53", "55P03", "57", "58", *_POSTGRES_CORRUPTION)


class StoreError(Exception):
    """The store cannot be used, and waiting will not help."""


class NoStore(StoreError):
    """No service has run with these settings yet."""


class LeaseLost(Exception):
    """Another process has taken the agent over. Nothing was written."""


def is_corruption(error: Exception) -> bool:
    original = getattr(error, "orig", error)
    is_sqlites = getattr(original, "sqlite_errorcode", 0) & 0xFF in _SQLITE_CORRUPTION
    return is_sqlites or getattr(original, "sqlstate", None) in _POSTGRES_CORRUPTION


def is_outage(error: Exception) -> bool:
    """Whether the store as a whole is failing, as opposed to one statement.

    The drivers' OperationalError covers both, and waiting out a statement that can never run would stop all writes.
    """
    from sqlalchemy.exc import DBAPIError  # Every command imports this module, and some need no store.

    original = error.orig if isinstance(error, DBAPIError) else error
    if isinstance(original, sqlite3.Error):
        return getattr(original, "sqlite_errorcode", 0) & 0xFF in _SQLITE_OUTAGES
    if not isinstance(error, DBAPIError):
        return False
    if error.connection_invalidated:
        return True
    state: str | None = getattr(original, "sqlstate", None)
    # With neither a code nor a statement, it failed to connect.
    return state.startswith(_POSTGRES_OUTAGES) if state else error.statement is None
