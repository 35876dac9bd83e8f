"""The events by which clients run channels. Each rule checks one, and returns its effect."""

import json
import uuid

from gateway.nostr.ids import is_hex_id
from tests.support.relay.channels import Channel
from tests.support.relay.refusal import Refused


def parse_channel(text):
    try:
        return str(uuid.UUID(text or ""))
    except ValueError:
        return None


def create(community, row):
    event, channels = row.event, community.channels
    if not (name := (event.value("name") or "").strip()):
        raise Refused("invalid: channel name is required")
    if row.channel in channels.by_id or row.channel in channels.deleted:
        raise Refused("duplicate: channel already exists")
    channel = Channel(
        row.channel or str(uuid.uuid4()),
        name,
        event.value("channel_type") or "stream",
        private=event.value("visibility") == "private",
        details={"about": about} if (about := event.value("about")) else {},
        roles={event.pubkey: "owner"},
    )
    return lambda: channels.create(channel, event.pubkey)


def add_member(community, row):
    channel, actor, target = community.channels.by_id[row.channel], row.event.pubkey, _target(row)
    current = channel.roles.get(target)
    role = row.event.value("role") or current or "member"
    if role not in ("owner", "admin", "member", "guest", "bot"):
        raise Refused(f"invalid: invalid role: {role}")
    if channel.private and role in ("owner", "admin") and not channel.is_run_by(actor):
        raise Refused("invalid: only owners/admins may grant elevated roles")
    if current not in (None, role) and not channel.is_run_by(actor):
        raise Refused("invalid: only owners/admins may change an active member's role")
    if target != actor:
        _check_add_policy(community, actor, target)
    return lambda: community.channels.add_member(channel, target, role, actor)


def remove_member(community, row):
    channel, actor = community.channels.by_id[row.channel], row.event.pubkey
    target = actor if row.event.kind == 9022 else _target(row)
    if actor == target and actor not in channel.roles:
        raise Refused("invalid: actor is not an active member")
    if actor not in (target, community.access.owners.get(target)) and not channel.is_run_by(actor):
        raise Refused("invalid: actor not authorized")
    if [pubkey for pubkey, role in channel.roles.items() if role == "owner"] == [target]:
        raise Refused("invalid: cannot remove the last owner")
    return (
        (lambda: community.channels.remove_member(channel, target, actor))
        if target in channel.roles
        else None
    )


def join(community, row):
    channel, actor = community.channels.by_id[row.channel], row.event.pubkey
    if channel.private:
        raise Refused("restricted: channel is private")
    return (
        None
        if actor in channel.roles
        else lambda: community.channels.add_member(channel, actor, "member", actor)
    )


def edit(community, row):
    channel, actor = community.channels.by_id[row.channel], row.event.pubkey
    changes = {tag[0]: tag[1] for tag in row.event.tags if len(tag) > 1}
    if changes.keys() & {"name", "about", "archived", "visibility"} and not channel.is_run_by(actor):
        raise Refused("invalid: actor not authorized for name/about/archived/visibility/ttl changes")
    if actor not in channel.roles:
        raise Refused("invalid: not a member")
    return lambda: community.channels.edit(channel, changes, actor)


def delete(community, row):
    channel, actor = community.channels.by_id[row.channel], row.event.pubkey
    if channel.roles.get(actor) != "owner":
        raise Refused("invalid: only owner can delete group")
    return lambda: community.channels.delete(channel, actor)


def open_dm(community, row):
    others = row.event.values("p")
    if not others:
        raise Refused("invalid: pubkeys must contain at least 1 other participant")
    if len(others) > 8:
        raise Refused("invalid: pubkeys may contain at most 8 other participants (9 total)")

    def answer():
        channel, created = community.channels.open_dm([row.event.pubkey, *others])
        return "response:" + json.dumps({"channel_id": channel.id, "created": created}, separators=(",", ":"))

    return answer


def _target(row):
    if not is_hex_id(target := row.event.value("p") or ""):
        raise Refused("invalid: missing p tag")
    return target


def _check_add_policy(community, actor, target):
    record = community.store.current(10100, target)
    try:
        policy = json.loads(record.event.content)["channel_add_policy"] if record else None
    except (ValueError, LookupError, TypeError):
        return
    if policy == "nobody":
        raise Refused("invalid: policy:nobody — this agent has disabled external channel additions")
    if policy == "owner_only" and community.access.owners.get(target) != actor:
        raise Refused("invalid: policy:owner_only — only the agent owner can add this agent")


RULES = {
    9000: add_member,
    9001: remove_member,
    9002: edit,
    9007: create,
    9008: delete,
    9021: join,
    9022: remove_member,
    41010: open_dm,
}
