"""`buzz-gateway retire`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.enroll import OwnerKeyFile, owner_keys
from gateway.cli.options import with_settings
from gateway.cli.output import WRONG_USAGE, fail, print_text
from gateway.cli.running import run_to_end
from gateway.cli.setup.findings import CheckFailed, Checklist, Finding, failed, ok
from gateway.cli.stored import opened
from gateway.config.sources import Sources
from gateway.model.text import several
from gateway.store.errors import NoStore, StoreError

if TYPE_CHECKING:
    from gateway.config.load import Configuration
    from gateway.config.settings import AgentSettings


@with_settings()
def retire(
    sources: Sources,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which agent of --agents-dir, by name or public key.")
    ] = None,
    owner_key_file: OwnerKeyFile = None,
) -> None:
    """Undo `enroll`: take an agent out of its channels, the mention picker and `status`. It is safe to run again.

    Its env file, its messages and its record stay. Your key is needed only to delete your listing of it.
    """
    from gateway.cli.setup.retirement import retire_on_relay
    from gateway.config.load import load
    from gateway.nostr.keys import npub

    configuration = load(sources)
    settings = _chosen(configuration, agent)
    print_text(f"Agent {settings.name}, {npub(settings.keys.pubkey)}")
    owner = owner_keys(owner_key_file, may_ask=sys.stdin.isatty(), otherwise="to go on without it")
    if owner and owner.pubkey != settings.owner:
        fail(f"that is the key of {npub(owner.pubkey)}, who is not this agent's owner.", WRONG_USAGE)

    checklist = Checklist()
    try:
        run_to_end(retire_on_relay(settings, owner, checklist.report))
        checklist.report(_retire_in_store(sources, settings))
    except CheckFailed as error:
        checklist.report(error.finding)
    if checklist.failures:
        fail("the agent is not fully retired. Once that is fixed, run the same command again.")
    folder = configuration.service.agents_dir
    last_step = f"Move its env file out of {folder}" if folder else "Disable its service"
    print_text(f"\n{last_step}, or it may be started again. `enroll` with the same file brings it back.")


def _chosen(configuration: "Configuration", wanted: str | None) -> "AgentSettings":
    from gateway.nostr.keys import npub

    agents = configuration.agents
    if wanted is None and configuration.service.agents_dir is None:
        return agents[0]
    word = (wanted or "").lower()
    found = [each for each in agents if word in (each.name.lower(), each.keys.pubkey, npub(each.keys.pubkey))]
    if problem := configuration.broken.get(wanted or ""):
        fail(f"mend that agent's settings first: {problem}", WRONG_USAGE)
    if len(found) != 1:
        names = ", ".join(sorted(each.name for each in agents)) or "none"
        fail(f"say which agent to retire, with --agent. These settings have: {names}.", WRONG_USAGE)
    return found[0]


def _retire_in_store(sources: Sources, settings: "AgentSettings") -> Finding:
    from gateway.admin.controls import retire

    try:
        with opened(sources, to_change=True) as store:
            results = retire(store, settings.keys.pubkey)
    except NoStore:
        results = []
    except StoreError as error:
        return failed("status", str(error))
    if not results:
        return ok("status", "It has never run with this store. If it runs elsewhere, retire it there too.")
    return ok("status", f"stopped, and not shown; {several(results[0]['messages'], 'message')} cancelled")
