"""Changes of a message's state. Each names the states it starts from, so a late result cannot undo a newer one."""

import functools
import secrets
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import bindparam, or_, update

from gateway.model.changes import Buried, InboxChanged, Queued, Refused, Withdrawn
from gateway.model.message import Message
from gateway.model.reasons import Dead, Rerun
from gateway.model.states import State, Trust
from gateway.model.text import one_line
from gateway.nostr.event import decode_event
from gateway.nostr.ids import ChannelId
from gateway.store.history import step
from gateway.store.prepared import Prepared
from gateway.store.schema import inbox
from gateway.store.transaction import Tx, in_chunks

MESSAGE_COLUMNS = (
    *inbox.c["seq", "event", "channel", "conversation", "place", "trust", "from_agent", "prompt_tag"],
    *inbox.c["edit", "attempts", "worker_exits", "rerun", "state_at", "author", "sibling_of"],
)


def to_message(row: Sequence[Any]) -> Message:
    seq, data, channel, conversation, place, trust, from_agent, tag, edit, attempts, exits, rerun, *rest = row
    event, (due, author, sibling_of) = decode_event(data), rest
    return Message(
        seq,
        event,
        ChannelId(channel),
        conversation,
        place,
        Trust(trust),
        bool(from_agent),
        tag,
        decode_event(edit) if edit else None,
        attempts,
        exits,
        Rerun(rerun) if rerun else None,
        due,
        None if author == event.pubkey else author,
        sibling_of,
    )


def move(
    tx: Tx, /, seqs: Sequence[int], *, sources: Collection[State], to: State, detail: str = "", **values: Any
) -> list[int]:
    """Returns the rows that were in one of the `sources`, and so have moved."""
    values = {"state": to, "state_at": tx.now, "reason": None, "letter": None, **values}
    if to in (State.REFUSED, State.CANCELLED):
        values |= {"event": None, "edit": None}
    statement = _move_statement(tuple(sources), tuple(values))
    line = step(tx.now, to, detail or values["reason"] or "")
    parameters = {f"new_{name}": value for name, value in values.items()}
    rows = [
        row for chunk in in_chunks(seqs) for row in statement.run(tx, seqs=chunk, line=line, **parameters)
    ]
    moved = [seq for seq, _, _ in rows]
    match to if rows else None:
        case State.QUEUED:
            tx.announce(Queued())
        case State.CANCELLED:
            tx.announce(Withdrawn(moved))
        case State.DEAD:
            tx.announce(Buried(values["letter"], values["reason"], [event_id for _, event_id, _ in rows]))
        case State.REFUSED:
            for _, event_id, author in rows:
                tx.announce(Refused(event_id, author, values["reason"]))
        case State():
            tx.announce(InboxChanged())
    return moved


def bury(tx: Tx, seqs: Sequence[int], *, source: State, reason: Dead, error: str, **values: Any) -> list[int]:
    """Make one dead letter of these messages."""
    error = one_line(error, 500)
    values |= {"reason": reason, "error": error, "letter": new_letter()}
    return move(tx, seqs, sources=[source], to=State.DEAD, detail=f"{reason}: {error}", **values)


def new_letter() -> str:
    return secrets.token_hex(6)


@functools.cache
def _move_statement(sources: tuple[State, ...], columns: tuple[str, ...]) -> Prepared:
    # The concatenation stops SQLite from preferring the index on state to the primary key.
    is_source = [(inbox.c.state + "") == source for source in sources]
    return Prepared(
        update(inbox)
        .where(inbox.c.seq.in_(bindparam("seqs", expanding=True)), or_(*is_source))
        .values({name: bindparam(f"new_{name}", type_=inbox.c[name].type) for name in columns})
        .values(story=inbox.c.story + bindparam("line"))
        .returning(inbox.c.seq, inbox.c.event_id, inbox.c.author)
    )
