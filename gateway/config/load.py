"""From sources to settings. Each load reads its files afresh, and raises ConfigError with all problems."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

from gateway.config import parsers
from gateway.config.catalogue import BY_VARIABLE, SETTINGS, Scope
from gateway.config.environment import secrets_in, worker_environment
from gateway.config.names import warn_of_unknown
from gateway.config.report import ConfigError, Report
from gateway.config.secrets import in_configuration, in_program
from gateway.config.settings import AgentSettings, ServiceSettings, WorkerSettings
from gateway.config.sources import Layer, Sources, Values, read_layers
from gateway.model.screen import SCREEN
from gateway.nostr.ids import Pubkey

__all__ = ["ConfigError", "Configuration", "Sources", "load", "load_alone", "load_service", "load_worker"]

_RUST_LEVELS = {"trace": "debug", "debug": "debug", "info": "info", "warn": "warning", "error": "error"}
# An agent's own file comes after the flags, and before all else.
_OWN_FILE_RANK = 1


@dataclass(frozen=True)
class Configuration:
    service: ServiceSettings
    agents: tuple[AgentSettings, ...]
    broken: Mapping[str, str] = field(default_factory=dict)
    """The problems of each unusable file in the agents folder, by agent name."""
    warnings: tuple[str, ...] = ()
    withheld: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of the variables that each agent's workers do not get, by agent name."""


def load_service(sources: Sources) -> ServiceSettings:
    """For commands that work on the store. It needs no key, and does not judge the agents' settings."""
    values = _shared_values(sources)
    service = _service(values)
    values.report.raise_problems()
    return service


def load_worker(sources: Sources) -> WorkerSettings:
    """For commands that only talk to a worker. It needs no key and no relay."""
    values = _shared_values(sources)
    worker = WorkerSettings(
        agent_command=values["agent_command"],
        agent_args=values["agent_args"],
        launch_prefix=values["launch_prefix"] or (),
        worker_env=worker_environment(values, secrets_in(values)).passed,
        workspace=values["workspace"] or Path.cwd(),
        worker_user=values["worker_user"],
    )
    values.report.raise_problems()
    SCREEN.add(in_program(worker.worker_env, worker.agent_args))
    return worker


def load(sources: Sources) -> Configuration:
    """From then on, the screen masks the secrets that it has found."""
    values = _shared_values(sources)
    service = _service(values)
    for layer in values.layers:
        warn_of_unknown(layer.entries, values.report)
    if service.agents_dir is None:
        return _screened(_load_single(values, service, sources.started_at))
    return _screened(_load_fleet(values, service, sources.started_at))


def load_alone(sources: Sources) -> Configuration:
    """The one agent that the sources describe, even if they also name a folder of agents."""
    values = _shared_values(sources)
    return _screened(_load_single(values, _service(values), sources.started_at))


def _screened(configuration: Configuration) -> Configuration:
    SCREEN.add(in_configuration(configuration.service, configuration.agents))
    return configuration


def _shared_values(sources: Sources) -> Values:
    report = Report()
    return Values(read_layers(sources, report), report)


def _service(values: Values) -> ServiceSettings:
    settings = {field.name: values[field.name] for field in fields(ServiceSettings) if field.name in SETTINGS}
    settings.update(
        data_dir=values["data_dir"] or _state_folder(values) / "buzz-gateway",
        listen_chosen=values.is_set("listen"),
        log_level=values["log_level"] or _rust_level(values["rust_log"] or ""),
    )
    return ServiceSettings(**settings)


def _state_folder(values: Values) -> Path:
    for name, below in (("XDG_STATE_HOME", ""), ("HOME", ".local/state")):
        for layer in values.layers:
            if (entry := layer.entries.get(name)) and entry.value.startswith("/"):
                return Path(entry.value, below)
    try:
        return Path.home() / ".local/state"
    except RuntimeError:
        values.problem("data_dir", "this user has no home folder to keep the store in. Name a folder.")
        return Path.cwd()


def _rust_level(directives: str) -> str:
    """The level that RUST_LOG gives buzz-acp: its own directive, else the one for everything."""
    for pattern in (r"buzz_acp=(\w+)", r"(\w+)"):
        for directive in reversed(directives.lower().split(",")):
            if (match := re.fullmatch(pattern, directive.strip())) and match[1] in _RUST_LEVELS:
                return _RUST_LEVELS[match[1]]
    return "info"


def _load_single(values: Values, service: ServiceSettings, started_at: float) -> Configuration:
    from gateway.config.agent import resolve_agent  # It needs coincurve, which `load_service` does without.

    secrets = secrets_in(values)
    environment = worker_environment(values, secrets)
    agent = resolve_agent(
        values,
        service,
        name=values["agent_name"],
        workspace=values["workspace"] or Path.cwd(),
        env=environment.passed,
        secrets=secrets,
        in_fleet=False,
        started_at=started_at,
    )
    values.report.raise_problems()
    warnings = tuple(sorted(values.report.warnings))
    return Configuration(service, (agent,), {}, warnings, {agent.name: environment.withheld})


def _load_fleet(shared: Values, service: ServiceSettings, started_at: float) -> Configuration:
    from gateway.config.agent import resolve_agent

    # Oldest first, so that a fresh copy of a file does not take the key from the original.
    files = sorted(shared.env_files_in("agents_dir"), key=_modified_at)
    _check_shared_defaults(shared)
    members = _without_fallbacks({file: agent_values(shared, file) for file in files}, shared)
    secrets = secrets_in(shared).union(*map(secrets_in, members.values()))

    agents: dict[Pubkey, AgentSettings] = {}
    broken, withheld, warnings = {}, {}, list(shared.report.warnings)
    for name, values in members.items():
        environment = worker_environment(values, secrets)
        agent = resolve_agent(
            values,
            service,
            name=name,
            workspace=_agent_workspace(values, name, service),
            env=environment.passed,
            secrets=secrets,
            in_fleet=True,
            started_at=started_at,
        )
        report = values.report
        if not report.problems and (first := agents.setdefault(agent.keys.pubkey, agent)) is not agent:
            values.problem("private_key", f"agent {first.name} has this key already. Give each its own.")
        warnings += [f"{name}: {text}" for text in report.warnings if text not in shared.report.warnings]
        if report.problems:
            broken[name] = "\n".join(report.problems)
        else:
            withheld[name] = environment.withheld
    usable = tuple(sorted(agents.values(), key=lambda agent: agent.name))
    return Configuration(service, usable, dict(sorted(broken.items())), tuple(sorted(warnings)), withheld)


def _without_fallbacks(files: Mapping[Path, Values], shared: Values) -> dict[str, Values]:
    """The agents by name. A fallback file may lie in their folder, and is no agent unless it has a key."""
    fallbacks = {
        os.path.realpath(file) for each in (shared, *files.values()) for file in each["fallbacks"] or ()
    }
    return {
        file.stem: values
        for file, values in files.items()
        if os.path.realpath(file) not in fallbacks or values.rank("private_key") == _OWN_FILE_RANK
    }


def _modified_at(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except OSError:
        return 0  # Reading the file will report why.


def _check_shared_defaults(shared: Values) -> None:
    """A mistake in what all agents share is the operator's to fix once, not a fault of each agent."""
    shared.are_valid(*SETTINGS)
    if shared.rank("private_key") < _OWN_FILE_RANK:
        shared.problem("private_key", "it would give every agent one key. Put each key in its agent's file.")
    shared.report.raise_problems()


def agent_values(shared: Values, file: Path) -> Values:
    report = Report()
    if not parsers.is_agent_name(file.stem):
        report.problem(f"{file}: rename it, using up to 64 letters, digits, '.', '_' and '-'.")
    own = Layer.read(file, report)
    warn_of_unknown(own.entries, report)
    for name in own.entries.keys() & BY_VARIABLE.keys():
        is_other_name = name == SETTINGS["agent_name"].variable and own.entries[name].value != file.stem
        if BY_VARIABLE[name].scope is Scope.SERVICE or is_other_name:
            report.warn(f"{name} is ignored in an agent's own file.")
    return Values([*shared.layers[:_OWN_FILE_RANK], own, *shared.layers[_OWN_FILE_RANK:]], report)


def _agent_workspace(values: Values, name: str, service: ServiceSettings) -> Path:
    given: Path | None = values["workspace"]
    if given and values.rank("workspace") == _OWN_FILE_RANK:
        return given
    return (given or service.data_dir / "workspaces") / name
