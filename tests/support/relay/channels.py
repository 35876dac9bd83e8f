"""Channels, their members, and the relay-signed events that announce each change."""

import uuid
from dataclasses import dataclass, field


@dataclass
class Channel:
    id: str
    name: str
    type: str = "stream"
    private: bool = False
    archived: bool = False
    details: dict = field(default_factory=dict)
    roles: dict = field(default_factory=dict)

    def is_open_to(self, pubkey):
        return not self.private or pubkey in self.roles

    def is_run_by(self, pubkey):
        return self.roles.get(pubkey) in ("owner", "admin")

    def metadata(self):
        tags = [["name", self.name], ["private" if self.private else "public"]]
        if self.type == "dm":
            tags += [["hidden"], *(["p", pubkey] for pubkey in self.roles)]
        tags += [["closed"], ["t", self.type], *map(list, self.details.items())]
        return [*tags, ["archived", "true"]] if self.archived else tags


class Channels:
    def __init__(self, community):
        self._community = community
        self.by_id = {}
        self.deleted = set()
        self.has_read_only_guests = False

    def is_readable(self, channel_id, pubkey):
        channel = self.by_id.get(channel_id)
        return channel is not None and channel.is_open_to(pubkey)

    def create(self, channel, actor):
        self.by_id[channel.id] = channel
        self.note(channel, "dm_created" if channel.type == "dm" else "channel_created", actor=actor)
        self._describe(channel)
        for pubkey in channel.roles:
            self._notify(channel, pubkey, actor, added=True)

    def open_dm(self, pubkeys):
        """The DM of exactly these keys, and whether it is new."""
        for channel in self.by_id.values():
            if channel.type == "dm" and set(channel.roles) == set(pubkeys):
                return channel, False
        roles = dict.fromkeys(pubkeys, "member")
        name = "DM" if len(roles) == 2 else f"Group DM ({len(roles)})"
        channel = Channel(str(uuid.uuid4()), name, "dm", private=True, roles=roles)
        self.create(channel, pubkeys[0])
        return channel, True

    def add_member(self, channel, pubkey, role, actor):
        channel.roles[pubkey] = role
        self.note(channel, "member_joined", actor=actor, target=pubkey)
        self._describe(channel)
        self._notify(channel, pubkey, actor, added=True)

    def remove_member(self, channel, pubkey, actor):
        del channel.roles[pubkey]
        self._community.fanout.revoke(channel.id, lambda listener: listener == pubkey)
        self.note(channel, "member_left" if actor == pubkey else "member_removed", actor=actor, target=pubkey)
        self._describe(channel)
        self._notify(channel, pubkey, actor, added=False)

    def edit(self, channel, changes, actor):
        channel.name = changes.get("name", channel.name)
        channel.details |= {name: changes[name] for name in ("about", "topic", "purpose") if name in changes}
        if "topic" in changes:
            self.note(channel, "topic_changed", actor=actor, topic=changes["topic"])
        if "visibility" in changes:
            channel.private = changes["visibility"] == "private"
            self._community.fanout.revoke(channel.id, lambda listener: not channel.is_open_to(listener))
        if "archived" in changes:
            channel.archived = changes["archived"] == "true"
            self.note(channel, "channel_archived" if channel.archived else "channel_unarchived", actor=actor)
        self._describe(channel)
        if changes.get("archived") == "false":
            for pubkey in channel.roles:
                self._notify(channel, pubkey, actor, added=True)

    def delete(self, channel, actor):
        del self.by_id[channel.id]
        self.deleted.add(channel.id)
        store = self._community.store
        for kind in (39000, 39001, 39002):
            if row := store.current(kind, self._community.keys.pubkey, channel.id):
                store.delete(row)
        self.note(channel, "channel_deleted", actor=actor)

    def note(self, channel, what, **details):
        self._community.announce(40099, [["h", channel.id]], {"type": what, **details}, channel.id)

    def _describe(self, channel):
        admins = [["p", pubkey, role] for pubkey, role in channel.roles.items() if channel.is_run_by(pubkey)]
        members = [["p", pubkey, "", role] for pubkey, role in channel.roles.items()]
        metadata = channel.metadata() + ([["join_role", "member"]] if self.has_read_only_guests else [])
        for kind, tags in ((39000, metadata), (39001, admins), (39002, members)):
            self._community.announce(kind, [["d", channel.id], *tags], None, channel.id)

    def _notify(self, channel, pubkey, actor, *, added):
        body = {
            "type": "member_added" if added else "member_removed",
            "channel_id": channel.id,
            "actor": actor,
        }
        self._community.announce(44100 if added else 44101, [["p", pubkey], ["h", channel.id]], body, None)
