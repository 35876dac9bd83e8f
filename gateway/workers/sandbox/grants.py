"""From an agent's settings to what its sandboxed workers are given: paths, logins and settings files."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gateway.acp.agents import profile_started_by
from gateway.config.settings import AgentSettings
from gateway.model.program import Program
from gateway.store.engine import SQLITE_FILE
from gateway.workers.homes import Home, usual_home
from gateway.workers.sandbox.installation import Installations, gateway_python
from gateway.workers.sandbox.policy import Policy, make_policy, system_paths
from gateway.workers.sandbox.providers import (
    CERTIFICATE_FILES,
    CodexProvider,
    Route,
    routes_for,
    without_keys,
)
from gateway.workers.sandbox.tiers import Bubblewrap, Tier, find_tier

PRIVATE_DATA = (*(SQLITE_FILE + end for end in ("", "-wal", "-shm")), "locks", "keys")
_GIT_CREDENTIALS = (".git-credentials", ".config/git/credentials", ".config/gh", ".netrc", ".ssh")
_MAX_SETTINGS_BYTES = 1 << 20


def tier_for(settings: AgentSettings) -> Tier:
    """Blocks. Raises SandboxError."""
    return find_tier(settings.worker_env.get("PATH", os.defpath), settings.worker_user)


def secrets_of(settings: AgentSettings) -> list[Path]:
    """What no sandboxed worker of this agent may read, whether it exists yet or not."""
    layout, home = settings.layout, Path(settings.worker_env.get("HOME") or os.path.expanduser("~"))  # noqa: PTH111
    return [
        *(*settings.secret_files, *layout.secrets, layout.data_dir),
        *(layout.data_dir / name for name in PRIVATE_DATA),
        *(home / name for name in _GIT_CREDENTIALS),
    ]


def codex_provider(program: Program, home: Home) -> CodexProvider | None:
    settings_file = home.settings.get(".codex/config.toml")
    return CodexProvider.read(program.env, settings_file) if settings_file else None


def routes_of(program: Program, home: Home) -> list[Route]:
    return routes_for(program.env, codex_provider(program, home))


def without_spare_files(home: Home, program: Program) -> Home:
    """Leaves out a login that a proxied key makes needless, and any file that holds such a key. Blocks."""
    routes, files = routes_of(program, home), profile_started_by(program.command, program.args).home
    keys = {key: "" for route in routes for key in route.keys.values()}
    has_key = files and any(
        route.keys and route.provider.name in (files.provider, "codex") for route in routes
    )

    def is_safe(path: Path) -> bool:
        with suppress(OSError):
            if path.is_file():
                with path.open(errors="replace") as file:
                    text = file.read(_MAX_SETTINGS_BYTES)
                return bool(without_keys(text, keys) == text)
        return True

    return replace(
        home,
        logins={} if has_key else {name: path for name, path in home.logins.items() if is_safe(path)},
        settings={name: path for name, path in home.settings.items() if is_safe(path)},
    )


def installed_paths(
    settings: AgentSettings, programs: Iterable[Program], writable: Sequence[Path]
) -> set[Path]:
    """What a worker may read with no setting. Blocks."""
    paths = {*system_paths(), *gateway_python()}
    private = [*secrets_of(settings), settings.workspace, *settings.layout.workspaces]
    for program in programs:
        env, homes = program.env, [usual_home(settings, program), Path(os.path.expanduser("~"))]  # noqa: PTH111
        found = Installations(env.get("PATH", os.defpath), homes=homes, private=private, writable=writable)
        found.add_command(program.command, program.args)
        found.add_command("git")
        for command in (settings.launch_prefix, [settings.mcp_command] if settings.mcp_command else []):
            if command:
                found.add_command(command[0], command[1:])
        for server in settings.mcp_servers:
            if "command" in server:
                found.add_command(server["command"], server["args"])
        named = [env.get(name, "") for name in (*CERTIFICATE_FILES, "GIT_SSL_CAINFO", "TZDIR")]
        named += [
            part for name in ("LD_LIBRARY_PATH", "SSL_CERT_DIR") for part in env.get(name, "").split(":")
        ]
        named += profile_started_by(program.command, program.args).system_settings
        paths |= found.paths | {Path(each) for each in named if each.startswith("/")}
    return paths


def policy_for(
    settings: AgentSettings,
    tier: Tier,
    *,
    read: Iterable[Path],
    write: Iterable[Path],
    sockets: Iterable[Path] = (),
) -> Policy:
    """Adds the operator's paths, and keeps the gateway's out. Blocks. Raises SandboxError."""
    programs = [*gateway_python(), *([tier.program] if isinstance(tier, Bubblewrap) else [])]
    return make_policy(
        read=[*read, *settings.sandbox_read],
        write=[*write, *settings.sandbox_write],
        sockets=sockets,
        secrets=secrets_of(settings),
        trusted=[*programs, *settings.layout.sources],
        workspaces=[settings.workspace, *settings.layout.workspaces],
    )
