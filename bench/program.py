"""A program under measurement, and what the kernel knows of it."""

import asyncio
import contextlib
import ctypes
import json
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import aiohttp

from bench.results import NoWork

_libc = ctypes.CDLL(None)


class Program:
    def __init__(self, name: str, command: Sequence[str], environ: Mapping[str, str], log: Path) -> None:
        self.name = name
        self.log = log
        self._port = 0
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command, env=environ, cwd=log.parent, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self._clock = ctypes.c_int()
        _libc.clock_getcpuclockid(self._process.pid, ctypes.byref(self._clock))

    def check_alive(self) -> None:
        if (code := self._process.poll()) is not None:
            raise NoWork(f"{self.name} ended with status {code}: {self.last_words()}")

    def last_words(self) -> str:
        return self.log.read_text(errors="replace")[-1200:]

    def cpu_seconds(self) -> float:
        """User and system time of all its threads. It is the sum in /proc/PID/stat, not rounded to ticks."""
        self.check_alive()
        return time.clock_gettime(self._clock.value)

    def rss_mib(self) -> float:
        return self._mebibytes("status", "VmRSS")

    def pss_mib(self) -> float:
        """Raises PermissionError for the gateway, which hides its memory from all but root."""
        return self._mebibytes("smaps_rollup", "Pss")

    def _mebibytes(self, file: str, field: str) -> float:
        self.check_alive()
        text = Path(f"/proc/{self._process.pid}/{file}").read_text()
        return int(re.findall(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE)[0]) / 1024

    async def quiet(self, *, window: float = 0.3, patience: float = 20) -> None:
        """Return once it has used under 5% of a core for `window` seconds."""
        for _ in range(round(patience / window)):
            before = self.cpu_seconds()
            await asyncio.sleep(window)
            if self.cpu_seconds() - before < window / 20:
                return
        raise NoWork(f"{self.name} was still busy after {patience} s")

    async def get(self, path: str) -> str:
        """From the gateway's own port. Empty until that is open."""
        if not self._port:
            lines = [line for line in self.log.read_text().split("\n")[:-1] if '"listening"' in line]
            if not lines:
                return ""
            self._port = json.loads(lines[0])["port"]
        async with aiohttp.request("GET", f"http://127.0.0.1:{self._port}{path}") as response:
            return await response.text()

    async def end(self, how: signal.Signals = signal.SIGKILL) -> None:
        """Its agents follow, because their input closes."""
        self._process.send_signal(how)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(40):
                while self._process.poll() is None:
                    await asyncio.sleep(0.005)
        self._process.kill()
        self._process.wait()
