"""Each event's way from the feed: verified, sorted into commands, amendments and messages, judged, stored."""

import asyncio
from collections.abc import Container, Sequence

from gateway.acp.questions import SETTLED_BY_MODE
from gateway.config.live import LiveSettings
from gateway.gate.gate import Gate
from gateway.gate.loops import LoopWatch
from gateway.intake.answered import Answered
from gateway.intake.controls import Controls
from gateway.intake.following import Following, is_speech
from gateway.intake.holding import Holding
from gateway.intake.interests import AMENDMENTS, channel_filters
from gateway.intake.other_gateway import OtherGateway
from gateway.intake.recorder import Changes, Recorder
from gateway.model.channel import Channel
from gateway.model.reasons import Done
from gateway.model.states import UNFINISHED, State
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter
from gateway.nostr.ids import ChannelId
from gateway.nostr.markers import is_notice
from gateway.relay.client import Relay, authentic
from gateway.relay.community import Community
from gateway.store import admission
from gateway.store.database import AgentStore
from gateway.telemetry.metrics import AgentMetrics, EventOutcome

_STORED_GROUP = 256


class Intake:
    """The feed's sink. What arrives live never waits for the network."""

    def __init__(
        self,
        settings: LiveSettings,
        store: AgentStore,
        community: Community,
        metrics: AgentMetrics,
        gate: Gate,
        loops: LoopWatch,
        recorder: Recorder,
        controls: Controls,
        holding: Holding,
        relay: Relay,
        other_gateway: OtherGateway,
    ) -> None:
        self.note_heard = asyncio.Event()
        """Set when what may be a review has come live, or its author may now be admitted."""
        self._settings = settings
        self._store = store
        self._community = community
        self._metrics = metrics
        self._gate = gate
        self._loops = loops
        self._recorder = recorder
        self._controls = controls
        self._holding = holding
        self._relay = relay
        self._other_gateway = other_gateway
        self._live: asyncio.Queue[Event] = asyncio.Queue(settings.now.event_buffer)
        self._arrived = asyncio.Event()
        # A channel stays in here after a reload, since a turn may still be running in the earlier mode.
        self._asking_in: set[ChannelId] = set()

    def filters_for(self, channel: Channel) -> list[Filter]:
        is_watched = channel.id in self._loops.channels or self._controls.expects_reply_in(channel.id)
        settings = self._settings.for_channel(channel.id)
        if settings.permission_mode not in SETTLED_BY_MODE:
            self._asking_in.add(channel.id)
        return channel_filters(
            settings,
            channel,
            watch_for_people=is_watched,
            may_ask=channel.id in self._asking_in,
            is_asking=self._controls.awaits_approval_in(channel.id),
        )

    async def take(self, event: Event) -> None:
        """Waits only while the store is behind. What the relay drops meanwhile is found by reconciling."""
        if event.pubkey == self._gate.me:
            self._other_gateway.note(event)
        if event.kind == kinds.NOTE:
            self.note_heard.set()
        follows_threads = self._settings.for_channel(event.channel).follow_threads
        if not self._is_own(event) or (is_speech(event) and follows_threads):
            await self._live.put(event)
            self._arrived.set()

    async def take_stored(self, events: Sequence[Event]) -> list[Event]:
        new, answered = list[Event](), Answered(self._relay)
        events = [event for event in events if not self._is_own(event)]
        for start in range(0, len(events), _STORED_GROUP):
            group = events[start : start + _STORED_GROUP]
            # Nearly all are repeats from the overlap, and those need no second signature check.
            known = await self._store.run(admission.known_ids, [event.id for event in group])
            verified = await self._verified([event for event in group if event.id not in known])
            await answered.look_up(await self._would_run(verified))
            async with self._holding.judging:
                # What came live is not missed, even if the store's copy gets here first.
                await self._handle_live()
                new += await self._handle(verified, is_live=False, answered=answered.ids)
        return new

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            async with self._holding.judging:
                await self._handle_live()

    async def _handle_live(self) -> None:
        self._arrived.clear()
        events = [self._live.get_nowait() for _ in range(self._live.qsize())]
        await self._handle(await self._verified(events), is_live=True)

    async def _verified(self, events: Sequence[Event]) -> list[Event]:
        """A group is checked and then stored. Doing both at once makes the two threads fight for the interpreter."""
        verified = await authentic(events)
        # A forgery can share its id with another, or with the real event.
        by_id = {event.id: event for event in verified}
        if forged := [event for event in events if by_id.get(event.id) != event]:
            self._metrics.events.inc(EventOutcome.INVALID, amount=len(forged))
        return verified

    async def _would_run(self, events: Sequence[Event]) -> list[tuple[ChannelId, int]]:
        """Each pass finds the same chatter again, and only what may start a turn is worth a query."""
        following, found = await self._following(events), []
        for event in events:
            if channel := self._community.channels.get(event.channel or ChannelId("")):
                entry = self._gate.judge(event, channel, in_followed_thread=following.covers(event))
                if entry and entry.state in UNFINISHED:
                    found.append((channel.id, event.created_at))
        return found

    async def _handle(
        self, events: Sequence[Event], *, is_live: bool, answered: Container[str] = ()
    ) -> list[Event]:
        """Returns the events that were new to the inbox."""
        following = await self._following(events)
        changes, new, ignored = Changes(), list[Event](), 0
        for event in events:
            channel = self._community.channels.get(event.channel or ChannelId(""))
            if channel and (thread := following.hear(event, channel, is_live=is_live)):
                changes.threads.append(thread)
            if self._is_own(event):
                continue
            is_followed = following.covers(event)
            if control := self._controls.recognise(
                event, channel, in_followed_thread=is_followed, is_live=is_live
            ):
                # A command acts on the messages that came before it, so those are stored first.
                new += await self._commit(changes)
                changes = Changes()
                new += [event] if await control() else []
                continue
            if event.kind in AMENDMENTS:
                changes.amendments.append(event)
            if channel is None:
                continue
            if channel.id in self._loops.channels and self._gate.is_admitted_person(event, channel):
                changes.people_heard.append((channel.id, event))
            if entry := self._gate.judge(event, channel, in_followed_thread=is_followed):
                if event.id in answered and entry.state in UNFINISHED:
                    entry.state, entry.reason = State.DONE, Done.ALREADY_ANSWERED
                changes.entries.append(entry)
            else:
                ignored += is_live
        if ignored:
            self._metrics.events.inc(EventOutcome.IGNORED, amount=ignored)
        return new + await self._commit(changes)

    async def _commit(self, changes: Changes) -> list[Event]:
        stored = await self._recorder.commit(changes)
        self._holding.note(stored)
        return [entry.event for entry in stored]

    async def _following(self, events: Sequence[Event]) -> Following:
        return await Following.of(events, self._gate, self._store, self._settings)

    def _is_own(self, event: Event) -> bool:
        if event.pubkey != self._gate.me:
            return False
        return not self._settings.now.no_ignore_self or event.kind in AMENDMENTS or is_notice(event)
