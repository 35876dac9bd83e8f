"""Which channels an agent is in, and what they are."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import structlog

from gateway.model.channel import READ_ONLY_GUEST, Channel, ChannelType
from gateway.model.text import one_line
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter
from gateway.nostr.ids import ChannelId, Pubkey, is_hex_id
from gateway.relay.budget import Lane
from gateway.relay.client import Relay, authentic
from gateway.relay.errors import Disconnected, RateLimited, RelayError
from gateway.relay.history import in_groups, page_size, read_groups, read_pages

log = structlog.get_logger()

_TYPES = {
    **dict.fromkeys(("stream", "workflow", "private"), ChannelType.STREAM),
    "forum": ChannelType.FORUM,
    "dm": ChannelType.DM,
}


async def discover(
    relay: Relay,
    known: Mapping[ChannelId, Channel],
    configured: Collection[ChannelId] = (),
    *,
    failing: Collection[ChannelId] = (),
) -> dict[ChannelId, Channel]:
    """The channels that the relay lists for the agent, without archived ones and those of unknown types.

    A channel whose metadata cannot be had keeps what is `known`, and so do the `failing` ones, which would
    spoil a query for the rest. A plain relay need not publish member lists, so there the `configured` channels
    count as joined.
    """
    me = relay.identity.pubkey
    described = {channel.id for channel in known.values() if channel.type is not ChannelType.UNKNOWN}
    members, metadata = await _read_members(relay, with_metadata_of=sorted(described.difference(failing)))
    joined = [channel for channel, event in members.items() if event.has_tag("p", me)]
    if not relay.is_buzz:
        joined += [channel for channel in configured if channel not in joined]
    metadata |= await _read_metadata(
        relay,
        new=[channel for channel in joined if channel not in described],
        old=[each for each in joined if each in described and each not in failing and each not in metadata],
    )
    return _assemble(relay, known, joined, members, metadata)


async def look_up(
    relay: Relay, known: Mapping[ChannelId, Channel], ids: Sequence[ChannelId]
) -> dict[ChannelId, Channel]:
    """As `discover`, but for a few channels only, and in one request."""
    events = await relay.query(_record_filters(ids), Lane.CATCH_UP, strong=True)
    members = _latest(events, kinds.CHANNEL_MEMBERS, relay.own_key)
    joined = [each for each in ids if each in members and members[each].has_tag("p", relay.identity.pubkey)]
    return _assemble(relay, known, joined, members, _latest(events, kinds.CHANNEL_METADATA, relay.own_key))


def _record_filters(ids: Sequence[ChannelId]) -> list[Filter]:
    return [{"kinds": [kind], "#d": list(ids)} for kind in (kinds.CHANNEL_MEMBERS, kinds.CHANNEL_METADATA)]


def _assemble(
    relay: Relay,
    known: Mapping[ChannelId, Channel],
    joined: Sequence[ChannelId],
    members: Mapping[ChannelId, Event],
    metadata: Mapping[ChannelId, Event],
) -> dict[ChannelId, Channel]:
    # The tag came with the release that made guests read-only.
    relay.has_read_only_guests |= relay.is_buzz and any(each.value("join_role") for each in metadata.values())
    me, channels = relay.identity.pubkey, {}
    for channel_id in joined:
        channel, roles = known.get(channel_id, Channel(channel_id)), _roles(members.get(channel_id))
        is_read_only = channel.is_read_only(me)
        if event := metadata.get(channel_id):
            if not (fresh := _describe(channel_id, event, is_buzz=relay.is_buzz)):
                continue
            channel = fresh
            is_read_only = relay.has_read_only_guests and not event.has_tag("guest_replies", "true")
        elif not relay.is_buzz and not channel.is_dm:
            channel = dataclasses.replace(channel, type=ChannelType.STREAM)
        if is_read_only and roles.get(me) == "guest":
            roles[me] = READ_ONLY_GUEST
        channels[channel_id] = dataclasses.replace(channel, roles=roles)
    return channels


async def visible_channels(relay: Relay) -> list[Channel]:
    """Every open channel and the key's own private ones, without their members."""
    metadata = await _read_all(relay, kinds.CHANNEL_METADATA, {})
    described = (_describe(channel, event, is_buzz=relay.is_buzz) for channel, event in metadata.items())
    return [channel for channel in described if channel]


async def proven_left(
    relay: Relay, last_listed: Mapping[ChannelId, float], *, is_notified: bool
) -> set[ChannelId]:
    """Those of these unlisted channels that the relay has, since that time, closed or removed the agent from.

    Absence from the list proves nothing: the relay also leaves a channel out when a lookup of its own fails.
    Notices of the same second have no order, so a removal wins that tie only if one has just been pushed.
    """
    me, left = relay.identity.pubkey, set()

    async def read(group: Sequence[ChannelId]) -> None:
        filters = _record_filters(group)
        # A private channel's records are hidden from a former member, who gets only the notice.
        notices = [kinds.MEMBER_ADDED, kinds.MEMBER_REMOVED]
        filters.append({"kinds": notices, "#p": [me], "since": int(min(last_listed.values()))})
        events = await relay.query(filters, Lane.CATCH_UP, strong=True)
        members = _latest(events, kinds.CHANNEL_MEMBERS, relay.own_key)
        metadata = _latest(events, kinds.CHANNEL_METADATA, relay.own_key)
        added, removed = (_latest(events, kind, relay.own_key, by="h") for kind in notices)
        for channel in group:
            if channel in metadata and not _describe(channel, metadata[channel], is_buzz=relay.is_buzz):
                left.add(channel)
            elif record := members.get(channel):
                if not record.has_tag("p", me) and record.created_at >= last_listed[channel]:
                    left.add(channel)
            elif (notice := removed.get(channel)) and notice.has_tag("p", me):
                added_at = added[channel].created_at if channel in added else 0
                is_last = notice.created_at > added_at or (is_notified and notice.created_at == added_at)
                if is_last and notice.created_at >= last_listed[channel]:
                    left.add(channel)

    await read_groups(in_groups(list(last_listed), page_size(relay)), read)
    return left


async def _read_all(relay: Relay, kind: int, conditions: Filter) -> dict[ChannelId, Event]:
    pages = read_pages(relay, {"kinds": [kind], **conditions}, strong=True)
    return _latest(await authentic([event async for page in pages for event in page]), kind, relay.own_key)


async def _read_members(
    relay: Relay, *, with_metadata_of: Sequence[ChannelId]
) -> tuple[dict[ChannelId, Event], dict[ChannelId, Event]]:
    """The lists that name the agent. The metadata comes along if both fit in a page, which saves a request."""
    mine, limit = {"#p": [relay.identity.pubkey]}, page_size(relay)
    if 0 < 2 * len(with_metadata_of) < limit:
        members, metadata = kinds.CHANNEL_MEMBERS, kinds.CHANNEL_METADATA
        filters = [{"kinds": [members], **mine}, {"kinds": [metadata], "#d": list(with_metadata_of)}]
        try:
            page = await relay.fetch(
                [each | {"limit": limit} for each in filters], Lane.CATCH_UP, strong=True
            )
            if page.size < limit:
                events = await authentic(page.events)
                return _latest(events, members, relay.own_key), _latest(events, metadata, relay.own_key)
        except (Disconnected, RateLimited):
            raise
        except RelayError:
            pass  # One channel's metadata can fail a whole query.
    return await _read_all(relay, kinds.CHANNEL_MEMBERS, mine), {}


async def _read_metadata(
    relay: Relay, *, new: Sequence[ChannelId], old: Sequence[ChannelId]
) -> dict[ChannelId, Event]:
    events: list[Event] = []

    async def read(group: Sequence[ChannelId]) -> None:
        wanted = {"kinds": [kinds.CHANNEL_METADATA], "#d": list(group)}
        events.extend(await relay.query([wanted], Lane.CATCH_UP, strong=True))

    try:
        # Messages in a channel of unknown type are held, so only these are worth isolating a failure for.
        await read_groups(in_groups(new, page_size(relay)), read)
        for group in in_groups(old, page_size(relay)):
            await read(group)
    except RelayError as error:
        log.warning("channel_metadata_failed", reason=str(error))
    return _latest(events, kinds.CHANNEL_METADATA, relay.own_key)


def _latest(
    events: list[Event], kind: int, signer: Pubkey | None, *, by: str = "d"
) -> dict[ChannelId, Event]:
    return {
        ChannelId(name): event
        for event in sorted(events, key=lambda event: event.created_at)
        if event.kind == kind
        and signer in (None, event.pubkey)
        and (name := event.value(by))
        and name.isprintable()
        and len(name) <= 128
    }


def _describe(channel_id: ChannelId, event: Event, *, is_buzz: bool) -> Channel | None:
    """None for a channel that is not to be followed."""
    flags = {tag[0] for tag in event.tags if tag}
    # Only the first `t` is the type: later ones are free labels. Buzz also hides channels that are not DMs.
    stated = event.value("t") or ("dm" if is_buzz and "hidden" in flags else "stream")
    channel_type = _TYPES.get(stated) if is_buzz or stated == "dm" else ChannelType.STREAM
    if channel_type is None or event.has_tag("archived", "true"):
        return None
    return Channel(
        channel_id,
        channel_type,
        name=one_line(event.value("name") or "", 200),
        about=one_line(event.value("about") or "", 500),
        private="private" in flags or stated == "private",
    )


def _roles(event: Event | None) -> dict[Pubkey, str]:
    return {
        Pubkey(tag[1]): one_line(tag[3], 20) if len(tag) > 3 else "member"
        for tag in (event.tags if event else ())
        if len(tag) > 1 and tag[0] == "p" and is_hex_id(tag[1])
    }
