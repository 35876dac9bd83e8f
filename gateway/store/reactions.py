"""The agent's reactions on the relay, compared with those that its inbox calls for."""

from typing import NamedTuple

from sqlalchemy import and_, delete, insert, select

from gateway.model.states import State
from gateway.nostr.ids import ChannelId, EventId
from gateway.store.backlog import IS_PUBLISHED
from gateway.store.schema import inbox, is_in, reactions
from gateway.store.transaction import AGENT, Tx

SEEN = "👀"
WORKING = "💬"
# These keep the cost of a comparison the same for any backlog.
NEWEST = 25
MAX_RECORDED = 100

_EMOJI = {State.QUEUED: (SEEN,), State.RUNNING: (SEEN, WORKING)}
_ITS_MESSAGE = and_(inbox.c.event_id == reactions.c.target, inbox.c.agent == reactions.c.agent)
_RECORDED = (
    select(reactions.c.target, reactions.c.emoji, reactions.c.channel, reactions.c.reaction_id, inbox.c.state)
    .select_from(reactions.outerjoin(inbox, _ITS_MESSAGE))
    .where(reactions.c.agent == AGENT)
)
_NEWEST = {
    state: select(inbox.c.event_id, inbox.c.channel)
    .where(inbox.c.agent == AGENT, is_in(state), IS_PUBLISHED)
    .order_by(inbox.c.state_at.desc(), inbox.c.seq.desc())
    .limit(NEWEST)
    for state in _EMOJI
}


class Reaction(NamedTuple):
    target: EventId
    emoji: str
    channel: ChannelId


class Comparison(NamedTuple):
    recorded: dict[Reaction, EventId]
    """With the id of the event that was, or was about to be, sent."""
    outdated: set[Reaction]
    missing: list[Reaction]
    """Those of running messages first."""


def compare(tx: Tx) -> Comparison:
    recorded, outdated = {}, set()
    for target, emoji, channel, reaction_id, state in tx.execute(_RECORDED).all():
        reaction = Reaction(target, emoji, channel)
        recorded[reaction] = reaction_id
        if emoji not in _EMOJI.get(state, ()):
            outdated.add(reaction)
    running, queued = (
        [each for each in _wanted(tx, state) if each not in recorded]
        for state in (State.RUNNING, State.QUEUED)
    )
    return Comparison(recorded, outdated, running + queued[: max(0, MAX_RECORDED - len(recorded))])


def record(tx: Tx, reaction: Reaction, reaction_id: EventId) -> None:
    tx.execute(insert(reactions).values(agent=tx.agent, reaction_id=reaction_id, **reaction._asdict()))


def forget(tx: Tx, reaction: Reaction) -> None:
    this = (reactions.c.target == reaction.target, reactions.c.emoji == reaction.emoji)
    tx.execute(delete(reactions).where(reactions.c.agent == AGENT, *this))


def _wanted(tx: Tx, state: State) -> list[Reaction]:
    rows = tx.execute(_NEWEST[state]).all()
    return [Reaction(target, emoji, channel) for target, channel in rows for emoji in _EMOJI[state]]
