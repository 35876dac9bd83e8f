"""Finding the strings that the owner's live view must not show."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from gateway.acp.jsonrpc import Json, dig, objects
from gateway.config.settings import AgentSettings
from gateway.nostr.keys import Keys

CONNECTION_VARIABLE = "BUZZ_AGENT_CONNECTION"

_looks_secret = re.compile(
    r"key|token|secret|pass(w|phrase|$)|credential|auth(?!or_)|cookie|headers|connection|dsn|_pat$", re.I
).search
_IN_URL = re.compile(r"://[^:/\s]*:(\S+)@|://[^?\s]*\?(\S+)")
_AFTER_SCHEME = re.compile(r"\b(?:bearer|basic|token|nostr) +(\S+)", re.I)


def in_settings(settings: AgentSettings) -> Iterator[str]:
    yield from _spellings(settings.keys)
    if settings.auth_tag:
        # The rest of the tag is the owner's public key, which prompts show.
        yield settings.auth_tag[-1]
    for program in settings.programs:
        yield from _in_variables(program.env)
        yield from _in_arguments(program.args)
    for each in (settings, *settings.of_channel_files):
        yield from in_servers(each.mcp_servers)


def in_servers(servers: Iterable[Json]) -> Iterator[str]:
    """The secrets of MCP servers, as `session/new` describes them."""
    for server in servers:
        yield from _in_variables(_pairs(server.get("env")))
        for value in _pairs(server.get("headers")).values():
            yield from _with_parts(value)
        yield from _in_urls(str(server.get("url")))
        if isinstance(arguments := server.get("args"), list | tuple):
            yield from _in_arguments(map(str, arguments))


def _spellings(keys: Keys) -> Iterator[str]:
    for text in (keys.secret.hex(), keys.nsec.removeprefix("nsec1")):
        yield from (text, text.upper())
    for data in (keys.secret, keys.secret.hex().encode(), keys.nsec.encode()):
        # Inside a longer base64 text, the spelling depends on where in a group of three bytes it starts.
        for skipped in range(3):
            whole = data[skipped : skipped + (len(data) - skipped) // 3 * 3]
            yield from (base64.b64encode(whole).decode(), base64.urlsafe_b64encode(whole).decode())


def _in_variables(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        yield from _with_parts(value) if _looks_secret(name) else _in_urls(value)
        if name == CONNECTION_VARIABLE:
            with suppress(ValueError):
                yield from in_servers([{"headers": dig(json.loads(value), "headers")}])


def _in_arguments(arguments: Iterable[str]) -> Iterator[str]:
    flag = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        yield from _in_variables({name: value} if equals else {})
        yield from _in_variables({flag: argument})
        yield from _AFTER_SCHEME.findall(argument)
        flag = argument if argument.startswith("-") and not equals else ""


def _with_parts(value: str) -> Iterator[str]:
    yield from (value, json.dumps(value)[1:-1], *_AFTER_SCHEME.findall(value), *_in_urls(value))


def _in_urls(text: str) -> list[str]:
    return [password or query for password, query in _IN_URL.findall(text)]


def _pairs(listed: object) -> dict[str, str]:
    if isinstance(listed, dict):
        return {name: str(value) for name, value in listed.items()}
    return {str(pair.get("name")): str(pair.get("value")) for pair in objects(listed)}
