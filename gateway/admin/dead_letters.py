"""Finding, showing, replaying and dropping dead letters."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection

from gateway.admin.choosing import agent_ids
from gateway.admin.errors import BadRequest, NotFound
from gateway.model.reasons import explain
from gateway.model.states import State
from gateway.model.text import several
from gateway.store import dead_letters, overview
from gateway.store.dead_letters import DeadLetter
from gateway.store.transaction import in_chunks

_FIELDS = ("id", "agent", "pubkey", "reason", "event_ids", "channel", "attempts", "error", "at")


def find(
    connection: Connection, prefixes: Sequence[str] = (), *, agent: str | None, reason: str | None = None
) -> list[DeadLetter]:
    """The letter that each prefix names, or all of them."""
    letters = dead_letters.find(connection, agent_ids=agent_ids(connection, agent), reason=reason)
    named = {letter.id: letter for letter in (_named(letters, each) for each in prefixes)}
    return list(named.values()) or letters


def with_ids(connection: Connection, ids: Sequence[str]) -> list[DeadLetter]:
    """Those that are still dead letters."""
    return [letter for chunk in in_chunks(ids) for letter in dead_letters.find(connection, ids=chunk)]


def page(
    connection: Connection, *, agent: str | None, reason: str | None, offset: int, limit: int
) -> tuple[list[dict[str, Any]], int]:
    """The summaries of some of the letters, oldest first, and how many there are."""
    agents = agent_ids(connection, agent)
    letters, count = dead_letters.page(
        connection, agent_ids=agents, reason=reason, offset=offset, limit=limit
    )
    return [summary(letter) for letter in letters], count


def summary(letter: DeadLetter) -> dict[str, Any]:
    return {name: getattr(letter, name) for name in _FIELDS}


def details(connection: Connection, letter: DeadLetter) -> dict[str, Any]:
    meaning, advice = explain(State.DEAD, letter.reason, letter.id)
    messages = [
        {"id": each.event.id, "author": each.asker, "at": each.event.created_at, "text": each.text}
        for each in dead_letters.messages(connection, letter)
    ]
    return summary(letter) | {"explanation": meaning, "next": advice, "messages": messages}


def unserved_agents(connection: Connection, letters: Sequence[DeadLetter]) -> list[str]:
    names = {letter.agent_id: letter.agent for letter in letters}
    return sorted(name for agent, name in names.items() if not overview.is_served(connection, agent))


def replay(connection: Connection, letters: Sequence[DeadLetter]) -> list[dict[str, Any]]:
    return _apply(connection, dead_letters.replay, letters)


def drop(connection: Connection, letters: Sequence[DeadLetter]) -> list[dict[str, Any]]:
    return _apply(connection, dead_letters.drop, letters)


def confirmation(verb: str, letters: Sequence[dict[str, Any]]) -> str:
    """What `replay` or `drop` did, in a sentence."""
    messages = sum(len(letter["event_ids"]) for letter in letters)
    return f"{verb} {several(len(letters), 'dead letter')} with {several(messages, 'message')}."


def _apply(
    reader: Connection, change: Callable[..., int], letters: Sequence[DeadLetter]
) -> list[dict[str, Any]]:
    """Returns the summaries of the letters that were still dead."""
    reader.rollback()
    changed: list[dict[str, Any]] = []
    # One long transaction would keep the service from writing.
    for chunk in in_chunks(letters):
        with reader.engine.begin() as writer:
            changed += [summary(letter) for letter in chunk if change(writer, letter, now=time.time())]
    return changed


def _named(letters: list[DeadLetter], prefix: str) -> DeadLetter:
    found = [each for each in letters if any(id.startswith(prefix) for id in (each.id, *each.event_ids))]
    if not found:
        raise NotFound(
            f"No dead letter matches {prefix}, so nothing was changed. See `buzz-gateway dead-letters list`."
        )
    if len(found) > 1:
        some = ", ".join(f"{letter.id} ({letter.agent})" for letter in found[:5])
        raise BadRequest(
            f"{len(found)} dead letters match {prefix}: {some}. Give more of the id, or --agent."
        )
    return found[0]
