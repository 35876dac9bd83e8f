"""Committing what the gate decided."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gateway.config.live import LiveSettings
from gateway.config.settings import Dedup
from gateway.gate.siblings import SiblingLookups
from gateway.intake.refused import tell_refused
from gateway.model.changes import Arriving
from gateway.model.message import Destination, Entry
from gateway.model.reasons import Dead, Held, Refusal
from gateway.model.states import State
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId, EventId, Pubkey, is_hex_id
from gateway.outbox import marks
from gateway.outbox.compose import add_notice
from gateway.relay.community import Community
from gateway.store import admission, amendments, backlog, channels, conversations, held, questions
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics, EventOutcome

_OUTCOMES = {
    State.HELD: EventOutcome.HELD,
    State.DONE: EventOutcome.IGNORED,
    State.QUEUED: EventOutcome.ADMITTED,
    State.DEAD: EventOutcome.ADMITTED,
}


@dataclass(slots=True)
class Changes:
    """Everything that a group of events asks of the store. It is committed together."""

    entries: list[Entry] = field(default_factory=list)
    amendments: list[Event] = field(default_factory=list)
    people_heard: list[tuple[ChannelId, Event]] = field(default_factory=list)
    questions_answered: list[str] = field(default_factory=list)
    threads: list[tuple[str, int | None]] = field(default_factory=list)
    """In order: a thread's root, and the date from which it is followed, or None if it no longer is."""

    def __bool__(self) -> bool:
        return bool(self.entries or self.amendments or self.people_heard or self.threads)


class Recorder:
    def __init__(
        self,
        settings: LiveSettings,
        store: AgentStore,
        identity: Identity,
        community: Community,
        metrics: AgentMetrics,
        lookups: SiblingLookups,
    ) -> None:
        self._settings = settings
        self._store = store
        self._identity = identity
        self._community = community
        self._metrics = metrics
        self._lookups = lookups

    async def commit(self, changes: Changes) -> list[Entry]:
        """Returns the entries that were new, or are no longer held."""
        if not changes:
            return []
        for entry in changes.entries:
            if entry.reason is Held.AUTHOR_UNPROVEN and not self._settings.now.sibling_hold:
                entry.state = State.REFUSED if self._lookups.is_throttled(entry.author) else State.HELD
        if any(entry.state is State.QUEUED for entry in changes.entries):
            self._store.announce(Arriving())
        stored = await self._store.run(self._write, changes)
        outcomes = Counter(_OUTCOMES[entry.state] for entry in stored if entry.state is not State.REFUSED)
        outcomes[EventOutcome.DUPLICATE] = len(changes.entries) - len(stored)
        for outcome, count in outcomes.items():
            self._metrics.events.inc(outcome, amount=count)
        return stored

    def expire_held(self, tx: Tx, *, after: float, authors: Collection[Pubkey] | None = None) -> None:
        """Refuse what has waited that long for its author to be proven."""
        self._tell(tx, held.expire(tx, held.FOR_AUTHOR, after=after, authors=authors))

    def _tell(self, tx: Tx, refused: Iterable[tuple[Event, str | None]]) -> None:
        tell_refused(tx, refused, self._settings, self._community, self._identity)

    def _timely(self, tx: Tx, entries: Sequence[Entry]) -> Iterator[Entry]:
        """What decides an admitted event's state besides the gate: its age, and a running turn."""
        busy = backlog.running_conversations(tx) if self._settings.now.dedup is Dedup.DROP else ()
        # Dates are whole seconds, so an event can be up to one younger than it says.
        oldest = tx.now - self._settings.now.max_age - 1
        for entry in entries:
            if entry.state is State.QUEUED and (entry.edit or entry.event).created_at < oldest:
                entry = replace(entry, state=State.DEAD, reason=Dead.EXPIRED)
            elif entry.state is State.QUEUED and entry.conversation in busy:
                entry = replace(entry, state=State.REFUSED, reason=Refusal.BUSY)
            yield entry

    def _write(self, tx: Tx, changes: Changes) -> list[Entry]:
        stored = admission.record(tx, list(self._timely(tx, changes.entries))) if changes.entries else []
        for entry in _one_for_each_letter(stored):
            if marks.is_first_dead_letter(tx, reason := Dead(str(entry.reason)), entry.conversation):
                to = Destination.under(entry.channel, [entry.event])
                tagging = [entry.author] if entry.is_admitted_person else []
                add_notice(tx, self._identity, reason.notice, to, tagging=tagging)
        self._tell(tx, ((each.event, each.reason) for each in stored if each.state is State.REFUSED))
        new = {entry.event.id for entry in stored}
        for channel, event in changes.people_heard:
            if channels.hear_person(tx, channel, at=event.created_at, certainly_new=event.id in new):
                marks.end_loop(tx, channel)
        for post in changes.questions_answered if stored else ():
            questions.close(tx, post)
        for root, since in changes.threads:
            if since is None:
                conversations.unfollow_thread(tx, root)
            else:
                conversations.follow_thread(tx, root, since=since)
        if changes.amendments:
            self._amend(tx, changes.amendments)
        return stored

    def _amend(self, tx: Tx, events: Sequence[Event]) -> None:
        targets = [(event, target) for event in events if (target := amended_by(event))]
        # Most deletions in a channel remove reactions, so one query sorts out the few that concern the inbox.
        known = admission.known_ids(tx, {target for _, target in targets})
        for event, target in targets:
            if target in known and event.kind == kinds.EDIT:
                amendments.apply_edit(tx, target, event)
            elif target in known and (found := amendments.author_and_channel(tx, target)):
                author, channel = found
                may_delete = event.pubkey in (author, self._settings.now.owner)
                if may_delete or self._community.channel(channel).is_admin(event.pubkey):
                    amendments.cancel_deleted(tx, target)


def amended_by(event: Event) -> EventId | None:
    """The message that an edit or a deletion is about."""
    target = (event.value("e") or "").lower()
    return EventId(target) if is_hex_id(target) else None


def _one_for_each_letter(entries: Sequence[Entry]) -> list[Entry]:
    dead = {
        (entry.conversation, entry.reason): entry for entry in reversed(entries) if entry.state is State.DEAD
    }
    return list(dead.values())
