"""Writing the record of turns: a row for each attempt, opened with the claim and closed with the settling."""

from collections.abc import Iterable, Mapping

from sqlalchemy import ClauseElement, Connection, bindparam, insert, update

from gateway.model.states import Cause, Trust, TurnOutcome
from gateway.model.text import one_line
from gateway.nostr.ids import Pubkey
from gateway.store.prepared import Prepared
from gateway.store.schema import people, turns
from gateway.store.transaction import AGENT, NOW, Tx, upsert

_MAX_NAME = 100
_BATCH = ("askers", "event_ids", "trust", "model")
_RESULT = ("outcome", "tool_calls", "input_tokens", "output_tokens", "usd")
_is_open = (turns.c.agent == AGENT, turns.c.outcome.is_(None))
_OPEN = Prepared(
    insert(turns)
    .values(agent=AGENT, started_at=NOW)
    .values({name: bindparam(name) for name in ("id", "cause", "channel", *_BATCH)})
)
_CLOSE = Prepared(
    update(turns)
    .where(turns.c.id == bindparam("turn"), *_is_open)
    .values(ended_at=NOW)
    .values({name: bindparam(name) for name in (*_BATCH, *_RESULT)})
)


def _remember(connection: Connection) -> ClauseElement:
    row = upsert(connection, people).values(
        agent=AGENT, pubkey=bindparam("pubkey"), name=bindparam("name"), seen_at=NOW
    )
    newer = {"name": row.excluded.name, "seen_at": row.excluded.seen_at}
    return row.on_conflict_do_update(index_elements=["agent", "pubkey"], set_=newer)


_REMEMBER = Prepared(_remember)


def open_turn(
    tx: Tx,
    turn_id: str,
    *,
    cause: Cause,
    channel: str | None,
    askers: Iterable[str],
    event_ids: Iterable[str],
    trust: Trust | None,
    model: str | None,
) -> None:
    """A heartbeat has no channel and no askers. An asker who is given twice is recorded once."""
    _OPEN.run(tx, id=turn_id, cause=cause, channel=channel, **_batch(askers, event_ids, trust, model))


def close_turn(
    tx: Tx,
    turn_id: str,
    *,
    outcome: TurnOutcome,
    askers: Iterable[str],
    event_ids: Iterable[str],
    trust: Trust | None,
    model: str | None,
    tool_calls: int | None,
    input_tokens: int | None,
    output_tokens: int | None,
    usd: float | None,
) -> None:
    """The batch is given again, since steering can lengthen it. A turn that is closed already stays as it is."""
    _CLOSE.run(
        tx,
        turn=turn_id,
        outcome=outcome,
        tool_calls=tool_calls,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        usd=usd,
        **_batch(askers, event_ids, trust, model),
    )


def close_abandoned(tx: Tx) -> None:
    """Close the turns that the agent's last process left open. Call it before any turn starts."""
    tx.execute(update(turns).where(*_is_open).values(outcome=TurnOutcome.INTERRUPTED, ended_at=NOW))


def remember_names(tx: Tx, names: Mapping[Pubkey, str]) -> None:
    """An empty name leaves the known one standing."""
    for pubkey, name in names.items():
        if line := one_line(name, _MAX_NAME):
            _REMEMBER.run(tx, pubkey=pubkey, name=line)


def _batch(
    askers: Iterable[str], event_ids: Iterable[str], trust: Trust | None, model: str | None
) -> dict[str, str | None]:
    return {
        "askers": " ".join(dict.fromkeys(askers)),
        "event_ids": " ".join(event_ids),
        "trust": trust,
        "model": one_line(model or "", _MAX_NAME) or None,
    }
