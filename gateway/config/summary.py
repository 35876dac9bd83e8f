"""The effective settings as JSON that is safe to show. It does not say where a value came from."""

import dataclasses
import os
import re
import shutil
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from gateway.acp.agents import profile_started_by
from gateway.config.catalogue import SETTINGS
from gateway.config.load import Configuration
from gateway.config.report import NSEC, without_passwords
from gateway.config.settings import AgentSettings
from gateway.gate.expression import Expression
from gateway.gate.modes import RespondTo
from gateway.gate.rules import Rules
from gateway.model.program import Program
from gateway.model.screen import MASK
from gateway.nostr.keys import npub

_uses_buzz_cli = re.compile(
    r"`buzz[` ]|\bbuzz[ -](?:CLI|cli)\b"
    r"|\bbuzz (?:messages|channels|reactions|dms|users|feed|canvas|workflows|mem|repos|upload)\b"
).search
_SECRET_WORD = r"[\w.-]*(?:key|token|secret|password|auth|credential)[\w.-]*"
_is_secret_flag = re.compile(rf"-{_SECRET_WORD}", re.IGNORECASE).fullmatch
_SECRET_ASSIGNMENT = re.compile(rf"^({_SECRET_WORD}\s*[=:]\s*).+", re.IGNORECASE | re.DOTALL)
_URL_QUERY = re.compile(r"(://[^?\s]*\?)\S+")


def summarise(configuration: Configuration) -> dict[str, Any]:
    service = _fields_of(configuration.service)
    if url := configuration.service.database_url:
        service["database_url"] = _masked_url(url) if url.startswith("postgresql://") else MASK
    service["console_token"] = service["console_token"] and MASK
    if listen := configuration.service.listen:
        host, port = listen
        service["listen"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    in_force = [each for agent in configuration.agents for each in (agent, *agent.of_channel_files)]
    summary = {
        "service": service,
        "agents": [_agent(agent, configuration.withheld[agent.name]) for agent in configuration.agents],
        "broken": list(configuration.broken),
        "warnings": [
            *configuration.warnings,
            *dict.fromkeys(filter(None, map(buzz_cli_warning, in_force))),
            *filter(None, map(_signing_warning, configuration.agents)),
            *filter(None, map(shared_home_warning, configuration.agents)),
        ],
    }
    # A key may have been pasted anywhere: into a prompt, or as the owner.
    keys = "|".join([NSEC.pattern, *(agent.keys.secret.hex() for agent in configuration.agents)])
    return {name: _as_json(part, re.compile(keys, re.IGNORECASE)) for name, part in summary.items()}


def buzz_cli_warning(agent: AgentSettings) -> str | None:
    """What will fail because workers are not handed the key."""
    if agent.share_key:
        return None
    prompts = {
        "the system prompt": agent.system_prompt,
        "the base prompt": agent.base_prompt,
        "the team instructions": agent.team_instructions,
        "the initial message": agent.initial_message,
        "the heartbeat prompt": agent.heartbeat_prompt,
    }
    users = [name for name, text in prompts.items() if text and _uses_buzz_cli(text)]
    commands = [agent.mcp_command or "", *(server.get("command", "") for server in agent.mcp_servers)]
    if any(Path(command).name == "buzz-dev-mcp" for command in commands):
        users.append("the MCP server buzz-dev-mcp")
    if not users:
        return None
    return (
        f"{agent.name}: the `buzz` CLI needs the key, which workers are not given, and is used by "
        f"{' and '.join(users)}. The gateway posts answers itself; for anything more, "
        "set BUZZ_GATEWAY_SHARE_KEY=true."
    )


def shared_home_warning(agent: AgentSettings) -> str | None:
    """Guests and workflows get a home of their own only if the agent's login and settings files are known."""
    unknown = [
        each.name for each in agent.programs if profile_started_by(each.command, each.args).home is None
    ]
    has_guests = any(each.respond_to is RespondTo.ANYONE for each in (agent, *agent.of_channel_files))
    if agent.sandbox or not (unknown and has_guests):
        return None
    return (
        f"{agent.name}: the gateway does not know where {' or '.join(unknown)} keeps its login, so guests and "
        "workflows share its home, and can read the conversations that it keeps there. "
        "Set BUZZ_GATEWAY_SANDBOX=on."
    )


def _signing_warning(agent: AgentSettings) -> str | None:
    # A launch prefix may take the worker where other programs are installed.
    if not agent.share_key or agent.git_identity != "agent" or agent.launch_prefix:
        return None
    if shutil.which("git-sign-nostr", path=agent.worker_env.get("PATH", os.defpath)):
        return None
    return (
        f"{agent.name}: workers sign their commits, but git-sign-nostr is not on PATH, so `git commit` will "
        "fail in their own shell. Install it, or set BUZZ_GIT_IDENTITY=user."
    )


def _agent(agent: AgentSettings, withheld: tuple[str, ...]) -> dict[str, Any]:
    shown = _settings(agent) | {"withheld_env": list(withheld)}
    return shown | {"channel_settings": [_channel_file(own) for own in agent.of_channel_files]}


def _channel_file(own: AgentSettings) -> dict[str, Any]:
    """Every per-channel setting as it is in force under one file, whether that sets it or not."""
    assert own.channel_file
    shown, file = _settings(own), own.channel_file
    keys = [key for key, setting in SETTINGS.items() if setting.per_channel]
    fields = ["mcp_servers" if key == "mcp_config" else key for key in keys]
    about = {"name": file.name, "channels": file.channels, "overrides": file.keys}
    return about | {name: shown[name] for name in fields}


def _settings(agent: AgentSettings) -> dict[str, Any]:
    public = {"name": agent.name, "pubkey": agent.keys.pubkey, "npub": npub(agent.keys.pubkey)}
    shown: dict[str, Any] = public | {"private_key": MASK} | _fields_of(agent)
    for name in ("keys", "secret_files", "worker_env", "mcp_servers_as_written", "mcp_variables"):
        del shown[name]
    del shown["by_channel"], shown["channel_file"], shown["layout"]
    return shown | {
        "auth_tag": agent.auth_tag and MASK,
        "egress": str(agent.egress),
        "repository": agent.repository and agent.repository.remote.url,
        "agent_args": _masked_arguments(agent.agent_args),
        "launch_prefix": _masked_arguments(agent.launch_prefix),
        "mcp_servers": [_masked_server(server) for server in agent.mcp_servers_as_written],
        "fallbacks": [_fallback(program, agent) for program in agent.fallbacks],
        "worker_env": sorted(agent.worker_env),
    }


def _fallback(program: Program, agent: AgentSettings) -> dict[str, Any]:
    return {
        "name": program.name,
        "agent_command": program.command,
        "agent_args": _masked_arguments(program.args),
        "model": program.model,
        "effort_level": program.effort,
        "own_env": [name for name, value in program.env.items() if value != agent.worker_env.get(name)],
        "withheld_env": sorted(agent.worker_env.keys() - program.env.keys()),
    }


def _masked_server(server: dict[str, Any]) -> dict[str, Any]:
    pairs = "headers" if "url" in server else "env"
    masked = server | {pairs: [pair | {"value": MASK} for pair in server[pairs]]}
    if "url" in server:
        return masked | {"url": _masked_url(server["url"])}
    return masked | {"args": _masked_arguments(tuple(server["args"]))}


def _masked_arguments(arguments: tuple[str, ...]) -> list[str]:
    return [
        MASK if _is_secret_flag(before) else _SECRET_ASSIGNMENT.sub(rf"\1{MASK}", _masked_url(argument))
        for before, argument in zip(("", *arguments), arguments, strict=False)
    ]


def _masked_url(text: str) -> str:
    return _URL_QUERY.sub(rf"\1{MASK}", without_passwords(text))


def _as_json(value: object, secrets: re.Pattern[str]) -> Any:
    match value:
        case str() | Path():
            return secrets.sub(MASK, str(value))
        case ZoneInfo():
            return value.key
        case Rules():
            return _as_json(value.rules, secrets)
        case Expression():
            return _as_json(value.source, secrets)
        case frozenset():
            return _as_json(sorted(value), secrets)
        case tuple() | list():
            return [_as_json(item, secrets) for item in value]
        case dict():
            return {name: _as_json(item, secrets) for name, item in value.items()}
        case _:
            return _as_json(_fields_of(value), secrets) if is_dataclass(value) else value


def _fields_of(value: Any) -> dict[str, Any]:
    """`vars` would also give cached properties, which hold secrets that nothing here masks."""
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
