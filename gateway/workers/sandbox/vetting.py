"""Before any worker starts: whether an agent's sandbox can keep its promise, and what is left outside that."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.acp.agents import profile_started_by
from gateway.config.environment import holds_secret
from gateway.config.settings import AgentSettings
from gateway.model.outcome import WorkerError
from gateway.model.program import Program
from gateway.workers.homes import Home, home_for
from gateway.workers.sandbox import grants
from gateway.workers.sandbox.policy import SandboxError, is_within, real
from gateway.workers.sandbox.providers import without_keys
from gateway.workers.sandbox.tiers import Landlock

_names_a_secret = re.compile(
    r"(^|[\W_])(\w*KEY|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)?|PWD|PAT|CREDENTIALS?|AUTH\w*|HEADERS|COOKIE|DSN|WEBHOOK)"
    r"([\W_]|$)|PASSWORD",
    re.IGNORECASE,
).search
# A password in a URL, or a long run of letters and digits that is not part of a path.
_looks_secret = re.compile(
    r"://[^/\s]*:[^/\s]*@|(?<![\w/.-])(?=[\w-]*\d)(?=[\w-]*[A-Za-z]\d)[\w-]{32,}"
).search


def vet(agent: AgentSettings, everyone: Sequence[AgentSettings]) -> AgentSettings:
    """The agent, knowing which of the others' paths lie among its own. Blocks. Raises SandboxError."""
    try:
        return _vet(agent, [each for other in everyone for each in (other, *other.of_channel_files)])
    except (OSError, WorkerError) as error:
        cause = error.failure.detail if isinstance(error, WorkerError) else error
        raise SandboxError(f"BUZZ_GATEWAY_SANDBOX: {cause}") from None


def _vet(agent: AgentSettings, everyone: Sequence[AgentSettings]) -> AgentSettings:
    tier = grants.tier_for(agent)
    if isinstance(tier, Landlock) and _has_secret_argument(agent):
        raise SandboxError(
            "Landlock cannot hide a secret on the gateway's command line. Put it in an env file."
        )
    in_force = (agent, *agent.of_channel_files)
    write = [each.workspace for each in in_force]
    read = {*agent.sandbox_read}
    for each in {(each.mcp_command, repr(each.mcp_servers)): each for each in in_force}.values():
        read |= grants.installed_paths(each, agent.programs, [*write, *agent.sandbox_write])
    granted = {real(path) for path in (*read, *write, *agent.sandbox_write)}
    above_granted = {parent for path in granted for parent in path.parents}

    def overlapping(paths: set[Path]) -> tuple[Path, ...]:
        """Only these are kept, so that a new agent elsewhere does not change this one's settings."""
        places = {path: (real(path), real(path.parent) / path.name) for path in sorted(paths)}
        return tuple(
            path
            for path, both in places.items()
            if any(is_within(p, granted) or p in above_granted for p in both)
        )

    files = {path for each in everyone if each.channel_file is None for path in each.secret_files}
    secrets = overlapping(files.union(*(each.layout.secrets for each in everyone)))
    sources = overlapping({path for each in everyone for path in each.layout.sources})
    workspaces = overlapping({each.workspace for each in everyone})

    def informed(each: AgentSettings) -> AgentSettings:
        own = each.layout
        layout = replace(
            own, secrets=(*own.secrets, *secrets), sources=(*own.sources, *sources), workspaces=workspaces
        )
        return replace(each, layout=layout)

    files_settings = {id(each): informed(each) for each in agent.of_channel_files}
    by_channel = {channel: files_settings[id(each)] for channel, each in agent.by_channel.items()}
    agent = replace(informed(agent), by_channel=by_channel)
    grants.policy_for(agent, tier, read=read, write=write)
    return agent


def _has_secret_argument(agent: AgentSettings) -> bool:
    line = " ".join(sys.orig_argv)
    return holds_secret(line, [agent.keys.secret.hex()]) or bool(re.search(r"://[^/\s]*:[^/\s]*@", line))


@dataclass(frozen=True)
class Description:
    """What `check` shows of an agent's sandbox. It names secrets, and holds none."""

    tier: str
    proxied_keys: list[str]
    secrets_given: list[str]
    not_enforced: list[str]
    warnings: list[str]


def describe(agent: AgentSettings) -> Description:
    """Of an agent that has passed `vet`. Blocks."""
    tier, in_force = grants.tier_for(agent), (agent, *agent.of_channel_files)
    proxied: list[str] = []
    given: list[str] = []
    warnings: list[str] = []
    for program in agent.programs:
        home = home_for(agent, program, is_guest=False)
        assert home is not None
        keys = {name: key for route in grants.routes_of(program, home) for name, key in route.keys.items()}
        kept = grants.without_spare_files(home, program)
        proxied += keys
        given += _secrets_in(program, keys, kept)
        for each in in_force:
            given += _secrets_of_servers(each, keys)
        warnings += [
            f"{path} holds a proxied key, so workers do not get that file. Take the key out of it."
            for name, path in home.settings.items()
            if name not in kept.settings
        ]
        profile = profile_started_by(program.command, program.args)
        is_restricted = any(each.permission_mode != "bypassPermissions" for each in in_force)
        if profile.unconfined_modes and is_restricted and isinstance(tier, Landlock):
            warnings.append(
                f"{program.name} cannot start its own sandbox under Landlock, so in any mode but "
                "bypass-permissions only the commands that somebody approves will run."
            )
    gaps = list(dict.fromkeys(gap for each in in_force for gap in tier.gaps(each.egress)))
    if isinstance(tier, Landlock):
        warnings.append(
            f"the sandbox uses Landlock, because {tier.why}. A worker can still {'; '.join(gaps)}."
        )
    return Description(
        tier.name, sorted(set(proxied)), list(dict.fromkeys(given)), gaps, list(dict.fromkeys(warnings))
    )


def _secrets_in(program: Program, keys: dict[str, str], home: Home) -> Iterator[str]:
    blanks = dict.fromkeys(keys.values(), "")
    for name, value in program.env.items():
        value = without_keys(value, blanks)
        is_replaced = name in keys or name.lower() in ("http_proxy", "https_proxy", "all_proxy")
        if (
            value
            and not is_replaced
            and (_names_a_secret(name) or _looks_secret(value) or _is_settings(value))
        ):
            yield name
    if any(_names_a_secret(each) or _looks_secret(each) for each in without_keys(program.args, blanks)):
        yield f"the arguments of {program.name}"
    yield from (f"the login {path}" for path in home.logins.values() if os.path.exists(path))  # noqa: PTH110
    system_files = map(Path, profile_started_by(program.command, program.args).system_settings)
    files = (*home.settings.values(), *system_files)
    yield from (f"any secret in {path}" for path in files if os.path.exists(path))  # noqa: PTH110


def _is_settings(value: str) -> bool:
    """Whether it is JSON, such as an agent's settings, with a secret among its fields."""
    return value.startswith("{") and bool(_names_a_secret(value))


def _secrets_of_servers(settings: AgentSettings, keys: dict[str, str]) -> Iterator[str]:
    for server in without_keys(settings.mcp_servers, dict.fromkeys(keys.values(), "")):
        where = f"of the MCP server {server['name']}"
        # Nothing says which of a server's variables are secret.
        yield from (
            f"{pair['name']} {where}" for pair in server.get("env", server.get("headers")) if pair["value"]
        )
        words = [server.get("url", ""), *server.get("args", ())]
        if any(_names_a_secret(word) or _looks_secret(word) for word in words) or "?" in words[0]:
            yield f"the {'URL' if words[0] else 'arguments'} {where}"
    yield from (
        name for name, value in settings.mcp_variables.items() if value and value not in keys.values()
    )
