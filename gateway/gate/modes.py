"""Whom an agent answers, judged from what is already known."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from gateway.model.channel import ChannelType
from gateway.model.reasons import Held, Origin, Refusal
from gateway.model.states import Trust
from gateway.nostr.ids import Pubkey


class RespondTo(StrEnum):
    OWNER_ONLY = "owner-only"
    ALLOWLIST = "allowlist"
    ANYONE = "anyone"
    NOBODY = "nobody"


@dataclass(frozen=True, slots=True)
class Audience:
    mode: RespondTo
    owner: Pubkey | None
    listed: frozenset[Pubkey] = frozenset()
    listed_may_dm: bool = False
    denied: frozenset[Pubkey] = frozenset()
    admins: frozenset[Pubkey] = frozenset()
    is_in_team: Callable[[Pubkey], bool | None] | None = None
    """It gives None while the team channel's members are not known."""

    def judge(
        self, author: Pubkey, channel_type: ChannelType, sibling: bool | None
    ) -> Trust | Held | Refusal:
        """`sibling` is None while nothing is proven either way."""
        if self.mode is RespondTo.NOBODY:
            return Refusal.NOT_ALLOWED
        if author == self.owner:
            return Trust.OWNER
        if author in self.denied:
            return Refusal.DENIED
        if sibling:
            return Trust.SIBLING

        is_listed = self._is_listed(author)
        if is_listed and self.listed_may_dm:
            return Trust.LISTED
        if is_listed or self.mode is RespondTo.ANYONE:
            if channel_type is ChannelType.UNKNOWN:
                return Held.CHANNEL_UNKNOWN
            # Anybody can open a DM with an agent, so there the wider modes do not apply.
            if channel_type is not ChannelType.DM:
                return Trust.LISTED if is_listed else Trust.GUEST

        if is_listed is None and (self.listed_may_dm or channel_type is not ChannelType.DM):
            return Held.TEAM_UNKNOWN
        if self.owner is None:
            return Refusal.NOT_ALLOWED
        return Held.AUTHOR_UNPROVEN if sibling is None else Refusal.NOT_SIBLING

    def why_not(self, author: Pubkey, channel_type: ChannelType) -> Origin | None:
        """What keeps out an author who is no sibling, where the refusal's own word does not tell."""
        if self.judge(author, channel_type, False) not in (Refusal.NOT_SIBLING, Refusal.NOT_ALLOWED):
            return None
        match self.judge(author, ChannelType.STREAM, False):
            case Refusal.NOT_SIBLING if self.is_in_team and self.mode is RespondTo.ALLOWLIST:
                return Origin.NOT_IN_TEAM
            case Trust.LISTED:
                return Origin.LISTED_IN_DM
            case Trust.GUEST:
                return Origin.GUEST_IN_DM
        return None

    def _is_listed(self, author: Pubkey) -> bool | None:
        if self.mode is not RespondTo.ALLOWLIST or author in self.admins:
            return author in self.admins
        return author in self.listed or (self.is_in_team(author) if self.is_in_team else False)

    def judge_for_guest(self, channel_type: ChannelType) -> Trust | Held | Refusal:
        """For what an admitted author passes on from a guest."""
        if self.mode is not RespondTo.ANYONE or channel_type is ChannelType.DM:
            return Refusal.FOR_GUEST
        return Held.CHANNEL_UNKNOWN if channel_type is ChannelType.UNKNOWN else Trust.GUEST
