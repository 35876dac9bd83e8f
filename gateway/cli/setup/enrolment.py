"""All that makes a headless agent mentionable. Each step looks first, so a second run changes nothing."""

import time
from collections.abc import Callable, Collection, Sequence

from gateway.cli.setup import records
from gateway.cli.setup.agent_file import AgentFile
from gateway.cli.setup.findings import CheckFailed, Finding, failed, ok, warning
from gateway.cli.setup.login import ignored_attestation, logged_in
from gateway.config.report import ConfigError, quoted
from gateway.model.channel import Channel
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import Keys, npub
from gateway.relay.bridge import open_http_session
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.directory import discover
from gateway.relay.errors import Refused


async def enroll(
    file: AgentFile, owner_keys: Keys, wanted: Sequence[str], report: Callable[[Finding], None]
) -> None:
    """Raises ConfigError for a wrong channel, before anything is changed, and CheckFailed for a failure."""
    settings, owner = file.settings, Identity(owner_keys)
    agent, name = Identity(settings.keys, settings.auth_tag), settings.display_name or settings.name
    async with open_http_session() as http, logged_in(http, settings, owner) as as_owner:
        report(ok("owner", f"{npub(owner.pubkey)}, on {settings.relay_url}"))
        channels = [channel for channel in (await discover(as_owner, {})).values() if not channel.is_dm]
        chosen = {channel.id: channel for channel in (find_channel(text, channels) for text in wanted)}
        # The key is on disk before the relay hears of it, so no failure leaves an agent that nobody can run.
        _save(file, report)

        async with logged_in(http, settings, agent) as as_agent:
            current = await records.fetch_profile(as_agent, agent.pubkey)
            profile = records.next_profile(agent, name, current, now=time.time())
            report(await _publish(as_agent, profile, "profile", f"{name}, with your attestation"))
            if ignored := await ignored_attestation(http, as_agent):
                report(ignored)

        current = await records.fetch_listing(as_owner, owner.pubkey, agent.pubkey)
        listing = records.next_listing(owner, settings, name, current, now=time.time())
        mode = records.audience(settings)["respond_to"]
        report(await _publish(as_owner, listing, "listing", f"in the mention picker, as {mode}"))

        for channel in chosen.values():
            report(await _add(as_owner, channel, agent.pubkey))
        if not chosen and not any(agent.pubkey in channel.roles for channel in channels):
            fix = f"Run this again with --channel. {_choices(channels)}"
            report(warning("channels", "The agent is in none of your channels.", fix))


def find_channel(text: str, channels: Collection[Channel]) -> Channel:
    word = text.strip().removeprefix("#").casefold()
    found = [channel for channel in channels if channel.id.casefold() == word] or [
        channel for channel in channels if channel.name.casefold() == word
    ]
    if len(found) == 1:
        return found[0]
    problem = "several channels have this name. Give an id." if found else "you are in no such channel."
    raise ConfigError([f"--channel {quoted(text)}: {problem} {_choices(found or channels)}"])


def _choices(channels: Collection[Channel]) -> str:
    if not channels:
        return "You are in no channel yet: make or join one in Buzz."
    ordered = sorted(channels, key=lambda channel: channel.name.casefold())
    return "Yours are:" + "".join(f"\n  {channel.id}  {channel.name}" for channel in ordered)


def _save(file: AgentFile, report: Callable[[Finding], None]) -> None:
    try:
        file.write()
    except FileExistsError:
        raise CheckFailed(failed("file", f"{file.path} changed meanwhile.", "Run this again.")) from None
    except (OSError, ValueError) as error:
        text = f"{file.path} cannot be written: {getattr(error, 'strerror', error)}."
        raise CheckFailed(failed("file", text, "Name another with --output.")) from None
    origin = f"kept from {file.key_origin}" if file.key_origin else "new"
    report(ok("key", f"{npub(file.settings.keys.pubkey)}, {origin}"))
    report(ok("file", f"{file.path}, which only you can read. It holds the key, so back it up."))


async def _add(relay: Relay, channel: Channel, agent: Pubkey) -> Finding:
    tags = [["h", channel.id], ["p", agent], ["role", records.BOT_ROLE]]
    is_bot = channel.roles.get(agent) == records.BOT_ROLE
    event = None if is_bot else relay.identity.sign(kinds.ADD_MEMBER, "", tags)
    fix = "Ask an owner or admin of the channel to add the agent as a bot, or to make you an admin."
    return await _publish(relay, event, "channel", f"#{channel.name or channel.id}, as a bot", fix)


async def _publish(relay: Relay, event: Event | None, topic: str, text: str, fix: str = "") -> Finding:
    if event is None:
        return ok(topic, f"{text} (unchanged)")
    try:
        await relay.publish(event, Lane.REPLY)
    except Refused as error:
        return failed(topic, f"{text}: the relay refused this ({error}).", fix)
    return ok(topic, text)
