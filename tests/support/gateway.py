"""Running the whole gateway in a test: as a real process, or on the test's own event loop, which starts faster."""

import asyncio
import contextlib
import functools
import json
import os
import signal
import sqlite3
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from gateway.config.load import load
from gateway.config.sources import Sources
from gateway.nostr.attestation import attest
from gateway.service import health
from gateway.service.process import open_fleet
from gateway.store.engine import SQLITE_FILE, open_engine
from tests.support.people import AGENT, OWNER
from tests.support.waiting import until

BIN = Path(sys.executable).parent
SCRIPTED_AGENT = Path(__file__).with_name("scripted_agent.py")


def agent_variables(keys=AGENT, owner=OWNER):
    """What makes an env file one agent's."""
    return {"BUZZ_PRIVATE_KEY": keys.nsec, "BUZZ_AUTH_TAG": json.dumps(attest(owner, keys.pubkey))}


class Gateways:
    """Gateways with the same `home` share their store, workspace and agent log, as a restarted one would."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []
        self._test_began = time.time()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        # The test is over, so nothing need wait for a relay that is down or has set a rate limit.
        with (
            patch("gateway.outbox.activity.OFFLINE_SECONDS", 0),
            patch("gateway.service.agent._FLUSH_SECONDS", 0),
        ):
            await asyncio.gather(*(gateway.end() for gateway in self._started))

    async def start(
        self, relay_url, *arguments, process=False, ready=True, home="home", keys=AGENT, env_files=(), **env
    ):
        """`env` holds variables by name, over those for a scripted agent of OWNER's; None unsets one."""
        folder = self._folder / home
        environ = self.environment(relay_url, folder, keys) | env
        environ = {name: str(value) for name, value in environ.items() if value is not None}
        gateway = (
            GatewayProcess(folder, environ, arguments)
            if process
            else InProcessGateway(folder, environ, self._test_began, env_files)
        )
        self._started.append(gateway)
        await gateway.start()
        if ready:
            await gateway.ready()
        return gateway

    @staticmethod
    def environment(relay_url, folder, keys):
        (folder / "workspace").mkdir(parents=True, exist_ok=True)
        if not (store := folder / "data" / SQLITE_FILE).exists():
            store.parent.mkdir(mode=0o700, exist_ok=True)
            store.touch(0o600)
            store.write_bytes(empty_store())
        return {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HOME": folder,
            **(agent_variables(keys) if keys else {}),
            "BUZZ_RELAY_URL": relay_url,
            "BUZZ_ACP_AGENT_COMMAND": SCRIPTED_AGENT,
            "BUZZ_GATEWAY_DATA_DIR": folder / "data",
            "BUZZ_GATEWAY_WORKSPACE": folder / "workspace",
            "BUZZ_GATEWAY_LISTEN": "127.0.0.1:0",
            "BUZZ_GATEWAY_RETRY_DELAY": 0.02,
            "BUZZ_GATEWAY_STOP_GRACE": 0,
            "BUZZ_GATEWAY_PASS_ENV": "SCRIPTED_*",
            "SCRIPTED_LOG": folder / "agent.jsonl",
        }


@functools.cache
def empty_store():
    """Migrating takes longer than most tests."""
    with tempfile.TemporaryDirectory() as folder:
        open_engine(Path(folder), None).dispose()
        return Path(folder, SQLITE_FILE).read_bytes()


class Gateway:
    def __init__(self, folder, environ):
        self.folder = folder
        self.environ = environ

    def rows(self, sql, *parameters):
        """Reads the SQLite store."""
        with contextlib.closing(sqlite3.connect(self.folder / "data" / SQLITE_FILE)) as connection:
            connection.row_factory = sqlite3.Row
            return [dict(row) for row in connection.execute(sql, parameters)]

    def write(self, sql, *parameters):
        """Changes the SQLite store, as the passing of time would."""
        with (
            contextlib.closing(sqlite3.connect(self.folder / "data" / SQLITE_FILE)) as connection,
            connection,
        ):
            connection.execute(sql, parameters)

    def record(self, event):
        return next(iter(self.rows("SELECT * FROM inbox WHERE event_id = ?", event.id)), None)

    async def reaches(self, event, state, timeout=10):
        """Returns the event's inbox row once it is in this state."""
        try:
            return await until(lambda: (row := self.record(event)) and row["state"] == state and row, timeout)
        except AssertionError:
            story = (self.record(event) or {}).get("story", "it is not on record")
            raise AssertionError(f"the event did not become {state}:\n{story}") from None

    def received(self, method):
        """The parameters of each such message that a scripted agent got, with its `pid`."""
        log = self.folder / "agent.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        entries = (json.loads(line) for line in lines)
        return [
            {**entry["message"].get("params", {}), "pid": entry["pid"]}
            for entry in entries
            if entry["message"].get("method") == method
        ]

    def prompts(self):
        blocks = (each["prompt"] for each in self.received("session/prompt"))
        return ["\n".join(block.get("text", "") for block in prompt) for prompt in blocks]

    async def prompted(self, event, timeout=10):
        """Returns the first prompt that holds the event."""
        wanted = f"Event ID: {event.id}"
        return await until(lambda: next((text for text in self.prompts() if wanted in text), None), timeout)

    async def metric(self, name, **labels):
        """The sum of the series with these labels. `name` is without the prefix."""
        samples = [
            sample
            for family in text_string_to_metric_families(await self.scrape())
            for sample in family.samples
            if sample.name == f"buzz_gateway_{name}" and labels.items() <= sample.labels.items()
        ]
        assert samples, f"no series of {name} has {labels}"
        return sum(sample.value for sample in samples)

    async def ready(self, timeout=20):
        await until(self.is_ready, timeout)

    async def command(self, *arguments):
        """Runs `buzz-gateway` with this gateway's settings. Returns its exit code, stdout and stderr."""
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            BIN / "buzz-gateway", *arguments, env=self.environ, **pipes
        )
        out, err = await process.communicate()
        return process.returncode, out.decode(), err.decode()

    async def json(self, *arguments):
        code, out, err = await self.command(*arguments, "--json")
        assert code == 0, err
        return json.loads(out)


class InProcessGateway(Gateway):
    def __init__(self, folder, environ, started_at, env_files):
        super().__init__(folder, environ)
        self._started_at = started_at
        self._env_files = tuple(env_files)

    async def start(self):
        self._stack = contextlib.AsyncExitStack()
        environ = self.environ | {"BUZZ_GATEWAY_LISTEN": "off"}
        sources = Sources(environ=environ, env_files=self._env_files, started_at=self._started_at)
        self.fleet = await self._stack.enter_async_context(open_fleet(sources, load(sources)))
        self.task = asyncio.create_task(self.fleet.run())

    @property
    def runner(self):
        (member,) = self.fleet.members.values()
        return member.runner

    async def reload(self):
        """As SIGHUP does. Returns once the new settings are in force."""
        self.fleet.reload()
        await until(lambda: not self.fleet._reloader.is_asked)
        await until(lambda before=self.fleet._counted_at: self.fleet._counted_at != before)

    def adjust(self, **settings):
        """Changes the running agent's settings, to values that may be too short for an operator to choose."""
        for name, value in settings.items():
            object.__setattr__(self.runner.settings, name, value)

    async def is_ready(self):
        if self.task.done():
            self.task.result()
        return health.readiness(self.fleet)[0]

    async def scrape(self):
        return (await health.scrape(self.fleet)).decode()

    async def stop(self):
        faults = [
            member.fault for member in self.fleet.members.values() if "internal" in (member.fault or "")
        ]
        self.fleet.stop()
        async with self._stack:
            await self.task
        assert not faults

    async def end(self):
        if not self.task.done():
            await self.stop()
        await self._stack.aclose()


class GatewayProcess(Gateway):
    prefix = ()
    """A command that ends by executing the gateway."""

    def __init__(self, folder, environ, arguments):
        super().__init__(folder, environ)
        self._arguments = arguments

    async def start(self):
        descriptor, name = tempfile.mkstemp(".log", "gateway-", self.folder)
        self.log_file = Path(name)
        with os.fdopen(descriptor, "wb") as log:
            self.process = await asyncio.create_subprocess_exec(
                *self.prefix,
                BIN / "buzz-gateway",
                *map(str, self._arguments),
                env=self.environ,
                cwd=self.folder,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def logs(self, event=None):
        lines = self.log_file.read_text().split("\n")[:-1]
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        return [entry for entry in entries if event in (None, entry["event"])]

    async def get(self, path):
        """Returns the status and the body."""

        def port():
            assert self.process.returncode is None, self.log_file.read_text()
            return next((entry["port"] for entry in self.logs("listening")), None)

        url = f"http://127.0.0.1:{await until(port, 30)}{path}"
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            return response.status, await response.text()

    async def is_ready(self):
        return (await self.get("/readyz"))[0] == 200

    async def scrape(self):
        return (await self.get("/metrics"))[1]

    async def exit_code(self, timeout=20):
        return await asyncio.wait_for(self.process.wait(), timeout)

    async def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert await self.exit_code() == 0, self.log_file.read_text()

    async def kill(self):
        self.process.kill()
        await self.process.wait()

    async def end(self):
        if self.process.returncode is None:
            await self.kill()
        assert "Traceback" not in self.log_file.read_text(), self.log_file.read_text()
