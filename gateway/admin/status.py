"""Each agent at a glance."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection

from gateway.admin import choosing, why
from gateway.model.reasons import Wait
from gateway.model.states import State
from gateway.model.text import moment
from gateway.store import history, overview, reports, turns
from gateway.store.engine import describe
from gateway.store.history import Record
from gateway.store.spending import DAY_SECONDS, day_of

_UNSERVED: dict[str, Any] = {
    "connected": False,
    "ready": False,
    "problem": None,
    "warnings": [],
    "channels": None,
    "workers": 0,
    "sessions": 0,
    "awaited_approvals": 0,
    "model": None,
}


class Concern(NamedTuple):
    is_fault: bool
    """Otherwise it is intended, or will pass by itself."""
    text: str


def status(connection: Connection, *, now: float, states: Sequence[State] = tuple(State)) -> dict[str, Any]:
    """`states` are those whose messages are counted."""
    agents, backlogs = overview.standings(connection, now=now), reports.backlogs(connection, states)
    costless = {agent.id for agent in agents if agent.turns and not agent.usd}
    if costless and overview.has_record(connection):
        costless -= turns.agents_with_cost(connection, since=day_of(now) * DAY_SECONDS)
    return {
        "store": describe(connection.engine),
        "agents": [
            _summary(
                agent, backlogs[agent.id], overview.is_served(connection, agent.id), agent.id in costless, now
            )
            for agent in agents
        ],
        "broken": overview.broken(connection),
    }


def concerns(agent: dict[str, Any]) -> Iterator[Concern]:
    """What an operator should know about one of `status`'s agents."""
    if agent["problem"]:
        yield Concern(True, agent["problem"])
    if agent["stopped"]:
        yield Concern(False, f"stopped ({agent['stopped']}) until it is reloaded")
    elif not agent["served"]:
        yield Concern(True, "no process serves it: start `buzz-gateway run`")
    yield from (Concern(False, f"warning: {warning}") for warning in agent["warnings"])
    if count := agent["awaited_approvals"]:
        yield Concern(False, f"awaits approval of {count} request{'s' * (count > 1)} in chat")
    if wait := agent["wait"]:
        until = agent["wait_until"]
        yield Concern(False, Wait(wait).meaning + (f", until {moment(until, seconds=True)}" if until else ""))
    if agent["unsent"]:
        error = f"; last error: {agent['unsent_error']}" if agent["unsent_error"] else ""
        since = moment(agent["unsent_since"], seconds=True)
        yield Concern(bool(error), f"{agent['unsent']} unsent, the oldest since {since}{error}")
    if agent["states"][State.DEAD]:
        yield Concern(True, "has dead letters: see `buzz-gateway dead-letters list`")


def running(connection: Connection, agent: str) -> list[dict[str, Any]]:
    return [why.turn_fields(turn) for turn in turns.still_open(connection, _id(connection, agent))]


def waiting(connection: Connection, agent: str, offset: int, limit: int) -> list[dict[str, Any]]:
    """Its queued messages in the order in which they are due, then its held ones."""
    return why.summaries(
        connection, history.waiting(connection, _id(connection, agent), offset=offset, limit=limit)
    )


def channels(connection: Connection, agent: str) -> list[dict[str, Any]]:
    return overview.channels_of(connection, _id(connection, agent))


def _id(connection: Connection, agent: str) -> int:
    return choosing.agent_ids(connection, agent)[0]


def _summary(
    agent: Record, backlog: reports.Backlog, is_served: bool, is_cost_unknown: bool, now: float
) -> dict[str, Any]:
    # What the service last said about the agent is stale unless the agent is served.
    report = agent.report or {}
    wait = Wait.PAUSED if agent.paused else agent.wait
    # Messages do not age while the agent waits.
    waited = max(0.0, (agent.wait_since or now) - backlog.oldest_queued) if backlog.oldest_queued else None
    usd = None if is_cost_unknown else agent.usd or 0.0
    today = {"turns": agent.turns or 0, "tokens": agent.tokens or 0, "usd": usd}
    return {
        "name": agent.name,
        "pubkey": agent.pubkey,
        "status": "stopped" if agent.stopped else _in_a_word(report, wait) if is_served else "not running",
        "served": is_served,
        **{name: report.get(name, default) if is_served else default for name, default in _UNSERVED.items()},
        "states": backlog.states,
        "oldest_wait_seconds": waited,
        "unsent": backlog.unsent,
        "unsent_since": backlog.oldest_unsent or None,
        "unsent_error": agent.unsent_error,
        "paused": agent.paused,
        "wait": wait,
        "wait_until": None if agent.paused else agent.wait_until,
        "stopped": agent.stopped,
        "today": today,
        "budgets": dict.fromkeys(today) | (report.get("budgets") or {}),
    }


def _in_a_word(report: dict[str, Any], wait: str | None) -> str:
    if wait:
        return "paused" if wait == Wait.PAUSED else "waiting"
    return "ready" if report.get("ready") else "not ready"
