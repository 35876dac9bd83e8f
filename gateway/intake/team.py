"""A team channel: the private channel whose people count as listed keys."""

from collections.abc import Callable

from gateway.config.live import LiveSettings
from gateway.gate.team import is_person_in, unfit_because
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.relay.community import Community


class Teams:
    def __init__(
        self, settings: LiveSettings, community: Community, is_current: Callable[[ChannelId], bool]
    ) -> None:
        """`is_current` says whether a channel has been read since the relay last said that it changed."""
        self._settings = settings
        self._community = community
        self._is_current = is_current

    def has_person(self, team: ChannelId, author: Pubkey) -> bool | None:
        """None while that is not known."""
        return is_person_in(self._community.channel(team), author) if self._is_current(team) else None

    @property
    def warnings(self) -> list[str]:
        found = (
            (team, self._community.channels.get(team)) for team in sorted(self._settings.now.team_channels)
        )
        return [
            f"The team channel {team} admits nobody: {problem}"
            for team, channel in found
            if (problem := unfit_because(channel))
        ]
