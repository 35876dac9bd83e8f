"""The agent's channels, kept in step between the relay, memory and the store."""

from collections.abc import Callable, Collection, Mapping, Sequence

import structlog

from gateway.model.channel import Channel
from gateway.nostr.ids import ChannelId
from gateway.relay.community import Community
from gateway.store import amendments, channels, roster
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx

log = structlog.get_logger()


class Membership:
    def __init__(
        self,
        store: AgentStore,
        community: Community,
        stored: Sequence[channels.StoredChannel],
        listed_at: float,
        on_change: Callable[[], None],
    ) -> None:
        self._store = store
        self._on_change = on_change
        self._listed_at = listed_at
        self._cursors = {each.channel.id: each.complete_until for each in stored}
        self.channels = community.channels
        self.channels.update({each.channel.id: each.channel for each in stored})

    def complete_until(self, channel: ChannelId) -> float:
        return self._cursors[channel]

    async def set_channels(self, current: Mapping[ChannelId, Channel], *, at: float | None) -> None:
        listed_at = self._listed_at if at is None else at
        changed = [channel for channel in current.values() if channel != self.channels.get(channel.id)]
        left = self.channels.keys() - current.keys()
        # A channel was joined some time after the list was last seen without it.
        cursors = {channel: self._cursors.get(channel, self._listed_at) for channel in current}

        def write(tx: Tx) -> None:
            roster.mark_listed(tx, listed_at)
            channels.save(tx, changed, cursors)
            if left:
                channels.forget(tx, left)
                amendments.cancel_in_channels(tx, left)

        # Otherwise only the time is new, and `mark_complete` stores that a moment later.
        if changed or left or not current:
            await self._store.run(write)
        for channel in current.keys() - self.channels.keys():
            log.info("channel_joined", channel=channel)
        for channel in left:
            log.info("channel_left", channel=channel)
            del self.channels[channel]
        self.channels.update(current)
        self._cursors, self._listed_at = cursors, listed_at
        if changed:
            self._on_change()

    async def lower_floor(self, floor: int) -> None:
        await self._store.run(roster.change, floor=floor)

    async def mark_complete(self, ids: Collection[ChannelId], *, at: float) -> None:
        listed_at = self._listed_at

        def write(tx: Tx) -> None:
            roster.mark_listed(tx, listed_at)
            channels.mark_complete(tx, ids, at)

        await self._store.run(write)
        self._cursors.update(dict.fromkeys(ids, at))
