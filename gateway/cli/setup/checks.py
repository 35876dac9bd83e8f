"""The store, workspace and relay checks of `doctor`. They write nothing, so the service may be running."""

import os
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import aiohttp

from gateway.cli.setup import records
from gateway.cli.setup.findings import CheckFailed, Finding, failed, ok, warning
from gateway.cli.setup.login import SYNCHRONISE, ignored_attestation, logged_in
from gateway.config.settings import AgentSettings, ServiceSettings
from gateway.gate.team import is_person_in, unfit_because
from gateway.model.channel import Channel
from gateway.model.repository import Remote
from gateway.model.text import one_line
from gateway.nostr.attestation import attested_owner
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId
from gateway.nostr.keys import npub
from gateway.relay.client import Relay
from gateway.relay.directory import discover
from gateway.relay.profiles import profile_fields
from gateway.store.errors import StoreError
from gateway.store.probe import examine
from gateway.workspaces.git import GitError, access_to, git

_ENROLL = "As its owner, run `buzz-gateway enroll`"
_TOLERATED_SKEW_SECONDS = 5


def check_store(service: ServiceSettings) -> Finding:
    """A SQLite store is not made here: it would belong to whoever ran the check."""
    if not service.database_url and (problem := _unwritable(service.data_dir)):
        return failed("store", problem, "Set BUZZ_GATEWAY_DATA_DIR to a folder that this user can write.")
    try:
        return ok("store", examine(service.data_dir, service.database_url))
    except StoreError as error:
        return failed("store", str(error))


def check_workspace(settings: AgentSettings, report: Callable[[Finding], None]) -> None:
    for folder in dict.fromkeys(each.workspace for each in (settings, *settings.of_channel_files)):
        if not os.path.lexists(folder) and (problem := _unwritable(folder)):
            fix = "Create it, or set BUZZ_GATEWAY_WORKSPACE to another folder."
            report(failed("workspace", problem, fix))


async def check_relay(
    http: aiohttp.ClientSession, settings: AgentSettings, report: Callable[[Finding], None]
) -> None:
    try:
        async with logged_in(http, settings, Identity(settings.keys, settings.auth_tag)) as relay:
            channels = await discover(relay, {}, settings.channels or ())
            report(ok("relay", f"Logged in to {settings.relay_url}{relay.address.route}."))
            if (skew := round(abs(relay.now() - time.time()))) > _TOLERATED_SKEW_SECONDS:
                text = f"This machine's clock and the relay's are {skew} s apart. At 60 s the login fails."
                report(warning("clock", text, SYNCHRONISE))
            if ignored := await ignored_attestation(http, relay):
                report(ignored)
            report(_channels(channels.values(), settings))
            _list_channels(channels, settings, report)
            for team in sorted(settings.team_channels):
                if unfit := unfit_because(channels.get(team)):
                    report(failed("team", f"The team channel {team} admits nobody: {unfit}"))
                else:
                    report(team_finding(channels[team]))
            in_force = (settings, *settings.of_channel_files)
            for remote in dict.fromkeys(each.repository.remote for each in in_force if each.repository):
                report(await _repository(remote, relay, settings))
            # Only Buzz's apps read the profile's attestation and the owner's listing.
            if relay.is_buzz:
                await _check_records(relay, settings, channels.values(), report)
    except CheckFailed as error:
        report(error.finding)


def team_finding(team: Channel) -> Finding:
    people = sum(bool(is_person_in(team, key)) for key in team.roles)
    return ok(
        "team",
        f"{_names([team])} admits its {'one person' if people == 1 else f'{people:,} people'}. "
        "Any member of it can add a person, who can then use the agent.",
    )


async def _repository(remote: Remote, relay: Relay, settings: AgentSettings) -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        (authorities := Path(folder, "authorities.pem")).write_text(settings.relay_authorities)
        trusted = authorities if settings.relay_authorities else None
        url, config = access_to(remote, relay.address, relay.identity, trusted)
        try:
            (await git(Path(folder), "ls-remote", "--", url, "HEAD", config=config)).checked()
        except GitError as error:
            fix = "give this user git credentials for it"
            if remote.address_on(relay.address.public_http):
                fix = "add the agent to the repository's channel"
            text = f"{remote.url} cannot be read: {error}"
            return failed("repository", text, f"Correct BUZZ_GATEWAY_REPOSITORY, or {fix}.")
    return ok("repository", f"{remote.url} can be read.")


async def _check_records(
    relay: Relay, settings: AgentSettings, channels: Collection[Channel], report: Callable[[Finding], None]
) -> None:
    me = settings.keys.pubkey
    groups = [channel for channel in channels if not channel.is_dm]
    if read_only := [channel for channel in groups if channel.is_read_only(me)]:
        text = f"The agent is a guest in {_names(read_only)}, and guests cannot post."
        level = failed if len(read_only) == len(channels) else warning
        report(level("guest role", text, "Ask an admin of each channel to make it a bot or a member."))
    if others := [each for each in groups if not (each.is_bot(me) or each.is_read_only(me))]:
        text = f"The agent is not a bot in {_names(others)}, so the 0.5 desktop app's mention picker hides it there."
        report(warning("bot role", text, f"{_ENROLL} with your secret key, and --channel for each."))
    if settings.auth_tag is None:
        report(failed("attestation", "No valid BUZZ_AUTH_TAG proves whose agent this is.", f"{_ENROLL}."))
    report(_profile(await records.fetch_profile(relay, me), settings))
    if settings.owner:
        report(_listing(await records.fetch_listing(relay, settings.owner, me), settings))


def _channels(channels: Collection[Channel], settings: AgentSettings) -> Finding:
    if not channels:
        return failed("channels", "The agent is in no channel.", f"{_ENROLL} with --channel.")
    followed = [
        channel for channel in channels if settings.channels is None or channel.id in settings.channels
    ]
    if not followed:
        text = f"BUZZ_ACP_CHANNELS names none of the agent's channels: {_names(channels)}."
        return failed("channels", text, "Unset it, or give it their ids.")
    return ok("channels", _names(followed))


def _list_channels(
    channels: Mapping[ChannelId, Channel], settings: AgentSettings, report: Callable[[Finding], None]
) -> None:
    """With their UUIDs, by which settings name them."""
    for channel in sorted(channels.values(), key=lambda each: (each.is_dm, each.name, each.id)):
        text = f"{channel.id}  " + ("a DM" if channel.is_dm else f"#{one_line(channel.name, 64)}")
        if settings.rules.interest(channel.id) is None:
            text += ", not heard"
        elif file := settings.for_channel(channel.id).channel_file:
            text += f", with the settings of {file.name}.env"
        report(ok("channel", text))
    for id, own in settings.by_channel.items():
        if id not in channels and own.channel_file:
            text = f"{own.channel_file.name}.env names {id}, and the agent is in no such channel."
            report(warning("channel", text, "Correct the UUID, or add the agent to that channel."))


def _profile(profile: Event | None, settings: AgentSettings) -> Finding:
    if profile is None:
        return failed(
            "profile", "The agent has no profile, so it has no name to be mentioned by.", f"{_ENROLL}."
        )
    owner = attested_owner(profile)
    if owner is None or settings.owner not in (None, owner):
        text = "Its profile lacks its owner's attestation, so apps and sibling agents do not know it."
        return failed("attestation", text, f"{_ENROLL}.")
    return ok("profile", f"Attested by {npub(owner)}.")


def _listing(listing: Event | None, settings: AgentSettings) -> Finding:
    fields = profile_fields(listing) if listing else {}
    if listing is None or not fields.keys() >= {"name", "parallelism", "respond_to"}:
        text = (
            "Its owner has published no complete listing (kind 30177). Buzz 1.0 needs none, but the 0.5 "
            "desktop app's mention picker may hide it."
        )
        return warning("listing", text, f"{_ENROLL} with your secret key.")
    if not records.matches_settings(listing, settings):
        text = f"The mention picker offers it to other people than those it answers ({settings.respond_to})."
        return warning("listing", text, f"{_ENROLL} again.")
    return ok("listing", f"Can be mentioned as @{one_line(str(fields['name']), 64)}.")


def _names(channels: Collection[Channel]) -> str:
    names = sorted(f"#{channel.name or channel.id}" for channel in channels)
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _unwritable(folder: Path) -> str | None:
    try:
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return f"{folder} cannot be written: {error.strerror}."
    return None
