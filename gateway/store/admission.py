"""Storing judged events, once each and within the limits."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Select, bindparam, delete, func, insert, literal_column, select

from gateway.model.changes import Buried, Queued, Refused
from gateway.model.message import Entry
from gateway.model.reasons import Dead, Held, Refusal
from gateway.model.states import UNFINISHED, State, Trust
from gateway.nostr.event import encode_json
from gateway.nostr.ids import EventId
from gateway.store.history import step
from gateway.store.prepared import Prepared
from gateway.store.schema import inbox, is_in
from gateway.store.transaction import AGENT, Tx, in_chunks
from gateway.store.transitions import move, new_letter

MAX_WAITING_IN_CONVERSATION = 500
MAX_WAITING_FROM_GUEST = 50
MAX_HELD_FROM_AUTHOR = 20
MAX_HELD = 1000
MAX_UNFINISHED = 100_000

_mine = inbox.c.agent == AGENT
_count = select(func.count()).where(_mine)
_from_owner = inbox.c.trust == Trust.OWNER
_in_conversation = _count.where(is_in(State.QUEUED), inbox.c.conversation == bindparam("key"))
_COUNTS: dict[str, Select[Any]] = {
    "owner": _in_conversation.where(_from_owner),
    "others": _in_conversation.where(~_from_owner),
    "guest": _count.where(
        is_in(State.QUEUED), inbox.c.trust == literal_column("'guest'"), inbox.c.author == bindparam("key")
    ),
    "author held": _count.where(is_in(State.HELD), inbox.c.author == bindparam("key")),
    "held": _count.where(is_in(State.HELD)),
    "unfinished": _count.where(
        inbox.c.state.in_(UNFINISHED),
        inbox.c.trust.is_distinct_from(Trust.OWNER),
    ),
}
_COUNTERS = {name: Prepared(query) for name, query in _COUNTS.items()}
_KNOWN = Prepared(
    select(inbox.c.event_id, inbox.c.seq, inbox.c.state).where(
        inbox.c.event_id.in_(bindparam("ids", expanding=True)), inbox.c.agent + 0 == AGENT
    )
)
_RELEASE = (
    delete(inbox)
    .where(inbox.c.seq.in_(bindparam("seqs", expanding=True)))
    .returning(inbox.c.event_id, inbox.c.story, inbox.c.edit)
)
_FIRST_TO_GIVE_WAY = Prepared(
    select(inbox.c.seq)
    .where(_mine, is_in(State.HELD), inbox.c.reason == Held.NO_PROFILE)
    .order_by(inbox.c.state_at, inbox.c.seq)
    .limit(1)
)
_FILLED_IN_LATER = ("seq", "attempts", "worker_exits", "rerun", "turn", "error")
_INSERT = Prepared(
    insert(inbox)
    .inline()
    .values({each: bindparam(each.name) for each in inbox.c if each.name not in _FILLED_IN_LATER})
)


def known_ids(tx: Tx, ids: Collection[EventId]) -> set[EventId]:
    return {event_id for event_id, _, _ in _known(tx, list(ids))}


def record(tx: Tx, entries: Sequence[Entry]) -> list[Entry]:
    """Store each entry whose event is new, or was held. Returns those, in the state that the limits leave them."""
    known = list(_known(tx, [entry.event.id for entry in entries]))
    states = {event_id: state for event_id, _, state in known}
    new: dict[EventId, Entry] = {}
    for entry in entries:
        earlier = states.get(entry.event.id)
        if earlier is None or (earlier == State.HELD and entry.state is not State.HELD):
            new[entry.event.id], states[entry.event.id] = entry, entry.state
    # These go first, so that they are not counted against the rows that replace them.
    superseded = [seq for event_id, seq, _ in known if event_id in new]
    was_held = {row.event_id: row for row in tx.execute(_RELEASE, seqs=superseded)} if superseded else {}

    limits = _Limits(tx)
    stored = [limits.apply(entry) for entry in new.values()]
    rows: list[dict[str, Any]] = []
    letters: dict[tuple[str, str], list[dict[str, Any]]] = {}
    seen = step(tx.now, "seen")
    for entry in stored:
        held = was_held.get(entry.event.id)
        first_steps = step(tx.now, *entry.origin) + seen if entry.origin else seen
        if held:
            is_news = entry.origin and f"\t{entry.origin[0]}\t" not in held.story
            first_steps = held.story + (step(tx.now, *entry.origin) if entry.origin and is_news else "")
        row = _row(tx, entry, first_steps)
        if held and held.edit and row["event"]:
            row["edit"] = held.edit
        if entry.state is State.DEAD:
            letters.setdefault((str(entry.reason), entry.conversation), []).append(row)
        elif entry.state is State.REFUSED:
            tx.announce(Refused(entry.event.id, entry.author, str(entry.reason)))
        rows.append(row)
    for (reason, _), dead in letters.items():
        letter = new_letter()
        for row in dead:
            row["letter"] = letter
        tx.announce(Buried(letter, reason, [row["event_id"] for row in dead]))
    if arrivals := [entry for entry in stored if entry.state is State.QUEUED]:
        tx.announce(Queued(arrivals))
    if rows:
        _INSERT.run_for_each(tx, rows)
    limits.close()
    return stored


def _known(tx: Tx, ids: Sequence[EventId]) -> Iterator[tuple[EventId, int, str]]:
    for chunk in in_chunks(ids):
        yield from _KNOWN.run(tx, ids=chunk)


def _row(tx: Tx, entry: Entry, story: str) -> dict[str, Any]:
    event, state = entry.event, entry.state
    keeps_text = state not in (State.REFUSED, State.DONE)
    return {
        "agent": tx.agent,
        "event_id": event.id,
        "author": entry.author,
        "created_at": event.created_at,
        "channel": entry.channel,
        "conversation": entry.conversation,
        "place": entry.place,
        "event": encode_json(event) if keeps_text else None,
        "edit": encode_json(entry.edit) if keeps_text and entry.edit else None,
        "state": state,
        "state_at": tx.now,
        "reason": entry.reason,
        "trust": entry.trust,
        "sibling_of": entry.sibling_of,
        "from_agent": entry.from_agent,
        "prompt_tag": entry.prompt_tag,
        "aged_from": tx.now,
        "letter": None,
        "story": story + step(tx.now, state, entry.reason or entry.trust or ""),
    }


class _Limits:
    """Counting rows for every event would make intake slower as the backlog grows.

    So each count has a ceiling that only rises, and rows are counted only when a ceiling reaches its limit.
    A retry or a replay is never turned away and raises no ceiling, so it can take a count past its limit.
    """

    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._exact: set[tuple[str, str]] = set()
        self._stored: dict[tuple[str, str], int] = {}
        # This call's own rows are inserted together at its end.
        self._added: dict[tuple[str, str], int] = {}

    def apply(self, entry: Entry) -> Entry:
        if entry.state not in (State.HELD, State.QUEUED):
            return entry
        author = entry.author
        checks: list[tuple[tuple[str, str], int, Refusal | Dead]] = []
        if entry.trust is not Trust.OWNER:
            checks.append((("unfinished", ""), MAX_UNFINISHED, Refusal.INBOX_FULL))
        if entry.state is State.HELD:
            checks.append((("author held", author), MAX_HELD_FROM_AUTHOR, Refusal.HELD_LIMIT))
            checks.append((("held", ""), MAX_HELD, Refusal.HELD_LIMIT))
        else:
            if entry.trust is Trust.GUEST:
                checks.append((("guest", author), MAX_WAITING_FROM_GUEST, Refusal.AUTHOR_LIMIT))
            side = "owner" if entry.trust is Trust.OWNER else "others"
            checks.append(((side, entry.conversation), MAX_WAITING_IN_CONVERSATION, Dead.OVERFLOW))

        for count, limit, reason in checks:
            if self._is_full(count, limit) and not (count[0] == "held" and self._make_room(count)):
                return replace(
                    entry, state=State.DEAD if reason is Dead.OVERFLOW else State.REFUSED, reason=reason
                )
        for count, _, _ in checks:
            self._added[count] += 1
        return entry

    def close(self) -> None:
        """Call once the rows are inserted."""
        for count, added in self._added.items():
            self._tx.ceilings[count] = self._stored[count] + added

    def _is_full(self, count: tuple[str, str], limit: int) -> bool:
        if count not in self._stored:
            self._stored[count], self._added[count] = self._tx.ceilings.get(count, limit), 0
        if self._stored[count] + self._added[count] >= limit and count not in self._exact:
            [(self._stored[count],)] = _COUNTERS[count[0]].run(self._tx, key=count[1])
            self._exact.add(count)
        return self._stored[count] + self._added[count] >= limit

    def _make_room(self, count: tuple[str, str]) -> bool:
        seqs = [seq for (seq,) in _FIRST_TO_GIVE_WAY.run(self._tx)]
        move(self._tx, seqs, sources=[State.HELD], to=State.REFUSED, reason=Refusal.HELD_LIMIT)
        self._stored[count] -= len(seqs)
        return bool(seqs)
