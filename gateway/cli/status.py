"""`buzz-gateway status`."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import print_json, print_text
from gateway.cli.stored import opened, print_columns
from gateway.config.sources import Sources
from gateway.model.reasons import Wait
from gateway.model.states import State
from gateway.model.text import duration, moment, one_line

if TYPE_CHECKING:
    from gateway.store.overview import Overview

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
_USAGE = ("turns", "tokens", "usd")
_COLUMNS = ("Agent", "Key", "Status", *(state.title() for state in State), "Oldest wait", "Unsent")


@with_settings(Scope.SERVICE)
def status(sources: Sources, as_json: AsJson = False) -> None:
    """Show each agent at a glance. The service need not be running."""
    from gateway.store import overview
    from gateway.store.engine import describe

    now = time.time()
    with opened(sources) as store:
        agents = [_summary(agent, now) for agent in overview.overviews(store.reader, store.data_dir, now=now)]
        broken = [{"name": name, "problem": text} for name, text in overview.broken(store.reader).items()]
    if as_json:
        print_json({"store": describe(store.engine), "agents": agents, "broken": broken})
        return
    print_columns([_COLUMNS, *map(_row, agents)])
    notes = [(agent["name"], note) for agent in agents for note in _notes(agent)]
    notes += [(each["name"], f"broken: {each['problem']}") for each in broken]
    print_text()
    for name, note in notes:
        print_text(one_line(f"{name}: {note}", 2000))
    print_text(f"Store: {describe(store.engine)}")


def _summary(agent: "Overview", now: float) -> dict[str, Any]:
    backlog, report = agent.backlog, agent.report if agent.served else {}
    wait = Wait.PAUSED if agent.paused else agent.wait
    # Messages do not age while the agent waits.
    waited = max(0.0, (agent.wait_since or now) - backlog.oldest_queued) if backlog.oldest_queued else None
    return {
        "name": agent.name,
        "pubkey": agent.pubkey,
        "status": _in_a_word(agent, wait),
        "served": agent.served,
        **{name: report.get(name, default) for name, default in _UNSERVED.items()},
        "states": backlog.states,
        "oldest_wait_seconds": waited,
        "unsent": backlog.unsent,
        "unsent_since": backlog.oldest_unsent or None,
        "unsent_error": agent.unsent_error,
        "paused": agent.paused,
        "wait": wait,
        "wait_until": None if agent.paused else agent.wait_until,
        "stopped": agent.stopped,
        "today": agent.spent._asdict(),
        "budgets": dict.fromkeys(_USAGE) | (agent.report.get("budgets") or {}),
    }


def _in_a_word(agent: "Overview", wait: str | None) -> str:
    if agent.stopped:
        return "stopped"
    if not agent.served:
        return "not running"
    if wait:
        return "paused" if wait == Wait.PAUSED else "waiting"
    return "ready" if agent.report.get("ready") else "not ready"


def _row(agent: dict[str, Any]) -> tuple[object, ...]:
    waited = agent["oldest_wait_seconds"]
    return (
        *(agent["name"], agent["pubkey"][:12], agent["status"], *agent["states"].values()),
        *("-" if waited is None else duration(waited), agent["unsent"]),
    )


def _notes(agent: dict[str, Any]) -> Iterator[str]:
    if agent["channels"] is not None:
        yield ", ".join(
            f"{name} {agent[name]}"
            for name in ("channels", "workers", "sessions", "model")
            if agent[name] is not None
        )
    if agent["problem"]:
        yield agent["problem"]
    yield from (f"warning: {warning}" for warning in agent["warnings"])
    if agent["stopped"]:
        yield f"stopped ({agent['stopped']}) until it is reloaded"
    if wait := agent["wait"]:
        until = agent["wait_until"]
        yield Wait(wait).meaning + (f", until {moment(until, seconds=True)}" if until else "")
    if agent["unsent"]:
        error = f"; last error: {agent['unsent_error']}" if agent["unsent_error"] else ""
        yield f"{agent['unsent']} unsent, the oldest since {moment(agent['unsent_since'], seconds=True)}{error}"
    if agent["states"][State.DEAD]:
        yield "has dead letters: see `buzz-gateway dead-letters list`"
    if any(agent["today"].values()) or any(agent["budgets"].values()):
        yield "today (UTC) " + ", ".join(
            _used(name, agent["today"][name], agent["budgets"][name]) for name in _USAGE
        )


def _used(name: str, amount: float, budget: float | None) -> str:
    form, unit = (",.2f", "USD") if name == "usd" else (",", name)
    return f"{amount:{form}}{'' if budget is None else f' of {budget:{form}}'} {unit}"
