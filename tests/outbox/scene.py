"""An Activity on a relay, with a fresh owner, agent and channel."""

import asyncio
import json
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

import nostr_sdk
from sqlalchemy import insert, select, update

from gateway.model.changes import InboxChanged
from gateway.model.message import Destination
from gateway.nostr.attestation import attest
from gateway.nostr.keys import Keys
from gateway.outbox.activity import Activity
from gateway.outbox.turn_info import TurnInfo
from gateway.store.schema import inbox, reactions
from tests.support.agent import Agent, running_agent
from tests.support.person import Person
from tests.support.waiting import until


@dataclass(eq=False)
class FakeSession:
    id: str = "session-1"
    model: str = "small"
    resumed: bool = False
    config: dict = field(default_factory=dict)


@dataclass
class Scene:
    owner: Person
    agent: Agent
    channel: str
    received: asyncio.Queue = field(default_factory=asyncio.Queue)
    activity: Activity = None
    connection: object = None
    task: asyncio.Task = None

    def start(self):
        agent = self.agent
        self.activity = Activity(agent.settings, agent.relay, agent.store, agent.community)
        self.task = asyncio.create_task(self.activity.run())

    async def crash(self):
        self.task.cancel()
        with suppress(asyncio.CancelledError):
            await self.task

    def connect(self):
        return self.agent.relay.connect(
            lambda event, may_be_old: self.received.put(event), lambda subscription, reason: None
        )

    async def ask(self, state="queued", **options):
        event = await self.owner.say(self.channel, "hello", to=self.agent.settings.keys, **options)
        row = inbox_row(self.agent, event.id, self.channel, state)
        await self.agent.store.run(lambda tx: tx.execute(insert(inbox).values(row)))
        self.agent.store.announce(InboxChanged())
        return event

    async def move(self, event, state):
        change = update(inbox).where(inbox.c.event_id == event.id).values(state=state)
        await self.agent.store.run(lambda tx: tx.execute(change))
        self.agent.store.announce(InboxChanged())

    async def emoji_on(self, event):
        return sorted(each.content for each in await self.owner.query({"kinds": [7], "#e": [event.id]}))

    async def shows(self, event, *emoji):
        async def is_so():
            return await self.emoji_on(event) == sorted(emoji)

        await until(is_so, interval=0.02)

    async def recorded(self):
        return await self.agent.store.run(lambda tx: tx.execute(select(reactions)).all())

    async def nothing_recorded(self):
        async def is_so():
            return not await self.recorded()

        await until(is_so)

    def turn(self, event=None, name="turn-1", worker=0):
        to = Destination.under(event.channel, [event]) if event else None
        return TurnInfo(name, worker, to, [event.id] if event else [], time.time())

    def decrypt(self, event):
        return json.loads(nostr_sdk.nip44_decrypt(*self._pair, event.content))

    def control(self, body, *, at=None, frame="control", author=None):
        content = nostr_sdk.nip44_encrypt(*self._pair, json.dumps(body), nostr_sdk.Nip44Version.V2)
        me = self.agent.identity.pubkey
        return (author or self.owner).sign(24200, content, [["p", me], ["agent", me], ["frame", frame]], at)

    def watch(self):
        return self.owner.listen({"kinds": [24200], "#p": [self.owner.pubkey]})

    async def view(self, socket, until_kind, count=1):
        """The live view's events, out of their batches, once `count` of a kind have come."""
        events, frames = [], 0
        while sum(event["kind"] == until_kind for event in events) < count:
            frames += 1
            frame = self.decrypt((await socket.events(frames))[frames - 1])
            events += frame["payload"]["events"] if frame["kind"] == "batch" else [frame]
        return events

    @property
    def _pair(self):
        secret = nostr_sdk.SecretKey.parse(self.owner.keys.nsec)
        return secret, nostr_sdk.PublicKey.parse(self.agent.identity.pubkey)


def inbox_row(agent, event_id, channel, state):
    times = dict.fromkeys(("created_at", "state_at", "aged_from"), int(time.time()))
    texts = dict.fromkeys(("author", "conversation", "place", "prompt_tag", "story"), "")
    known = {"agent": agent.store.lease.agent, "event_id": event_id, "channel": channel, "state": state}
    return times | texts | known | {"event": b"{}", "from_agent": False}


@asynccontextmanager
async def scene_on(url, tmp_path, *, connected=True, **env):
    owner, keys = Person(Keys.generate(), url), Keys.generate()
    channel = await owner.create_channel()
    await owner.add_member(channel, keys)
    identity = {
        "BUZZ_PRIVATE_KEY": keys.nsec,
        "BUZZ_ACP_AGENT_OWNER": owner.pubkey,
        "BUZZ_AUTH_TAG": json.dumps(attest(owner.keys, keys.pubkey)),
    }
    async with running_agent(url, tmp_path, **identity | env) as agent, AsyncExitStack() as stack:
        scene = Scene(owner, agent, channel)
        if connected:
            scene.connection = await stack.enter_async_context(scene.connect())
        scene.start()
        stack.push_async_callback(scene.crash)
        yield scene
