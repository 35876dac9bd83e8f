"""Real processes: what a worker starts with, and that nothing outlives it."""

import asyncio
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from structlog.testing import capture_logs

from gateway.acp.launch import Launch
from gateway.acp.process import KeptProcess
from gateway.acp.worker import Worker, WorkerError
from gateway.model.outcome import Completed, FailureKind
from tests.acp.driving import SCRIPTED_AGENT, open_session, outcome_of

ROOT = Path(__file__).parents[2]
PATH = {"PATH": os.environ["PATH"]}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")

GATEWAY = """
import asyncio, sys
from pathlib import Path
from gateway.acp.launch import Launch
from gateway.acp.process import KeptProcess

async def main():
    launch = Launch(("/bin/sh", "-c", sys.argv[1]), {"PATH": "/usr/bin:/bin"}, Path("/"), sys.argv[2] or None)
    process = await KeptProcess.spawn(launch)
    watching = asyncio.create_task(process.watch())
    async for line in process.reader:
        print(line.decode(), end="", flush=True)
    print((await watching).detail)

asyncio.run(main())
"""


def shell(script, env=PATH, user=None):
    return Launch(("/bin/sh", "-c", script), env, Path("/"), user)


async def output_of(launch):
    process = await KeptProcess.spawn(launch)
    output, _ = await asyncio.gather(process.reader.read(), process.watch())
    return output.decode()


def start_gateway(script, *, user="", prefix=()):
    argv = (*prefix, sys.executable, "-c", GATEWAY, script, user)
    return asyncio.create_subprocess_exec(*argv, cwd=ROOT, stdout=asyncio.subprocess.PIPE)


async def test_a_flood_on_stderr_is_not_read_again_before_a_pause(monkeypatch):
    monkeypatch.setattr("gateway.acp.process.STDERR_PAUSE", 3600)
    monkeypatch.setattr("gateway.acp.process.LAST_WORDS_WAIT", 0)
    with capture_logs() as reads:
        await output_of(shell("timeout 0.2 yes >&2"))

    assert len(reads) <= 1


@pytest.mark.parametrize("ending", ["stop", "crash", "kill"])
async def test_a_detached_grandchild_ends_with_its_worker(start, ending):
    worker = await start()
    session = await open_session(worker)
    grandchild = int((await outcome_of(session, "[[spawn]]")).answer.split()[1])
    family = [grandchild, worker.pid, psutil.Process(worker.pid).ppid()]
    assert os.getsid(grandchild) != os.getsid(worker.pid)

    if ending == "stop":
        await worker.stop()
    elif ending == "crash":
        assert (await outcome_of(session, "[[crash]]")).kind is FailureKind.WORKER_EXIT
    else:
        os.kill(worker.pid, signal.SIGKILL)
        assert (await worker.exited()).detail == "The worker was ended by signal 9"

    assert not any(map(psutil.pid_exists, family))
    assert not worker.alive
    assert not session.usable
    assert (await outcome_of(session, "hello")).kind is FailureKind.WORKER_EXIT


async def test_even_what_ignores_sigterm_ends_with_a_gateway_that_is_killed():
    gateway = await start_gateway("trap '' TERM; (setsid sleep 60 & echo $!); echo $$; exec sleep 60")
    family = [psutil.Process(int(await gateway.stdout.readline())) for _ in range(2)]

    gateway.kill()
    await gateway.wait()

    assert psutil.wait_procs(family, timeout=30)[1] == []


async def test_a_worker_ends_with_a_keeper_that_is_killed(start):
    worker = await start()
    psutil.Process(worker.pid).parent().kill()

    assert (await worker.exited()).kind is FailureKind.WORKER_EXIT
    assert not worker.alive


@pytest.mark.parametrize("steps", [1, 2, 3, 5, 8, None])
async def test_a_cancelled_start_leaves_no_process(start, wire, tmp_path, steps):
    before = set(psutil.Process().children(recursive=True))
    starting = asyncio.create_task(start(start_gate=tmp_path / "never"))
    for _ in range(steps or 0):
        await asyncio.sleep(0)
    if steps is None:
        await wire.until(lambda: wire.sent("initialize"))

    starting.cancel()
    await asyncio.wait([starting])

    assert starting.cancelled()
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (Launch(("no-such-agent",), PATH, ROOT), "Cannot find the command no-such-agent. Install it"),
        (Launch((__file__,), PATH, ROOT), "Cannot run the command .*test_process.py: Permission denied"),
        (Launch(("sh",), PATH, ROOT / "nowhere"), "Cannot enter the workspace .*nowhere"),
        (shell("true", user="no-such-user"), "There is no user no-such-user"),
        (shell("echo 'bad flag' >&2; exit 2"), "exited with status 2: bad flag"),
    ],
)
async def test_a_worker_that_cannot_start_says_why(launch, words):
    with pytest.raises(WorkerError, match=words):
        await Worker.start(launch)


async def test_a_flood_on_stderr_does_not_block_the_worker(workers):
    agent = f"head -c 2000000 /dev/zero >&2; exec '{sys.executable}' -IS '{SCRIPTED_AGENT}'"
    workers.append(await Worker.start(shell(agent)))

    assert await outcome_of(await open_session(workers[0]), "[[say fine]]") == Completed("fine")


async def test_a_worker_inherits_only_its_environment_and_three_streams():
    assert await output_of(Launch(("/usr/bin/env",), {"NAME": "a\0b"}, ROOT)) == "NAME=ab\n"
    assert (await output_of(shell("ls /proc/$$/fd; true"))).split() == ["0", "1", "2"]
    ignored = int((await output_of(shell("grep SigIgn /proc/self/status"))).split()[1], 16)
    assert not ignored & (1 << signal.SIGPIPE - 1)


@needs_root
async def test_another_user_has_its_own_ids_and_home():
    env = PATH | {"HOME": "/root", "XDG_CONFIG_HOME": "/root/.config"}
    script = "id -u; id -G; echo $HOME$XDG_CONFIG_HOME"

    assert (await output_of(shell(script, env, "54321:54322"))).split() == ["54321", "54322", "/"]
    assert await output_of(shell("id -un; echo $USER", env, "nobody")) == "nobody\nnobody\n"


@needs_root
@pytest.mark.skipif(not shutil.which("setpriv"), reason="needs util-linux's setpriv")
@pytest.mark.parametrize("user", ["54322", ""])
async def test_the_gateways_capabilities_do_not_pass_to_a_worker(user):
    # The last lets the test's gateway read a checkout and a Python that are private to root.
    granted = "+setuid,+setgid,+kill,+dac_override"
    prefix = ("setpriv", "--reuid=54321", "--regid=54321", "--clear-groups")
    prefix += (f"--inh-caps={granted}", f"--ambient-caps={granted}")
    script = "id -u; grep -E '^Cap(Inh|Prm|Eff|Amb)' /proc/self/status | cut -f2"

    output, _ = await (await start_gateway(script, user=user, prefix=prefix)).communicate()

    assert output.decode().splitlines()[:5] == [user or "54321", *["0" * 16] * 4]
