"""What people do to a message after sending it: edit, delete or cancel."""

from collections.abc import Collection, Sequence

from sqlalchemy import ColumnElement, or_, select, update

from gateway.model.reasons import Cancelled
from gateway.model.states import UNFINISHED, State, Trust
from gateway.nostr.event import Event, decode_event, encode_json
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.store import conversations, schedules
from gateway.store.history import step
from gateway.store.schema import inbox, is_in
from gateway.store.transaction import AGENT, Tx, in_chunks
from gateway.store.transitions import move

_mine = inbox.c.agent == AGENT
_has_begun = or_(inbox.c.attempts > 0, inbox.c.rerun.is_not(None))


def author_and_channel(tx: Tx, event_id: str) -> tuple[Pubkey, ChannelId] | None:
    row = tx.execute(
        select(inbox.c.author, inbox.c.channel).where(_mine, inbox.c.event_id == event_id)
    ).first()
    return (row.author, row.channel) if row else None


def apply_edit(tx: Tx, event_id: str, edit: Event) -> None:
    """Change a message's text for any turn that has yet to start, if its author made the edit."""
    row = tx.execute(
        select(inbox.c.seq, inbox.c.edit).where(
            _mine,
            inbox.c.event_id == event_id,
            inbox.c.author == edit.pubkey,
            inbox.c.state.in_([*UNFINISHED, State.DEAD]),
        )
    ).first()
    if row is None:
        return
    current = decode_event(row.edit) if row.edit else None
    line = step(edit.created_at, "edited", edit.id)
    if current is None or edit.created_at >= current.created_at:
        # Edits made in one second count in order of arrival, and the story shows which have arrived.
        unseen = (inbox.c.seq == row.seq, ~inbox.c.story.contains(line))
        tx.execute(update(inbox).where(*unseen).values(edit=encode_json(edit), story=inbox.c.story + line))


def cancel_deleted(tx: Tx, event_id: str) -> list[int]:
    """A dead letter goes too: a replay must not run what its author took back."""
    return _cancel(tx, Cancelled.DELETED, [*UNFINISHED, State.DEAD], inbox.c.event_id == event_id)


def forget_sessions_that_saw(tx: Tx, seqs: Sequence[int]) -> None:
    """A session would go on acting on a message that an earlier attempt gave it, with a later turn's rights."""
    seen = select(inbox.c.conversation, inbox.c.trust).where(inbox.c.turn.is_not(None))
    rows = (row for chunk in in_chunks(seqs) for row in tx.execute(seen.where(inbox.c.seq.in_(chunk))))
    for key in {Trust(trust).session_key(conversation) for conversation, trust in rows}:
        conversations.forget_session(tx, key)


def cancel_in_channels(tx: Tx, channels: Collection[ChannelId] | None) -> list[int]:
    """For channels that the agent has left, so their schedules end too. None stands for all."""
    schedules.end_in_channels(tx, channels)
    where = [] if channels is None else [inbox.c.channel.in_(channels)]
    return _cancel(tx, Cancelled.LEFT_CHANNEL, UNFINISHED, *where)


def cancel_work(tx: Tx, conversation: str, *, sent_by: float, author: Pubkey | None = None) -> list[int]:
    """Cancel the work in hand, as far as it was asked for by `sent_by`, and by `author` if one is given.

    That is the running batch and anything awaiting a retry; with no turn running, all that is waiting.
    """
    here = [inbox.c.conversation == conversation, inbox.c.created_at <= sent_by]
    here += [inbox.c.author == author] if author else []
    reason = Cancelled.AUTHOR if author else Cancelled.OWNER
    if cancelled := _cancel(tx, reason, [State.RUNNING], *here):
        return cancelled + _cancel(tx, reason, [State.QUEUED], is_in(State.QUEUED), _has_begun, *here)
    return _cancel(tx, reason, [State.QUEUED], is_in(State.QUEUED), *here)


def cancel_everywhere(tx: Tx, *, turn: str | None, is_idle: bool) -> list[str]:
    """As `cancel_work`, over all conversations or for one turn. Returns each cancelled message's conversation."""
    rows = select(inbox.c.seq, inbox.c.conversation).where(_mine)
    running = rows.where(is_in(State.RUNNING))
    found = list(tx.execute(running if turn is None else running.where(inbox.c.turn == turn)))
    if turn is None:
        queued = rows.where(is_in(State.QUEUED))
        found += tx.execute(queued if is_idle and not found else queued.where(_has_begun))
    seqs, sources = [seq for seq, _ in found], [State.RUNNING, State.QUEUED]
    move(tx, seqs, sources=sources, to=State.CANCELLED, reason=Cancelled.OWNER, detail="by the operator")
    return [conversation for _, conversation in found]


def _cancel(tx: Tx, reason: Cancelled, states: Collection[State], *where: ColumnElement[bool]) -> list[int]:
    seqs = tx.execute(select(inbox.c.seq).where(_mine, inbox.c.state.in_(states), *where)).scalars().all()
    forget_sessions_that_saw(tx, seqs)
    return move(tx, seqs, sources=states, to=State.CANCELLED, reason=reason)
