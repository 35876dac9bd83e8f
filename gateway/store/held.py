"""Events whose verdict waits for a lookup."""

from collections.abc import Collection

from sqlalchemy import select, update

from gateway.model.reasons import Held
from gateway.model.states import State
from gateway.nostr.event import Event, decode_event
from gateway.nostr.ids import EventId, Pubkey
from gateway.store.schema import inbox, is_in
from gateway.store.transaction import AGENT, Tx
from gateway.store.transitions import move

FOR_AUTHOR = (Held.AUTHOR_UNPROVEN, Held.NO_PROFILE)
_held = (inbox.c.agent == AGENT, is_in(State.HELD))


def events(tx: Tx, reasons: Collection[Held], authors: Collection[Pubkey] | None = None) -> list[Event]:
    query = select(inbox.c.event).where(*_held, inbox.c.reason.in_(reasons)).order_by(inbox.c.seq)
    if authors is not None:
        query = query.where(inbox.c.author.in_(authors))
    return [decode_event(data) for data in tx.execute(query).scalars()]


def awaited(tx: Tx) -> dict[Held, set[Pubkey]]:
    """The authors that have events held, by reason."""
    found: dict[Held, set[Pubkey]] = {}
    for reason, author in tx.execute(select(inbox.c.reason, inbox.c.author).where(*_held)).all():
        found.setdefault(Held(reason), set()).add(author)
    return found


def set_reason(tx: Tx, event_ids: Collection[EventId], reason: Held) -> None:
    # That an unproven author has no profile is the more exact of the two reasons.
    as_exact = FOR_AUTHOR if reason in FOR_AUTHOR else [reason]
    these = (inbox.c.event_id.in_(event_ids), inbox.c.reason.not_in(as_exact))
    tx.execute(update(inbox).where(*_held, *these).values(reason=reason))


def note_no_profile(tx: Tx, authors: Collection[Pubkey]) -> None:
    theirs = (inbox.c.author.in_(authors), inbox.c.reason == Held.AUTHOR_UNPROVEN)
    tx.execute(update(inbox).where(*_held, *theirs).values(reason=Held.NO_PROFILE))


def expire(
    tx: Tx, reasons: Collection[Held], *, after: float, authors: Collection[Pubkey] | None = None
) -> list[tuple[Event, str]]:
    """Refuse what has been held for `after` seconds, with the reason that it was held for. Returns both."""
    query = select(inbox.c.seq, inbox.c.reason, inbox.c.event).where(
        *_held, inbox.c.reason.in_(reasons), inbox.c.state_at <= tx.now - after
    )
    rows = tx.execute(query if authors is None else query.where(inbox.c.author.in_(authors))).all()
    for reason in {row.reason for row in rows}:
        seqs = [row.seq for row in rows if row.reason == reason]
        move(tx, seqs, sources=[State.HELD], to=State.REFUSED, reason=reason)
    return [(decode_event(row.event), row.reason) for row in rows]
