"""Running `buzz-gateway` commands in the test's process, which saves the start of an interpreter."""

import asyncio
import os

import pytest
from structlog.testing import capture_logs

from gateway.cli import doctor, enroll, retire, worker
from gateway.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`await command(...)` gives the exit code, stdout and stderr. It runs in an empty folder and home."""
    (tmp_path / "new").mkdir()
    monkeypatch.chdir(tmp_path / "new")
    for name in [name for name in os.environ if name.startswith(("BUZZ_", "XDG_", "ANTHROPIC_", "OPENAI_"))]:
        monkeypatch.delenv(name)
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    # The test's loop must go on serving the relay, and only the main thread may handle signals.
    for module in (doctor, enroll, retire, worker):
        monkeypatch.setattr(module, "run_to_end", asyncio.run)

    def run(arguments):
        with pytest.raises(SystemExit) as caught, capture_logs():
            main([str(argument) for argument in arguments])
        return caught.value.code

    async def in_thread(*arguments):
        capsys.readouterr()
        return await asyncio.to_thread(run, arguments), *capsys.readouterr()

    return in_thread
