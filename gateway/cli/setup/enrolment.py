"""All that makes a headless agent mentionable. Each step looks first, so a second run changes nothing."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence

import aiohttp

from gateway.cli.setup import records
from gateway.cli.setup.agent_file import AgentFile
from gateway.cli.setup.findings import CheckFailed, Finding, failed, ok, warning
from gateway.cli.setup.login import ignored_attestation, logged_in
from gateway.config.report import ConfigError, quoted
from gateway.config.settings import AgentSettings
from gateway.gate.team import unfit_because
from gateway.model.channel import Channel
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import Keys, npub
from gateway.nostr.markers import NOTICE_TAG
from gateway.relay.bridge import open_http_session
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.directory import discover, look_up, visible_channels
from gateway.relay.errors import Refused

Report = Callable[[Finding], None]

_GREETING = "This is your direct message with me. While my gateway runs, I answer what you write here."


async def enroll_as_owner(file: AgentFile, owner_keys: Keys, wanted: Sequence[str], report: Report) -> None:
    """Raises ConfigError for a wrong channel, before anything is changed, and CheckFailed for a failure."""
    settings, owner = file.settings, Identity(owner_keys)
    agent, name = Identity(settings.keys, settings.auth_tag), settings.display_name or settings.name
    async with open_http_session() as http, logged_in(http, settings, owner) as as_owner:
        report(ok("owner", f"{npub(owner.pubkey)}, on {settings.relay_url}"))
        channels = [channel for channel in (await discover(as_owner, {})).values() if not channel.is_dm]
        chosen = _find_channels(wanted, channels, "you are in no such channel.")
        # The key is on disk before the relay hears of it, so no failure leaves an agent that nobody can run.
        _save_and_report(file, report)

        async with logged_in(http, settings, agent) as as_agent:
            await _publish_profile(http, as_agent, name, report)

        current = await records.fetch_listing(as_owner, owner.pubkey, agent.pubkey)
        listing = records.next_listing(owner, settings, name, current, now=time.time())
        mode = records.audience(settings)["respond_to"]
        report(await publish(as_owner, listing, "listing", f"in the mention picker, as {mode}"))

        for channel in chosen:
            report(await _add(as_owner, channel, agent.pubkey))
        if not chosen and not any(agent.pubkey in channel.roles for channel in channels):
            fix = f"Run this again with --channel. {_choices(channels)}"
            report(warning("channels", "The agent is in none of your channels.", fix))


async def enroll_as_agent(file: AgentFile, wanted: Sequence[str], report: Report) -> None:
    """With the attestation that the owner's app issued. Raises as `enroll_as_owner` does."""
    settings = file.settings
    assert settings.owner is not None
    agent, name = Identity(settings.keys, settings.auth_tag), settings.display_name or settings.name
    async with open_http_session() as http, logged_in(http, settings, agent) as relay:
        report(ok("owner", f"{npub(settings.owner)}, on {settings.relay_url}"))
        joined = await discover(relay, {})
        visible = {channel.id: channel for channel in await visible_channels(relay)} | joined
        channels = [channel for channel in visible.values() if not channel.is_dm]
        problem = "there is no such open channel. A member must add the agent to a private one, once it is enrolled."
        chosen = _find_channels(wanted, channels, problem)
        _save_and_report(file, report)
        await _publish_profile(http, relay, name, report)

        for channel in chosen:
            report(await _join(relay, channel))
        if not chosen and all(channel.is_dm for channel in joined.values()):
            fix = f"Add it to one in the app, or run this again with --channel. {_choices(channels)}"
            report(warning("channels", "The agent is in no channel.", fix))
        if relay.is_buzz:
            report(await _open_dm(relay, settings.owner, joined.values()))


async def find_team(settings: AgentSettings, owner: Keys | None, wanted: str) -> Channel:
    """Among the owner's channels, or without their key among the agent's. It changes nothing."""
    identity = Identity(owner) if owner else Identity(settings.keys, settings.auth_tag)
    async with open_http_session() as http, logged_in(http, settings, identity) as relay:
        channels = [channel for channel in (await discover(relay, {})).values() if not channel.is_dm]
    problem = "you are in no such channel."
    if owner is None:
        problem = (
            "the agent is in no such channel. Enroll it without this, have a member add it, then run this."
        )
    (team,) = _find_channels([wanted], channels, problem, flag="--team-channel")
    if unfit := unfit_because(team):
        raise ConfigError([f"--team-channel {quoted(wanted)}: {unfit}"])
    return team


def save(file: AgentFile) -> None:
    try:
        file.write()
    except FileExistsError:
        raise CheckFailed(failed("file", f"{file.path} changed meanwhile.", "Run this again.")) from None
    except (OSError, ValueError) as error:
        text = f"{file.path} cannot be written: {getattr(error, 'strerror', error)}."
        raise CheckFailed(failed("file", text, "Name another with --output.")) from None


def _save_and_report(file: AgentFile, report: Report) -> None:
    save(file)
    origin = f"kept from {file.key_origin}" if file.key_origin else "new"
    report(ok("key", f"{npub(file.settings.keys.pubkey)}, {origin}"))
    report(ok("file", f"{file.path}, which only you can read. It holds the key, so back it up."))


def _find_channels(
    wanted: Sequence[str], channels: Collection[Channel], if_missing: str, *, flag: str = "--channel"
) -> list[Channel]:
    chosen = {}
    for text in wanted:
        word = text.strip().removeprefix("#").casefold()
        found = [channel for channel in channels if channel.id.casefold() == word] or [
            channel for channel in channels if channel.name.casefold() == word
        ]
        if len(found) != 1:
            problem = "several channels have this name. Give an id." if found else if_missing
            raise ConfigError([f"{flag} {quoted(text)}: {problem} {_choices(found or channels)}"])
        chosen[found[0].id] = found[0]
    return list(chosen.values())


def _choices(channels: Collection[Channel]) -> str:
    if not channels:
        return "There is none to choose yet: make or join one in Buzz."
    ordered = sorted(channels, key=lambda channel: channel.name.casefold())
    return "The choices are:" + "".join(f"\n  {channel.id}  {channel.name}" for channel in ordered)


async def _publish_profile(http: aiohttp.ClientSession, relay: Relay, name: str, report: Report) -> None:
    current = await records.fetch_profile(relay, relay.identity.pubkey)
    profile = records.next_profile(relay.identity, name, current, now=time.time())
    report(await publish(relay, profile, "profile", f"{name}, with your attestation"))
    if ignored := await ignored_attestation(http, relay):
        report(ignored)


async def _add(relay: Relay, channel: Channel, agent: Pubkey) -> Finding:
    is_bot = channel.roles.get(agent) == records.BOT_ROLE
    event = None if is_bot else _adding_bot(relay.identity, channel, agent)
    fix = "Ask an owner or admin of the channel to add the agent as a bot, or to make you an admin."
    return await publish(relay, event, "channel", f"#{channel.name or channel.id}, as a bot", fix)


def _adding_bot(author: Identity, channel: Channel, agent: Pubkey) -> Event:
    return author.sign_command(
        kinds.ADD_MEMBER, [["h", channel.id], ["p", agent], ["role", records.BOT_ROLE]]
    )


async def _join(relay: Relay, channel: Channel) -> Finding:
    me, name = relay.identity.pubkey, f"#{channel.name or channel.id}"
    fix = "Ask an owner or admin of the channel to add the agent as a bot."
    if me not in channel.roles:
        # The 0.5 desktop app offers only bots. A channel that refuses the role may still let the agent join.
        with contextlib.suppress(Refused):
            await relay.publish(_adding_bot(relay.identity, channel, me), Lane.REPLY)
            return ok("channel", f"{name}, as a bot")
        try:
            await relay.publish(relay.identity.sign_command(kinds.JOIN, [["h", channel.id]]), Lane.REPLY)
        except Refused as error:
            return failed("channel", f"{name}: the relay refused this ({error}).", fix)
        channel = (await look_up(relay, {}, [channel.id])).get(channel.id, channel)
    if channel.is_read_only(me):
        return failed("channel", f"{name}: the agent is a guest there, and guests cannot post.", fix)
    return ok("channel", f"{name}, as a {channel.roles.get(me, 'member')}")


async def _open_dm(relay: Relay, owner: Pubkey, joined: Collection[Channel]) -> Finding:
    """Buzz 1.0 lets nobody start a DM with an agent that the app does not run, but replying in one works."""
    me, text = relay.identity, "with you"
    if any(channel.is_dm and channel.roles.keys() == {owner, me.pubkey} for channel in joined):
        return await publish(relay, None, "dm", text)
    try:
        dm = await relay.open_dm(owner)
    except Refused as error:
        return warning("dm", f"The relay refused to open a DM with you ({error}).")
    greeting = me.sign(kinds.MESSAGE, _GREETING, [["h", dm], ["p", owner], NOTICE_TAG, *me.attestation])
    return await publish(relay, greeting, "dm", text)


async def publish(relay: Relay, event: Event | None, topic: str, text: str, fix: str = "") -> Finding:
    if event is None:
        return ok(topic, f"{text} (unchanged)")
    try:
        await relay.publish(event, Lane.REPLY)
    except Refused as error:
        return failed(topic, f"{text}: the relay refused this ({error}).", fix)
    return ok(topic, text)
