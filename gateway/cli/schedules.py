"""`buzz-gateway schedules`."""

from typing import Annotated, Any

import typer

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import print_columns, print_json, print_text, warn
from gateway.cli.stored import OfAgent, opened
from gateway.config.sources import Sources
from gateway.model.text import moment, one_line
from gateway.store.errors import NoStore

app = typer.Typer(help="See or cancel what the agents are to do later.")

_COLUMNS = ("Id", "Agent", "Next", "Repeats", "Channel", "Creator", "Text")


@app.command("list")
@with_settings(Scope.SERVICE)
def list_(sources: Sources, agent: OfAgent = None, as_json: AsJson = False) -> None:
    """List the schedules, soonest first."""
    from gateway.admin.schedules import listing

    try:
        with opened(sources) as store:
            schedules = listing(store, agent)
    except NoStore as error:
        warn(str(error))
        schedules = []
    if as_json:
        print_json(schedules)
    elif schedules:
        print_columns([_COLUMNS, *map(_row, schedules)])
    else:
        print_text("No schedules.")


@app.command()
@with_settings(Scope.SERVICE)
def cancel(
    sources: Sources,
    id: Annotated[str, typer.Argument(help="A schedule's id. A unique prefix will do.")],
    agent: OfAgent = None,
    as_json: AsJson = False,
) -> None:
    """End a schedule for good. A firing that waits is cancelled too, and one that runs finishes."""
    from gateway.admin import schedules
    from gateway.admin.choosing import id_prefix

    prefix = id_prefix(id)
    with opened(sources, to_change=True) as store:
        cancelled = schedules.cancel(store, prefix, agent=agent)
    if as_json:
        print_json(cancelled)
    else:
        print_text(schedules.confirmation(cancelled))


def _row(schedule: dict[str, Any]) -> tuple[str, ...]:
    return (
        schedule["id"],
        schedule["agent"],
        moment(schedule["next_at"]) if schedule["next_at"] else schedule["state"],
        schedule["repeats"] or "no",
        one_line(schedule["channel_name"] or schedule["channel"], 36),
        one_line(schedule["creator_name"] or schedule["creator"][:12], 24),
        one_line(schedule["text"], 60),
    )
