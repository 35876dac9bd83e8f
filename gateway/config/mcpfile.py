"""The `mcpServers` JSON file that many MCP clients share, turned into ACP's shapes."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from gateway.config.report import ConfigError, Report, quoted
from gateway.config.textfile import read_text

# The chat tools are given to each session under this name.
OWN_SERVER = "buzz"

# The same pattern as Claude Code's for its .mcp.json.
_REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_TRANSPORTS = {"http": "http", "streamable-http": "http", "streamablehttp": "http", "sse": "sse"}


def read_mcp_servers(path: Path) -> tuple[dict[str, Any], ...]:
    """The enabled servers as written, in order of name. Raises ConfigError with every server's problem."""
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(
            [f"{path}, line {error.lineno}: {error.msg}. It must be JSON, with no comment or trailing comma."]
        ) from None
    except RecursionError:
        raise ConfigError([f"{path} is nested too deeply."]) from None
    except ValueError as error:
        raise ConfigError([str(error)]) from None
    table = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not isinstance(table, dict):
        raise ConfigError([f'{path} must look like {{"mcpServers": {{"NAME": {{"command": "…"}}}}}}.'])
    servers, problems = [], []
    for name, entry in sorted(table.items()):
        try:
            if server := _server(name, entry):
                servers.append(server)
        except ValueError as error:
            problems.append(f"{path}, server {quoted(name)}: {error}")
    if problems:
        raise ConfigError(problems)
    return tuple(servers)


def with_free_names(
    servers: Sequence[dict[str, Any]], reserved: Collection[str], report: Report
) -> tuple[dict[str, Any], ...]:
    """Renames each server whose name is reserved. An agent would drop one of the two, or refuse both."""
    reserved = {name.lower() for name in reserved}
    taken = {*reserved, *(server["name"].lower() for server in servers)}
    renamed = []
    for server in servers:
        name = written = server["name"]
        if written.lower() in reserved:
            name = next(free for number in count(2) if (free := f"{written}-{number}").lower() not in taken)
            taken.add(name.lower())
            report.warn(
                f"The MCP server {quoted(written)} is renamed to {quoted(name)}, because the gateway gives "
                "agents another of that name. Rename it in the MCP file."
            )
        renamed.append(server | {"name": name})
    return tuple(renamed)


def expanded(server: dict[str, Any], value_of: Callable[[str, str | None], str | None]) -> dict[str, Any]:
    """Replaces `${NAME}` and `${NAME:-default}` by `value_of(name, default)`, unless that is None."""

    def replacement(reference: re.Match[str]) -> str:
        value = value_of(reference[1], reference[2])
        return reference[0] if value is None else value

    expand = partial(_REFERENCE.sub, replacement)
    pairs = "headers" if "url" in server else "env"
    server = server | {pairs: [pair | {"value": expand(pair["value"])} for pair in server[pairs]]}
    if "url" in server:
        return server | {"url": expand(server["url"])}
    return server | {"command": expand(server["command"]), "args": list(map(expand, server["args"]))}


def is_http_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def _server(name: str, entry: object) -> dict[str, Any] | None:
    if not isinstance(entry, dict):
        raise ValueError('it must be an object with a "command" or a "url".')
    entry = {key: value for key, value in entry.items() if value is not None}
    if not isinstance(entry.get("disabled", False), bool):
        raise ValueError('"disabled" must be true or false, without quotes.')
    if entry.get("disabled"):
        return None
    url = entry.get("url") or entry.get("httpUrl") or entry.get("serverUrl")
    transport = str(entry.get("type") or ("http" if url else "stdio")).lower()
    if transport == "stdio":
        return _local_server(name, entry)
    if transport not in _TRANSPORTS:
        raise ValueError('"type" must be stdio, http or sse.')
    if not isinstance(url, str) or not (is_http_url(url) or _REFERENCE.search(url)):
        raise ValueError('"url" must start with http:// or https://.')
    return {"type": _TRANSPORTS[transport], "name": name, "url": url, "headers": _pairs(entry, "headers")}


def _local_server(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    command, args = entry.get("command"), entry.get("args", [])
    if not isinstance(command, str) or not command.strip():
        raise ValueError('it needs a "command" or a "url".')
    if not isinstance(args, list):
        raise ValueError('"args" must be an array.')
    arguments = [_scalar(argument, "args") for argument in args]
    return {"name": name, "command": command.strip(), "args": arguments, "env": _pairs(entry, "env")}


def _pairs(entry: dict[str, Any], key: str) -> list[dict[str, str]]:
    table = entry.get(key, {})
    if not isinstance(table, dict):
        raise ValueError(f'"{key}" must be an object of names and values.')
    return [{"name": name, "value": _scalar(value, key)} for name, value in sorted(table.items())]


def _scalar(value: object, key: str) -> str:
    if isinstance(value, str):
        return value.replace("\0", "")
    if isinstance(value, int | float):
        return json.dumps(value)
    raise ValueError(f'each value in "{key}" must be a string.')
