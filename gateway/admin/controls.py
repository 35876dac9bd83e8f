"""Pausing, resuming and cancelling, as the owner does in chat. The service follows within 2 s, or when it starts."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sqlalchemy import Connection

from gateway.admin.choosing import agent_ids, id_prefix
from gateway.admin.errors import NotFound
from gateway.admin.why import turn_account
from gateway.model.reasons import Wait
from gateway.model.text import several
from gateway.store import amendments, backlog, conversations, overview, requests, roster, turns
from gateway.store.engine import require_newest_format
from gateway.store.transaction import Tx

Results = list[dict[str, Any]]


def pause(connection: Connection, agent: str | None) -> Results:
    """One agent, or all. Running turns finish."""
    return _apply(connection, agent, _pause)


def resume(connection: Connection, agent: str | None) -> Results:
    return _apply(connection, agent, _resume)


def cancel(connection: Connection, agent: str | None, *, turn: str | None = None) -> Results:
    """The running turns and what awaits a retry; with no turn running, all that waits. Or else only `turn`."""
    if turn is not None:
        if not (found := turn_account(connection, prefix := id_prefix(turn))):
            raise NotFound(f"There is no turn {prefix}. `buzz-gateway history` shows the ids.")
        turn, agent = found["id"], found["agent"] if agent is None else agent
    return _apply(connection, agent, partial(_cancel, only=turn))


def retire(connection: Connection, pubkey: str) -> Results:
    """Stop the agent, cancel what it has not answered and hide it from `status`, until it is started again."""
    is_known = any(key == pubkey for _, key in overview.names(connection).values())
    return _apply(connection, pubkey, _retire) if is_known else []


def bring_back(connection: Connection, pubkey: str) -> bool:
    """Undo `retire`. Says whether the agent was retired."""
    if (agent := roster.retired(connection, pubkey)) is not None:
        with changing(connection, agent) as tx:
            roster.change(tx, stopped=None)
    return agent is not None


def confirmation(results: Results) -> str:
    """What one of the above did, in a sentence."""
    if not results:
        return "The store has no agents."
    if "paused" in results[0]:
        whom = results[0]["agent"] if len(results) == 1 else several(len(results), "agent")
        return f"{'Paused' if results[0]['paused'] else 'Resumed'} {whom}."
    stopped, messages = sum(len(each["turns"]) for each in results), sum(each["messages"] for each in results)
    if not (stopped or messages):
        return "There was nothing to cancel."
    return f"Cancelled {several(stopped, 'running turn')} and {several(messages, 'message')}."


@contextlib.contextmanager
def changing(reader: Connection, agent: int) -> Iterator[Tx]:
    """Ends the read, and opens a transaction that the process which serves the agent will notice."""
    reader.rollback()
    with reader.engine.begin() as writer:
        tx = Tx(writer, agent, time.time())
        # First, because on PostgreSQL the agent's row is the lock that the service's writes share.
        roster.change(tx, nudged=True)
        yield tx


def _apply(reader: Connection, agent: str | None, change: Callable[[Tx], dict[str, Any]]) -> Results:
    require_newest_format(reader)
    known = overview.names(reader)
    results = {
        id: {"agent": known[id][0], "pubkey": known[id][1], "served": overview.is_served(reader, id)}
        for id in agent_ids(reader, agent)
    }
    for id, result in results.items():
        with changing(reader, id) as tx:
            result |= change(tx)
    return sorted(results.values(), key=lambda result: result["agent"])


def _pause(tx: Tx) -> dict[str, Any]:
    roster.set_paused(tx, True, at=tx.now)
    backlog.set_wait(tx, Wait.PAUSED, None)
    return {"paused": True}


def _resume(tx: Tx) -> dict[str, Any]:
    roster.set_paused(tx, False, at=tx.now)
    if roster.load(tx).wait == Wait.PAUSED:
        backlog.set_wait(tx, None, None)
    requests.add(tx, requests.RESUME)
    return {"paused": False}


def _cancel(tx: Tx, *, only: str | None) -> dict[str, Any]:
    running = [turn.id for turn in turns.still_open(tx.connection, tx.agent) if only in (None, turn.id)]
    for turn in running:
        requests.add(tx, turn)
    cancelled = amendments.cancel_everywhere(tx, turn=only, is_idle=not running)
    for conversation in set(cancelled):
        conversations.forget_sessions(tx, conversation)
    return {"turns": running, "messages": len(cancelled)}


def _retire(tx: Tx) -> dict[str, Any]:
    roster.stop(tx, roster.RETIRED)
    for turn in turns.still_open(tx.connection, tx.agent):
        requests.add(tx, turn.id)
    return {"messages": len(amendments.cancel_in_channels(tx, None))}
