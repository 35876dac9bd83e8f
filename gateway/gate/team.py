"""Which channels can stand for a team, and who is in one."""

from gateway.model.channel import Channel, ChannelType
from gateway.nostr.ids import Pubkey

_ROLES_OF_PEOPLE = ("owner", "admin", "member")


def unfit_because(channel: Channel | None) -> str | None:
    """The cause and the fix. None stands for a channel that the agent is not in."""
    if channel is None:
        return "the agent is not in it. Add the agent, or correct BUZZ_GATEWAY_TEAM_CHANNEL."
    if channel.is_dm:
        return "it is a DM. Name a private channel."
    if not channel.private and channel.type is not ChannelType.UNKNOWN:
        return "it is open, so anyone could join it. Make it private, or name a private channel."
    return None


def is_person_in(team: Channel, author: Pubkey) -> bool | None:
    """None while the relay has not said what kind of channel it is."""
    if team.type is ChannelType.UNKNOWN:
        return None
    return unfit_because(team) is None and team.roles.get(author) in _ROLES_OF_PEOPLE
