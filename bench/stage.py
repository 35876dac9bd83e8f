"""The scene of one trial: a new relay double, an empty folder, and programs that serve the instant agent."""

import asyncio
import contextlib
import json
import os
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from bench.plan import BUZZ_ACP, FLOOR, GATEWAY, Plan
from bench.program import Program
from bench.results import NoWork, require
from gateway.nostr import kinds
from gateway.nostr.attestation import attest
from gateway.nostr.event import Event, encode_json
from gateway.nostr.keys import Keys
from gateway.store.engine import SQLITE_FILE
from tests.support.people import AGENT, OWNER, profile
from tests.support.relay import RelayDouble

BUZZ_GATEWAY = str(Path(sys.executable).with_name("buzz-gateway"))
_HERE = Path(__file__).resolve().parent


def identity(keys: Keys) -> dict[str, str]:
    return {"BUZZ_PRIVATE_KEY": keys.secret.hex(), "BUZZ_AUTH_TAG": json.dumps(attest(OWNER, keys.pubkey))}


class Stamps:
    """When each event first reached the agent, and when a turn that held it first ended."""

    def __init__(self, file: Path) -> None:
        file.touch()
        self.prompted: dict[str, float] = {}
        self.finished: dict[str, float] = {}
        self.turns = 0
        self._file = file
        self._offset = 0

    def read(self) -> "Stamps":
        with self._file.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            what, at, *ids = line.decode().split()
            self.turns += what == "prompt"
            for event_id in ids:
                (self.prompted if what == "prompt" else self.finished).setdefault(event_id, float(at))
        return self


class Stage:
    def __init__(self, plan: Plan, relay: RelayDouble, folder: Path, channels: Sequence[str]) -> None:
        self.relay = relay
        self.folder = folder
        self.data = folder / "data"
        self.channels = channels
        self.stamps = Stamps(folder / "stamps")
        self.programs: list[Program] = []
        self._plan = plan
        self.data.mkdir(mode=0o700)
        (folder / "workspace").mkdir()
        relay.inject(profile(OWNER, content='{"name": "owner"}'))
        relay.inject(profile(AGENT, owner=OWNER, content='{"name": "agent"}'))
        for channel in channels:
            relay.create_channel(id=channel, owner=OWNER, bots=[AGENT])

    def environment(self, keys: Keys | None = AGENT) -> dict[str, str]:
        """Only what says who, where and which agent. Every other setting has its default."""
        return {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
            "HOME": str(self.folder),
            **(identity(keys) if keys else {}),
            "BUZZ_RELAY_URL": self.relay.url,
            "BUZZ_ACP_AGENT_COMMAND": sys.executable,
            "BUZZ_ACP_AGENT_ARGS": f"-I,-S,{_HERE / 'agent.py'},{self.folder}",
            "BUZZ_GATEWAY_DATA_DIR": str(self.data),
            "BUZZ_GATEWAY_WORKSPACE": str(self.folder / "workspace"),
            "BUZZ_GATEWAY_LISTEN": "127.0.0.1:0",
        }

    def launch(self, name: str, *arguments: str, keys: Keys | None = AGENT, **settings: str) -> Program:
        command = {
            GATEWAY: [BUZZ_GATEWAY, *arguments],
            BUZZ_ACP: [str(self._plan.buzz_acp), *arguments],
            FLOOR: [sys.executable, str(_HERE / "floor.py"), *arguments, *self.channels],
        }[name]
        log = self.folder / "workspace" / f"{name}-{len(self.programs)}.log"
        self.programs.append(Program(name, command, self.environment(keys) | settings, log))
        return self.programs[-1]

    async def start(self, name: str, *arguments: str, **settings: str) -> Program:
        """Launch it, and wait until it hears every channel and has gone quiet."""
        program = self.launch(name, *arguments, keys=AGENT, **settings)
        await self.until(program, lambda: self.hears(AGENT, self.channels), "subscribe")
        if name == GATEWAY:
            await self.ready(program)
        await program.quiet()
        return program

    def launch_fleet(self, agents: Iterable[Keys], **settings: str) -> Program:
        (folder := self.folder / "agents").mkdir()
        for number, keys in enumerate(agents):
            (file := folder / f"agent-{number}.env").touch(0o600)
            file.write_text("".join(f"{variable}={value}\n" for variable, value in identity(keys).items()))
        return self.launch(GATEWAY, keys=None, BUZZ_GATEWAY_AGENTS_DIR=str(folder), **settings)

    async def ready(self, gateway: Program, seconds: float = 60) -> None:
        deadline = time.monotonic() + seconds
        while not (state := await gateway.get("/readyz")).startswith("ready"):
            gateway.check_alive()
            require(time.monotonic() < deadline, f"the gateway did not become ready: {state[:500]}")
            await asyncio.sleep(0.1)

    def hears(self, keys: Keys, channels: Sequence[str]) -> bool:
        return {scope for each in self.relay.subscriptions(keys) for scope in each.scopes} >= set(channels)

    async def until(
        self, program: Program, is_done: Callable[[], object], what: str, seconds: float = 60
    ) -> None:
        if not await self.within(program, is_done, seconds):
            raise NoWork(f"{program.name} did not {what} within {seconds} s: {program.last_words()}")

    async def within(self, program: Program, is_done: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (result := is_done()) and time.monotonic() < deadline:
            program.check_alive()
            await asyncio.sleep(0.02)
        return bool(result)

    async def send(self, event: Event, to: Keys = AGENT) -> float:
        """Returns when the frame was handed to the socket, so no delay inside the double is counted."""
        self.relay.inject(event, live=False)
        subscription = await self.relay.subscribed(to, event.channel)
        frame = encode_json(("EVENT", subscription.id, event))
        sent_at = time.monotonic()
        await subscription.connection.send_now(frame)
        return sent_at

    async def warm_up(self, program: Program, events: Sequence[Event]) -> None:
        for event in events:
            self.relay.inject(event)
            await self.until(program, lambda: event.id in self.stamps.read().finished, "answer")  # noqa: B023
        await program.quiet()

    async def take_in(self, program: Program, events: Sequence[Event]) -> float:
        """Send a burst. Returns the program's CPU seconds from before it until its last row is committed."""
        last_row = "SELECT coalesce(max(seq), 0) FROM inbox"
        expected = self.ask(program, last_row) + len(events)
        for event in events:
            self.relay.inject(event)
        # The double has only queued the frames: none leaves before the next await.
        before = program.cpu_seconds()
        await self.until(program, lambda: self.ask(program, last_row) >= expected, "store the burst", 120)
        used = program.cpu_seconds() - before
        queued = {row[0] for row in self.rows(program, "SELECT event_id FROM inbox WHERE state = 'queued'")}
        missing = sum(event.id not in queued for event in events)
        require(not missing, f"{program.name} has not queued {missing} of {len(events)} events")
        return used

    def rows(self, program: Program, sql: str) -> list[Any]:
        file = self.data / ("floor.db" if program.name == FLOOR else SQLITE_FILE)
        with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as store:
            return store.execute(sql).fetchall()

    def ask(self, program: Program, sql: str) -> int:
        return int(self.rows(program, sql)[0][0])

    def replies(self) -> Counter[str]:
        """For each event, how many of the agent's answers to it the relay has taken."""
        texts = (event.content for event in self.relay.published if event.kind == kinds.MESSAGE)
        return Counter(word for text in texts if text.startswith("answered ") for word in text.split()[1:])

    def answered(self, name: str, events: Sequence[Event]) -> int:
        """buzz-acp leaves posting to its agent, so for it a turn that ended counts as an answer."""
        found = self.replies() if name == GATEWAY else self.stamps.read().finished
        return sum(event.id in found for event in events)


@contextlib.asynccontextmanager
async def staged(plan: Plan, channels: Sequence[str]) -> AsyncIterator[Stage]:
    folder = Path(tempfile.mkdtemp(dir=plan.scratch))
    async with RelayDouble() as relay:
        stage = Stage(plan, relay, folder, channels)
        try:
            yield stage
        finally:
            await asyncio.gather(*(program.end() for program in stage.programs))
            shutil.rmtree(folder, ignore_errors=True)
