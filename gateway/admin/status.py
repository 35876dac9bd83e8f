"""Each agent at a glance."""

from typing import Any

from sqlalchemy import Connection

from gateway.model.reasons import Wait
from gateway.store import overview, reports
from gateway.store.engine import describe
from gateway.store.history import Record

_UNSERVED: dict[str, Any] = {
    "connected": False,
    "ready": False,
    "problem": None,
    "warnings": [],
    "channels": None,
    "workers": 0,
    "sessions": 0,
    "model": None,
}


def status(connection: Connection, *, now: float) -> dict[str, Any]:
    agents, backlogs = overview.standings(connection, now=now), reports.backlogs(connection)
    return {
        "store": describe(connection.engine),
        "agents": [
            _summary(agent, backlogs[agent.id], overview.is_served(connection, agent.id), now)
            for agent in agents
        ],
        "broken": overview.broken(connection),
    }


def _summary(agent: Record, backlog: reports.Backlog, is_served: bool, now: float) -> dict[str, Any]:
    # What the service last said about the agent is stale unless the agent is served.
    report = agent.report or {}
    wait = Wait.PAUSED if agent.paused else agent.wait
    # Messages do not age while the agent waits.
    waited = max(0.0, (agent.wait_since or now) - backlog.oldest_queued) if backlog.oldest_queued else None
    today = {"turns": agent.turns or 0, "tokens": agent.tokens or 0, "usd": agent.usd or 0.0}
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
