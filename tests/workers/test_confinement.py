"""What a command can do in the sandbox, in both tiers. It aims only at files and servers that the test made."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gateway.config.load import ConfigError, Sources, load
from gateway.workers.confinement import Confinement
from gateway.workers.isolation import vetted
from gateway.workers.sandbox import entry
from tests.support.gateway import SCRIPTED_AGENT, agent_variables
from tests.support.people import SIBLING
from tests.support.sandbox import without_bubblewrap

KEY = "sk-ant-the-real-key-0123456789"
CHANNEL = "11111111-2222-4333-8444-555555555555"
# Prints the names of the expressions that it could evaluate, with their values.
ATTEMPT = """
import glob, json, os, socket, sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

def request(proxy, target, headers={}):
    import base64
    url = urlsplit(proxy)
    login = {"Proxy-Authorization": "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()}
    connection = HTTPConnection(url.hostname, url.port)
    connection.request("POST", url.path + target, "{}", headers | login)
    return connection.getresponse().status

done = {}
for name, code in json.load(sys.stdin).items():
    try:
        done[name] = eval(code)
    except OSError:
        pass
print(json.dumps(done))
"""


def write(path, text="private"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{k}={v}\n" for k, v in text.items()) if isinstance(text, dict) else text)
    return path


@pytest.fixture
def configure(tmp_path):
    def configured(*env_files, **variables):
        environ = {
            "HOME": tmp_path / "home",
            "BUZZ_ACP_AGENT_COMMAND": SCRIPTED_AGENT,
            "BUZZ_GATEWAY_DATA_DIR": tmp_path / "data",
        }
        if "BUZZ_GATEWAY_AGENTS_DIR" not in variables:
            environ["BUZZ_GATEWAY_WORKSPACE"] = tmp_path / "work"
            env_files = (write(tmp_path / "agent.env", agent_variables()), *env_files)
        environ = {name: str(value) for name, value in (environ | variables).items()}
        return vetted(load(Sources(environ=environ, env_files=env_files))).agents[0]

    return configured


def confinement(settings, **options):
    return Confinement(settings, settings.programs[0], **{"is_guest": False} | options)


async def attempt(place, **expressions):
    argv = [sys.executable, "-I", "-S", "-c", ATTEMPT]
    done = await place.run(argv, env=place.program.env, stdin=json.dumps(expressions).encode())
    assert done.status == 0, done.problem
    return json.loads(done.output)


def reading(path):
    return f"open({str(path)!r}).read()"


def writing(path):
    return f"open({str(path)!r}, 'a').write('x')"


async def test_a_worker_reads_no_secret_and_writes_only_its_workspace_and_home(configure, sandbox, tmp_path):
    agents = write(tmp_path / "agents/a.env", agent_variables()).parent
    private = {
        "own_file": agents / "a.env",
        "other_file": write(agents / "b.env", agent_variables(SIBLING)),
        "store": write(tmp_path / "data/gateway.db"),
        "other_workspace": write(tmp_path / "data/workspaces/b/notes"),
        "git_credential": write(tmp_path / "home/.git-credentials"),
        "gateway_environment": f"/proc/{os.getpid()}/environ",
    }
    shared, notes = write(tmp_path / "shared/file"), write(tmp_path / "notes", "granted")
    # Even a grant of the folder above them all leaves the secrets out.
    settings = configure(
        BUZZ_GATEWAY_AGENTS_DIR=agents,
        BUZZ_GATEWAY_SANDBOX_READ=tmp_path,
        BUZZ_GATEWAY_SANDBOX_WRITE=shared.parent,
        **sandbox,
    )

    done = await attempt(
        confinement(settings),
        **{name: reading(path) for name, path in private.items()},
        notes=reading(notes),
        change_notes=writing(notes),
        change_own_file=writing(private["own_file"]),
        shared=writing(shared),
        workspace=writing("made"),
        home="open(os.path.expanduser('~/made'), 'w').write('x')",
        temporary="open(os.environ['TMPDIR'] + '/made', 'w').write('x')",
    )

    assert done == {"notes": "granted", "shared": 1, "workspace": 1, "home": 1, "temporary": 1}
    assert (tmp_path / "data/workspaces/a/made").exists()
    assert not (tmp_path / "home/made").exists()


async def test_guests_and_each_channel_file_have_folders_of_their_own(configure, sandbox, tmp_path):
    write(
        tmp_path / "channels/ops.env",
        {"BUZZ_ACP_CHANNELS": CHANNEL, "BUZZ_GATEWAY_WORKSPACE": tmp_path / "ops"},
    )
    settings = configure(BUZZ_GATEWAY_CHANNELS_DIR=tmp_path / "channels", **sandbox)
    team = confinement(settings)
    mine = await attempt(team, home="os.environ['HOME']", workspace="os.getcwd()")
    files = {name: write(Path(folder, "said")) for name, folder in mine.items()}
    tries = {name: reading(path) for name, path in files.items()}

    assert await attempt(team, **tries) == {"home": "private", "workspace": "private"}
    assert await attempt(confinement(settings, is_guest=True), **tries) == {}
    assert await attempt(confinement(settings.for_channel(CHANNEL)), **tries) == {}


async def test_a_checkout_is_writable_its_mirror_is_not_and_other_channels_see_neither(
    configure, sandbox, tmp_path
):
    other = {"BUZZ_ACP_CHANNELS": CHANNEL, "BUZZ_GATEWAY_REPOSITORY": "https://host.example/other"}
    channels = write(tmp_path / "channels/other.env", other).parent
    origin = write(tmp_path / "shown/app.git/HEAD")
    variables = {"BUZZ_GATEWAY_REPOSITORY": origin.parent, "BUZZ_GATEWAY_SANDBOX_READ": tmp_path / "shown"}
    settings = configure(**sandbox, **variables, BUZZ_GATEWAY_CHANNELS_DIR=channels)
    folder, place = settings.repository.folder, confinement(settings)
    mirror, checkout = write(folder.mirror / "HEAD"), write(folder.checkouts / "one/file")
    tries = {
        "fetch": reading(mirror),
        "push": writing(mirror),
        "edit": writing(checkout),
        "see": reading(origin),
    }

    assert await attempt(confinement(settings.for_channel(CHANNEL)), **tries) == {}
    assert await attempt(confinement(settings, is_guest=True), **tries) == {}
    done = await attempt(place, **tries)
    git = await place.run(["git", "init", "-q", str(checkout.parent)])

    assert done == {"fetch": "private", "edit": 1}
    assert (git.status, (checkout.parent / ".git").is_dir()) == (0, True)


async def test_the_provider_gets_the_key_and_the_worker_only_what_egress_allows(configure, sandbox):
    seen = []

    async def note(request):
        seen.append((request.path, request.headers.get("x-api-key")))
        return web.Response()

    async with RawTestServer(note) as provider, RawTestServer(note) as listed:
        settings = configure(
            ANTHROPIC_API_KEY=KEY,
            ANTHROPIC_BASE_URL=f"http://127.0.0.1:{provider.port}",
            BUZZ_GATEWAY_EGRESS=f"127.0.0.1:{listed.port}",
            **sandbox,
        )
        done = await attempt(
            confinement(settings),
            model="request(os.environ['ANTHROPIC_BASE_URL'], '/v1/messages', "
            "{'x-api-key': os.environ['ANTHROPIC_API_KEY']})",
            listed=f"request(os.environ['http_proxy'], 'http://127.0.0.1:{listed.port}/listed')",
            unlisted=f"request(os.environ['http_proxy'], 'http://127.0.0.1:{provider.port}/unlisted')",
            direct=f"bool(socket.create_connection(('127.0.0.1', {provider.port})))",
            environment="open('/proc/self/environ').read()",
        )

    assert KEY not in done.pop("environment")
    if entry.landlock_abi() < 4:  # Older kernels have no rules for ports.
        done.pop("direct", None)
    assert done == {"model": 200, "listed": 200, "unlisted": 403}
    assert seen == [("/v1/messages", KEY), ("/listed", None)]


async def test_claude_is_told_of_the_sandbox_in_the_one_way_that_it_takes(configure, sandbox):
    place = confinement(configure(BUZZ_ACP_AGENT_ARGS="claude", IS_SANDBOX="yes", **sandbox))

    assert await attempt(place, told="os.environ['IS_SANDBOX']") == {"told": "1"}


async def test_a_command_has_none_of_the_operators_variables_and_ends_when_cancelled(configure, tmp_path):
    place = confinement(configure(ANTHROPIC_API_KEY=KEY, PATH=os.environ["PATH"]))

    assert KEY.encode() not in (await place.run(["env"])).output
    assert "status 3: broken" in (await place.run(["sh", "-c", "echo broken >&2; exit 3"])).problem
    assert "more than 10 bytes" in (await place.run(["yes"], max_bytes=10)).problem
    os.mkfifo(started := tmp_path / "started")
    running = asyncio.create_task(place.run(["sh", "-c", f"echo $$ >{started}; exec sleep 600"]))
    pid = int(await asyncio.to_thread(started.read_text))
    running.cancel()
    await asyncio.wait([running])
    assert not Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize(
    ("mover", "folder"), [({}, "home/.claude"), ({"CLAUDE_CONFIG_DIR": "elsewhere"}, "elsewhere")]
)
async def test_without_the_sandbox_a_guests_home_has_the_login_and_no_transcript(
    configure, tmp_path, mover, folder
):
    write(tmp_path / folder / ".credentials.json", "login")
    write(tmp_path / folder / "projects/work/1.jsonl", "what the owner said")
    moved = {name: tmp_path / value for name, value in mover.items()}
    settings = configure(BUZZ_ACP_AGENT_COMMAND="claude-agent-acp", PATH=os.environ["PATH"], **moved)
    everything = "os.popen('find -L ~ -type f | xargs cat').read()"

    done = await attempt(
        confinement(settings, is_guest=True), files=everything, moved="os.environ.get('CLAUDE_CONFIG_DIR')"
    )

    assert done == {"files": "login", "moved": None}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"BUZZ_GATEWAY_SHARE_KEY": "true"}, "Turn one of them off"),
        ({"BUZZ_GATEWAY_WORKSPACE": "."}, "holds the gateway's secrets. Move it out"),
        ({"BUZZ_GATEWAY_SANDBOX_WRITE": "data"}, "holds the gateway's secrets. Move it out"),
        ({"BUZZ_GATEWAY_EGRESS": "https://example.com/"}, "item 1 is not a host"),
    ],
)
def test_settings_that_would_undo_the_sandbox_are_refused(configure, tmp_path, monkeypatch, variables, words):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(ConfigError, match=words):
        configure(BUZZ_GATEWAY_SANDBOX="on", PATH=os.environ["PATH"], **variables)


def test_with_neither_tier_the_refusal_names_the_cause_and_the_fix(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(entry, "landlock_abi", lambda: 0)

    with pytest.raises(ConfigError, match=r"No permissions to create a namespace.*Install bubblewrap"):
        configure(BUZZ_GATEWAY_SANDBOX="on", PATH=without_bubblewrap(tmp_path / "bin"))
