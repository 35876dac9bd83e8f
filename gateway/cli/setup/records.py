"""The two records by which Buzz's apps know an agent: its profile, and its owner's listing of it."""

import json
from typing import Any

from gateway.config.settings import AgentSettings
from gateway.gate.modes import RespondTo
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter, newest
from gateway.nostr.identity import Identity
from gateway.nostr.ids import Pubkey
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.profiles import profile_fields

BOT_ROLE = "bot"


async def fetch_profile(relay: Relay, agent: Pubkey) -> Event | None:
    return await _fetch(relay, kinds.PROFILE, agent, None)


async def fetch_listing(relay: Relay, owner: Pubkey, agent: Pubkey) -> Event | None:
    return await _fetch(relay, kinds.MANAGED_AGENT, owner, agent)


def audience(settings: AgentSettings) -> dict[str, Any]:
    """The listing's fields that decide whose mention picker shows the agent."""
    in_force = (settings, *settings.of_channel_files)
    listed = settings.admins.union(*(each.respond_to_allowlist for each in in_force))
    # The desktop app discards a listing that says `nobody`. The owner can still give commands in that mode.
    mode = RespondTo.ALLOWLIST if listed else RespondTo.OWNER_ONLY
    # Only the owner can change a listing, so a team's is for anyone, and the gate decides.
    if settings.team_channels or any(each.respond_to is RespondTo.ANYONE for each in in_force):
        mode = RespondTo.ANYONE
    return {"respond_to": str(mode), "respond_to_allowlist": sorted(listed)}


def matches_settings(listing: Event, settings: AgentSettings) -> bool:
    fields, wanted = profile_fields(listing), audience(settings)
    listed = fields.get("respond_to_allowlist", [])
    has_same_list = isinstance(listed, list) and sorted(map(str, listed)) == wanted["respond_to_allowlist"]
    return bool(fields.get("respond_to") == wanted["respond_to"]) and (
        has_same_list or wanted["respond_to"] != RespondTo.ALLOWLIST
    )


def next_profile(agent: Identity, name: str, current: Event | None, *, now: float) -> Event | None:
    """The profile to publish, or None if the current one already says the same."""
    fields = {"name": name, **(profile_fields(current) if current else {}), "display_name": name}
    tags = [tag for tag in (current.tags if current else ()) if tag[:1] != ["auth"]]
    tags += map(list, agent.attestation)
    return _replacement(agent, kinds.PROFILE, fields, tags, current, now)


def next_listing(
    owner: Identity, settings: AgentSettings, name: str, current: Event | None, *, now: float
) -> Event | None:
    """The listing to publish, or None if the current one already says the same."""
    fields = profile_fields(current) if current else {}
    fields |= {"name": name, "parallelism": settings.agents, **audience(settings)}
    tags = current.tags if current else [["d", settings.keys.pubkey]]
    return _replacement(owner, kinds.MANAGED_AGENT, fields, tags, current, now)


def deletion_of(listing: Event, owner: Identity, *, now: float) -> Event:
    """It names the listing's address, as the desktop app's does, and covers the versions up to its own date."""
    address = f"{listing.kind}:{listing.pubkey}:{listing.value('d')}"
    return owner.sign(kinds.DELETION, "", [["a", address]], at=max(now, listing.created_at))


def _replacement(
    author: Identity,
    kind: int,
    fields: dict[str, Any],
    tags: list[list[str]],
    current: Event | None,
    now: float,
) -> Event | None:
    if current and profile_fields(current) == fields and sorted(current.tags) == sorted(tags):
        return None
    # Of two versions dated the same second, the relay silently keeps the one with the lower id.
    at = max(now, current.created_at + 1) if current else now
    return author.sign(kind, json.dumps(fields, ensure_ascii=False), tags, at=at)


async def _fetch(relay: Relay, kind: int, author: Pubkey, address: str | None) -> Event | None:
    wanted: Filter = {"kinds": [kind], "authors": [author]}
    events = await relay.query(
        [{**wanted, "#d": [address]} if address else wanted], Lane.CONTEXT, strong=True
    )
    own = [event for event in events if event.kind == kind and event.pubkey == author]
    return newest([event for event in own if address in (None, event.value("d"))])
