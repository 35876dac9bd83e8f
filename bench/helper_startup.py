"""What `buzz-agent-command` costs from start to exit, against `python -c "import json, socket"`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.tools.helper.servers import AppServer, UnixServer

BASELINE = "import json, socket"
_LIST_TOOLS = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}\n'

Case = tuple[list[str], dict[str, str]]


def measure(rounds: int) -> dict[str, list[float]]:
    """Milliseconds for the baseline and each way of running the helper, taken in turn to share the load."""
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        gateway, app = UnixServer("gateway", ["who"], home / "tools.sock"), AppServer("app", ["who"])
        try:
            cases = _cases(home, gateway.connection, app.connection)
            # The first round writes the bytecode that an installed package comes with.
            _, *samples = [{name: _time(case) for name, case in cases.items()} for _ in range(rounds + 1)]
        finally:
            gateway.stop()
            app.stop()
    return {name: [sample[name] for sample in samples] for name in cases}


def _cases(home: Path, gateway: str, app: str) -> dict[str, Case]:
    helper = str(Path(sys.executable).with_name("buzz-agent-command"))
    plain = {"PATH": os.defpath, "HOME": str(home), "PYTHONPYCACHEPREFIX": str(home / "bytecode")}
    on_socket, on_http = ({**plain, "BUZZ_AGENT_CONNECTION": connection} for connection in (gateway, app))
    _time(([helper, "--advertise"], on_socket))
    return {
        BASELINE: ([sys.executable, "-c", BASELINE], plain),
        "--help": ([helper, "--help"], plain),
        "call, inherited socket": ([helper, "who"], on_socket),
        "call, advertised socket": ([helper, "who"], plain),
        "call, the app's HTTP": ([helper, "who"], on_http),
        "--mcp, one request": ([helper, "--mcp"], on_socket),
    }


def _time(case: Case) -> float:
    command, environment = case
    started = time.perf_counter()
    subprocess.run(command, env=environment, input=_LIST_TOOLS, stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - started) * 1000
