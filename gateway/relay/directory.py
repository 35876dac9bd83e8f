"""Which channels an agent is in, and what they are."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping

from gateway.model.channel import Channel, ChannelType
from gateway.model.text import one_line
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter
from gateway.nostr.ids import ChannelId, Pubkey, is_hex_id
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import RelayError


async def discover(
    relay: Relay, known: Mapping[ChannelId, Channel], configured: Collection[ChannelId] = ()
) -> dict[ChannelId, Channel]:
    """The agent's channels, without archived ones. One whose metadata cannot be had keeps what is `known`.

    A plain relay need not publish member lists, so there the `configured` channels count as joined.
    """
    me = relay.identity.pubkey
    filters: list[Filter] = [{"kinds": [kinds.CHANNEL_MEMBERS], "#p": [me]}]
    events = await relay.query([*filters, _metadata_filter(known)] if known else filters, Lane.CATCH_UP)
    members = _latest(events, kinds.CHANNEL_MEMBERS, relay.own_key)
    joined = [channel for channel, event in members.items() if event.has_tag("p", me)]
    if not relay.is_buzz:
        joined += [channel for channel in configured if channel not in joined]
    if new := [channel for channel in joined if channel not in known]:
        # On a failure they are followed with an unknown type, and asked for again.
        with contextlib.suppress(RelayError):
            events += await relay.query([_metadata_filter(new)], Lane.CATCH_UP)
    metadata = _latest(events, kinds.CHANNEL_METADATA, relay.own_key)

    channels = {}
    for channel_id in joined:
        channel = known.get(channel_id, Channel(channel_id))
        if described := metadata.get(channel_id):
            if described.has_tag("archived", "true"):
                continue
            channel = _describe(channel_id, described)
        if not relay.is_buzz and not (described.has_tag("t", "dm") if described else channel.is_dm):
            # Only Buzz has DMs among its groups; elsewhere `hidden` merely hides the metadata.
            channel = dataclasses.replace(channel, type=ChannelType.STREAM)
        channels[channel_id] = dataclasses.replace(channel, roles=_roles(members.get(channel_id)))
    return channels


def _metadata_filter(channels: Collection[ChannelId]) -> Filter:
    return {"kinds": [kinds.CHANNEL_METADATA], "#d": list(channels)}


def _latest(events: list[Event], kind: int, signer: Pubkey | None) -> dict[ChannelId, Event]:
    return {
        ChannelId(name): event
        for event in sorted(events, key=lambda event: event.created_at)
        if event.kind == kind
        and signer in (None, event.pubkey)
        and (name := event.value("d"))
        and name.isprintable()
        and len(name) <= 128
    }


def _describe(channel_id: ChannelId, event: Event) -> Channel:
    flags = {tag[0] for tag in event.tags if tag}
    if event.has_tag("t", "dm") or "hidden" in flags:
        channel_type = ChannelType.DM
    else:
        channel_type = ChannelType.FORUM if event.has_tag("t", "forum") else ChannelType.STREAM
    return Channel(
        channel_id,
        channel_type,
        name=one_line(event.value("name") or "", 200),
        about=one_line(event.value("about") or "", 500),
        private="private" in flags or event.has_tag("t", "private"),
    )


def _roles(event: Event | None) -> dict[Pubkey, str]:
    return {
        Pubkey(tag[1]): one_line(tag[3], 20) if len(tag) > 3 else "member"
        for tag in (event.tags if event else ())
        if len(tag) > 1 and tag[0] == "p" and is_hex_id(tag[1])
    }
