"""`buzz-gateway pause`, `resume` and `cancel`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import WRONG_USAGE, fail, print_json, print_text, warn
from gateway.cli.stored import OfAgent, opened
from gateway.config.sources import Sources

Every = Annotated[bool, typer.Option("--all", help="Every agent of the store.")]


@with_settings(Scope.SERVICE)
def pause(sources: Sources, agent: OfAgent = None, every: Every = False, as_json: AsJson = False) -> None:
    """Start no new turns. Running ones finish, and messages are kept."""
    from gateway.admin import controls

    _carry_out(controls.pause, sources, agent, every, as_json)


@with_settings(Scope.SERVICE)
def resume(sources: Sources, agent: OfAgent = None, every: Every = False, as_json: AsJson = False) -> None:
    """End a pause, try a usage limit again, and lift a spent budget for the owner's own messages."""
    from gateway.admin import controls

    _carry_out(controls.resume, sources, agent, every, as_json)


@with_settings(Scope.SERVICE)
def cancel(
    sources: Sources,
    agent: OfAgent = None,
    every: Every = False,
    turn: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this turn, by its id or a prefix.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Stop the running turns and their retries. With no turn running, cancel the messages that wait."""
    from gateway.admin import controls

    every = every or (turn is not None and agent is None)
    _carry_out(partial(controls.cancel, turn=turn), sources, agent, every, as_json)


def _carry_out(
    action: Callable[..., list[dict[str, Any]]],
    sources: Sources,
    agent: str | None,
    every: bool,
    as_json: bool,
) -> None:
    from gateway.admin.controls import confirmation

    if (agent is not None) == every:
        fail("Give either --agent NAME or --all. `buzz-gateway status` shows the names.", WRONG_USAGE)
    with opened(sources, to_change=True) as store:
        results = action(store, agent)
    if as_json:
        print_json(results)
    else:
        print_text(confirmation(results))
    for result in results:
        if not result["served"]:
            warn(f"agent {result['agent']} is not running, so this takes effect when it starts.")
