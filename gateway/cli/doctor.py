"""`buzz-gateway doctor`."""

from typing import TYPE_CHECKING

from gateway.cli.options import with_settings
from gateway.cli.output import fail, print_text
from gateway.cli.running import run_to_end
from gateway.cli.setup.findings import Checklist, failed, warning
from gateway.config.sources import Sources

if TYPE_CHECKING:
    from gateway.config.load import Configuration


@with_settings()
def doctor(sources: Sources) -> None:
    """Try the store, the relay, the sandbox and the agent's program, and name the fix for each failure.

    It sends each agent's model one short prompt, since most reveal a bad login no other way.
    """
    from gateway.config.load import load
    from gateway.workers.isolation import vetted

    checklist = Checklist()
    run_to_end(_examine(vetted(load(sources)), checklist))
    if checklist.failures:
        fail(f"{checklist.failures} {'check' if checklist.failures == 1 else 'checks'} failed.")
    print_text("No check failed.")


async def _examine(configuration: "Configuration", checklist: Checklist) -> None:
    from gateway.cli.setup.checks import check_relay, check_store, check_workspace
    from gateway.cli.setup.sandbox_check import check_sandbox
    from gateway.cli.setup.worker_check import check_worker
    from gateway.nostr.keys import npub
    from gateway.relay.bridge import open_http_session

    report = checklist.report
    print_text("Service")
    for text in configuration.warnings:
        report(warning("settings", text))
    report(check_store(configuration.service))
    if not configuration.agents and not configuration.broken:
        report(failed("agents", "There is no agent.", "Run `buzz-gateway enroll NAME --agents-dir DIR`."))
    for name, problems in configuration.broken.items():
        print_text(f"Agent {name}")
        for problem in problems.split("\n"):
            report(failed("settings", problem))
    async with open_http_session() as http:
        for settings in configuration.agents:
            print_text(f"Agent {settings.name}, {npub(settings.keys.pubkey)}")
            await check_relay(http, settings, report)
            check_workspace(settings, report)
            await check_sandbox(settings, report)
            await check_worker(settings, report)
