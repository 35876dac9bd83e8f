"""What the demo runs on: a relay, a channel with people in it, and the real gateway serving one agent."""

import asyncio
import contextlib
import json
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from nostr_sdk import LocalRelayBuilder, LocalRelayBuilderNip42, LocalRelayBuilderNip42Mode

from gateway.acp.agents import profile_for
from gateway.config.catalogue import BY_VARIABLE
from gateway.config.load import load
from gateway.config.names import is_meant_as_setting
from gateway.config.sources import Sources
from gateway.demo import stand_in
from gateway.model.states import State
from gateway.nostr import kinds
from gateway.nostr.attestation import attest
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.keys import Keys
from gateway.nostr.markers import is_notice
from gateway.nostr.threads import thread_of
from gateway.relay.address import RelayAddress
from gateway.relay.bridge import open_http_session
from gateway.relay.client import Relay
from gateway.relay.connection import Connection
from gateway.relay.errors import RelayError
from gateway.service.fleet import Fleet
from gateway.service.process import open_fleet
from gateway.store import history

T = TypeVar("T")

STEP_SECONDS = 30.0
_POLL_SECONDS = 0.02

STAND_IN = {
    "BUZZ_ACP_LAUNCH_PREFIX": json.dumps([sys.executable, "-I"]),
    "BUZZ_ACP_AGENT_COMMAND": stand_in.__file__,
    "BUZZ_ACP_AGENT_ARGS": "",
}


class StepFailed(Exception):
    """What the demo was about to show did not happen."""


@dataclass(frozen=True, slots=True)
class Participant:
    name: str
    identity: Identity

    @classmethod
    def make(cls, name: str, owner: "Participant | None" = None) -> "Participant":
        keys = Keys.generate()
        return cls(name, Identity(keys, attest(owner.identity.keys, keys.pubkey) if owner else None))


class Harness:
    """Posts as the demo's people, and reads what came of it back from the relay or the gateway's store."""

    def __init__(self, relay_url: str, folder: Path) -> None:
        self.relay_url = relay_url
        self.workspace = folder / "workspace"
        self.data_dir = folder / "data"
        self.repository = folder / "notes.git"
        """What the threads of the second channel work in."""
        self.owner = Participant.make("owner")
        self.agent = Participant.make("agent", self.owner)
        self.sibling = Participant.make("sibling", self.owner)
        self.stranger = Participant.make("stranger")
        self.posts: list[Event] = []
        """The agent's posts, as the relay delivered them."""
        self._channel, self._code_channel = str(uuid.uuid4()), str(uuid.uuid4())
        self._connection: Connection
        self.fleet: Fleet

    async def say(self, participant: Participant, text: str, *, about_code: bool = False) -> Event:
        """Mention the agent. The message carries no attestation, so a sibling is known only by its profile."""
        tags = [["h", self._code_channel if about_code else self._channel], ["p", self.agent.identity.pubkey]]
        event = participant.identity.sign(kinds.MESSAGE, text, tags)
        await self._connection.publish(event)
        return event

    async def reply(self, *events: Event, notice: bool = False, after: Event | None = None) -> Event:
        ids = {event.id for event in events}

        async def find() -> Event | None:
            replies = (post for post in self.posts if (thread := thread_of(post)) and thread.parent in ids)
            return next((post for post in replies if is_notice(post) == notice and post != after), None)

        return await until(find, f"the agent posted no {'notice' if notice else 'answer'}")

    async def edit_of(self, post: Event) -> Event:
        async def find() -> Event | None:
            edits = (each for each in self.posts if each.kind == kinds.EDIT)
            return next((edit for edit in edits if edit.has_tag("e", post.id)), None)

        return await until(find, "the agent did not edit its post")

    def show_cards_after(self, seconds: float) -> None:
        """The embedded relay is a plain one, but the demo applies edits, as Buzz's clients do."""
        for runner in filter(None, (member.runner for member in self.fleet.members.values())):
            runner.relay.clients_show_edits = True
            runner.reload(replace(runner.settings, progress_after=seconds))

    async def record(self, event: Event) -> history.Record | None:
        agents = [member.id for member in self.fleet.members.values()]
        return next(iter(await self.fleet.database.read(history.received, event.id, agents)), None)

    async def reaches(self, event: Event, state: State) -> history.Record:
        async def find() -> history.Record | None:
            record = await self.record(event)
            return record if record and record.state == state else None

        return await until(find, f"the message did not become {state}")

    @contextlib.asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        """Make the channels and everybody's profile, and listen for the agent."""

        async def on_post(event: Event, _may_be_old: bool) -> None:
            self.posts.append(event)

        owner, participants = self.owner.identity, (self.owner, self.agent, self.sibling, self.stranger)
        members = [["p", participant.identity.pubkey] for participant in participants]
        async with open_http_session() as http:
            relay = Relay(http, RelayAddress(self.relay_url), owner, kind="plain")
            async with relay.connect(on_post, lambda _subscription, _reason: None) as connection:
                self._connection = connection
                for key, name in ((["d", self._channel], "demo"), (["d", self._code_channel], "code")):
                    await connection.publish(owner.sign(kinds.CHANNEL_METADATA, "", [key, ["name", name]]))
                    await connection.publish(owner.sign(kinds.CHANNEL_MEMBERS, "", [key, *members]))
                for participant in participants:
                    profile, identity = json.dumps({"name": participant.name}), participant.identity
                    await connection.publish(identity.sign(kinds.PROFILE, profile, identity.attestation))
                await connection.subscribe(
                    [{"kinds": [kinds.MESSAGE, kinds.EDIT], "authors": [self.agent.identity.pubkey]}]
                )
                yield

    @contextlib.asynccontextmanager
    async def serving(self, worker: Mapping[str, str], environ: Mapping[str, str]) -> AsyncIterator[None]:
        sources = self._sources(worker, environ)
        async with open_fleet(sources, load(sources)) as self.fleet:
            service = asyncio.create_task(self.fleet.run(), name="gateway")
            try:
                await until(self._is_listening, "the gateway did not connect to the relay")
                yield
            finally:
                self.fleet.stop()
                await service

    def _sources(self, worker: Mapping[str, str], environ: Mapping[str, str]) -> Sources:
        self.workspace.mkdir()
        (channels := self.workspace.with_name("channels")).mkdir()
        self.repository.mkdir()
        (channels / "code.env").write_text(
            f"BUZZ_ACP_CHANNELS={self._code_channel}\nBUZZ_GATEWAY_REPOSITORY={self.repository.as_uri()}\n"
        )
        settings = {
            "BUZZ_PRIVATE_KEY": self.agent.identity.keys.nsec,
            "BUZZ_AUTH_TAG": json.dumps(self.agent.identity.auth_tag),
            "BUZZ_RELAY_URL": self.relay_url,
            "BUZZ_GATEWAY_DATA_DIR": str(self.data_dir),
            "BUZZ_GATEWAY_WORKSPACE": str(self.workspace),
            "BUZZ_GATEWAY_CHANNELS_DIR": str(channels),
            "BUZZ_GATEWAY_LISTEN": "off",
            "BUZZ_GATEWAY_STOP_GRACE": "0",
            # Somebody is watching, and would rather hear of a failure than wait for retries.
            "BUZZ_GATEWAY_RETRY_LIMIT": "0",
            "BUZZ_GATEWAY_PROGRESS_AFTER": "0",
            "BUZZ_ACP_LAZY_POOL": "true",
        }
        others = {
            name: value
            for name, value in environ.items()
            if name not in BY_VARIABLE and not is_meant_as_setting(name)
        }
        impatient = profile_for(worker["BUZZ_ACP_AGENT_COMMAND"]).impatient_env
        return Sources(flags={**settings, **worker}, environ={**impatient, **others})

    async def _is_listening(self) -> bool:
        return any(member.problem is None for member in self.fleet.members.values())


@contextlib.asynccontextmanager
async def embedded_relay() -> AsyncIterator[str]:
    """Runs nostr-sdk's relay in memory on loopback, and yields its URL. Like Buzz, it requires a NIP-42 login."""
    login = LocalRelayBuilderNip42(mode=LocalRelayBuilderNip42Mode.BOTH)
    relay = LocalRelayBuilder().addr("127.0.0.1").nip42(login).build()
    await relay.run()
    try:
        yield str(await relay.url()).rstrip("/")
    finally:
        relay.shutdown()


@contextlib.asynccontextmanager
async def open_harness(worker: Mapping[str, str], environ: Mapping[str, str]) -> AsyncIterator[Harness]:
    """`worker` holds the settings that name the agent's program. Settings in `environ` are ignored."""
    with tempfile.TemporaryDirectory(prefix="buzz-demo-") as folder:
        try:
            async with embedded_relay() as url:
                harness = Harness(url, Path(folder))
                async with harness.joined(), harness.serving(worker, environ):
                    yield harness
        except RelayError as error:
            raise StepFailed(f"the embedded relay failed: {error}") from None


async def until(find: Callable[[], Awaitable[T | None]], otherwise: str, seconds: float = STEP_SECONDS) -> T:
    deadline = time.monotonic() + seconds
    while not (found := await find()):
        if time.monotonic() > deadline:
            raise StepFailed(f"{otherwise} within {seconds:g} s")
        await asyncio.sleep(_POLL_SECONDS)
    return found
