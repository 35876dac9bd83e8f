"""The standing texts on a relay: core memory, a channel's canvas and its huddle instructions.

Each reader makes one request, and raises RelayError if it fails.
"""

from gateway.nostr import kinds
from gateway.nostr.event import Event, newest
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.nostr.memory import Memory, memory_event, memory_filter, newest_memory
from gateway.relay.budget import Lane
from gateway.relay.client import Relay, authentic
from gateway.relay.errors import RelayError

__all__ = ["Memory", "memory_event", "read_canvas", "read_huddle_instructions", "read_memory"]


async def read_memory(relay: Relay, owner: Pubkey) -> Memory | None:
    """None only if there is none. Unreadable memory is an error, or a caller might overwrite it."""
    keys = relay.identity.keys
    try:
        wanted = memory_filter(keys, owner)
    except ValueError:
        raise RelayError("the owner's key is not a valid public key, so there can be no memory") from None
    page = await relay.fetch([wanted], Lane.CONTEXT, strong=True)
    memory = newest_memory(keys, owner, await authentic(page.events))
    if memory is None and page.events:
        raise RelayError("the stored memory cannot be verified or decrypted")
    return memory


async def read_canvas(relay: Relay, channel_id: ChannelId) -> Event | None:
    """None if the channel has no canvas, or it has been cleared."""
    return await _current(relay, kinds.CANVAS, channel_id)


async def read_huddle_instructions(relay: Relay, channel_id: ChannelId, owner: Pubkey) -> Event | None:
    """Any member can publish these, so only the owner's count."""
    return await _current(relay, kinds.HUDDLE_INSTRUCTIONS, channel_id, owner)


async def _current(
    relay: Relay, kind: int, channel_id: ChannelId, author: Pubkey | None = None
) -> Event | None:
    wanted = {"kinds": [kind], "#h": [channel_id], "limit": 1, **({"authors": [author]} if author else {})}
    versions = [
        event
        for event in await relay.query([wanted], Lane.CONTEXT)
        if event.kind == kind and event.channel == channel_id and author in (None, event.pubkey)
    ]
    current = newest(versions)
    return current if current and current.content.strip() else None
