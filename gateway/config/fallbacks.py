"""Fallback files: env files that each override the agent's command, arguments, model, effort or login."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from gateway.acp.agents import KNOWN_VARIABLES, command_identity, profile_for
from gateway.config.catalogue import SETTINGS
from gateway.config.environment import is_private
from gateway.config.names import is_meant_as_setting, name_hint
from gateway.config.report import Report
from gateway.config.sources import Layer, Values
from gateway.model.program import Program

_ALLOWED = tuple(SETTINGS[key].variable for key in ("agent_command", "agent_args", "model", "effort_level"))
# With one of these as the command, it is the arguments that say which agent runs.
_is_launcher = re.compile(
    r"npx|npm|pnpm|pnpx|yarn|bunx?|deno|node|uvx?|pipx|python[\d.]*|docker|podman|ssh|env|(ba)?sh"
).fullmatch

# These three sort the variables of known agents and providers by their names.
_is_credential = re.compile(r"_(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?|HEADERS)(_|$)").search
_is_location = re.compile(r"_(URL|BASE|HOST|ENDPOINT|HOME|CONFIG_DIR)$").search
_is_model_choice = re.compile(r"_(MODEL|PROVIDER|CONFIG|USE)(_|$)").search


def read_fallback(path: Path, own: Program, secrets: Collection[str], report: Report) -> Program:
    """What the file leaves out comes from `own`, as far as that suits the program that the file runs."""
    layer = Layer.read(path, report)
    values = Values([layer], report)
    command = values["agent_command"] if values.is_set("agent_command") else own.command
    is_same_command = profile_for(command).identity == profile_for(own.command).identity
    args = own.args if is_same_command and not values.is_set("agent_args") else values["agent_args"]
    is_same_agent = is_same_command and (args == own.args or not _is_launcher(command_identity(command)))

    variables = _variables(layer, secrets, report)
    dropped = _not_inherited(own.env, variables, is_same_agent=is_same_agent)
    env = {name: value for name, value in own.env.items() if name not in dropped} | variables
    fallback = Program(
        name=path.stem,
        command=command,
        args=args,
        model=values["model"] or (own.model if is_same_agent else None),
        effort=values["effort_level"] or (own.effort if is_same_agent else None),
        env={name: value for name, value in sorted(env.items()) if value},
    )
    if replace(fallback, name=own.name) == own:
        report.warn(f"The fallback {fallback.name} changes nothing. Give it another command, model or login.")
    elif is_same_agent and dropped and not any(map(_is_provider_credential, variables)):
        report.warn(
            f"The fallback {fallback.name} names another server or login folder, so it does not inherit "
            f"{', '.join(sorted(dropped))}. In its file, set what it needs of that, or set it to nothing."
        )
    return fallback


def _variables(layer: Layer, secrets: Collection[str], report: Report) -> dict[str, str]:
    """The file's variables for the worker. Whatever else it may not hold is reported."""
    variables = {}
    for name, entry in layer.entries.items():
        if name in _ALLOWED:
            continue
        if is_meant_as_setting(name):
            report.problem(
                f"{entry.origin}: a fallback file takes only {', '.join(_ALLOWED)} and the worker's "
                f"variables. Remove this line.{name_hint(name)}"
            )
        elif is_private(name, entry.value, secrets):
            report.problem(f"{entry.origin}: workers are never given this secret. Remove this line.")
        else:
            variables[name] = entry.value
    return variables


def _not_inherited(own: Collection[str], variables: Mapping[str, str], *, is_same_agent: bool) -> set[str]:
    """The names of the agent's own variables that a fallback's worker must not get."""
    credentials = set(filter(_is_provider_credential, own))
    if not is_same_agent:
        known = filter(_is_known, own)
        return credentials | {name for name in known if _is_location(name) or _is_model_choice(name)}
    # An inherited key would outrank the file's own login, or be sent to another provider's server.
    has_own_login = any(
        _is_provider_credential(name) or name == "HOME" or (_is_known(name) and _is_location(name))
        for name, value in variables.items()
        if value
    )
    return credentials if has_own_login else set()


def _is_known(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in KNOWN_VARIABLES)


def _is_provider_credential(name: str) -> bool:
    # Providers that we do not know nearly all call theirs NAME_API_KEY.
    is_api_key = name.endswith("_API_KEY") and not name.startswith("BUZZ_")
    return is_api_key or (_is_known(name) and bool(_is_credential(name)))
