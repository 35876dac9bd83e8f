"""Finding the secrets in the settings, for the screen.

What is found here is masked in answers too, so a value that is plainly no secret must be left out.
"""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from gateway.model.screen import CONNECTION_VARIABLE

if TYPE_CHECKING:
    from gateway.config.settings import AgentSettings, ServiceSettings
    from gateway.nostr.keys import Keys

_names_a_secret = re.compile(
    r"(key|token|secret|passw(or)?d|passphrase|(?<![a-z])(pass|pat|sig))$", re.I
).search
_may_name_a_secret = re.compile(
    r"(key|token|secret|passw(or)?d|credential|auth|authorization|cookie|header|connection|dsn|signature)s?(?![a-z])"
    r"|^k$",
    re.I,
).search
_names_no_secret = re.compile(
    r"pub(lic)?[_-]?key|project[_-]?key|^accept|user-agent"
    r"|[_-](file|path|dir|sock|url|endpoint|cmd|command|type|mode|method|name|version|scopes?)$",
    re.I,
).search
_is_a_providers_token = re.compile(
    r"(sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AIza|hf_)[\w-]{16,}"
).fullmatch
_is_a_word = re.compile(r"[A-Za-z]{,15}").fullmatch
_PASSWORD = re.compile(r"://[^:/\s]*:(\S+)@")
_USER = re.compile(r"://([^:/@\s]{20,})@")
_PARAMETER = re.compile(r"[?&]([^=&\s]+)=([^&\s]+)")
_AFTER_SCHEME = re.compile(r"\b(?:bearer|basic|token|nostr) +(\S+)", re.I)


def in_configuration(service: ServiceSettings, agents: Iterable[AgentSettings]) -> Iterator[str]:
    yield from _in_urls(service.database_url or "")
    yield service.console_token or ""
    for agent in agents:
        yield from _spellings(agent.keys)
        if agent.auth_tag:
            # The rest of the tag is the owner's public key, which prompts show.
            yield agent.auth_tag[-1]
        yield from _in_urls(agent.relay_proxy or "")
        for program in agent.programs:
            yield from in_program(program.env, program.args)
        for each in (agent, *agent.of_channel_files):
            yield from in_servers(each.mcp_servers)
            yield from _in_variables(each.mcp_variables)
            if login := each.repository and each.repository.remote.login:
                yield from _in_urls(f"://{login[0]}@") if login[1] is None else [login[1]]


def in_program(env: Mapping[str, str], arguments: Iterable[str]) -> Iterator[str]:
    yield from _in_variables(env)
    flag = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        yield from _in_variables({name: value} if equals else {})
        yield from _in_variables({flag: argument})
        yield from _AFTER_SCHEME.findall(argument)
        flag = argument if argument.startswith("-") and not equals else ""


def in_servers(servers: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """The secrets of MCP servers, as `session/new` describes them."""
    for server in servers:
        yield from in_program(_pairs(server.get("env")), server.get("args", ()))
        for name, value in _pairs(server.get("headers")).items():
            yield from _in_value(name, value, is_suspect=True)
        yield from _in_urls(server.get("url", ""))


def _spellings(keys: Keys) -> Iterator[str]:
    yield keys.secret.decode("latin-1")
    for text in (keys.secret.hex(), keys.nsec.removeprefix("nsec1")):
        yield from (text, text.upper())
    for data in (keys.secret, keys.secret.hex().encode(), keys.nsec.encode()):
        # Inside a longer base64 text, the spelling depends on where in a group of three bytes it starts.
        for skipped in range(3):
            whole = data[skipped : skipped + (len(data) - skipped) // 3 * 3]
            yield from (base64.b64encode(whole).decode(), base64.urlsafe_b64encode(whole).decode())


def _in_variables(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        yield from _in_value(name, value, is_suspect=bool(_may_name_a_secret(name)))
        if name == CONNECTION_VARIABLE:
            with suppress(ValueError, AttributeError):
                yield from in_servers([{"headers": json.loads(value).get("headers")}])


def _in_value(name: str, value: str, *, is_suspect: bool) -> Iterator[str]:
    yield from _in_urls(value)
    is_secret = _names_a_secret(name) or (is_suspect and not (_is_a_word(value) or value.isdigit()))
    is_file = is_secret and value.startswith("/") and os.access(value, os.F_OK)
    if _is_a_providers_token(value) or (is_secret and not is_file and not _names_no_secret(name)):
        # As it is, inside JSON, and as the screen reads a file's bytes.
        yield from (value, json.dumps(value)[1:-1], value.encode(errors="replace").decode("latin-1"))
        yield from _AFTER_SCHEME.findall(value)


def _in_urls(text: str) -> Iterator[str]:
    if "://" not in text:
        return
    yield from _USER.findall(text)
    for password in _PASSWORD.findall(text):
        # A password such as `postgres` is a secret only in its URL.
        yield from [f":{password}@"] if _is_a_word(password) else [password, unquote(password)]
    yield from _in_variables(dict(_PARAMETER.findall(text)))


def _pairs(listed: Any) -> dict[str, str]:
    if isinstance(listed, dict):
        return {name: str(value) for name, value in listed.items()}
    return {str(pair.get("name")): str(pair.get("value")) for pair in listed or ()}
