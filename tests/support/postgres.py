"""PostgreSQL for tests: the server at BUZZ_TEST_DATABASE_URL, or a throw-away cluster on loopback.

Import the `postgres` and `database_url` fixtures into a conftest. A test or a chaos run that stops the
server uses a `Cluster` of its own.
"""

import contextlib
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import make_url

# Tests in one group run in one process, so a run starts one server.
on_postgres = pytest.mark.xdist_group("postgresql")
BOTH = ["sqlite", pytest.param("postgresql", marks=on_postgres)]

# Without fsync a commit still outlives any crash of the server, though not one of the machine.
_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "16MB",
    "jit": "off",
}


def find_binaries():
    """The folder that holds the server's programs, or None. Debian keeps it off the PATH."""
    on_path = shutil.which("initdb")
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    return Path(on_path).resolve().parent if on_path else debian[-1].parent if debian else None


def unavailable(why):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{why}, and CI must test on it", pytrace=False)
    pytest.skip(why)


class Server:
    def __init__(self, url):
        self.url = url

    def execute(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)

    @contextlib.contextmanager
    def database(self):
        """The URL of a new, empty database."""
        name = f"gateway_test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name}")
        try:
            yield make_url(self.url).set(database=name).render_as_string(hide_password=False)
        finally:
            self.execute(f"DROP DATABASE {name} WITH (FORCE)")

    @contextlib.contextmanager
    def schema(self):
        """A URL that sees only a new, empty schema: as good as a database, at a fraction of the cost."""
        name = f"gateway_test_{secrets.token_hex(6)}"
        self.execute(f"CREATE SCHEMA {name}")
        query = {"options": f"-csearch_path={name}", "application_name": name}
        try:
            yield make_url(self.url).update_query_dict(query).render_as_string(hide_password=False)
        finally:
            self.execute(
                f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = '{name}';"
                f"DROP SCHEMA {name} CASCADE"
            )


class Cluster(Server):
    """A server of our own, as a context manager. `url` names an empty database, and lasts across restarts."""

    def __init__(self):
        self._binaries = find_binaries() or unavailable("PostgreSQL is not installed")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._password = secrets.token_hex(12)
        self._process = None
        self._user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        super().__init__(f"postgresql://gateway:{self._password}@127.0.0.1:{self._port}/postgres")

    def __enter__(self):
        # Not under pytest's folder, which another user cannot enter.
        self.folder = Path(tempfile.mkdtemp(prefix="gateway-postgres-"))
        with contextlib.ExitStack() as undo:
            undo.push(self)
            (self.folder / "password").write_text(self._password)
            for path in (self.folder, self.folder / "password") if self._user else ():
                os.chown(path, self._user["user"], self._user["group"])
            options = "-D data -U gateway -A password --pwfile password -E UTF8 --no-locale --no-sync"
            assert self.spawn("initdb", *options.split()).wait() == 0, self._log()
            self.start()
            undo.pop_all()
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self.folder)

    def start(self):
        """Returns once it takes connections."""
        settings = [f"--{name}={value}" for name, value in _SETTINGS.items()]
        self._process = self.spawn("postgres", "-D", "data", "-p", str(self._port), *settings)
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")
            time.sleep(0.02)
        raise AssertionError(f"PostgreSQL did not start:\n{self._log()}")

    def stop(self, *, crash=False):
        """A crash skips the checkpoint, so that the next start has to recover from the log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(60)
            self._process = None

    @property
    def pid(self):
        return self._process.pid

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def spawn(self, program, *arguments):
        with (self.folder / "log").open("ab") as log:
            command = [self._binaries / program, *arguments]
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **self._user)

    def _log(self):
        return (self.folder / "log").read_text()


_shared = []


@pytest.fixture(scope="session")
def postgres(request):
    """One server for each test process that needs one, however many conftests import this."""
    if url := os.environ.get("BUZZ_TEST_DATABASE_URL"):
        return Server(url)
    if not _shared:
        stack = contextlib.ExitStack()
        _shared.append(stack.enter_context(Cluster()))
        request.config.add_cleanup(stack.close)
    return _shared[0]


@pytest.fixture(params=BOTH)
def database_url(request):
    """BUZZ_GATEWAY_DATABASE_URL for an empty store of each kind."""
    if request.param == "sqlite":
        yield None
    else:
        with request.getfixturevalue("postgres").schema() as url:
            yield url


@pytest.fixture
def postgres_url(postgres):
    """For a test that needs PostgreSQL alone. Mark it with `on_postgres`."""
    with postgres.schema() as url:
        yield url
