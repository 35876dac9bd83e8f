"""Waiting and running messages: choosing the next batch, postponing, and expiring those that waited too long."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Double,
    Executable,
    FromClause,
    Row,
    Text,
    bindparam,
    case,
    func,
    literal_column,
    or_,
    select,
    update,
)

from gateway.model.changes import LimitsChanged
from gateway.model.message import UNPUBLISHED, Message, open_places
from gateway.model.reasons import Dead
from gateway.model.states import UNFINISHED, State, Trust
from gateway.nostr.ids import Pubkey
from gateway.store.history import step
from gateway.store.prepared import Prepared
from gateway.store.schema import agents, inbox, is_in
from gateway.store.transaction import AGENT, NOW, Tx
from gateway.store.transitions import MESSAGE_COLUMNS, bury, move, to_message

MAX_BATCH = 50
MAX_BATCH_BYTES = 2**20
# A message that was in this many worker exits may be their cause, so it runs alone.
SUSPECT_EXITS = 2

IS_PUBLISHED = func.substr(inbox.c.prompt_tag, 1, len(UNPUBLISHED)) != UNPUBLISHED
_queued = (inbox.c.agent == AGENT, is_in(State.QUEUED))
_due = (*_queued, inbox.c.state_at <= NOW)
_longest_waiting = (
    select(inbox.c.seq, inbox.c.conversation, inbox.c.place, inbox.c.worker_exits, inbox.c.prompt_tag)
    .where(*_due)
    .order_by(inbox.c.state_at, inbox.c.seq)
    .limit(1)
)


def _is_outsider(rows: FromClause) -> ColumnElement[bool]:
    return rows.c.trust.in_([literal_column(f"'{trust}'") for trust in Trust if trust.is_outsider])


def _party(rows: FromClause) -> ColumnElement[str]:
    """Only messages of one party share a turn. Each guest or workflow is a party, and the team is one in a thread."""
    alone = case((bindparam("place", type_=Text) == "", rows.c.author), else_="")
    return case((_is_outsider(rows), rows.c.trust + rows.c.author), else_=alone)


_first = inbox.alias("first")
_party_of_first = select(_party(_first)).where(_first.c.seq == bindparam("first")).scalar_subquery()
# As `Trust.session_key` writes it.
_session_key = case(
    (_is_outsider(inbox), inbox.c.conversation + " " + inbox.c.trust), else_=inbox.c.conversation
)
_LONGEST_WAITING = Prepared(
    _longest_waiting.where(
        inbox.c.conversation.not_in(bindparam("busy", expanding=True)),
        _session_key.not_in(bindparam("busy", expanding=True)),
        or_(
            _session_key.not_in(bindparam("pinned", expanding=True)),
            inbox.c.state_at <= bindparam("unpin"),
        ),
    )
)
_IN_PLACE = Prepared(
    select(*MESSAGE_COLUMNS)
    .where(_party(inbox) == _party_of_first)
    .where(*_queued, inbox.c.conversation == bindparam("conversation"), inbox.c.place == bindparam("place"))
    # The sum keeps SQLite on the index of places, not the index of due times.
    .where(inbox.c.state_at + 0 <= NOW, inbox.c.worker_exits < SUSPECT_EXITS)
    .where(IS_PUBLISHED)
    .order_by(inbox.c.created_at, inbox.c.seq)
    .limit(MAX_BATCH)
)
# Only a budget (which sets `reason`) or a retry delays a message for long. Any other distant due time was
# written while the clock was ahead.
_is_misdated = inbox.c.reason.is_(None) & (
    inbox.c.state_at > case((inbox.c.attempts > 0, bindparam("latest_retry", type_=Double)), else_=NOW + 5)
)
_delayed = (*_queued, inbox.c.state_at > NOW)
_NEXT_DUE = Prepared(
    select(inbox.c.state_at, _is_misdated).where(*_delayed).order_by(inbox.c.state_at).limit(1)
)
_STILL_RUNNING = Prepared(
    select(inbox.c.seq).where(
        inbox.c.seq.in_(bindparam("seqs", expanding=True)), inbox.c.state + "" == State.RUNNING
    )
)


def next_batch(
    tx: Tx, *, busy: Collection[str] = (), pinned: Collection[str] = (), patience: float = 0
) -> list[Message]:
    """The batch of the conversation that has waited longest, not yet started.

    `busy` conversations and sessions are passed over, and `pinned` sessions until they have waited `patience` seconds.
    """
    head = _LONGEST_WAITING.run(tx, busy=list(busy), pinned=list(pinned), unpin=tx.now - patience)
    if not head:
        return []
    [(seq, conversation, place, worker_exits, prompt_tag)] = head
    if worker_exits >= SUSPECT_EXITS or prompt_tag.startswith(UNPUBLISHED):
        return _messages(tx, select(*MESSAGE_COLUMNS).where(inbox.c.seq == seq))
    return _fitting(tx, [], conversation, place, seq)


def more_for(tx: Tx, batch: Sequence[Message]) -> list[Message]:
    """Waiting messages that may join a running batch, and fit into it."""
    if batch[0].worker_exits >= SUSPECT_EXITS or batch[0].is_unpublished:
        return []
    found = (_fitting(tx, batch, batch[0].conversation, place, batch[0].seq) for place in open_places(batch))
    return next(filter(None, found), [])


def _fitting(tx: Tx, batch: Sequence[Message], conversation: str, place: str, first: int) -> list[Message]:
    waiting = _IN_PLACE.run(tx, conversation=conversation, place=place, first=first)
    size = sum(len(message.text.encode()) for message in batch)
    taken: list[Message] = []
    for message in map(to_message, waiting[: MAX_BATCH - len(batch)]):
        size += len(message.text.encode())
        if size > MAX_BATCH_BYTES and (batch or taken):
            break
        taken.append(message)
    return taken


def start(tx: Tx, batch: Sequence[Message], turn: str, *, how: str) -> None:
    seqs = [message.seq for message in batch]
    move(tx, seqs, sources=[State.QUEUED], to=State.RUNNING, detail=f"{how} turn {turn}", turn=turn)


def add_step(tx: Tx, turn: str, name: str, detail: str) -> None:
    """To the story of each message that the turn is running."""
    its = (inbox.c.agent == AGENT, is_in(State.RUNNING), inbox.c.turn == turn)
    tx.execute(update(inbox).where(*its).values(story=inbox.c.story + step(tx.now, name, detail)))


def next_due(tx: Tx, *, longest_retry: float = math.inf) -> float | None:
    """When the next message that is waiting out a delay may run. Misdated messages are made due now."""
    if not (found := _NEXT_DUE.run(tx, latest_retry=tx.now + longest_retry)):
        return None
    [(due, is_misdated)] = found
    if not is_misdated:
        return float(due)
    misdated = update(inbox).where(*_delayed, _is_misdated).values(state_at=tx.now, aged_from=tx.now)
    tx.execute(misdated, latest_retry=tx.now + longest_retry)
    return tx.now


def unfinished(tx: Tx) -> list[Row[*tuple[Any, ...]]]:
    """The `seq`, `event_id`, `channel` and `created_at` of each message that may yet get a turn."""
    mine = select(*inbox.c["seq", "event_id", "channel", "created_at"]).where(inbox.c.agent == AGENT)
    return [row for state in UNFINISHED for row in tx.execute(mine.where(is_in(state)))]


def running(tx: Tx) -> list[Message]:
    query = select(*MESSAGE_COLUMNS).where(inbox.c.agent == AGENT, is_in(State.RUNNING)).order_by(inbox.c.seq)
    return _messages(tx, query)


def running_conversations(tx: Tx) -> set[str]:
    query = select(inbox.c.conversation).where(inbox.c.agent == AGENT, is_in(State.RUNNING))
    return set(tx.execute(query).scalars())


def newest_in_each_channel(tx: Tx) -> list[Message]:
    newest = select(func.max(inbox.c.seq)).where(*_queued).group_by(inbox.c.channel)
    return _messages(tx, select(*MESSAGE_COLUMNS).where(inbox.c.seq.in_(newest)))


def postpone_guest(tx: Tx, author: Pubkey, *, until: float) -> None:
    """Send a guest's waiting messages to the back of the line. Time spent before `until` does not age them."""
    theirs = (
        inbox.c.trust == literal_column("'guest'"),
        inbox.c.author == author,
        inbox.c.state_at + 0 < until,
    )
    aged_from = inbox.c.aged_from + (until - tx.now)
    tx.execute(update(inbox).where(*_queued, *theirs).values(state_at=until, aged_from=aged_from))


def postpone(tx: Tx, seq: int, *, until: float) -> None:
    tx.execute(update(inbox).where(inbox.c.seq == seq).values(state_at=until))


def expire(tx: Tx, max_age: float) -> list[list[Message]]:
    """Bury what has waited too long. Returns some of each conversation's messages; call until it returns none."""
    old = (
        select(*MESSAGE_COLUMNS)
        .where(*_queued, inbox.c.aged_from <= tx.now - max_age)
        .order_by(inbox.c.aged_from, inbox.c.seq)
    )
    groups: dict[str, list[Message]] = {}
    for message in _messages(tx, old.limit(1000)):
        groups.setdefault(message.conversation, []).append(message)
    for group in groups.values():
        seqs = [message.seq for message in group]
        bury(tx, seqs, source=State.QUEUED, reason=Dead.EXPIRED, error=f"waited more than {max_age:g} s")
    return list(groups.values())


def oldest_age_origin(tx: Tx) -> float:
    oldest = select(func.min(inbox.c.aged_from)).where(inbox.c.agent == AGENT)
    origins = [tx.execute(oldest.where(is_in(state))).scalar() for state in (State.QUEUED, State.RUNNING)]
    return min([tx.now, *(origin for origin in origins if origin is not None)])


def set_wait(tx: Tx, wait: str | None, until: float | None) -> None:
    """Record why no turn may start, or that they may again. Messages do not age in between."""
    since = tx.execute(select(agents.c.wait_since).where(agents.c.id == AGENT)).scalar()
    if wait is None and since is not None:
        origin = inbox.c.aged_from
        resumed = case((origin < since, origin + max(tx.now - since, 0)), else_=tx.now)
        tx.execute(update(inbox).where(*_queued, origin < tx.now).values(aged_from=resumed))
    values = {"wait": wait, "wait_until": until, "wait_since": (since or tx.now) if wait else None}
    tx.execute(update(agents).where(agents.c.id == AGENT).values(values))
    tx.announce(LimitsChanged())


def _messages(tx: Tx, query: Executable) -> list[Message]:
    return [to_message(row) for row in tx.execute(query).all()]


def count_unanswered(tx: Tx) -> Counter[str]:
    unanswered = inbox.c.state.in_([State.QUEUED, State.RUNNING, State.DEAD])
    query = (
        select(inbox.c.state, func.count()).where(inbox.c.agent == AGENT, unanswered).group_by(inbox.c.state)
    )
    return Counter({row[0]: row[1] for row in tx.execute(query)})


def still_running(tx: Tx, seqs: Sequence[int]) -> Sequence[int]:
    return [seq for (seq,) in _STILL_RUNNING.run(tx, seqs=seqs)]


def count_attempt(tx: Tx, seqs: Sequence[int]) -> None:
    tx.execute(update(inbox).where(inbox.c.seq.in_(seqs)).values(attempts=inbox.c.attempts + 1))


def any_replayed(tx: Tx, seqs: Sequence[int]) -> bool:
    was_replayed = inbox.c.story.contains(f"\t{State.QUEUED}\treplayed\n")
    return tx.execute(select(inbox.c.seq).where(inbox.c.seq.in_(seqs), was_replayed)).first() is not None


def waiting_since(tx: Tx, conversation: str, *, or_any_idle: bool) -> float | None:
    """Since when a message of this conversation, or else of any that has no turn running, has been due."""
    busy = running_conversations(tx) - {conversation}
    which = inbox.c.conversation.not_in(busy) if or_any_idle else inbox.c.conversation == conversation
    since: float | None = tx.execute(select(func.min(inbox.c.state_at)).where(*_due, which)).scalar()
    return since
