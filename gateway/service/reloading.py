"""Reading the settings again, when asked or when the agents folder changes."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import structlog

from gateway.config.load import Configuration, load
from gateway.config.report import ConfigError
from gateway.config.settings import ServiceSettings
from gateway.config.sources import Sources
from gateway.workers.isolation import vetted

log = structlog.get_logger()

Stamps = dict[str, tuple[int, int, int]]


class Reload(NamedTuple):
    configuration: Configuration
    touched: set[str]
    """The agents that count as reloaded, even if their settings are the same."""


class Reloader:
    def __init__(self, sources: Sources, service: ServiceSettings) -> None:
        self.is_asked = False
        self._sources = sources
        self._service = service
        self._loaded = folder_stamps(service.agents_dir)
        # The folder may have changed since the settings were first read, so the first look always reads it.
        self._tried: Stamps | None = None if service.agents_dir else {}

    async def look(self) -> Reload | None:
        stamps, was_asked = folder_stamps(self._service.agents_dir), self.is_asked
        if stamps == self._tried and not was_asked:
            return None
        self._tried, self.is_asked = stamps, False
        try:
            configuration = await asyncio.to_thread(lambda: vetted(load(self._sources)))
        except ConfigError as error:
            log.error("reload_failed", problems=list(error.problems), effect="the settings in use are kept")
            return None
        if configuration.service != self._service:
            log.warning("restart_needed", reason="a setting of the whole process has changed")
        if configuration.service.agents_dir != self._service.agents_dir:
            return None
        names = {agent.name for agent in configuration.agents}
        touched = {name for name in names if was_asked or stamps.get(name) != self._loaded.get(name)}
        self._loaded = stamps
        return Reload(configuration, touched)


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
