"""Running and waiting messages as the people in one channel see them."""

from typing import NamedTuple

from sqlalchemy import func, select

from gateway.model.states import State
from gateway.nostr.ids import ChannelId, EventId, Pubkey
from gateway.store.schema import inbox, is_in
from gateway.store.transaction import AGENT, Tx

_MOST = 1000
_mine = inbox.c.agent == AGENT


class Job(NamedTuple):
    seq: int
    event_id: EventId
    author: Pubkey
    conversation: str
    place: str
    state_at: float

    @property
    def root(self) -> str:
        """Of the thread that its answer goes to."""
        return self.place or self.event_id


def in_channel(
    tx: Tx, channel: ChannelId, state: State, *, author: Pubkey | None = None, sent_by: float
) -> list[Job]:
    """Those that have been in the state longest come first."""
    query = (
        select(*inbox.c[Job._fields])
        .where(_mine, is_in(state), inbox.c.channel == channel, inbox.c.created_at <= sent_by)
        .order_by(inbox.c.state_at, inbox.c.seq)
        .limit(_MOST)
    )
    return [Job(*row) for row in tx.execute(query.where(inbox.c.author == author) if author else query)]


def turns_outside(tx: Tx, channel: ChannelId) -> int:
    elsewhere = (_mine, is_in(State.RUNNING), inbox.c.channel != channel)
    return int(tx.execute(select(func.count(inbox.c.turn.distinct())).where(*elsewhere)).scalar_one())


def place_in_line(tx: Tx, job: Job) -> int:
    """1 if its batch is the next. Messages of one author and place are counted as one batch."""
    is_ahead = (inbox.c.state_at < job.state_at) | (
        (inbox.c.state_at == job.state_at) & (inbox.c.seq <= job.seq)
    )
    batches = select(*inbox.c["conversation", "place", "author"]).where(_mine, is_in(State.QUEUED), is_ahead)
    return int(tx.execute(select(func.count()).select_from(batches.distinct().subquery())).scalar_one())
