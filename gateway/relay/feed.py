"""Every event that is meant for an agent: live from the socket, and checked against the relay's store."""

import asyncio
import random
import time
from collections.abc import Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import structlog

from gateway.model.backoff import doubling, pause
from gateway.model.channel import Channel, ChannelType
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter
from gateway.nostr.ids import ChannelId, EventId, Pubkey
from gateway.relay.client import Relay
from gateway.relay.connection import Connection, Disconnected
from gateway.relay.directory import discover
from gateway.relay.errors import RelayError
from gateway.relay.history import read_history
from gateway.relay.subscriptions import Subscriptions

log = structlog.get_logger()
T = TypeVar("T")

# The relay stores an event up to 960 s after the time it claims, and lets our clock be 60 s off.
OVERLAP_SECONDS = 1020
# A request may name 128 channels, counted over all its filters; a channel has at most four.
_CHANNELS_PER_QUERY = 32
# An event that the store had first may still be on its way over the socket.
_IN_FLIGHT_SECONDS = 1.0
_STABLE_SECONDS = 10.0
_GLOBAL = "global"


class Sink(Protocol):
    """Where the feed delivers. Events are unverified, and can repeat."""

    def filters_for(self, channel: Channel) -> list[Filter]:
        """What to follow in a channel, without the `#h`."""

    async def take(self, event: Event) -> None: ...

    async def take_stored(self, events: Sequence[Event]) -> Sequence[Event]:
        """Returns, once they are safe, the ones that were new."""


class ChannelStore(Protocol):
    """Where the feed keeps its channels and its progress."""

    @property
    def channels(self) -> Mapping[ChannelId, Channel]: ...

    def complete_until(self, channel: ChannelId) -> float:
        """The last moment at which nothing in this channel was missing."""

    async def set_channels(self, current: Mapping[ChannelId, Channel], *, at: float) -> None: ...

    async def mark_complete(self, ids: Collection[ChannelId], *, at: float) -> None: ...


class Listener(Protocol):
    async def connected(self) -> None:
        """After each login, before any event is delivered."""

    def subscribed(self) -> None:
        """Once for each login, when the channels are live."""

    def went_deaf(self, missed: int) -> None: ...


@dataclass(frozen=True, slots=True)
class FeedPlan:
    floor: int
    """No event older than this is fetched."""
    reconcile_interval: float
    owner: Pubkey | None
    configured_channels: Collection[ChannelId] = ()
    global_filters: Sequence[Filter] = ()


class Feed:
    def __init__(
        self, relay: Relay, sink: Sink, channel_store: ChannelStore, listener: Listener, plan: FeedPlan
    ) -> None:
        self._relay = relay
        self._sink = sink
        self._channel_store = channel_store
        self._listener = listener
        self._plan = plan
        self._subscriptions = Subscriptions()
        self._refresh = asyncio.Event()
        self._membership_notified = False
        self._not_pushed: dict[EventId, ChannelId | None] = {}
        self._silent_since_renewal: set[str | None] = set()
        self._storing: asyncio.Task[Any] | None = None
        self.problem: str | None = "connecting to the relay"
        """Why messages may be going unseen, or None once subscribed and caught up."""

    @property
    def refused(self) -> Mapping[str, str]:
        return self._subscriptions.refused

    def refresh(self) -> None:
        """Look at channels, filters and the relay's store now."""
        self._refresh.set()

    async def run(self) -> None:
        try:
            await self._stay_connected()
        finally:
            if self._storing:
                self._storing.cancel()

    async def _stay_connected(self) -> None:
        failures = 0
        while True:
            started = time.monotonic()
            self._subscriptions = Subscriptions()
            try:
                async with self._relay.connect(self._on_event, self._on_closed) as connection:
                    log.info("relay_connected", relay=self._relay.address.public_url)
                    self.problem = "catching up"
                    await self._follow(connection)
            except RelayError as error:
                self.problem = str(error)
                failures = 1 if time.monotonic() - started > _STABLE_SECONDS else failures + 1
                delay = doubling(failures, first=0.25, limit=15) * random.uniform(0.8, 1.2)
                log.warning("relay_disconnected", reason=str(error), retry_in=round(delay, 1))
                await asyncio.sleep(delay)
            if self._storing:
                await self._storing

    async def _store(self, work: Coroutine[Any, Any, T]) -> T:
        """Finish `work` even if the socket is lost: a stored event that was not acted on is never offered again."""
        self._storing = task = asyncio.create_task(work, name="feed storing")
        return await asyncio.shield(task)

    async def _on_event(self, event: Event, may_be_old: bool) -> None:
        if may_be_old and not kinds.is_ephemeral(event.kind):
            # A relay that ignores `limit: 0` sends history, newest first and from further back than ids are
            # kept. Catching up follows every new subscription, and takes what is due in order.
            return
        self._not_pushed.pop(event.id, None)
        if event.kind in (kinds.MEMBER_ADDED, kinds.MEMBER_REMOVED):
            # Membership notices are unordered and best effort, so they only prompt a read of the member lists.
            self._membership_notified = True
            self._silent_since_renewal.discard(_GLOBAL)
            self.refresh()
            return
        self._silent_since_renewal.discard(event.channel)
        # What is pushed live is new, even if its author's clock puts it before the first start.
        if event.created_at >= min(self._plan.floor, time.time() - OVERLAP_SECONDS):
            await self._sink.take(event)

    def _on_closed(self, subscription: str, reason: str) -> None:
        if self._subscriptions.ended(subscription, reason):
            self.refresh()

    async def _follow(self, connection: Connection) -> None:
        await self._listener.connected()
        self._silent_since_renewal = set()
        unsettled = 0
        is_announced = False
        while True:
            self._refresh.clear()
            try:
                await self._synchronise(connection)
                self.problem = None
            except Disconnected:
                raise
            except RelayError as error:
                self.problem = f"cannot read the relay's store: {error}"
                log.warning("catch_up_failed", reason=str(error))
            if not is_announced and (self.problem is None or self._channel_store.channels):
                is_announced = True
                self._listener.subscribed()
            untyped = any(
                channel.type is ChannelType.UNKNOWN for channel in self._channel_store.channels.values()
            )
            unsettled = unsettled + 1 if self.problem or self.refused or untyped else 0
            interval = self._plan.reconcile_interval
            await pause(
                self._refresh, doubling(unsettled, first=1, limit=interval) if unsettled else interval
            )

    async def _synchronise(self, connection: Connection) -> None:
        """Subscribe to what is wanted, then take from the store whatever the socket did not bring."""
        started = time.time()
        known = set(self._channel_store.channels)
        # The channels that are already known go live even if the HTTP side is down.
        await self._subscribe(connection)
        await self._relay.confirm_kind()
        channels = await self._discover()
        await self._store(self._channel_store.set_channels(channels, at=started))
        await self._subscribe(connection)
        was_live = {
            name
            for name, each in self._wanted().items()
            if name in self._subscriptions.caught_up and self._subscriptions.is_live(name, each)
        }
        await self._catch_up(started)

        self._not_pushed = {
            event: channel for event, channel in self._not_pushed.items() if channel in was_live
        }
        joined = len(channels.keys() - known) if _GLOBAL in was_live and self._relay.is_buzz else 0
        if self._not_pushed or (joined and not self._membership_notified):
            await asyncio.sleep(_IN_FLIGHT_SECONDS)
        unannounced = 0 if self._membership_notified else joined
        self._membership_notified &= self._refresh.is_set()
        await self._renew_silent(connection, unannounced)

    async def _discover(self) -> dict[ChannelId, Channel]:
        known, configured = self._channel_store.channels, self._plan.configured_channels
        channels = await discover(self._relay, known, configured)
        if known.keys() <= channels.keys():
            return channels
        # Leaving a channel cancels its messages for good, so one incomplete answer is not enough.
        await asyncio.sleep(_IN_FLIGHT_SECONDS)
        return await discover(self._relay, known, configured)

    def _wanted(self) -> dict[str, list[Filter]]:
        me = self._relay.identity.pubkey
        # Global events reach only a subscription without `#h`, and a channel's only one with it.
        membership = {"kinds": [kinds.MEMBER_ADDED, kinds.MEMBER_REMOVED], "#p": [me]}
        wanted: dict[str, list[Filter]] = {_GLOBAL: [membership, *self._plan.global_filters]}
        for channel in self._channel_store.channels.values():
            if filters := self._sink.filters_for(channel):
                wanted[channel.id] = [{**each, "#h": [channel.id]} for each in filters]
        return wanted

    async def _subscribe(self, connection: Connection) -> None:
        wanted = self._wanted()
        await self._subscriptions.close_all_but(connection, wanted)
        missing = {name: each for name, each in wanted.items() if not self._subscriptions.is_live(name, each)}
        await self._subscriptions.open(connection, missing)

    async def _catch_up(self, started: float) -> None:
        self._not_pushed = {}
        channels = list(self._channel_store.channels.values())
        for start in range(0, len(channels), _CHANNELS_PER_QUERY):
            group = channels[start : start + _CHANNELS_PER_QUERY]
            if filters := self._history_filters(group):
                since = min(each["since"] for each in filters)
                async for events in read_history(self._relay, filters, first_author=self._plan.owner):
                    # A relay may ignore `since`, and the inbox may have pruned its record of an older event.
                    events = [event for event in events if event.created_at >= since]
                    # Marked first, so that a live copy that arrives meanwhile is seen to have arrived.
                    self._not_pushed |= {event.id: event.channel for event in events}
                    new = {event.id for event in await self._store(self._sink.take_stored(events))}
                    for event in events:
                        if event.id not in new:
                            self._not_pushed.pop(event.id, None)
            await self._channel_store.mark_complete([channel.id for channel in group], at=started)
        self._subscriptions.note_caught_up()

    def _history_filters(self, channels: Sequence[Channel]) -> list[Filter]:
        """Channels that want the same events from the same time share a filter."""
        merged: dict[str, Filter] = {}
        for channel in channels:
            since = max(
                self._plan.floor, int(self._channel_store.complete_until(channel.id)) - OVERLAP_SECONDS
            )
            for each in self._sink.filters_for(channel):
                merged.setdefault(repr((each, since)), {**each, "since": since, "#h": []})["#h"].append(
                    channel.id
                )
        return list(merged.values())

    async def _renew_silent(self, connection: Connection, unannounced_joins: int) -> None:
        missed = len(self._not_pushed) + unannounced_joins
        if not missed:
            return
        silent = {*self._not_pushed.values(), *([_GLOBAL] if unannounced_joins else [])}
        log.warning("subscription_silent", missed=missed, subscriptions=len(silent))
        self._listener.went_deaf(missed)
        if silent & self._silent_since_renewal:
            raise Disconnected("the relay acknowledges subscriptions but pushes nothing")
        self._silent_since_renewal |= silent
        await self._subscriptions.open(connection, {n: f for n, f in self._wanted().items() if n in silent})
        # The old subscriptions have missed whatever was sent since the store was read.
        self.refresh()
