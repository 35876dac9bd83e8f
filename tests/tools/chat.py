"""An agent in two channels, with its tool server, in the middle of a turn that its owner started."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import partial

from gateway.acp.jsonrpc import Peer
from gateway.config.live import LiveSettings
from gateway.model.message import Destination
from gateway.model.scope import Scope
from gateway.model.states import Trust
from gateway.nostr.keys import Keys
from gateway.outbox.sender import Sender
from gateway.relay.directory import discover
from gateway.tools.helper.connection import VARIABLE, Connection
from gateway.tools.server import ToolServer
from tests.support.agent import passes, running_agent
from tests.support.person import Person


def socket_of(server):
    return Connection.parse(server.environment[VARIABLE]).socket_path.decode()


@asynccontextmanager
async def connected(server):
    peer = Peer(*await asyncio.open_unix_connection(socket_of(server)))
    reading = asyncio.create_task(peer.run())
    try:
        yield peer
    finally:
        peer.close()
        await reading


def texts(result):
    return [message["text"] for message in result["messages"]]


class Chat:
    def __init__(self, url):
        self.keys = Keys.generate()
        self.owner, self.stranger = Person(Keys.generate(), url), Person(Keys.generate(), url)

    def passes_gate(self, event, channel, edit):
        return passes(self.keys.pubkey, self.owner.pubkey)(event, channel, edit)

    async def channel(self, name, **options):
        channel = await self.owner.create_channel(name, **options)
        await self.owner.add_member(channel, self.keys)
        return channel

    def opener(self, settings):
        agent = self.agent
        return partial(
            ToolServer.open,
            LiveSettings(settings),
            agent.relay,
            agent.community,
            agent.store,
            self.sender,
            self.passes_gate,
            None,
        )

    async def open_server(self, settings):
        self.server = await self.opener(settings)()

    async def rediscover(self):
        self.agent.community.channels.update(await discover(self.agent.relay, {}))

    async def call(self, tool, **arguments):
        async with connected(self.server) as peer:
            result = await peer.request("tools/call", {"name": tool, "arguments": arguments})
        return result["isError"], result["content"][0]["text"]

    async def do(self, tool, **arguments):
        failed, text = await self.call(tool, **arguments)
        assert not failed, text
        return json.loads(text)

    async def refusal(self, tool, **arguments):
        failed, text = await self.call(tool, **arguments)
        assert failed, text
        return text

    async def send(self, text, **arguments):
        """Returns the message as the relay has it."""
        return await self.stored(await self.do("send_message", text=text, **arguments))

    async def stored(self, result):
        (event,) = await self.owner.query({"ids": result["message_ids"], "kinds": [9, 45001, 45003]})
        return event

    async def posted(self, kind=9):
        return await self.owner.query({"kinds": [kind], "authors": [self.keys.pubkey]})

    async def every_page(self, tool, **arguments):
        pages = [await self.do(tool, **arguments)]
        while cursor := pages[-1].get("next_cursor"):
            pages.append(await self.do(tool, **arguments, cursor=cursor))
        return pages


@asynccontextmanager
async def running_chat(url, tmp_path, **env):
    chat = Chat(url)
    chat.home, chat.other = await chat.channel("general"), await chat.channel("plans", private=True)
    chat.question = await chat.owner.say(chat.home, "a question", to=chat.keys)
    env = {"BUZZ_PRIVATE_KEY": chat.keys.nsec, "BUZZ_ACP_AGENT_OWNER": chat.owner.pubkey, **env}
    async with running_agent(url, tmp_path, **env) as chat.agent:
        chat.workspace = chat.agent.settings.workspace
        agent = chat.agent
        chat.sender = Sender(
            agent.relay, agent.store, agent.metrics, follows_threads=lambda _: agent.settings.follow_threads
        )
        await chat.open_server(agent.settings)
        chat.scope = Scope(Destination.under(chat.home, [chat.question]), Trust.OWNER, "turn")
        chat.server.scopes = {chat.scope: 1}
        publishing = asyncio.create_task(chat.sender.run())
        try:
            yield chat
        finally:
            await chat.server.close()
            publishing.cancel()
            await asyncio.wait([publishing])
