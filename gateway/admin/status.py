"""Each agent at a glance."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection

from gateway.admin import choosing, why
from gateway.model.budget import NO_COST, days_of
from gateway.model.reasons import Wait
from gateway.model.states import State
from gateway.model.text import moment, several
from gateway.store import charges, history, overview, reports, spending, turns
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
    today, month = (_dollars(connection, days_of(period, now)) for period in ("daily", "monthly"))
    postponed = defaultdict(list)
    for id, reason, count, until in charges.postponed(connection, now=now):
        postponed[id].append({"reason": reason, "messages": count, "until": until})
    return {
        "store": describe(connection.engine),
        "agents": [
            _summary(
                agent,
                backlogs[agent.id],
                is_served=overview.is_served(connection, agent.id),
                usd=today.get(agent.id, 0.0),
                month_usd=month.get(agent.id, 0.0),
                now=now,
            )
            | {"postponed": postponed[agent.id]}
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
    for each in agent["postponed"]:
        count, until = several(each["messages"], "message"), moment(each["until"])
        yield Concern(False, f"{count} put off until {until}: {each['reason'].replace('_', ' ')} spent")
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


def _dollars(connection: Connection, days: range) -> dict[int, float | None]:
    """For each agent that had a turn. None if it has reported no cost, not even one of nothing."""
    sums = spending.dollars_by_agent(connection, days)
    known = set() if all(sums.values()) else charges.agents_with_cost(connection, days)
    return {agent: usd if usd or agent in known else None for agent, usd in sums.items()}


def _summary(
    agent: Record,
    backlog: reports.Backlog,
    *,
    is_served: bool,
    usd: float | None,
    month_usd: float | None,
    now: float,
) -> dict[str, Any]:
    # What the service last said about the agent is stale unless the agent is served.
    report = agent.report or {}
    wait = Wait.PAUSED if agent.paused else agent.wait
    # Messages do not age while the agent waits.
    waited = max(0.0, (agent.wait_since or now) - backlog.oldest_queued) if backlog.oldest_queued else None
    live = {name: report.get(name, default) if is_served else default for name, default in _UNSERVED.items()}
    if report.get("has_dollar_budget") and None in (usd, month_usd):
        live["warnings"] = [*live["warnings"], NO_COST]
    today = {"turns": agent.turns or 0, "tokens": agent.tokens or 0, "usd": usd}
    return {
        "name": agent.name,
        "pubkey": agent.pubkey,
        "status": "stopped" if agent.stopped else _in_a_word(report, wait) if is_served else "not running",
        "served": is_served,
        **live,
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
        "month": {"usd": month_usd, "budget": report.get("monthly_usd")},
    }


def _in_a_word(report: dict[str, Any], wait: str | None) -> str:
    if wait:
        return "paused" if wait == Wait.PAUSED else "waiting"
    return "ready" if report.get("ready") else "not ready"
