"""`buzz-gateway dead-letters`."""

from typing import Annotated, Any

import typer

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import WRONG_USAGE, fail, print_columns, print_json, print_text, warn
from gateway.cli.stored import OfAgent, opened
from gateway.config.sources import Sources
from gateway.model.reasons import Dead
from gateway.model.text import moment, one_line
from gateway.store.errors import NoStore

app = typer.Typer(help="See, replay or drop the messages that could not be answered.")

_ID_HELP = "A dead letter's id, or the event id of one of its messages. A unique prefix will do."
Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help=_ID_HELP)]
Every = Annotated[bool, typer.Option("--all", help="All that --agent and --reason leave.")]
OfReason = Annotated[Dead | None, typer.Option("--reason", help="Only those with this reason.")]


@app.command("list")
@with_settings(Scope.SERVICE)
def list_(sources: Sources, agent: OfAgent = None, reason: OfReason = None, as_json: AsJson = False) -> None:
    """List the dead letters, oldest first."""
    from gateway.admin.dead_letters import find, summary

    try:
        with opened(sources) as store:
            letters = [summary(letter) for letter in find(store, agent=agent, reason=reason)]
    except NoStore as error:
        warn(str(error))
        letters = []
    if as_json:
        print_json(letters)
    elif letters:
        print_columns([("Id", "At", "Agent", "Reason", "Messages", "Attempts", "Error"), *map(_row, letters)])
    else:
        print_text("No dead letters.")


@app.command()
@with_settings(Scope.SERVICE)
def show(
    sources: Sources,
    id: Annotated[str, typer.Argument(help=_ID_HELP)],
    agent: OfAgent = None,
    as_json: AsJson = False,
) -> None:
    """Show a dead letter with its messages."""
    from gateway.admin.dead_letters import details, find

    prefixes = _prefixes([id], every=False)
    with opened(sources) as store:
        letter = details(store, find(store, prefixes, agent=agent)[0])
    if as_json:
        print_json(letter)
        return
    print_columns(
        [
            *(("Id", letter["id"]), ("At", moment(letter["at"], seconds=True)), ("Agent", letter["agent"])),
            *(("Channel", letter["channel"]), ("Reason", f"{letter['reason']}: {letter['explanation']}")),
            *(("Attempts", letter["attempts"]), ("Error", letter["error"] or "-"), ("Next", letter["next"])),
        ]
    )
    for message in letter["messages"]:
        _print_message(message)


@app.command()
@with_settings(Scope.SERVICE)
def replay(
    sources: Sources,
    ids: Ids = None,
    every: Every = False,
    agent: OfAgent = None,
    reason: OfReason = None,
    as_json: AsJson = False,
) -> None:
    """Queue their messages again, or resend a reply that the relay refused."""
    from gateway.admin import dead_letters

    prefixes = _prefixes(ids, every)
    with opened(sources, to_change=True) as store:
        letters = dead_letters.find(store, prefixes, agent=agent, reason=reason)
        unserved = dead_letters.unserved_agents(store, letters)
        _print_changed("Replayed", dead_letters.replay(store, letters), as_json)
    for name in unserved:
        warn(f"agent {name} is not running, so the replay waits until it starts.")


@app.command()
@with_settings(Scope.SERVICE)
def drop(
    sources: Sources,
    ids: Ids = None,
    every: Every = False,
    agent: OfAgent = None,
    reason: OfReason = None,
    as_json: AsJson = False,
) -> None:
    """Give them up for good. Their text is erased, and `why` shows them as cancelled."""
    from gateway.admin import dead_letters

    prefixes = _prefixes(ids, every)
    with opened(sources, to_change=True) as store:
        letters = dead_letters.find(store, prefixes, agent=agent, reason=reason)
        _print_changed("Dropped", dead_letters.drop(store, letters), as_json)


def _prefixes(ids: list[str] | None, every: bool) -> list[str]:
    from gateway.admin.choosing import id_prefix

    if bool(ids) == every:
        fail("Give either ids or --all. `buzz-gateway dead-letters list` shows the ids.", WRONG_USAGE)
    return [id_prefix(each) for each in ids or ()]


def _print_changed(verb: str, letters: list[dict[str, Any]], as_json: bool) -> None:
    from gateway.admin.dead_letters import confirmation

    if as_json:
        print_json(letters)
    else:
        print_text(confirmation(verb, letters))


def _row(letter: dict[str, Any]) -> tuple[object, ...]:
    return (
        *(letter["id"], moment(letter["at"], seconds=True), letter["agent"], letter["reason"]),
        *(len(letter["event_ids"]), letter["attempts"], one_line(letter["error"], 80)),
    )


def _print_message(message: dict[str, Any]) -> None:
    print_text(
        f"\nMessage {message['id']}\nfrom {message['author']} at {moment(message['at'], seconds=True)}"
    )
    # Every line is marked, so that no text can pass for this command's own output.
    for line in message["text"].splitlines():
        print_text(f"  | {line}")
