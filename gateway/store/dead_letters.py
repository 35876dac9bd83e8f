"""Messages that could not be answered, kept for a person to replay or drop."""

from collections.abc import Collection
from dataclasses import dataclass, field

from sqlalchemy import Connection, func, null, select, update

from gateway.model.message import Message, Purpose
from gateway.model.reasons import Cancelled, Dead, Done
from gateway.model.states import State
from gateway.store.schema import Delivery, agents, inbox, is_in, outbox
from gateway.store.transaction import Tx
from gateway.store.transitions import MESSAGE_COLUMNS, move, to_message


@dataclass(slots=True)
class DeadLetter:
    id: str
    agent: str
    pubkey: str
    reason: str
    channel: str
    attempts: int
    error: str
    at: float
    agent_id: int
    turn: str | None
    event_ids: list[str] = field(default_factory=list)
    seqs: list[int] = field(default_factory=list)


def find(
    connection: Connection,
    *,
    agent_ids: Collection[int] | None = None,
    reason: str | None = None,
    channel: str | None = None,
    conversation: str | None = None,
    author: str | None = None,
    ids: Collection[str] | None = None,
) -> list[DeadLetter]:
    """Oldest first. With `author`, each holds only that author's messages."""
    columns = inbox.c["letter", "reason", "channel", "attempts", "error", "state_at", "agent", "turn"]
    query = (
        select(*columns, inbox.c.event_id, inbox.c.seq, agents.c.name, agents.c.pubkey)
        .join(agents, agents.c.id == inbox.c.agent)
        .where(is_in(State.DEAD), inbox.c.letter.is_not(None))
        .order_by(inbox.c.state_at, inbox.c.seq)
    )
    if agent_ids is not None:
        query = query.where(inbox.c.agent.in_(agent_ids))
    narrowing = {"reason": reason, "channel": channel, "conversation": conversation, "author": author}
    query = query.where(*(inbox.c[name] == value for name, value in narrowing.items() if value is not None))
    if ids is not None:
        query = query.where(inbox.c.letter.in_(ids))
    letters: dict[str, DeadLetter] = {}
    for row in connection.execute(query).all():
        if row.letter not in letters:
            letters[row.letter] = DeadLetter(
                id=row.letter,
                agent=row.name,
                pubkey=row.pubkey,
                reason=row.reason,
                channel=row.channel,
                attempts=0,
                error=row.error or "",
                at=row.state_at,
                agent_id=row.agent,
                turn=row.turn,
            )
        letter = letters[row.letter]
        letter.attempts = max(letter.attempts, row.attempts)
        letter.event_ids.append(row.event_id)
        letter.seqs.append(row.seq)
    return list(letters.values())


def page(
    connection: Connection, *, agent_ids: Collection[int], reason: str | None, offset: int, limit: int
) -> tuple[list[DeadLetter], int]:
    """Some of the letters, oldest first, and how many there are."""
    query = (
        select(inbox.c.letter).where(inbox.c.agent.in_(agent_ids), is_in(State.DEAD)).group_by(inbox.c.letter)
    )
    if reason is not None:
        query = query.where(inbox.c.reason == reason)
    in_order = query.order_by(func.min(inbox.c.state_at), func.min(inbox.c.seq))
    ids = connection.scalars(in_order.offset(offset).limit(limit)).all()
    count = connection.execute(select(func.count()).select_from(query.subquery())).scalar_one()
    return find(connection, ids=ids), count


def messages(connection: Connection, letter: DeadLetter) -> list[Message]:
    # A store of the first format has no such column, and a letter is shown without it.
    columns = [null() if each is inbox.c.sibling_of else each for each in MESSAGE_COLUMNS]
    query = select(*columns).where(inbox.c.letter == letter.id)
    return [to_message(row) for row in connection.execute(query.order_by(inbox.c.created_at, inbox.c.seq))]


def replay(connection: Connection, letter: DeadLetter, *, now: float) -> int:
    """Queue its messages afresh, or resend their answer if only that was missing. Returns how many there were."""
    tx = Tx(connection, letter.agent_id, now)
    connection.execute(update(agents).where(agents.c.id == letter.agent_id).values(nudged=True))
    if letter.reason != Dead.UNDELIVERABLE:
        fresh = {"attempts": 0, "worker_exits": 0, "aged_from": now, "error": None}
        return len(move(tx, letter.seqs, sources=[State.DEAD], to=State.QUEUED, detail="replayed", **fresh))
    resent = {"reason": Done.ANSWERED, "error": None}
    moved = move(tx, letter.seqs, sources=[State.DEAD], to=State.DONE, detail="replayed: resending", **resent)
    if moved:
        unsent = (
            outbox.c.turn == letter.turn,
            outbox.c.purpose == Purpose.REPLY,
            outbox.c.state == Delivery.REFUSED,
        )
        pending = {"state": Delivery.PENDING, "state_at": now, "added_at": now, "attempts": 0}
        connection.execute(update(outbox).where(*unsent).values(pending))
    return len(moved)


def drop(connection: Connection, letter: DeadLetter, *, now: float) -> int:
    """Its messages stay on record as cancelled, so that catching up does not bring them back."""
    tx = Tx(connection, letter.agent_id, now)
    return len(move(tx, letter.seqs, sources=[State.DEAD], to=State.CANCELLED, reason=Cancelled.DROPPED))
