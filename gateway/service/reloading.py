"""Reading the settings again, when asked or when the agents folder changes."""

import asyncio
import contextlib
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import structlog

from gateway.config.load import Configuration, load
from gateway.config.narrowing import narrowed
from gateway.config.report import ConfigError
from gateway.config.settings import AgentSettings, ServiceSettings
from gateway.config.sources import Sources
from gateway.workers.isolation import vetted

log = structlog.get_logger()

Stamps = dict[str, tuple[int, int, int]]

# An agent takes these up only as it starts. No new turn should run on the former relay, or for the former owner.
OF_THE_CONNECTION = frozenset(
    ["owner", "relay_url", "relay_dial", "relay_proxy", "relay_authorities", "relay_kind"]
)
_READ_AT_THE_START = OF_THE_CONNECTION | {
    *("auth_tag", "event_buffer", "replay_floor", "advertise", "exit_after_inactivity"),
    *("presence", "relay_observer", "turn_liveness_secs", "start_nonce"),
}
_FAILED = (
    "The last reload failed, so the earlier settings are in use, less any access that the edit took away. "
    "`buzz-gateway check` names the mistake."
)


class Reload(NamedTuple):
    configuration: Configuration | None
    """None if it could not be loaded at all."""
    kept: Sequence[AgentSettings]
    """The agents in use whose new settings are unusable. They lose only the access that those take away."""
    touched: Collection[str] = ()
    """The agents that count as reloaded, even if their settings are the same."""


class Reloader:
    def __init__(self, sources: Sources, service: ServiceSettings) -> None:
        self.is_asked = False
        self._sources = sources
        self._service = service
        self._loaded = folder_stamps(service.agents_dir)
        # The folder may have changed since the settings were first read, so the first look always reads it.
        self._tried: Stamps | None = None if service.agents_dir else {}

    async def look(self, in_use: Collection[AgentSettings]) -> Reload | None:
        stamps, was_asked = folder_stamps(self._service.agents_dir), self.is_asked
        if stamps == self._tried and not was_asked:
            return None
        self._tried, self.is_asked = stamps, False
        try:
            configuration = await asyncio.to_thread(lambda: vetted(load(self._sources)))
        except ConfigError as error:
            effect = "the settings in use are kept, but for access that is taken away"
            log.error("reload_failed", problems=list(error.problems), effect=effect)
            return Reload(None, await asyncio.to_thread(self._narrowed, in_use))
        if configuration.service != self._service:
            log.warning("restart_needed", reason="a setting of the whole process has changed")
        if configuration.service.agents_dir != self._service.agents_dir:
            return None
        names = {agent.name for agent in configuration.agents}
        touched = {name for name in names if was_asked or stamps.get(name) != self._loaded.get(name)}
        self._loaded = stamps
        broken = [agent for agent in in_use if agent.name in configuration.broken]
        return Reload(configuration, await asyncio.to_thread(self._narrowed, broken), touched)

    def _narrowed(self, agents: Collection[AgentSettings]) -> list[AgentSettings]:
        left = (narrowed(agent, self._sources, self._service.agents_dir) for agent in agents)
        return [
            replace(each, warnings=tuple(dict.fromkeys([*each.warnings, _FAILED]))) for each in left if each
        ]


def needing_restart(old: AgentSettings, new: AgentSettings) -> set[str]:
    """The changed settings that a running agent cannot take up."""
    return {name for name in _READ_AT_THE_START if getattr(old, name) != getattr(new, name)}


def folder_stamps(folder: Path | None) -> Stamps:
    """For each agent's file, something that changes with its text or mode. It follows links."""
    stamps = {}
    if folder is not None:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.endswith(".env"):
                    with contextlib.suppress(OSError):
                        about = entry.stat()
                        stamps[entry.name.removesuffix(".env")] = (
                            about.st_ino,
                            about.st_ctime_ns,
                            about.st_size,
                        )
    return stamps
