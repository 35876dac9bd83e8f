"""`buzz-gateway why`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import fail, print_columns, print_json, print_text
from gateway.cli.record import print_turns
from gateway.cli.stored import OfAgent, opened
from gateway.config.sources import Sources
from gateway.model.text import moment

if TYPE_CHECKING:
    from sqlalchemy import Connection


@with_settings(Scope.SERVICE)
def why(
    sources: Sources,
    event_id: Annotated[
        str,
        typer.Argument(
            help="A message's, reply's, turn's or schedule's id, a prefix, note1…, nevent1… or a buzz://message link."
        ),
    ],
    agent: OfAgent = None,
    as_json: AsJson = False,
) -> None:
    """Tell what became of a message."""
    from gateway.admin.choosing import id_prefix
    from gateway.admin.why import NEVER_SEEN, accounts, turn_account

    prefix = id_prefix(event_id)
    with opened(sources) as store:
        found = accounts(store, prefix, agent=agent)
        if not found and (turn := turn_account(store, prefix)):
            _print_turn(store, turn, as_json)
            return
    if not found:
        if as_json:
            print_json({"event_id": prefix, "state": "unknown", "reason": "never_seen", "causes": NEVER_SEEN})
        fail("\n  - ".join([f"The store has no record of {prefix}. That can mean:", *NEVER_SEEN]))
    first, *others = found
    if as_json:
        print_json(first | {"others": others})
        return
    _print(first)
    for account in others:
        print_text()
        _print(account)


def _print_turn(store: "Connection", turn: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(turn)
        return
    print_turns(store, [turn])
    for account in turn["messages"]:
        print_text()
        _print(account)


def _print(account: dict[str, Any]) -> None:
    fate = f"{account['state']}: {account['reason']}" if account["reason"] else account["state"]
    facts = {
        "Event": account["event_id"],
        "Agent": account["agent"],
        "Author": _beside(account.get("author"), account.get("author_name")),
        "Channel": _beside(account.get("channel"), account.get("channel_name")),
        "State": fate,
        "Meaning": account["explanation"],
        "Attempts": account["attempts"] and f"{account['attempts']} failed",
        "Error": account["error"],
        "Next": account["next"],
    }
    print_columns([fact for fact in facts.items() if fact[1]])
    print_text()
    print_columns(
        [(moment(step["at"], seconds=True), step["step"], step["detail"]) for step in account["story"]]
    )


def _beside(key: str | None, name: str | None) -> str | None:
    """The key comes first, because anyone can take a name that looks like a key."""
    return f"{key} ({name})" if name else key
