"""`buzz-gateway why`."""

from typing import Annotated, Any

import typer

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import fail, print_columns, print_json, print_text
from gateway.cli.stored import OfAgent, opened
from gateway.config.sources import Sources
from gateway.model.text import moment


@with_settings(Scope.SERVICE)
def why(
    sources: Sources,
    event_id: Annotated[
        str, typer.Argument(help="A message's or a reply's id, a unique prefix, note1… or nevent1….")
    ],
    agent: OfAgent = None,
    as_json: AsJson = False,
) -> None:
    """Tell what became of a message."""
    from gateway.admin.choosing import id_prefix
    from gateway.admin.why import NEVER_SEEN, accounts

    prefix = id_prefix(event_id)
    with opened(sources) as store:
        found = accounts(store, prefix, agent=agent)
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


def _print(account: dict[str, Any]) -> None:
    fate = f"{account['state']}: {account['reason']}" if account["reason"] else account["state"]
    facts = {
        "Event": account["event_id"],
        "Agent": account["agent"],
        "Author": account.get("author"),
        "Channel": account.get("channel"),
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
