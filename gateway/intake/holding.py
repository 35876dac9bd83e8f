"""Held events: fetching what their verdict waits for, judging them again, and giving up in time."""

import asyncio
from collections.abc import Collection, Sequence

from gateway.config.live import LiveSettings
from gateway.gate.gate import Gate
from gateway.gate.siblings import Findings, SiblingLookups
from gateway.gate.verdicts import Verdict
from gateway.intake import edits
from gateway.intake.controls import Controls
from gateway.intake.following import Following
from gateway.intake.recorder import Changes, Recorder
from gateway.model.backoff import pause
from gateway.model.changes import AdmissionChanged
from gateway.model.message import Entry
from gateway.model.reasons import Held, Refusal
from gateway.model.states import State
from gateway.nostr.event import Event
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.relay.errors import RelayError
from gateway.relay.profiles import name_in
from gateway.store import held, turns
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics

# A sweep reads every held row on the thread that the owner's messages need, so a long hold is swept less often.
_SWEEP_SECONDS, _LONGEST_SWEEP_SECONDS = 1.0, 5.0
_EDIT_RETRY_SECONDS = 5.0
# A hold of 0 is about unproven authors. A channel's type or an edited message still gets time to be fetched.
_LEAST_FETCH_SECONDS = 60.0
_FOR_CHANNELS = (Held.CHANNEL_UNKNOWN, Held.TEAM_UNKNOWN)
# A sibling need not wait for the team's members to be known.
_ENDED_BY_LOOKUP = (*held.FOR_AUTHOR, Held.TEAM_UNKNOWN)


class Holding:
    def __init__(
        self,
        relay: Relay,
        store: AgentStore,
        community: Community,
        metrics: AgentMetrics,
        gate: Gate,
        lookups: SiblingLookups,
        recorder: Recorder,
        controls: Controls,
        settings: LiveSettings,
    ) -> None:
        self._settings = settings
        self._relay = relay
        self._store = store
        self._community = community
        self._metrics = metrics
        self._gate = gate
        self._lookups = lookups
        self._recorder = recorder
        self._controls = controls
        self.judging = asyncio.Lock()
        """Held from a verdict until it is stored, so that a finding cannot slip past an event on its way in."""
        self.relay_known = asyncio.Event()
        """Until the first login the relay's key is unknown, and a held workflow message would be misjudged."""
        self._something_held = asyncio.Event()
        self._edit_held = asyncio.Event()
        self._has_news = asyncio.Event()

    @property
    def _hold(self) -> float:
        """How long an unproven author's messages are kept."""
        return self._settings.now.sibling_hold

    def note(self, stored: Sequence[Entry]) -> None:
        for entry in stored:
            if entry.state is State.HELD:
                self._something_held.set()
                if entry.reason in _ENDED_BY_LOOKUP:
                    self._lookups.want(entry.author)
                elif entry.reason is Held.EDIT_TARGET:
                    self._edit_held.set()

    def look_again(self) -> None:
        """The channels or the settings have changed, and so may the verdict on what is held."""
        self._has_news.set()
        self._something_held.set()
        self._store.announce(AdmissionChanged())

    async def on_findings(self, findings: Findings) -> None:
        for verdict in findings.verdicts.values():
            self._metrics.lookups.inc(verdict)
        if Verdict.SIBLING in findings.verdicts.values():
            self._store.announce(AdmissionChanged())
        # Somebody who is refused never has a turn, which is where other names are learnt.
        if names := {profile.pubkey: name for profile in findings.profiles if (name := name_in(profile))}:
            await self._store.run(turns.remember_names, names, had_turn=False)
        unproven = {
            author for author, verdict in findings.verdicts.items() if verdict is Verdict.INDETERMINATE
        }
        if decided := findings.verdicts.keys() - unproven:
            await self._judge_again(_ENDED_BY_LOOKUP, decided)
        if unproven and findings.answered:
            await self._store.run(held.note_no_profile, unproven)
        if unproven and not self._hold:
            async with self.judging:
                await self._store.run(self._recorder.expire_held, after=0, authors=unproven)

    async def run(self) -> None:
        """The store says who is awaited, so holds survive a restart and nothing is looked up for nothing."""
        await self.relay_known.wait()
        has_news = True
        while True:
            self._something_held.clear()
            if has_news:
                await self._judge_again([*_FOR_CHANNELS, *held.FOR_AUTHOR])
            awaited = await self._store.run(self._sweep)
            self._lookups.want_only(
                {author for reason in _ENDED_BY_LOOKUP for author in awaited.get(reason, ())}
            )
            if not awaited:
                await self._something_held.wait()
            interval = min(max(self._hold / 100, _SWEEP_SECONDS), _LONGEST_SWEEP_SECONDS)
            has_news = await pause(self._has_news, interval if awaited else 0)

    async def resolve_edits(self) -> None:
        """An edit that mentions the agent starts a turn for the edited message, if that did not already."""
        await self.relay_known.wait()
        while True:
            waiting = (await self._store.run(held.events, [Held.EDIT_TARGET]))[: edits.PER_REQUEST]
            if not waiting:
                await pause(self._edit_held, None)
                continue
            try:
                targets = await edits.fetch_targets(self._relay, self._store, waiting)
            except RelayError:
                await asyncio.sleep(_EDIT_RETRY_SECONDS)
                continue
            async with self.judging:
                await self._commit(edits.judge(self._community, self._gate, waiting, targets), targets.edits)

    def _sweep(self, tx: Tx) -> dict[Held, set[Pubkey]]:
        if self._hold:
            self._recorder.expire_held(tx, after=self._hold)
        held.expire(tx, [*_FOR_CHANNELS, Held.EDIT_TARGET], after=max(self._hold, _LEAST_FETCH_SECONDS))
        return held.awaited(tx)

    async def _judge_again(
        self, reasons: Collection[Held], authors: Collection[Pubkey] | None = None
    ) -> None:
        async with self.judging:
            entries, events = list[Entry](), await self._store.run(held.events, reasons, authors)
            following = await Following.of(events, self._gate, self._store, self._settings)
            for event in events:
                channel = self._community.channel(event.channel or ChannelId(""))
                is_followed = following.covers(event)
                # A teammate's command is known for one only once its author is admitted.
                if control := self._controls.recognise(
                    event, channel, in_followed_thread=is_followed, is_live=False
                ):
                    await self._commit(entries)
                    entries = []
                    if await control():
                        continue
                entry = self._gate.judge(event, channel, in_followed_thread=is_followed)
                entries.append(entry or self._gate.entry(event, channel, State.REFUSED, Refusal.NO_RULE))
            await self._commit(entries)

    async def _commit(self, entries: list[Entry], amendments: Sequence[Event] = ()) -> None:
        people = [(entry.channel, entry.event) for entry in entries if entry.is_admitted_person]
        await self._recorder.commit(Changes(entries, list(amendments), people))
        still_held = [entry for entry in entries if entry.state is State.HELD]
        for reason in {Held(str(entry.reason)) for entry in still_held}:
            ids = [entry.event.id for entry in still_held if entry.reason is reason]
            await self._store.run(held.set_reason, ids, reason)
        self.note(still_held)
