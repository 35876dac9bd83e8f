"""A channel, as the relay describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from gateway.nostr.ids import ChannelId, Pubkey

# Releases share the stored form of a channel, so this is a role and not another field.
READ_ONLY_GUEST = "read-only guest"


class ChannelType(StrEnum):
    STREAM = "stream"
    FORUM = "forum"
    DM = "dm"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Channel:
    """`name` and `about` are other people's text."""

    id: ChannelId
    type: ChannelType = ChannelType.UNKNOWN
    name: str = ""
    about: str = ""
    private: bool = False
    roles: Mapping[Pubkey, str] = field(default_factory=dict)
    """Each member's role: owner, admin, member, guest or bot. The agent's own may be READ_ONLY_GUEST."""

    @property
    def is_dm(self) -> bool:
        return self.type is ChannelType.DM

    @property
    def is_group_dm(self) -> bool:
        return self.is_dm and len(self.roles) > 2

    @property
    def is_two_person_dm(self) -> bool:
        return self.is_dm and len(self.roles) == 2

    def is_admin(self, pubkey: Pubkey) -> bool:
        return self.roles.get(pubkey) in ("owner", "admin")

    def is_bot(self, pubkey: Pubkey) -> bool:
        return self.roles.get(pubkey) == "bot"

    def is_read_only(self, agent: Pubkey) -> bool:
        return self.roles.get(agent) == READ_ONLY_GUEST
