"""`buzz-gateway status`."""

import time
from collections.abc import Iterator
from typing import Any

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import print_columns, print_json, print_text
from gateway.cli.stored import opened
from gateway.config.sources import Sources
from gateway.model.states import State
from gateway.model.text import duration, one_line

_COLUMNS = ("Agent", "Key", "Status", *(state.title() for state in State), "Oldest wait", "Unsent")


@with_settings(Scope.SERVICE)
def status(sources: Sources, as_json: AsJson = False) -> None:
    """Show each agent at a glance. The service need not be running."""
    from gateway.admin.status import status

    with opened(sources) as store:
        found = status(store, now=time.time())
    if as_json:
        print_json(found)
        return
    print_columns([_COLUMNS, *map(_row, found["agents"])])
    notes = [(agent["name"], note) for agent in found["agents"] for note in _notes(agent)]
    notes += [(each["name"], f"broken: {each['problem']}") for each in found["broken"]]
    print_text()
    for name, note in notes:
        print_text(one_line(f"{name}: {note}", 2000))
    print_text(f"Store: {found['store']}")


def _row(agent: dict[str, Any]) -> tuple[object, ...]:
    waited = agent["oldest_wait_seconds"]
    return (
        *(agent["name"], agent["pubkey"][:12], agent["status"], *agent["states"].values()),
        *("-" if waited is None else duration(waited), agent["unsent"]),
    )


def _notes(agent: dict[str, Any]) -> Iterator[str]:
    from gateway.admin.status import concerns

    if agent["channels"] is not None:
        yield ", ".join(
            f"{name} {agent[name]}"
            for name in ("channels", "workers", "sessions", "model")
            if agent[name] is not None
        )
    yield from (concern.text for concern in concerns(agent))
    if any(agent["today"].values()) or any(agent["budgets"][name] for name in agent["today"]):
        today = agent["today"]
        if today["turns"] and not today["tokens"]:
            today = today | {
                "tokens": None
            }  # The agent reports none. The JSON field has always been a number.
        used = (_used(name, amount, agent["budgets"][name]) for name, amount in today.items())
        yield f"today (UTC) {', '.join(used)}"
    if (month := agent["month"])["budget"]:
        yield f"this month (UTC) {_used('usd', month['usd'], month['budget'])}"


def _used(name: str, amount: float | None, budget: float | None) -> str:
    form, unit = (",.2f", "USD") if name == "usd" else (",", name)
    used = "unknown" if amount is None else f"{amount:{form}}"
    return f"{used}{'' if budget is None else f' of {budget:{form}}'} {unit}"
