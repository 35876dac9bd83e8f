"""Undoing an enrolment on the relay. Each step looks first, so a second run changes nothing."""

from gateway.cli.setup import records
from gateway.cli.setup.enrolment import Report, publish
from gateway.cli.setup.findings import failed, ok
from gateway.cli.setup.login import logged_in
from gateway.config.settings import AgentSettings
from gateway.nostr import kinds
from gateway.nostr.identity import Identity
from gateway.nostr.keys import Keys
from gateway.relay.bridge import open_http_session
from gateway.relay.directory import discover


async def retire_on_relay(settings: AgentSettings, owner_keys: Keys | None, report: Report) -> None:
    """The profile stays, so that old messages keep their name, and so do the DMs. Raises CheckFailed."""
    agent = Identity(settings.keys, settings.auth_tag)
    async with open_http_session() as http, logged_in(http, settings, agent) as relay:
        channels = [channel for channel in (await discover(relay, {})).values() if not channel.is_dm]
        for channel in channels:
            leaving = agent.sign_command(kinds.LEAVE, [["h", channel.id]])
            fix = "Ask an owner or admin of the channel to remove the agent."
            report(await publish(relay, leaving, "channel", f"out of #{channel.name or channel.id}", fix))
        if not channels:
            report(ok("channels", "in none (unchanged)"))

        listing = settings.owner and await records.fetch_listing(relay, settings.owner, agent.pubkey)
        if not listing:
            report(ok("listing", "none (unchanged)"))
        elif owner_keys is None:
            fix = "Run this again with --owner-key-file, or at a terminal."
            report(failed("listing", "Only the owner's key can take it out of the mention picker.", fix))
        else:
            async with logged_in(http, settings, Identity(owner_keys)) as as_owner:
                deletion = records.deletion_of(listing, as_owner.identity, now=relay.now())
                report(await publish(as_owner, deletion, "listing", "out of the mention picker"))
