"""The folders that keep one launch's workers from another's: a home, and in the sandbox a guests' workspace."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gateway.acp.agents import HomeFiles, profile_started_by
from gateway.acp.process import find_user
from gateway.config.settings import AgentSettings
from gateway.model.program import Program

_XDG_FOLDERS = {"XDG_CONFIG_HOME": ".config", "XDG_DATA_HOME": ".local/share"}


@dataclass(frozen=True)
class Home:
    """`logins` and `settings` give, for each link in it, the file that it leads to."""

    path: Path
    logins: Mapping[str, Path]
    settings: Mapping[str, Path]
    moving_variables: frozenset[str]

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Without the variables that would lead back to the usual home."""
        kept = {
            name for name in inherited if name not in self.moving_variables and not name.startswith("XDG_")
        }
        return {name: inherited[name] for name in kept} | {"HOME": str(self.path)}

    def orders(self) -> list[str]:
        """For the sandbox's `entry`."""
        links = {**self.logins, **self.settings}.items()
        return [
            "home",
            str(self.path),
            *(str(word) for name, to in links for word in ("link", self.path / name, to)),
        ]


def workspace_for(settings: AgentSettings, *, is_guest: bool) -> Path:
    """`settings` are those in force in the turn's channel. Workflows count as guests."""
    return _folder(settings, is_guest) / "workspace" if is_guest and settings.sandbox else settings.workspace


def workspaces_of(agent: AgentSettings) -> set[Path]:
    in_force = (agent, *agent.of_channel_files)
    return {workspace_for(each, is_guest=is_guest) for each in in_force for is_guest in (False, True)}


def home_for(settings: AgentSettings, program: Program, *, is_guest: bool) -> Home | None:
    """None if its workers keep the usual home."""
    files = profile_started_by(program.command, program.args).home
    if not (settings.sandbox or (is_guest and files)):
        return None
    files = files or HomeFiles()
    usual = usual_home(settings, program)
    # The keeper drops the XDG variables for a worker of another user.
    movers = {**files.moved_by, **({} if settings.worker_user else _XDG_FOLDERS)}
    moved = {
        Path(folder): Path(program.env[name]) for name, folder in movers.items() if program.env.get(name)
    }

    def origin(name: str) -> Path:
        folder = next((folder for folder in moved if Path(name).is_relative_to(folder)), None)
        return (moved[folder] / Path(name).relative_to(folder) if folder else usual / name).absolute()

    cloud = [name for variable, name in files.cloud_logins.items() if program.env.get(variable)]
    logins = {name: origin(name) for name in files.logins}
    # Two fallbacks may differ in nothing but the folder of their login.
    digest = hashlib.sha256(os.fsencode(repr(list(logins.values())))).hexdigest()[:6]
    return Home(
        _folder(settings, is_guest) / f"{program.name}-{digest}",
        logins,
        {name: origin(name) for name in (*files.settings, *cloud)},
        frozenset(files.moved_by),
    )


def usual_home(settings: AgentSettings, program: Program) -> Path:
    """Where the operator has logged the agent in. Raises WorkerError if the workers' user is unknown."""
    if settings.worker_user:
        account = find_user(settings.worker_user)[2]
        return Path(account.pw_dir) if account else settings.workspace
    return Path(program.env.get("HOME") or os.path.expanduser("~")).absolute()  # noqa: PTH111 (it never raises)


def _folder(settings: AgentSettings, is_guest: bool) -> Path:
    name = "guests" if is_guest else "team"
    file = settings.channel_file if settings.sandbox else None
    return settings.layout.launches / (f"{name}-{file.name}" if file else name)
