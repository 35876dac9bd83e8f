"""Connecting to PostgreSQL. Nothing outlasts a transaction on the server, so a pooler may share its connections."""

import contextlib
import re
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.dialects.postgresql.psycopg import dialect
from sqlalchemy.exc import ArgumentError

from gateway.store.errors import StoreError

# Linux applies the time-out only when a probe is due, and by default the second probe comes after 75 s.
_DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 5, "keepalives_interval": 2}
_SILENCE_SECONDS = 12
_REPORT_SECONDS = 120
_LOCK_TIMEOUT = "6s"
_MIGRATION_LOCK = 0x62757A7A
# No socket can lie in this folder, so libpq judges the other parameters and connects to nothing.
_NOWHERE = "/dev/null"


class _Connection(psycopg.Connection[Any]):
    """Keepalives notice a lost host. They miss a server that has frozen, or that has vanished behind a proxy."""

    patience: float | None = _SILENCE_SECONDS

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.patience)
        except psycopg.errors._WaitTimeout:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"the database gave no answer for {self.patience} s") from None


class _WithoutNul(StrDumperUnknown):
    """PostgreSQL refuses text with a NUL, and a tag or an agent's session id can hold one."""

    def dump(self, obj: str) -> Any:
        return super().dump(obj.replace("\0", "\ufffd"))


def engine_for(database_url: str) -> Engine:
    given = _as_either_release_reads(database_url)
    name = given.get("dbname") or given.get("service") or "the default database"
    engine = create_engine(
        # Only for naming the store in messages.
        URL.create("postgresql+psycopg", host=given.get("host") or given.get("hostaddr"), database=name),
        # After a restart of the database, every connection in the pool is dead.
        pool_pre_ping=True,
        hide_parameters=True,
    )

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: Any, _record: Any, _arguments: Any, options: dict[str, Any]) -> _Connection:
        conninfo = make_conninfo("", **_DEFAULTS | given)
        connection = _Connection.connect(conninfo, context=options["context"], prepare_threshold=None)
        connection.adapters.register_dumper(str, _WithoutNul)
        return connection

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A replica that freezes inside a transaction must not keep its agents locked past its lease. A lock that
        # outlasts that is somebody else's, and must be reported and not waited for in silence.
        _set_patience(connection, _SILENCE_SECONDS)
        connection.exec_driver_sql(
            f"SET LOCAL idle_in_transaction_session_timeout = '5s'; SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'"
        )
        if connection.get_execution_options().get("read_only"):
            _set_patience(connection, _REPORT_SECONDS)

    @event.listens_for(engine, "checkin")
    def check_in(connection: _Connection | None, _record: Any) -> None:
        if connection:
            connection.patience = _SILENCE_SECONDS

    return engine


def lock_for_migration(connection: Connection) -> None:
    """Wait for any other migration. The rest of this transaction may take as long as it needs."""
    connection.exec_driver_sql(
        "SET LOCAL idle_in_transaction_session_timeout = '60s'; SET LOCAL lock_timeout = 0"
    )
    _set_patience(connection, None)
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    # Running replicas queue up behind a change of a table, also while it waits for something like a backup.
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'")


def parameters(database_url: str) -> dict[str, Any]:
    """As libpq reads them. Raises StoreError for what it would refuse, without connecting or quoting a password."""
    try:
        given = conninfo_to_dict(database_url)
        problem = _objection(given)
    except UnicodeError:
        problem = "it is not UTF-8"
    except psycopg.Error as error:
        problem = str(error)
    if not problem:
        return given
    # libpq quotes what it objects to, which can be the whole URL. Only the name of a parameter is safe to show.
    if not re.fullmatch(r'invalid URI query parameter: "\w+"\s*', problem):
        problem = re.sub(r'(?s):? "(?![]=]").*', "", problem)
    raise StoreError(
        f"BUZZ_GATEWAY_DATABASE_URL is not one that PostgreSQL's client takes: {problem.strip()}. "
        "Write postgresql://user:password@host:port/name, with any / ? % @ or space in a part percent-encoded."
    )


def _objection(given: dict[str, Any]) -> str | None:
    for name in ("port", "keepalives", "keepalives_count", *_DEFAULTS):
        if not re.fullmatch(r"[-+\d\s,]*", given.get(name, "")):
            return f"its {name} is not a number"
    port = given.get("port", "")
    hosts = (given.get("host") or given.get("hostaddr") or "," * port.count(",")).split(",")
    if any(re.fullmatch(r"[^/:]+(:\d+|@.*)", host) for host in hosts):
        return "a host's name holds a port or an @"
    if "-c+" in given.get("options", ""):
        return "a + does not stand for a space"
    # An empty value keeps libpq from taking one from the environment or a service file.
    offline = given | {"host": ",".join([_NOWHERE] * len(hosts)), "hostaddr": "", "port": port}
    attempt = pq.PGconn.connect_start(make_conninfo("", **offline).encode())
    with contextlib.closing(psycopg.Connection(attempt)):
        lines = attempt.get_error_message().splitlines()
    return next((line for line in lines if _NOWHERE not in line and not line.startswith("\t")), None)


def _as_either_release_reads(database_url: str) -> dict[str, Any]:
    """0.1.0 used SQLAlchemy's grammar, which allows a bare / in a password. `check` refuses that, but it works."""
    try:
        return parameters(database_url)
    except StoreError:
        with contextlib.suppress(ArgumentError, ValueError, psycopg.Error, StoreError):
            _, given = dialect().create_connect_args(make_url(database_url))  # type: ignore[no-untyped-call]
            return parameters(make_conninfo(**given))
        raise


def _set_patience(connection: Connection, seconds: float | None) -> None:
    driver: Any = connection.connection.driver_connection
    driver.patience = seconds
