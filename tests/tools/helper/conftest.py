import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.tools.helper.servers import AppServer, UnixServer


class Helper:
    """Runs the installed program under a scratch HOME."""

    program = str(Path(sys.executable).with_name("buzz-agent-command"))

    def __init__(self, home, bytecode):
        self.home = home
        self.folder = home / ".buzz-foundation" / "agent-connections"
        self._environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        self._environment |= {"HOME": str(home), "PYTHONPYCACHEPREFIX": str(bytecode)}

    def environment(self, connection=None):
        return self._environment | ({"BUZZ_AGENT_CONNECTION": connection} if connection else {})

    def __call__(self, *words, connection=None, command=None, env=None, **options):
        return subprocess.run(
            [*(command or [self.program]), *words],
            env=self.environment(connection) | (env or {}),
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", **options},
            timeout=60,
        )

    def publish(self, connection):
        """Write an advertisement that is newer than all before it."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        position = len(list(self.folder.iterdir()))
        # The names sort in neither direction by age.
        path = self.folder / f"{position % 2}-{position}.json"
        path.write_text(connection)
        path.chmod(0o600)
        os.utime(path, (1000 + position, 1000 + position))
        return path


@pytest.fixture(scope="session")
def bytecode(tmp_path_factory):
    return tmp_path_factory.mktemp("bytecode")


@pytest.fixture
def helper(bytecode):
    # A socket's path is limited to about 100 bytes, which pytest's own folders can pass.
    with tempfile.TemporaryDirectory() as home:
        yield Helper(Path(home), bytecode)


@pytest.fixture
def serve(helper):
    servers = []

    def start(kind, label="only", tools=("who", "say", "fail", "refuse"), **options):
        if kind == "unix":
            servers.append(UnixServer(label, tools, helper.home / f"{label} é%41#?.sock"))
        else:
            servers.append(AppServer(label, tools, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(params=["unix", "http"])
def kind(request):
    return request.param
