"""Committing what the gate decided, and telling whoever has to act on it."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import structlog

from gateway.config.settings import Dedup
from gateway.gate.siblings import SiblingLookups
from gateway.intake.refusals import RefusalLog
from gateway.model.message import Entry, Purpose
from gateway.model.reasons import Dead, Held, Refusal
from gateway.model.states import State
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import ChannelId, EventId, is_hex_id
from gateway.outbox import marks
from gateway.outbox.agent import Agent
from gateway.outbox.compose import Destination, compose
from gateway.store import admission, amendments, channels, outbox
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import EventOutcome
from gateway.turns.scheduler import Dispatcher

log = structlog.get_logger()

_OUTCOMES = {State.HELD: EventOutcome.HELD, State.DONE: EventOutcome.IGNORED}


@dataclass(slots=True)
class Changes:
    """Everything that a group of events asks of the store. It is committed together."""

    entries: list[Entry] = field(default_factory=list)
    amendments: list[Event] = field(default_factory=list)
    people_heard: list[tuple[ChannelId, Event]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.entries or self.amendments or self.people_heard)


class Recorder:
    def __init__(self, agent: Agent, lookups: SiblingLookups, turns: Dispatcher) -> None:
        self._agent = agent
        self._lookups = lookups
        self._turns = turns
        self.refusals = RefusalLog(agent)

    async def commit(self, changes: Changes) -> list[Entry]:
        """Returns the entries that were new, or are no longer held."""
        if not changes:
            return []
        now = time.time()
        for entry in changes.entries:
            self._apply_circumstances(entry, now)
        recorded, cancelled = await self._agent.store.run(self._write, changes)
        self._turns.arrived([entry for entry in recorded.stored if entry.state is State.QUEUED])
        self._turns.withdraw(cancelled)
        self._report(recorded, offered=len(changes.entries))
        return recorded.stored

    def _apply_circumstances(self, entry: Entry, now: float) -> None:
        """What decides an event's state besides the gate: its age, a running turn, and how long it may be held."""
        settings = self._agent.settings
        if entry.state is State.QUEUED:
            # Dates are whole seconds, so an event can be up to one younger than it says.
            if now - (entry.edit or entry.event).created_at > settings.max_age + 1:
                entry.state, entry.reason = State.DEAD, Dead.EXPIRED
            elif settings.dedup is Dedup.DROP and self._turns.is_busy(entry.conversation):
                entry.state, entry.reason = State.REFUSED, Refusal.BUSY
        elif entry.reason is Held.AUTHOR_UNPROVEN and not settings.sibling_hold:
            entry.state = State.REFUSED if self._lookups.is_throttled(entry.author) else State.HELD

    def _write(self, tx: Tx, changes: Changes) -> tuple[admission.Recorded, list[int]]:
        recorded = admission.record(tx, changes.entries) if changes.entries else admission.Recorded()
        for entry in _one_for_each_letter(recorded.stored):
            if marks.is_first_dead_letter(tx, Dead(str(entry.reason)), entry.conversation):
                text = Dead.OVERFLOW.notice if entry.reason is Dead.OVERFLOW else Dead.EXPIRED.notice
                to = Destination.under(entry.channel, [entry.event])
                tagging = [entry.author] if entry.is_admitted_person else []
                outbox.add(tx, compose(self._agent.identity, Purpose.NOTICE, text, to, tagging=tagging))
        new = {entry.event.id for entry in recorded.stored}
        for channel, event in changes.people_heard:
            if channels.hear_person(tx, channel, at=event.created_at, certainly_new=event.id in new):
                marks.end_loop(tx, channel)
        return recorded, self._amend(tx, changes.amendments) if changes.amendments else []

    def _amend(self, tx: Tx, events: Sequence[Event]) -> list[int]:
        """Returns the messages that were cancelled."""
        targets = [(event, target) for event in events if (target := amended_by(event))]
        # Most deletions in a channel remove reactions, so one query sorts out the few that concern the inbox.
        known = admission.known_ids(tx, {target for _, target in targets})
        cancelled: list[int] = []
        for event, target in targets:
            if target in known and event.kind == kinds.EDIT:
                amendments.apply_edit(tx, target, event)
            elif target in known and (found := amendments.author_and_channel(tx, target)):
                author, channel = found
                may_delete = event.pubkey in (author, self._agent.settings.owner)
                if may_delete or self._agent.channel(channel).is_admin(event.pubkey):
                    cancelled += amendments.cancel_deleted(tx, target)
        return cancelled

    def _report(self, recorded: admission.Recorded, *, offered: int) -> None:
        agent = self._agent
        outcomes = Counter({EventOutcome.DUPLICATE: offered - len(recorded.stored)})
        if recorded.displaced:
            self.refusals.note_many(recorded.displaced, Refusal.HELD_LIMIT)
        for entry in recorded.stored:
            if entry.state is State.REFUSED:
                self.refusals.note(entry.event.id, entry.author, entry.reason)
            else:
                outcomes[_OUTCOMES.get(entry.state, EventOutcome.ADMITTED)] += 1
        for outcome, count in (+outcomes).items():
            agent.count(agent.metrics.events, outcome, amount=count)
        for entry in _one_for_each_letter(recorded.stored):
            log.error("dead_letter", reason=entry.reason, channel=entry.channel, event_id=entry.event.id)
            agent.count(agent.metrics.dead_letters, str(entry.reason))
            agent.wake_publisher.set()


def amended_by(event: Event) -> EventId | None:
    """The message that an edit or a deletion is about."""
    target = (event.value("e") or "").lower()
    return EventId(target) if is_hex_id(target) else None


def _one_for_each_letter(entries: Sequence[Entry]) -> list[Entry]:
    dead = {
        (entry.conversation, entry.reason): entry for entry in reversed(entries) if entry.state is State.DEAD
    }
    return list(dead.values())
