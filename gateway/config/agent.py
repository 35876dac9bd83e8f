"""One agent's settings: the decisions that involve more than one value."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import tzlocal

from gateway.config import mcpfile, parsers
from gateway.config.catalogue import SETTINGS
from gateway.config.channelfile import with_channel_files
from gateway.config.environment import holds_secret, is_private
from gateway.config.fallbacks import read_fallback
from gateway.config.network import resolve_network
from gateway.config.report import ConfigError, quoted
from gateway.config.repository import resolve_repository
from gateway.config.rulefile import channel_ids, event_kinds, read_rules
from gateway.config.sandbox import resolve_sandbox
from gateway.config.settings import AgentSettings, Dedup, Handling, ServiceSettings
from gateway.config.sources import Values
from gateway.gate.modes import RespondTo
from gateway.gate.rules import EVERYTHING, MENTIONS, Rules
from gateway.nostr.attestation import tag_owner

DEFAULT_IDLE_TIMEOUT = 1500.0
FLEET_POOL_SLEEP = 300.0
MAX_REPLAY = 900
_BAD_TAG = (
    "BUZZ_AUTH_TAG is cut short or not signed for this key, so the agent cannot prove who owns it. "
    "Copy the tag again, or run `buzz-gateway enroll`."
)


def resolve_agent(
    values: Values,
    service: ServiceSettings,
    *,
    name: str,
    workspace: Path,
    env: Mapping[str, str],
    secrets: Collection[str],
    in_fleet: bool,
    started_at: float,
) -> AgentSettings:
    """Reports problems to `values.report`. If there are any, the result must not be used."""
    given = {"name": name, "workspace": workspace, "worker_env": env}
    resolve = partial(
        _resolve, service=service, given=given, secrets=secrets, in_fleet=in_fleet, started_at=started_at
    )
    return with_channel_files(resolve(values), values, resolve)


def _resolve(
    values: Values,
    *,
    service: ServiceSettings,
    given: Mapping[str, Any],
    secrets: Collection[str],
    in_fleet: bool,
    started_at: float,
) -> AgentSettings:
    if values["setup_payload"]:
        values.problem(
            "setup_payload", "setup mode is not offered. Finish the agent's setup, and unset this."
        )
    # A field with a setting's name takes that setting's value, unless it is worked out below.
    settings = {field.name: values[field.name] for field in fields(AgentSettings) if field.name in SETTINGS}
    settings |= _identity(values) | _audience(values) | _subscription(values) | _turns(values)
    settings["timezone"] = values["timezone"] or _system_zone(values)
    settings |= resolve_network(values) | resolve_sandbox(values, service)
    settings |= resolve_repository(values, settings["layout"])
    settings |= _prompts(values) | _pool(values, in_fleet=in_fleet) | _mcp_servers(values, secrets)
    settings.update(
        given,
        secret_files=values.secret_files(),
        launch_prefix=values["launch_prefix"] or (),
        fallbacks=(),
        denylist=frozenset(values["denylist"] or ()),
        approvers=frozenset(values["approvers"] or ()),
        permission_mode=re.sub(r"-(\w)", lambda match: match[1].upper(), values["permission_mode"]),
        event_buffer=max(1, values["event_buffer"]),
        replay_floor=_replay_floor(values, started_at),
        presence=not values["no_presence"],
        typing=not values["no_typing"],
        start_nonce=values["managed_agent_start_nonce"],
    )
    agent = AgentSettings(**settings)
    own, files = agent.programs[0], values["fallbacks"] or ()
    return replace(agent, fallbacks=tuple(read_fallback(file, own, secrets, values.report) for file in files))


def _identity(values: Values) -> dict[str, Any]:
    keys, tag, owner = values["private_key"], values["auth_tag"], values["agent_owner"]
    if not values.is_set("private_key"):
        values.problem(
            "private_key",
            "it is not set. Set it or BUZZ_PRIVATE_KEY_FILE; `buzz-gateway keygen` makes a key.",
        )
    attested = tag_owner(tag, keys.pubkey) if keys and tag is not None else None
    if keys and tag is not None and not attested:
        values.warn("auth_tag", "it does not verify for this key, and is ignored. Enroll the agent again.")
    warnings = (_BAD_TAG,) if values.is_set("auth_tag") and not attested else ()
    if attested and owner and attested != owner:
        values.warn("agent_owner", "BUZZ_AUTH_TAG names another owner, and outranks it.")
    owner = attested or owner
    if keys and not owner and values.are_valid("agent_owner"):
        if values["respond_to"] is RespondTo.OWNER_ONLY:
            values.warn("agent_owner", "there is no owner, so nobody is answered. Set it or BUZZ_AUTH_TAG.")
        if values["relay_observer"]:
            values.warn("relay_observer", "it needs an owner, and stays off.")
    return {
        "keys": keys,
        "owner": owner,
        "auth_tag": tag if attested else None,
        "warnings": warnings,
        "relay_observer": values["relay_observer"] and owner is not None,
    }


def _audience(values: Values) -> dict[str, Any]:
    mode, allowed = values["respond_to"], values["allowed_respond_to"]
    listed, pubkeys = values["respond_to_allowlist"], set()
    if allowed and mode not in allowed and values.are_valid("respond_to"):
        values.problem(
            "respond_to",
            f"{mode} is not allowed by {values.origin('allowed_respond_to')}: {', '.join(allowed)}.",
        )
    if mode is RespondTo.ALLOWLIST:
        if not (listed or values.is_set("team_channel")):
            values.problem(
                "respond_to",
                "allowlist mode needs public keys in BUZZ_ACP_RESPOND_TO_ALLOWLIST, or BUZZ_GATEWAY_TEAM_CHANNEL.",
            )
        for number, text in enumerate(listed or (), start=1):
            try:
                pubkeys.add(parsers.public_key(text))
            except ValueError as error:
                values.problem("respond_to_allowlist", f"item {number}: {error}")
    else:
        for key in filter(values.__getitem__, ("respond_to_allowlist", "team_channel")):
            values.warn(key, "it is ignored unless BUZZ_ACP_RESPOND_TO is allowlist.")
    return {
        "respond_to_allowlist": frozenset(pubkeys),
        "admins": frozenset(values["admins"] or ()) - frozenset(values["denylist"] or ()),
        "team_channel": values["team_channel"] if mode is RespondTo.ALLOWLIST else None,
    }


def _subscription(values: Values) -> dict[str, Any]:
    plain, from_file = values["relay_kind"] == "plain", values["subscribe"] == "config"
    channels = None
    # A plain relay has no memberships to discover, so it needs the list in every mode.
    if values["channels"] and (plain or not from_file):
        channels = channel_ids(values["channels"], values.report, where="BUZZ_ACP_CHANNELS", any_name=plain)
    if not from_file:
        if values.is_set("config"):
            values.warn("config", "it is ignored unless BUZZ_ACP_SUBSCRIBE is config.")
        rule = MENTIONS if values["subscribe"] == "mentions" else EVERYTHING
        rule = replace(
            rule,
            channels=channels,
            kinds=event_kinds(values["kinds"] or (), values.report, where="BUZZ_ACP_KINDS") or rule.kinds,
            require_mention=rule.require_mention and not values["no_mention_filter"],
        )
        return {"rules": Rules((rule,)), "channels": channels}

    for key in ("kinds", "no_mention_filter", *(() if plain else ("channels",))):
        if values[key]:
            values.warn(key, "it is ignored in config mode, where the rule file decides.")
    try:
        rules = read_rules(values["config"], values.report, any_channel_name=plain)
    except ValueError as error:
        values.problem("config", str(error))
        rules = Rules(())
    return {"rules": rules, "channels": channels}


def _turns(values: Values) -> dict[str, Any]:
    if values["turn_timeout"] is not None:
        values.warn("turn_timeout", "this is the old name of BUZZ_ACP_IDLE_TIMEOUT. Rename it.")
    idle_key = min("idle_timeout", "turn_timeout", key=values.rank)
    idle, cap = values[idle_key], values["max_turn_duration"]
    if idle is None:
        idle = DEFAULT_IDLE_TIMEOUT if cap > DEFAULT_IDLE_TIMEOUT else cap * 0.9
    elif idle >= cap and values.are_valid("max_turn_duration"):
        values.problem(
            idle_key,
            f"{idle:g} s is not below the {cap:g} s of {values.origin('max_turn_duration')}, "
            "so a silent agent would never be noticed early. Lower the one or raise the other.",
        )

    handling = values["multiple_event_handling"]
    if values["dedup"] is Dedup.DROP and handling is not Handling.QUEUE:
        if values.rank("multiple_event_handling") > values.rank("dedup"):
            handling = Handling.QUEUE
        elif values.are_valid("multiple_event_handling"):
            values.problem(
                "dedup",
                f"drop discards the messages that {values.origin('multiple_event_handling')} "
                f"needs for {handling}. Set one of them to queue.",
            )
    return {"idle_timeout": idle, "multiple_event_handling": handling}


def _system_zone(values: Values) -> ZoneInfo:
    try:
        return ZoneInfo(tzlocal.get_localzone_name() or "UTC")
    except (ZoneInfoNotFoundError, ValueError):
        values.warn(
            "timezone", "the system's zone cannot be read, so UTC is used. Set this to a zone's name."
        )
        return ZoneInfo("UTC")


def _prompts(values: Values) -> dict[str, Any]:
    omitted, base = values["no_base_prompt"], values["base_prompt_file"]
    if omitted and base is not None:
        if values.rank("no_base_prompt") == values.rank("base_prompt_file"):
            values.problem(
                "no_base_prompt", f"{values.origin('base_prompt_file')} is set too. Keep one of them."
            )
        omitted = values.rank("no_base_prompt") < values.rank("base_prompt_file")
    is_memory_off = values["no_memory"] and values.rank("no_memory") <= values.rank("memory")
    return {
        "no_base_prompt": omitted or base == "",
        "base_prompt": None if omitted else base or None,
        "system_prompt": values["system_prompt"] or None,
        "heartbeat_prompt": values["heartbeat_prompt"] or None,
        "memory": values["memory"] and not is_memory_off,
    }


def _pool(values: Values, *, in_fleet: bool) -> dict[str, Any]:
    lazy, sleep = in_fleet or values["lazy_pool"], values["idle_pool_sleep"]
    if sleep is None:
        sleep = FLEET_POOL_SLEEP if in_fleet else 0.0
    if sleep and not lazy:
        values.warn("idle_pool_sleep", "it has no effect without BUZZ_ACP_LAZY_POOL.")
    if lazy and 0 < sleep <= values["heartbeat_interval"]:
        values.warn(
            "heartbeat_interval",
            f"idle workers sleep after {sleep:g} s, and a heartbeat wakes none, so an idle agent skips every one. "
            "Ask the agent in chat for a schedule, which does wake it, or set BUZZ_ACP_IDLE_POOL_SLEEP=0.",
        )
    sessions = values["max_sessions"]
    if not values.is_set("max_sessions"):
        sessions = max(sessions, values["agents"] or 1)
    return {"lazy_pool": lazy, "idle_pool_sleep": sleep, "max_sessions": sessions}


def _mcp_servers(values: Values, secrets: Collection[str]) -> dict[str, Any]:
    try:
        written = mcpfile.read_mcp_servers(values["mcp_config"]) if values["mcp_config"] else ()
    except ConfigError as error:
        for problem in error.problems:
            values.problem("mcp_config", problem)
        written = ()
    reserved = [mcpfile.OWN_SERVER, *([Path(values["mcp_command"]).stem] if values["mcp_command"] else [])]
    written = mcpfile.with_free_names(written, reserved, values.report)
    variables, used = values.variables(), {}

    def value_of(name: str, default: str | None) -> str | None:
        if is_private(name, variables.get(name, ""), secrets):
            values.warn(
                "mcp_config", f"{name} is a secret that workers are never given, so it is not expanded."
            )
        elif name in variables:
            used[name] = variables[name]
            return used[name]
        elif default is None:
            values.warn("mcp_config", f"{name} is not set, so ${{{name}}} stays as written. Set it.")
        return default

    servers = tuple(mcpfile.expanded(server, value_of) for server in written)
    for server in servers:
        if "url" in server and not mcpfile.is_http_url(server["url"]):
            fault = 'with its variables expanded, "url" must start with http:// or https://.'
            values.problem("mcp_config", f"{values['mcp_config']}, server {quoted(server['name'])}: {fault}")
    keys = values["private_key"]
    # The worker starts these servers, so it sees all that they are given.
    if not values["share_key"] and holds_secret(repr(servers), [keys.secret.hex()] if keys else []):
        values.problem("mcp_config", "it holds a signing key. Remove that, or set BUZZ_GATEWAY_SHARE_KEY.")
    return {"mcp_servers": servers, "mcp_servers_as_written": written, "mcp_variables": used}


def _replay_floor(values: Values, started_at: float) -> int | None:
    floor: int | None = values["replay_floor"]
    if floor is None:
        return None
    if floor > started_at:
        values.warn("replay_floor", "it is in the future, and is ignored.")
        return None
    if floor < (earliest := int(started_at) - MAX_REPLAY):
        values.warn("replay_floor", f"it is more than {MAX_REPLAY} s before the start, so only those count.")
        return earliest
    return floor
