"""An agent's channels: what they are, how far each has been read, and the loop guard's count."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, bindparam, case, delete, select, update

from gateway.model.changes import LoopCounted
from gateway.model.channel import Channel, ChannelType
from gateway.nostr.ids import ChannelId
from gateway.store.prepared import Prepared
from gateway.store.schema import channels
from gateway.store.transaction import AGENT, Tx

_mine = channels.c.agent == AGENT
_MARK_COMPLETE = Prepared(
    update(channels)
    .where(_mine, channels.c.id.in_(bindparam("ids", expanding=True)))
    .values(complete_until=bindparam("at"))
)


@dataclass(frozen=True, slots=True)
class StoredChannel:
    channel: Channel
    complete_until: float
    agent_turns: int


def load(tx: Tx) -> list[StoredChannel]:
    return [
        StoredChannel(_channel(row.description), row.complete_until, row.agent_turns)
        for row in tx.execute(select(channels).where(_mine))
    ]


def save(tx: Tx, changed: Collection[Channel], cursors: Mapping[ChannelId, float]) -> None:
    for channel in changed:
        row = {"id": channel.id, "description": asdict(channel), "complete_until": cursors[channel.id]}
        tx.put(channels, row, updating=["description"])


def get(tx: Tx, channel: ChannelId) -> Channel | None:
    description = tx.execute(select(channels.c.description).where(_mine, channels.c.id == channel)).scalar()
    return _channel(description) if description else None


def forget(tx: Tx, ids: Collection[ChannelId]) -> None:
    tx.execute(delete(channels).where(_mine, channels.c.id.in_(ids)))
    for channel in ids:
        tx.announce(LoopCounted(channel, is_counting=False))


def mark_complete(tx: Tx, ids: Collection[ChannelId], at: float) -> None:
    _MARK_COMPLETE.run(tx, ids=list(ids), at=at)


def agent_turns(tx: Tx, channel: ChannelId) -> int:
    return tx.execute(select(channels.c.agent_turns).where(_mine, channels.c.id == channel)).scalar() or 0


def count_agent_turn(tx: Tx, channel: ChannelId) -> None:
    # What people said before the run of agent turns began must not end it when catching up repeats it.
    heard_until = case((channels.c.agent_turns == 0, _later(tx.now)), else_=channels.c.heard_until)
    values = {"agent_turns": channels.c.agent_turns + 1, "heard_until": heard_until}
    tx.execute(update(channels).where(_mine, channels.c.id == channel).values(values))
    tx.announce(LoopCounted(channel, is_counting=True))


def hear_person(tx: Tx, channel: ChannelId, *, at: int, certainly_new: bool) -> bool:
    """End a run of agent turns, unless this message has been accounted for. Says whether it did."""
    where = [_mine, channels.c.id == channel, channels.c.agent_turns > 0]
    if not certainly_new:
        where.append(channels.c.heard_until < at)
    if not tx.execute(update(channels).where(*where).values(agent_turns=0, heard_until=_later(at))).rowcount:
        return False
    tx.announce(LoopCounted(channel, is_counting=False))
    return True


def _channel(description: Mapping[str, Any]) -> Channel:
    return Channel(**{**description, "type": ChannelType(description["type"])})


def _later(time: float) -> ColumnElement[float]:
    return case((channels.c.heard_until < time, time), else_=channels.c.heard_until)
