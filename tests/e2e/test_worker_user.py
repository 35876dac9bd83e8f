"""What a worker can reach, with the real gateway run as an ordinary user. Needs root, to make the users."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gateway.config.load import ConfigError, Sources, load
from gateway.workers.isolation import vetted
from tests.support.gateway import SCRIPTED_AGENT, GatewayProcess, Gateways, agent_variables
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER
from tests.support.sandbox import without_bubblewrap
from tests.support.waiting import until

GATEWAY, WORKER = 61001, 61002
GRANTED = "-all,+setuid,+setgid,+kill"
REPOSITORY = Path(__file__).parents[2]
SYSTEM_PYTHON = shutil.which("python3", path=os.defpath)

# Stands before the agent: tries what it is told to, and writes down what it could do.
SNOOP = """
import json, os, sys

def can_open(path):
    try:
        os.close(os.open(path, os.O_RDONLY))
    except PermissionError:
        return False
    return True

with open(f"/proc/{os.getppid()}/stat") as keeper:
    gateway = keeper.read().rpartition(")")[2].split()[1]
paths = [*json.loads(os.environ["SCRIPTED_PATHS"]), f"/proc/{gateway}/environ", f"/proc/{gateway}/mem"]
with open("/proc/self/status") as status:
    held = [int(line.split()[1], 16) for line in status if line.startswith(("CapPrm", "CapAmb"))]
with open(os.path.expanduser("~/login"), "w") as login:
    login.write("kept")
with open("seen.json", "w") as seen:
    readable = list(filter(can_open, paths))
    json.dump({"uid": os.getuid(), "gateway": int(gateway), "readable": readable, "capabilities": held}, seen)
os.execv(sys.argv[1], sys.argv[1:])
"""

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run processes as other users")


class Host:
    """A machine as the image sets it up, in a mount namespace of its own so that nothing outside changes."""

    def __init__(self, folder, relay):
        self.folder, self.data, self.started = folder, folder / "data", []
        self.environ = Gateways.environment(relay.url, folder, keys=None) | {
            "BUZZ_GATEWAY_WORKER_USER": "worker",
            "BUZZ_ACP_LAUNCH_PREFIX": json.dumps([sys.executable, "-I", "-S", str(folder / "snoop.py")]),
            "SCRIPTED_LOG": None,
            "SCRIPTED_PATHS": "[]",
        }
        (folder / "workspace").rmdir()
        (folder / "snoop.py").write_text(SNOOP)
        (folder / "passwd").write_text(f"worker:x:{WORKER}:{WORKER}::{self.data}/worker-home:/bin/sh\n")
        for path in (folder, self.data, *self.data.iterdir()):
            os.chown(path, GATEWAY, GATEWAY)
        folder.chmod(0o755)

    def write(self, name, variables, mode=0o600):
        path = self.folder / name
        path.parent.mkdir(0o700, exist_ok=True)
        path.write_text("".join(f"{variable}={value}\n" for variable, value in variables.items()))
        path.chmod(mode)
        for each in (path, path.parent):
            os.chown(each, GATEWAY, GATEWAY)
        return path

    async def start(self, *arguments, capabilities=GRANTED, **variables):
        environ = {
            name: str(value) for name, value in (self.environ | variables).items() if value is not None
        }
        gateway = GatewayProcess(self.folder, environ, arguments)
        become = [
            *("setpriv", f"--reuid={GATEWAY}", f"--regid={GATEWAY}", "--clear-groups", "--no-new-privs"),
            *(f"--{kind}={capabilities}" for kind in ("bounding-set", "inh-caps", "ambient-caps")),
        ]
        script = "\n".join([*map(shlex.join, self._mounts()), 'exec "$@"'])
        gateway.prefix = ["unshare", "--mount", "sh", "-ec", script, "sh", *become]
        self.started.append(gateway)
        await gateway.start()
        return gateway

    def _mounts(self):
        """Python or the checkout may lie in a folder that is closed to others, which then shows only those."""
        yield ["mount", "--bind", str(self.folder / "passwd"), "/etc/passwd"]
        hidden = {
            path: closed[-1]
            for path in {Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), REPOSITORY}
            if (closed := [parent for parent in path.parents if not parent.stat().st_mode & 1])
        }
        for closed in set(hidden.values()):
            view = Path(tempfile.mkdtemp(dir=self.folder))
            view.chmod(0o755)
            for path in sorted(path for path in hidden if hidden[path] == closed):
                (view / path.relative_to(closed)).mkdir(parents=True, exist_ok=True)
                yield ["mount", "--bind", str(path), str(view / path.relative_to(closed))]
            yield ["mount", "--rbind", str(view), str(closed)]


@pytest.fixture
async def host(chat):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("root may not make a mount namespace here")
    # pytest's own temporary folders are closed to other users.
    host = Host(Path(tempfile.mkdtemp(prefix="buzz-host-", dir="/tmp")), chat.relay)
    yield host
    for gateway in host.started:
        print(gateway.log_file.read_text())  # pytest shows it if the test failed.
        await gateway.end()
    shutil.rmtree(host.folder)


async def test_a_worker_has_its_workspace_home_and_tools_and_none_of_the_gateways_files(chat, host):
    key_file = host.write("keys/helper", {"BUZZ_PRIVATE_KEY": AGENT.nsec})
    tag = agent_variables()["BUZZ_AUTH_TAG"]
    own = host.write("agents/helper.env", {"BUZZ_PRIVATE_KEY_FILE": key_file, "BUZZ_AUTH_TAG": tag})
    shared = host.write("shared.env", {"BUZZ_ACP_NO_TYPING": "true"})
    store = [host.data / name for name in ("gateway.db", "gateway.db-wal", "locks", f"locks/{AGENT.pubkey}")]
    tried = [str(path) for path in (SCRIPTED_AGENT, key_file, own, own.parent, shared, host.data, *store)]
    gateway = await host.start(
        *("--agents-dir", own.parent, "--env-file", shared),
        BUZZ_GATEWAY_WORKSPACE=None,
        SCRIPTED_PATHS=json.dumps(tried),
    )
    await gateway.ready()

    await chat.answer(chat.say('[[tool send_message {"text": "Sent by a tool."}]]'))
    await until(lambda: "Sent by a tool." in [event.content for event in chat.answers()])
    workspace = host.data / "workspaces" / "helper"
    assert json.loads((workspace / "seen.json").read_text()) == {
        "uid": WORKER,
        "gateway": gateway.process.pid,
        "readable": [str(SCRIPTED_AGENT)],
        "capabilities": [0, 0],
    }
    assert (host.data / "worker-home" / "login").read_text() == "kept"
    # The gateway reads uploads and saves attachments through the group.
    assert (workspace.stat().st_uid, (workspace / "seen.json").stat().st_gid) == (WORKER, GATEWAY)

    left_behind = int((await chat.answer(chat.say("[[spawn]]"))).content.split()[-1])
    await gateway.stop()
    assert not Path(f"/proc/{left_behind}").exists()


async def test_the_sandbox_works_for_another_user_and_keeps_guests_apart(chat, host, sandbox, tier):
    path = without_bubblewrap(host.folder / "bin") if tier == "Landlock" else sandbox["PATH"]
    gateway = await host.start(
        *("--env-file", host.write("keys/helper.env", agent_variables())),
        BUZZ_GATEWAY_SANDBOX="on",
        BUZZ_ACP_LAUNCH_PREFIX=None,
        BUZZ_ACP_RESPOND_TO="anyone",
        PATH=path,
    )
    await gateway.ready()
    notes = host.folder / "workspace/notes"

    async def output(text, author):
        return (await chat.answer(chat.say(text, author), timeout=30)).content

    assert await output(f"[[sh echo team >{notes}; touch ~/x && id -u]]", OWNER) == str(WORKER)
    assert await output(f"[[sh cat {notes} 2>/dev/null; touch x ~/x && id -u]]", STRANGER) == str(WORKER)
    assert chat.channel in await output("[[tool list_channels {}]]", OWNER)
    await gateway.stop()


async def test_each_agent_that_cannot_be_kept_apart_is_named_with_its_fix(chat, host):
    folder = host.write("agents/helper.env", agent_variables()).parent
    host.write("agents/other.env", agent_variables(SIBLING) | {"BUZZ_GATEWAY_WORKER_USER": "missing"})
    folder.chmod(0o755)
    (host.data / "gateway.db").chmod(0o644)
    gateway = await host.start("--agents-dir", folder)

    await until(lambda: len(gateway.logs("agent_broken")) == 2, 30)
    problems = {entry["agent"]: entry["problem"] for entry in gateway.logs("agent_broken")}
    assert f"can read or change {folder}, {host.data}/gateway.db. " in problems["helper"]
    assert "chmod go-rw" in problems["helper"]
    assert "no user missing" in problems["other"]
    assert await gateway.metric("agent_broken") == 2
    assert not gateway.logs("agent_started")

    folder.chmod(0o700)
    (host.data / "gateway.db").chmod(0o600)
    for journal in host.data.glob("gateway.db-*"):
        journal.chmod(0o600)
    (folder / "helper.env").touch()
    await until(lambda: gateway.logs("agent_started"))
    assert [entry["agent"] for entry in gateway.logs("agent_started")] == ["helper"]

    # What is opened up later stops the next worker.
    folder.chmod(0o711)
    (folder / "helper.env").chmod(0o644)
    chat.say()
    failure, *_ = await until(lambda: gateway.logs("worker_start_failed"))
    assert f"can read or change {folder}/helper.env" in failure["error"]
    assert not gateway.logs("worker_started")


async def test_a_gateway_without_the_capabilities_does_not_start(host):
    gateway = await host.start(capabilities="-all,+setuid,+setgid", **agent_variables())

    assert await gateway.exit_code() == 2
    assert "lacks the capabilities KILL. " in " ".join(gateway.log_file.read_text().split())


async def test_a_worker_of_the_same_user_cannot_read_the_gateways_environment_or_memory(chat, host):
    store = str(host.data / "gateway.db")
    gateway = await host.start(
        capabilities="-all",
        BUZZ_GATEWAY_WORKER_USER=None,
        SCRIPTED_PATHS=json.dumps([store]),
        **agent_variables(),
    )
    await gateway.ready()

    await chat.answer(chat.say())
    seen = json.loads((host.folder / "workspace" / "seen.json").read_text())
    # That it can read the store is why there is a setting for another user.
    assert (seen["uid"], seen["gateway"], seen["readable"]) == (GATEWAY, gateway.process.pid, [store])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda host, _: (host.folder / "keys/key").chmod(0o644), "can read or change .*/keys/key"),
        (lambda host, _: (host.data / "locks").mkdir(0o755), "can read or change .*/locks"),
        (lambda host, _: host.data.chmod(0o777), "can read or change .*/data"),
        (lambda host, _: (host.folder / "keys").chmod(0o777), r"can change \S+/keys, and so could replace"),
        (lambda host, _: host.folder.chmod(0o777), r"can change /tmp/buzz-host-\w+, and so could replace"),
        (lambda host, _: os.chown(host.folder / "keys", WORKER, WORKER), r"can change \S+/keys, and"),
        (lambda _, patch: patch.setattr(sys, "orig_argv", [AGENT.nsec]), "key on the command line"),
        (lambda host, _: (host.folder / "tmp").chmod(0o777), r"chmod \+t"),
        (lambda host, _: (host.folder / "workspace").mkdir(0o700), f"chown -R {WORKER}"),
    ],
)
def test_a_single_agent_is_refused_with_the_fix(host, monkeypatch, spoil, words):
    key_file = host.write("keys/key", {"BUZZ_PRIVATE_KEY": AGENT.nsec})
    key_file.parent.chmod(0o711)
    host.data.chmod(0o711)
    (host.folder / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(host.folder / "tmp"))
    monkeypatch.setattr(sys, "executable", SYSTEM_PYTHON or pytest.skip("no Python that every user can run"))
    variables = host.environ | {"BUZZ_PRIVATE_KEY_FILE": key_file, "BUZZ_GATEWAY_WORKER_USER": WORKER}
    configuration = load(Sources(environ={name: str(value) for name, value in variables.items() if value}))
    spoil(host, monkeypatch)

    with pytest.raises(ConfigError, match=words):
        vetted(configuration)
