"""An agent in a fresh channel, and ways to read its prompts."""

import struct
import zlib
from dataclasses import dataclass

from gateway.acp.info import read_info
from gateway.model.message import Message
from gateway.model.seen import Seen
from gateway.model.states import Trust
from gateway.prompts.prompter import Prompter
from tests.support.agent import Agent
from tests.support.person import Person


def worker(**capabilities):
    return read_info({"agentCapabilities": {"promptCapabilities": capabilities}}, "agent")


TEXT_ONLY = worker()
TAKES_ALL = worker(image=True, embeddedContext=True)


def _chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


PIXEL = (
    b"\x89PNG\r\n\x1a\n"
    + _chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 2, 0, 0, 0))
    + _chunk(b"IDAT", zlib.compress(b"\0\xff\xc0\0"))
    + _chunk(b"IEND", b"")
)


def imeta(blob, **changes):
    fields = {"url": blob["url"], "m": blob["type"], "x": blob["sha256"], "size": blob["size"], **changes}
    return ["imeta", *(f"{key} {value}" for key, value in fields.items())]


def admitted(event, trust=Trust.OWNER, **fields):
    return Message(1, event, event.channel, event.channel, "", trust, **fields)


def text_of(draft):
    return "\n".join(block["text"] for block in draft.blocks if block["type"] == "text")


@dataclass
class Rig:
    agent: Agent
    prompter: Prompter
    channel: str
    owner: Person
    stranger: Person
    me: Person

    async def draft(self, *batch, seen=None, info=TEXT_ONLY, instructions=None):
        """`batch` holds Messages, or the owner's events."""
        messages = [each if isinstance(each, Message) else admitted(each) for each in batch]
        fetched = await self.prompter.fetch(messages, seen or Seen())
        return await self.prompter.turn(fetched, info, instructions=instructions)

    async def text(self, *batch, **options):
        return text_of(await self.draft(*batch, **options))

    async def instructions(self):
        return await self.prompter.instructions(self.agent.community.channel(self.channel))
