"""The sandbox's settings, and where the files lie that it must keep from workers."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from gateway.config import parsers
from gateway.config.catalogue import SETTINGS
from gateway.config.settings import Layout, ServiceSettings
from gateway.config.sources import Values


def resolve_sandbox(values: Values, service: ServiceSettings) -> dict[str, Any]:
    if values["sandbox"] and values["share_key"]:
        values.problem(
            "sandbox",
            f"the sandbox keeps the key from workers, and {values.origin('share_key')} hands it to them. "
            "Turn one of them off.",
        )
    for key in ("sandbox_read", "sandbox_write", "egress"):
        if values.is_set(key) and not values["sandbox"] and values.are_valid("sandbox"):
            values.warn(key, "it has no effect unless BUZZ_GATEWAY_SANDBOX is on.")
    paths = {key: values[key] or () for key in ("sandbox_read", "sandbox_write")}
    for key, listed in paths.items():
        for path in listed if values["sandbox"] else ():
            if not os.path.exists(path):  # noqa: PTH110 (it never raises)
                values.warn(
                    key, f"{path} does not exist, so workers do not get it. Put commas between paths."
                )
    keys = values["private_key"]
    layout = Layout(
        data_dir=service.data_dir,
        # By key, since two gateways with one data folder may both call their agent `default`.
        launches=service.data_dir / "workers" / (keys.pubkey[:16] if keys else ""),
        repositories=service.data_dir / "repositories" / (keys.pubkey[:16] if keys else ""),
        secrets=tuple(filter(None, (service.agents_dir, values["channels_dir"], values["mcp_config"]))),
        sources=_sources(values) if values["sandbox"] else (),
    )
    return paths | {"layout": layout}


def _sources(values: Values) -> tuple[Path, ...]:
    """A worker that put a link in the place of a prompt's file would have the gateway read a secret to it."""
    variables = values.variables()
    names = [
        setting.file_form.variable for setting in SETTINGS.values() if setting.has_file and not setting.secret
    ]
    files = [values["ca_file"], values["config"] if values["subscribe"] == "config" else None]
    for name in (*names, SETTINGS["base_prompt_file"].variable):
        with suppress(ValueError):
            files.append(parsers.path(text) if (text := variables.get(name, "").strip()) else None)
    return tuple(filter(None, files))
