"""`buzz-gateway dead-letters`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import WRONG_USAGE, fail, print_json, print_text, warn
from gateway.cli.stored import OfAgent, Store, agent_ids, id_prefix, opened, print_columns
from gateway.config.sources import Sources
from gateway.model.reasons import Dead, explain
from gateway.model.states import State
from gateway.model.text import moment, one_line

if TYPE_CHECKING:
    from gateway.store.dead_letters import DeadLetter

app = typer.Typer(help="See, replay or drop the messages that could not be answered.")

_ID_HELP = "A dead letter's id, or the event id of one of its messages. A unique prefix will do."
Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help=_ID_HELP)]
Every = Annotated[bool, typer.Option("--all", help="All that --agent and --reason leave.")]
OfReason = Annotated[Dead | None, typer.Option("--reason", help="Only those with this reason.")]
_FIELDS = ("id", "agent", "pubkey", "reason", "event_ids", "channel", "attempts", "error", "at")


@app.command("list")
@with_settings(Scope.SERVICE)
def list_(sources: Sources, agent: OfAgent = None, reason: OfReason = None, as_json: AsJson = False) -> None:
    """List the dead letters, oldest first."""
    from gateway.store.errors import NoStore

    try:
        with opened(sources, may_be_missing=True) as store:
            letters = _find(store, agent, reason)
    except NoStore as error:
        warn(str(error))
        letters = []
    if as_json:
        print_json([_summary(letter) for letter in letters])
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
    from gateway.store import dead_letters

    prefix = id_prefix(id)
    with opened(sources) as store:
        letter = _named(_find(store, agent, None), prefix)
        messages = [
            {"id": each.event.id, "author": each.event.pubkey, "at": each.event.created_at, "text": each.text}
            for each in dead_letters.messages(store.reader, letter)
        ]
    meaning, advice = explain(State.DEAD, letter.reason, letter.id)
    if as_json:
        print_json(_summary(letter) | {"explanation": meaning, "next": advice, "messages": messages})
        return
    print_columns(
        [
            *(("Id", letter.id), ("At", moment(letter.at, seconds=True)), ("Agent", letter.agent)),
            *(("Channel", letter.channel), ("Reason", f"{letter.reason}: {meaning}")),
            *(("Attempts", letter.attempts), ("Error", letter.error or "-"), ("Next", advice)),
        ]
    )
    for message in messages:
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
    from gateway.store import dead_letters, overview

    prefixes = _prefixes(ids, every)
    with opened(sources) as store:
        letters = _chosen(store, prefixes, agent, reason)
        served = overview.served(store.reader, store.data_dir)
        _apply(store, dead_letters.replay, letters, "Replayed", as_json)
    for name in sorted({letter.agent for letter in letters if letter.agent_id not in served}):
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
    from gateway.store import dead_letters

    prefixes = _prefixes(ids, every)
    with opened(sources) as store:
        _apply(store, dead_letters.drop, _chosen(store, prefixes, agent, reason), "Dropped", as_json)


def _prefixes(ids: list[str] | None, every: bool) -> list[str]:
    if bool(ids) == every:
        fail("Give either ids or --all. `buzz-gateway dead-letters list` shows the ids.", WRONG_USAGE)
    return [id_prefix(each) for each in ids or ()]


def _find(store: Store, agent: str | None, reason: Dead | None) -> "list[DeadLetter]":
    from gateway.store import dead_letters

    return dead_letters.find(store.reader, agent_ids=agent_ids(store, agent), reason=reason)


def _chosen(store: Store, prefixes: list[str], agent: str | None, reason: Dead | None) -> "list[DeadLetter]":
    letters = _find(store, agent, reason)
    if not prefixes:
        return letters
    return list({letter.id: letter for letter in (_named(letters, each) for each in prefixes)}.values())


def _named(letters: "list[DeadLetter]", prefix: str) -> "DeadLetter":
    found = [each for each in letters if any(id.startswith(prefix) for id in (each.id, *each.event_ids))]
    if not found:
        fail(
            f"No dead letter matches {prefix}, so nothing was changed. See `buzz-gateway dead-letters list`."
        )
    if len(found) > 1:
        some = ", ".join(f"{letter.id} ({letter.agent})" for letter in found[:5])
        fail(
            f"{len(found)} dead letters match {prefix}: {some}. Give more of the id, or --agent.", WRONG_USAGE
        )
    return found[0]


def _apply(
    store: Store, change: Callable[..., int], letters: "list[DeadLetter]", verb: str, as_json: bool
) -> None:
    from gateway.store.transaction import in_chunks

    store.reader.close()
    moved: dict[str, int] = {}
    # One long transaction would keep the service from writing.
    for chunk in in_chunks(letters):
        with store.engine.begin() as connection:
            moved |= {letter.id: change(connection, letter, now=time.time()) for letter in chunk}
    changed = [letter for letter in letters if moved[letter.id]]
    if as_json:
        print_json([_summary(letter) for letter in changed])
    else:
        print_text(
            f"{verb} {_several(len(changed), 'dead letter')} with {_several(sum(moved.values()), 'message')}."
        )


def _several(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _summary(letter: "DeadLetter") -> dict[str, Any]:
    return {name: getattr(letter, name) for name in _FIELDS}


def _row(letter: "DeadLetter") -> tuple[object, ...]:
    counts = (len(letter.event_ids), letter.attempts)
    return (
        letter.id,
        moment(letter.at, seconds=True),
        letter.agent,
        letter.reason,
        *counts,
        one_line(letter.error, 80),
    )


def _print_message(message: dict[str, Any]) -> None:
    print_text(
        f"\nMessage {message['id']}\nfrom {message['author']} at {moment(message['at'], seconds=True)}"
    )
    # Every line is marked, so that no text can pass for this command's own output.
    for line in message["text"].splitlines():
        print_text(f"  | {line}")
