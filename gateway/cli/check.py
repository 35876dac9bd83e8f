"""`buzz-gateway check`."""

import json
from collections.abc import Mapping

from gateway.cli.options import AsJson, with_settings
from gateway.cli.output import WRONG_USAGE, print_error, print_json, print_table, print_text, warn
from gateway.config.report import ConfigError
from gateway.config.settings import AgentSettings
from gateway.config.sources import Sources
from gateway.model.text import one_line
from gateway.store.errors import StoreError


@with_settings()
def check(sources: Sources, as_json: AsJson = False) -> None:
    """Validate the settings offline, and print them with secrets masked."""
    from gateway.config.load import load
    from gateway.config.summary import summarise

    configuration = load(sources)
    if any(agent.sandbox for agent in configuration.agents):
        from gateway.workers.isolation import vetted

        configuration = vetted(configuration, offline=True)
    summary = summarise(configuration)
    for agent, shown in zip(configuration.agents, summary["agents"], strict=True):
        if agent.sandbox:
            summary["warnings"] += _describe_sandbox(agent, shown)
    if url := configuration.service.database_url:
        summary["warnings"] = [*summary["warnings"], *_check_database_url(url)]
    if as_json:
        print_json(summary)
    else:
        _print_settings("Service", summary["service"])
        for shown in summary["agents"]:
            files = shown.pop("channel_settings")
            _print_settings(f"Agent {shown['name']}", shown)
            for file in files:
                _print_settings(f"Agent {shown['name']}, channel file {file.pop('name')}", file)
    for warning in summary["warnings"]:
        warn(warning)
    faults = [(name, line) for name, lines in configuration.broken.items() for line in lines.split("\n")]
    faults += [(agent.name, line) for agent in configuration.agents for line in agent.warnings]
    for name, problem in faults:
        print_error(f"agent {name}: {problem}")
    if faults:
        raise SystemExit(WRONG_USAGE)
    if not as_json:
        print_text("The settings are valid.")


def _describe_sandbox(agent: AgentSettings, shown: dict[str, object]) -> list[str]:
    """Adds to `shown`, and returns the warnings."""
    from gateway.workers.sandbox.vetting import describe

    about = dict(vars(describe(agent)))
    warnings = [f"{agent.name}: {text}" for text in about.pop("warnings")]
    shown |= {f"sandbox_{name}": value for name, value in about.items()}
    return warnings


def _check_database_url(url: str) -> list[str]:
    """Returns warnings. Raises ConfigError."""
    from gateway.store.engine import NEEDS_EXTRA

    try:
        from gateway.store.postgres import parameters

        parameters(url)
    except ImportError:
        return [NEEDS_EXTRA]
    except StoreError as error:
        raise ConfigError([str(error)]) from None
    return []


def _print_settings(title: str, settings: Mapping[str, object]) -> None:
    print_table(("Setting", "Value"), ((name, _cell(value)) for name, value in settings.items()), title=title)
    print_text()


def _cell(value: object) -> str:
    match value:
        case None | []:
            return "-"
        case str():
            return one_line(value, 200)
        case float():
            return str(value).removesuffix(".0")
        case list():
            return ("\n" if isinstance(value[0], dict) else ", ").join(map(_cell, value))
        case _:
            return json.dumps(value, ensure_ascii=False)
