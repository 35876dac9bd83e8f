"""The progress cards that are showing, and the state of the messages that they are about."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import select

from gateway.model.message import Message
from gateway.model.states import State, Trust
from gateway.nostr.ids import ChannelId, EventId
from gateway.store.schema import cards, inbox, is_in
from gateway.store.transaction import AGENT, Tx
from gateway.store.transitions import MESSAGE_COLUMNS, to_message

_LOOKED_AT = 2000


class StoredCard(NamedTuple):
    message: EventId
    """The card lasts for as long as this message is unfinished."""
    channel: ChannelId
    card: EventId


class Standing(NamedTuple):
    state: State
    state_at: float
    conversation: str
    place: str
    trust: Trust
    attempts: int
    reason: str | None


def load(tx: Tx) -> list[StoredCard]:
    query = select(*cards.c["message", "channel", "card"]).where(cards.c.agent == AGENT)
    return [StoredCard(*row) for row in tx.execute(query)]


def save(tx: Tx, card: StoredCard) -> None:
    tx.put(cards, card._asdict())


def forget(tx: Tx, message: EventId) -> None:
    tx.execute(cards.delete().where(cards.c.agent == AGENT, cards.c.message == message))


def standings(tx: Tx, messages: Collection[EventId]) -> dict[EventId, Standing]:
    columns = inbox.c["event_id", "state", "state_at", "conversation", "place", "trust", "attempts", "reason"]
    query = select(*columns).where(inbox.c.event_id.in_(messages), inbox.c.agent == AGENT)
    return {
        event_id: Standing(State(state), at, conversation, place, Trust(trust or Trust.GUEST), *rest)
        for event_id, state, at, conversation, place, trust, *rest in (tx.execute(query) if messages else ())
    }


def has_queued(tx: Tx) -> bool:
    query = select(inbox.c.seq).where(inbox.c.agent == AGENT, is_in(State.QUEUED)).limit(1)
    return tx.execute(query).first() is not None


def overdue(tx: Tx, *, seconds: float, but_in: Collection[tuple[str, str]], most: int) -> list[Message]:
    """For each channel and place, the oldest message of a person's that has waited so long for its first turn."""
    # The sum keeps SQLite on the index of ages. A message that is not due waits for a budget, which has a notice.
    is_due = (inbox.c.agent == AGENT, is_in(State.QUEUED), inbox.c.state_at + 0 <= tx.now)
    is_old = (*is_due, inbox.c.aged_from <= tx.now - seconds)
    columns = inbox.c["seq", "channel", "place", "from_agent", "trust", "attempts"]
    first: dict[tuple[str, str], int] = {}
    for row in tx.execute(select(*columns).where(*is_old).order_by(inbox.c.aged_from).limit(_LOOKED_AT)):
        is_a_persons = not row.from_agent and row.trust != Trust.WORKFLOW
        if is_a_persons and not row.attempts and (row.channel, row.place) not in but_in and len(first) < most:
            first.setdefault((row.channel, row.place), row.seq)
    query = select(*MESSAGE_COLUMNS).where(inbox.c.seq.in_(first.values()))
    return [to_message(row) for row in tx.execute(query)] if first else []
