"""Every event that is meant for an agent: live from the socket, and checked against the relay's store."""

import asyncio
import functools
import random
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import structlog

from gateway.model.backoff import doubling, pause, staggered_pause
from gateway.model.channel import Channel, ChannelType
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter
from gateway.nostr.ids import ChannelId, EventId, Pubkey
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.connection import Connection
from gateway.relay.directory import discover, look_up, proven_left
from gateway.relay.errors import Disconnected, FederatedIdentityRequired, RelayError
from gateway.relay.history import CHANNELS_PER_QUERY, in_groups, read_groups, read_history
from gateway.relay.subscriptions import Subscriptions

log = structlog.get_logger()
T = TypeVar("T")

# The relay stores an event up to 960 s after the time it claims, and lets our clock be 60 s off.
OVERLAP_SECONDS = 1020
MAX_CHANNELS = 1000
# The relay allows a socket 1,024 subscriptions. Channels past these are only read from its store.
_MAX_SUBSCRIPTIONS = 1020
# A pass over all channels leaves this many requests unspent, so that a new channel never waits for the budget.
_RESERVED_REQUESTS = 8
# A deleted channel vanishes without any notice, so an absence this long counts as leaving.
ABSENCE_SECONDS = 300.0
_CLOCK_ERROR_SECONDS = 60
# How far the relay's time, as read from its answers, can be from the dates on its events.
_ROUNDING_SECONDS = 5
_DAY = 86_400
# An event that the store had first may still be on its way over the socket.
_IN_FLIGHT_SECONDS = 1.0
_STABLE_SECONDS = 10.0
_CHANNEL_RECORDS = (kinds.CHANNEL_METADATA, kinds.CHANNEL_MEMBERS)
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

    async def set_channels(self, current: Mapping[ChannelId, Channel], *, at: float | None) -> None:
        """`at` is when the whole list was read, or None if only some of the channels were looked up."""

    async def lower_floor(self, floor: int) -> None: ...

    async def mark_complete(self, ids: Collection[ChannelId], *, at: float) -> None: ...


class Listener(Protocol):
    async def connected(self) -> None:
        """After each login, before any event is delivered."""

    def subscribed(self) -> None:
        """Once for each login, when the channels are live."""

    def went_deaf(self, missed: int) -> None: ...

    def watched_read(self) -> None:
        """A watched channel has become current."""


@dataclass(frozen=True, slots=True)
class FeedPlan:
    floor: int
    """No event older than this is fetched."""
    reconcile_interval: float
    owner: Pubkey | None
    configured_channels: Collection[ChannelId] = ()
    global_filters: Sequence[Filter] = ()
    watched: Collection[ChannelId] = ()
    """Channels in which a change of members must be known at once."""


class Feed:
    def __init__(
        self, relay: Relay, sink: Sink, channel_store: ChannelStore, listener: Listener, plan: FeedPlan
    ) -> None:
        self._relay = relay
        self._sink = sink
        self._channel_store = channel_store
        self._listener = listener
        self.plan = plan
        self._subscriptions = Subscriptions()
        self._refresh = asyncio.Event()
        self._membership_changed = asyncio.Event()
        self._membership_notified = False
        self._noticed: set[ChannelId] = set()
        self._updating = asyncio.Lock()
        self._current: set[ChannelId] = set()
        self._being_read: set[ChannelId] = set()
        self._not_pushed: dict[EventId, ChannelId | None] = {}
        self._silent_since_renewal: set[str | None] = set()
        self._storing: set[asyncio.Task[Any]] = set()
        self._store_lock = asyncio.Lock()
        self._has_logged_federation = False
        self._floor = plan.floor
        self._created = time.monotonic()
        self._absent_since: dict[ChannelId, float] = {}
        self._unreadable: dict[ChannelId, str] = {}
        self.problem: str | None = "connecting to the relay"
        """Why messages may be going unseen, or None once subscribed and caught up."""

    @property
    def excess(self) -> list[Channel]:
        """The channels past the limit. They are followed all the same."""
        return list(self._channel_store.channels.values())[MAX_CHANNELS:]

    @property
    def unreadable(self) -> list[Channel]:
        """The channels whose history the relay fails to give."""
        channels = self._channel_store.channels
        return [channels[each] for each in self._unreadable if each in channels]

    @property
    def warnings(self) -> list[str]:
        """What is wrong with single channels, for `status`."""
        channels, me = self._channel_store.channels, self._relay.identity.pubkey
        refused = self._subscriptions.refused
        found = [f"The relay refuses the subscription {name}: {why}" for name, why in refused.items()]
        if not channels and not self.problem:
            found.append("The agent is in no channel. Add it to one, or open a DM with it.")
        if unreadable := self.unreadable:
            why = self._unreadable[unreadable[0].id]
            found.append(
                f"Messages may be missed in {_names(unreadable)}: reading the history fails ({why})."
            )
        if read_only := [channel for channel in channels.values() if channel.is_read_only(me)]:
            found.append(
                f"The agent is a guest and cannot post in {_names(read_only)}, so it answers nothing there. "
                "Ask an admin of the channel to make it a bot or a member."
            )
        if excess := self.excess:
            found.append(
                f"The agent is in {len(channels):,} channels, {len(excess):,} over the limit of {MAX_CHANNELS:,}. "
                f"Answers may be late in {_names(excess)}. Take it out of the channels that it does not need."
            )
        return found

    def is_current(self, channel: ChannelId) -> bool:
        """Whether a watched channel has been read on this connection, and since the relay last said it changed."""
        return channel in self._current

    def refresh(self) -> None:
        """Look at channels, filters and the relay's store now."""
        self._refresh.set()

    async def run(self) -> None:
        try:
            await self._stay_connected()
        finally:
            for task in self._storing:
                task.cancel()

    async def _stay_connected(self) -> None:
        failures = 0
        while True:
            started = time.monotonic()
            self._subscriptions = Subscriptions()
            try:
                await asyncio.create_task(self._connect(), name="feed connection")
            except RelayError as error:
                # A task group drops a cancellation that comes together with an error. Before Python 3.13 it also
                # miscounts its own task's, which is why the connection has another task.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None
                failures = 1 if time.monotonic() - started > _STABLE_SECONDS else failures + 1
                delay = doubling(failures, first=0.25, limit=15) * random.uniform(0.8, 1.2)
                if not isinstance(error, FederatedIdentityRequired):
                    log.warning("relay_disconnected", reason=str(error), retry_in=round(delay, 1))
                elif not self._has_logged_federation:
                    log.error("relay_refuses_agent", reason=str(error))
                    self._has_logged_federation = True
                self.problem = str(error)
                self._current.clear()
                await self._correct_floor()
                await asyncio.sleep(delay)
            await asyncio.gather(*self._storing)

    async def _connect(self) -> None:
        async with self._relay.connect(self._on_event, self._on_closed) as connection:
            log.info("relay_connected", relay=self._relay.address.public_url)
            self.problem = "catching up"
            await self._follow(connection)

    async def _store(self, work: Callable[[], Awaitable[T]]) -> T:
        """Finish `work` even if the socket is lost: a stored event that was not acted on is never offered again."""

        async def in_order() -> T:
            async with self._store_lock:
                result = await work()
            # A task that failed stays in the set, so that its error is raised even if its caller has gone.
            self._storing.discard(task)
            return result

        task: asyncio.Task[T] = asyncio.create_task(in_order(), name="feed storing")
        self._storing.add(task)
        return await asyncio.shield(task)

    async def _correct_floor(self) -> None:
        """A floor that a fast clock set at the first start would hide every message until that time came."""
        started = int(self._relay.now() - (time.monotonic() - self._created))
        if started < self._floor - 1:
            log.warning("clock_was_ahead", seconds=self._floor - started)
            self._floor = started
            await self._store(lambda: self._channel_store.lower_floor(started))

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
            self._noticed.update([event.channel] if event.channel else ())
            self._membership_changed.set()
            return
        if (
            event.kind in _CHANNEL_RECORDS
            and (changed := ChannelId(event.value("d") or "")) in self.plan.watched
        ):
            self._current.discard(changed)
            self._being_read.discard(changed)
            self._noticed.add(changed)
            self._membership_changed.set()
            return
        self._silent_since_renewal.discard(event.channel)
        # What is pushed live is new, even if its author's clock puts it before the first start.
        if event.created_at >= min(self._floor, self._relay.now() - OVERLAP_SECONDS):
            await self._sink.take(event)

    def _on_closed(self, subscription: str, reason: str) -> None:
        if self._subscriptions.ended(subscription, reason):
            self.refresh()

    async def _follow(self, connection: Connection) -> None:
        await self._listener.connected()
        self._silent_since_renewal = set()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_membership(connection), name="feed membership")
            group.create_task(self._reconcile(connection), name="feed reconcile")

    async def _follow_membership(self, connection: Connection) -> None:
        """Take up a new channel at once. A pass over all of an agent's channels can take a minute."""
        while True:
            await pause(self._membership_changed, None)
            noticed, self._noticed = list(self._noticed), set()
            is_settled = False
            try:
                if self._relay.is_buzz and 0 < len(noticed) <= CHANNELS_PER_QUERY:
                    is_settled = await self._take_up(connection, noticed)
            except Disconnected:
                raise
            except RelayError as error:
                log.warning("channel_lookup_failed", reason=str(error))
            if not is_settled:
                self.refresh()

    async def _take_up(self, connection: Connection, noticed: Sequence[ChannelId]) -> bool:
        """Says whether each of these channels is now followed, with nothing left to ask."""
        started = self._relay.now()
        joined = await self._update_channels(only=noticed)
        await self._open(connection, joined)
        failed = await self._catch_up(joined, started, reserve=0)
        channels = self._channel_store.channels
        return not failed and all(
            each in channels
            and channels[each].type is not ChannelType.UNKNOWN
            and each not in self._subscriptions.refused
            for each in noticed
        )

    def _needs_retry(self) -> bool:
        untyped = any(each.type is ChannelType.UNKNOWN for each in self._channel_store.channels.values())
        return bool(self.problem or self._subscriptions.refused or self._unreadable or untyped)

    async def _reconcile(self, connection: Connection) -> None:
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
            unsettled = unsettled + 1 if self._needs_retry() else 0
            interval = self.plan.reconcile_interval
            await staggered_pause(
                self._refresh, doubling(unsettled, first=1, limit=interval) if unsettled else interval
            )

    async def _synchronise(self, connection: Connection) -> None:
        """Subscribe to what is wanted, then take from the store whatever the socket did not bring."""
        await self._correct_floor()
        started = self._relay.now()
        # The channels that are already known go live even if the HTTP side is down.
        await self._subscribe(connection)
        await self._relay.confirm_kind()
        joined = await self._update_channels()
        await self._subscribe(connection)
        was_live = {
            name
            for name, each in self._wanted().items()
            if name in self._subscriptions.caught_up and self._subscriptions.is_live(name, each)
        }
        self._subscriptions.note_caught_up([_GLOBAL])
        self._not_pushed = {}
        channels = list(dict.fromkeys([*joined, *self._channel_store.channels]))
        self._unreadable = await self._catch_up(channels, started, reserve=_RESERVED_REQUESTS)
        if channels and len(self._unreadable) == len(channels):
            raise RelayError(self._unreadable[channels[0]])
        if self._unreadable:
            log.warning(
                "channels_unreadable", count=len(self._unreadable), channels=list(self._unreadable)[:10]
            )

        expected_notices = len(joined) if _GLOBAL in was_live and self._relay.is_buzz else 0
        if was_live.intersection(self._not_pushed.values()) or (
            expected_notices and not self._membership_notified
        ):
            await asyncio.sleep(_IN_FLIGHT_SECONDS)
        self._not_pushed = {
            event: channel for event, channel in self._not_pushed.items() if channel in was_live
        }
        missed_notices = 0 if self._membership_notified else expected_notices
        self._membership_notified = self._membership_changed.is_set()
        await self._renew_silent(connection, missed_notices)

    async def _update_channels(self, only: Sequence[ChannelId] | None = None) -> list[ChannelId]:
        """Read and store the agent's channels, or `only` some. Returns the new ones."""
        async with self._updating:
            started, known = self._relay.now(), dict(self._channel_store.channels)
            self._being_read = set(self.plan.watched)
            if only is None:
                configured = self.plan.configured_channels
                listed = await discover(self._relay, known, configured, failing=self._unreadable)
            else:
                listed = await look_up(self._relay, known, only)
            self._absent_since = {
                each: since
                for each, since in self._absent_since.items()
                if each in known and each not in listed
            }
            absent = [each for each in only or known if each in known and each not in listed]
            left = await self._find_left(absent, is_notified=only is not None)
            current = {key: channel for key, channel in (known | listed).items() if key not in left}
            await self._store(lambda: self._channel_store.set_channels(current, at=None if only else started))
            self._current -= left
            # A relay that names no key of its own may let anyone publish a list of members.
            if (self._relay.is_buzz or self._relay.own_key) and (read := self._being_read & listed.keys()):
                if read - self._current:
                    self._listener.watched_read()
                self._current |= read
            return [channel for channel in listed if channel not in known]

    async def _find_left(self, absent: Sequence[ChannelId], *, is_notified: bool) -> set[ChannelId]:
        """Leaving a channel cancels its messages for good, so it takes the relay's word or a long absence."""
        now = time.monotonic()
        left = {each for each in absent if now - self._absent_since.setdefault(each, now) >= ABSENCE_SECONDS}
        last_listed = {
            each: max(0, self._cursor(each) - _ROUNDING_SECONDS) for each in absent if each not in left
        }
        return left | await proven_left(self._relay, last_listed, is_notified=is_notified)

    def _cursor(self, channel: ChannelId) -> float:
        cursor, now = self._channel_store.complete_until(channel), self._relay.now()
        # A fast clock wrote a cursor that lies in the future, so how far the channel was read is unknown.
        return cursor if cursor <= now + _CLOCK_ERROR_SECONDS else max(self._floor, now - _DAY)

    def _wanted(self) -> dict[str, list[Filter]]:
        me = self._relay.identity.pubkey
        # Global events reach only a subscription without `#h`, and a channel's only one with it.
        membership = {"kinds": [kinds.MEMBER_ADDED, kinds.MEMBER_REMOVED], "#p": [me]}
        # These show whether another gateway has the same key. They are not read from the relay's store.
        own_posts = {"kinds": list(kinds.CHAT), "authors": [me]}
        wanted: dict[str, list[Filter]] = {_GLOBAL: [membership, *self.plan.global_filters]}
        for watched in self.plan.watched:
            wanted[f"members of {watched}"] = [{"kinds": list(_CHANNEL_RECORDS), "#h": [watched]}]
        for channel in self._channel_store.channels.values():
            if len(wanted) < _MAX_SUBSCRIPTIONS and (filters := self._sink.filters_for(channel)):
                wanted[channel.id] = [{**each, "#h": [channel.id]} for each in (*filters, own_posts)]
        return wanted

    async def _subscribe(self, connection: Connection) -> None:
        wanted = self._wanted()
        await self._subscriptions.close_all_but(connection, wanted)
        missing = {name: each for name, each in wanted.items() if not self._subscriptions.is_live(name, each)}
        await self._subscriptions.open(connection, missing)

    async def _open(self, connection: Connection, names: Collection[str | None]) -> None:
        wanted = {name: each for name, each in self._wanted().items() if name in names}
        await self._subscriptions.open(connection, wanted)

    async def _catch_up(
        self, ids: Sequence[ChannelId], started: float, *, reserve: int
    ) -> dict[ChannelId, str]:
        """Read what is new in these channels. Returns the relay's error for each that could not be read."""
        channels = self._channel_store.channels

        async def read(group: Sequence[ChannelId]) -> None:
            await self._relay.wait_for(Lane.CATCH_UP, requests=reserve + 1)
            await self._take_history([channels[each] for each in group if each in channels])
            # The relay gives no events, and no error, for a channel that it does not count the agent in.
            complete = [each for each in group if each in channels and each not in self._absent_since]
            await self._store(lambda: self._channel_store.mark_complete(complete, at=started))
            self._subscriptions.note_caught_up(complete)

        most_filters = max(
            (len(self._sink.filters_for(channels[each])) for each in ids if each in channels), default=1
        )
        size = CHANNELS_PER_QUERY // max(most_filters, 1)
        # Channels that failed last time go last and apart. Their order varies, so that each pass frees more of them.
        suspect = [each for each in ids if each in self._unreadable]
        random.shuffle(suspect)
        others = [each for each in ids if each not in self._unreadable]
        return await read_groups([*in_groups(others, size), *in_groups(suspect, size)], read)

    async def _take_history(self, channels: Sequence[Channel]) -> None:
        if not (filters := self._history_filters(channels)):
            return
        since = min(each["since"] for each in filters)
        async for page in read_history(self._relay, filters, first_author=self.plan.owner):
            # A relay may ignore `since`, and the inbox may have pruned its record of an older event.
            events = [event for event in page if event.created_at >= since]
            # Marked first, so that a live copy that arrives meanwhile is seen to have arrived.
            self._not_pushed |= {event.id: event.channel for event in events}
            new = {event.id for event in await self._store(functools.partial(self._sink.take_stored, events))}
            for event in events:
                if event.id not in new:
                    self._not_pushed.pop(event.id, None)

    def _history_filters(self, channels: Sequence[Channel]) -> list[Filter]:
        """Channels that want the same events from the same time share a filter."""
        merged: dict[str, Filter] = {}
        for channel in channels:
            since = max(self._floor, int(self._cursor(channel.id)) - OVERLAP_SECONDS)
            for each in self._sink.filters_for(channel):
                merged.setdefault(repr((each, since)), {**each, "since": since, "#h": []})["#h"].append(
                    channel.id
                )
        return list(merged.values())

    async def _renew_silent(self, connection: Connection, missed_notices: int) -> None:
        missed = len(self._not_pushed) + missed_notices
        if not missed:
            return
        silent = {*self._not_pushed.values(), *([_GLOBAL] if missed_notices else [])}
        log.warning("subscription_silent", missed=missed, subscriptions=len(silent))
        self._listener.went_deaf(missed)
        if silent & self._silent_since_renewal:
            raise Disconnected("the relay acknowledges subscriptions but pushes nothing")
        self._silent_since_renewal |= silent
        await self._open(connection, silent)
        # The old subscriptions have missed whatever was sent since the store was read.
        self.refresh()


def _names(channels: Sequence[Channel]) -> str:
    names = [f"#{channel.name} ({channel.id})" if channel.name else channel.id for channel in channels[:5]]
    return ", ".join(names) + (f" and {len(channels) - 5:,} more" if len(channels) > 5 else "")
