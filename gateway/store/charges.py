"""What each channel and person has used, and the messages that wait for their budgets.

The record of turns has the same facts. These sums let a claim check a month's budget without reading a month's turns.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Connection,
    bindparam,
    case,
    exists,
    func,
    inspect,
    select,
    update,
)

from gateway.model.budget import day_of
from gateway.model.changes import Queued
from gateway.model.reasons import Postponed
from gateway.model.states import State
from gateway.store.history import Record, step
from gateway.store.prepared import Prepared
from gateway.store.schema import agents, charges, inbox, is_in
from gateway.store.spending import Spent
from gateway.store.transaction import AGENT, NOW, Tx, upsert

# `status` imports this module, and starts faster without the libraries that events need.
if TYPE_CHECKING:
    from gateway.model.message import Message

NOBODY = NOWHERE = ""

_queued = (inbox.c.agent == AGENT, is_in(State.QUEUED))
_in_period = (charges.c.agent == AGENT, charges.c.day.between(bindparam("first"), bindparam("last")))
_sums = select(*(func.sum(charges.c[name]) for name in Spent._fields)).where(*_in_period)
_of_channel, _of_person = charges.c.channel == bindparam("channel"), charges.c.person == bindparam("person")
_USED = {
    (True, False): Prepared(_sums.where(_of_channel)),
    (False, True): Prepared(_sums.where(_of_person)),
    (True, True): Prepared(_sums.where(_of_channel, _of_person)),
}


def _add(connection: Connection) -> ClauseElement:
    row = upsert(connection, charges).values(agent=AGENT)
    row = row.values({name: bindparam(name) for name in ("channel", "day", "person", *Spent._fields)})
    parts = {name: (charges.c[name], row.excluded[name]) for name in Spent._fields}
    sums = {name: func.coalesce(old + new, old, new) for name, (old, new) in parts.items()}
    return row.on_conflict_do_update(index_elements=list(charges.primary_key), set_=sums)


_ADD = Prepared(_add)


def add(tx: Tx, spent: Spent, channel: str | None, askers: Collection[str], *, is_cost_known: bool) -> None:
    """The askers share it equally."""
    people = sorted(set(askers)) or [NOBODY]
    turns, tokens, usd = (amount / len(people) for amount in spent)
    for person in people:
        where = {"channel": channel or NOWHERE, "day": day_of(tx.now), "person": person}
        _ADD.run(tx, **where, turns=turns, tokens=tokens, usd=usd if is_cost_known else None)


def used(tx: Tx, days: range, channel: str | None, person: str | None) -> Spent:
    """By a channel, a person, or a person in a channel."""
    wanted = {name: value for name, value in {"channel": channel, "person": person}.items() if value}
    (sums,) = _USED[bool(channel), bool(person)].run(tx, first=days[0], last=days[-1], **wanted)
    return Spent(*(amount or 0 for amount in sums))


def agents_with_cost(connection: Connection, days: range) -> set[int]:
    """Those that have reported the cost of a turn, even if it was nothing."""
    if not inspect(connection).has_table(charges.name):
        return set()
    known = exists().where(
        charges.c.agent == agents.c.id, charges.c.day >= days[0], charges.c.usd.is_not(None)
    )
    return set(connection.scalars(select(agents.c.id).where(known)))


def postpone(
    tx: Tx, messages: Sequence["Message"], reason: Postponed | None, *, until: float, everywhere: bool
) -> None:
    """These messages of one author, and that author's other due ones. They do not age meanwhile."""
    first = messages[0]
    alike = (inbox.c.author == first.author) & (inbox.c.trust == first.trust)
    if not everywhere:
        alike &= inbox.c.channel == first.channel
    chosen: ColumnElement[bool] = inbox.c.seq.in_([message.seq for message in messages])
    # A budget that holds the owner's schedule may be lifted for the owner's messages.
    if not first.is_unpublished:
        chosen |= alike
    values = {"state_at": until, "aged_from": inbox.c.aged_from + (until - tx.now), "reason": reason}
    if reason:
        longer = inbox.c.story + step(tx.now, "postponed", reason)
        values["story"] = case((inbox.c.reason == reason, inbox.c.story), else_=longer)
    tx.execute(update(inbox).where(*_queued, inbox.c.state_at <= NOW, chosen).values(values))


def release(tx: Tx) -> None:
    """Make every postponed message due. The next claim postpones again those whose budget is still spent."""
    due = {"state_at": tx.now, "aged_from": inbox.c.aged_from - (inbox.c.state_at - tx.now)}
    if tx.execute(update(inbox).where(*_queued, *_is_postponed(tx.now)).values(due)).rowcount:
        tx.announce(Queued())


def postponed(connection: Connection, *, now: float) -> list[Record]:
    """For each agent and reason: how many messages wait, and when the first may run."""
    query = select(inbox.c.agent, inbox.c.reason, func.count(), func.min(inbox.c.state_at))
    query = query.where(inbox.c.agent.in_(select(agents.c.id)), is_in(State.QUEUED), *_is_postponed(now))
    return list(connection.execute(query.group_by(inbox.c.agent, inbox.c.reason)))


def _is_postponed(now: float) -> tuple[ColumnElement[bool], ...]:
    return inbox.c.state_at > now, inbox.c.reason.in_(list(Postponed))
