"""What `buzz-agent-command` costs from start to exit, against `python -c "import json, socket"`.

Run from the repository's root: python -m bench.helper_startup [ROUNDS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.helper.servers import AppServer, UnixServer

BASELINE = "import json, socket"
TARGET_RATIO = 2.0
_LIST_TOOLS = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}\n'

Case = tuple[list[str], dict[str, str]]


@dataclass(frozen=True)
class Timing:
    median_ms: float
    quartiles_ms: tuple[float, float]
    ratio: float


def measure(rounds: int = 60) -> dict[str, Timing]:
    """Time the baseline and each way of running the helper in turn, so that all share the machine's load."""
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
    quartiles = {name: statistics.quantiles([sample[name] for sample in samples]) for name in cases}
    return {
        name: Timing(median, (low, high), median / quartiles[BASELINE][1])
        for name, (low, median, high) in quartiles.items()
    }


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


def main() -> int:
    timings = measure(*map(int, sys.argv[1:2]))
    print(f"{'':26}{'median':>10}{'quartiles':>16}{'ratio':>8}")
    for name, timing in timings.items():
        spread = "{:.1f} to {:.1f}".format(*timing.quartiles_ms)
        print(f"{name:26}{timing.median_ms:7.1f} ms{spread:>16}{timing.ratio:8.2f}")
    return int(any(timing.ratio > TARGET_RATIO for timing in timings.values()))


if __name__ == "__main__":
    sys.exit(main())
