"""The declared settings, as a command's flags."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from gateway.admin.errors import BadRequest, NotFound
from gateway.cli.output import WRONG_USAGE, fail, print_error, warn
from gateway.config import parsers
from gateway.config.catalogue import SECTIONS, Scope, Setting, forms
from gateway.config.report import ConfigError
from gateway.config.sources import Sources
from gateway.store.errors import StoreError

__all__ = ["AsJson", "Scope", "with_settings"]

Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_settings(scope: Scope = Scope.ALL) -> Callable[[Command], Command]:
    """Give a command `--env-file` and the flags of `scope`, which it receives as `sources: Sources`.

    A parameter of the command's own with a flag's name replaces that flag. Errors that are worded for the
    operator are printed: those of usage or settings exit with 2, and the others with 1.
    """

    def decorate(command: Command) -> Command:
        own = dict(inspect.signature(command, eval_str=True).parameters)
        del own["sources"]
        settings = {
            form.key: (form, section)
            for section, members in SECTIONS.items()
            for setting in members
            for form in forms(setting)
            if form.has_flag and form.scope in scope and form.key not in own
        }

        @functools.wraps(command)
        def with_sources(*, env_file: list[Path] | None, task: str | None = None, **arguments: Any) -> None:
            if task is not None:
                fail("--task is not offered: the gateway takes its work from the relay.", WRONG_USAGE)
            given = {setting.variable: arguments.pop(key) for key, (setting, _) in settings.items()}
            flags = {name: _as_text(value) for name, value in given.items() if value not in (None, False)}
            try:
                command(sources=Sources(flags=flags, env_files=tuple(env_file or ())), **arguments)
            except ConfigError as error:
                _report(error)
            except BadRequest as error:
                fail(str(error), WRONG_USAGE)
            except (NotFound, StoreError) as error:
                fail(str(error))

        env_file_help = "Read settings from this file. It may be repeated; a later file wins."
        parameters = [
            *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own.values()),
            _parameter(
                "env_file", list[Path], typer.Option("--env-file", metavar="FILE", help=env_file_help)
            ),
            _parameter("task", str, typer.Option("--task", hidden=True)),
            *(_flag(setting, section) for setting, section in settings.values()),
        ]
        # Typer builds a command's options from these two.
        with_sources.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_sources.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_sources

    return decorate


def _report(error: ConfigError) -> None:
    for warning in error.warnings:
        warn(warning)
    for problem in error.problems:
        print_error(problem)
    raise SystemExit(WRONG_USAGE)


def _flag(setting: Setting, section: str) -> inspect.Parameter:
    """Values stay text here, so that the loader can report all the bad ones together."""
    is_switch, is_list = setting.parse is parsers.boolean, isinstance(setting.parse, parsers.ListOf)
    default = setting.default_means or (None if setting.default == "false" else setting.default)
    note = "; required" if default == "required" else f"; default: {default}" if default else ""
    help = f"{setting.description} ({setting.variable}{note})"
    option = typer.Option(
        setting.flag,
        help=help.replace("`", ""),
        metavar=None if is_switch else "A,B" if is_list else "VALUE",
        hidden=setting.hidden,
        show_default=False,
        rich_help_panel=section,
    )
    return _parameter(setting.key, bool if is_switch else list[str] if is_list else str, option)


def _parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _as_text(value: bool | str | list[str]) -> str:
    if isinstance(value, bool):
        return "true"
    return value if isinstance(value, str) else ",".join(value)
