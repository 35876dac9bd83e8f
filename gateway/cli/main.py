"""The `buzz-gateway` command. A command's module imports anything heavy inside its body."""

import atexit
import copy
import gc
import io
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from gateway import __version__
from gateway.cli import (
    check,
    console,
    controls,
    dead_letters,
    demo,
    doctor,
    enroll,
    keygen,
    migrate,
    move_store,
    record,
    retire,
    run,
    schedules,
    status,
    why,
    worker,
)
from gateway.cli.output import FAILED, WRONG_USAGE, fail, print_text
from gateway.config.report import redact

_DEFAULT_COMMAND = "run"
_ALLOCATIONS_PER_COLLECTION = 20_000
_HELP_OPTIONS = {"--help", "-h"}
_ROOT_OPTIONS = {*_HELP_OPTIONS, "--version"}

app = typer.Typer(
    add_completion=False,
    # Typer's tracebacks can show local variables, and those hold keys.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command()(demo.demo)
app.command()(run.run)
app.command()(check.check)
app.command()(doctor.doctor)
app.command()(keygen.keygen)
app.command()(enroll.enroll)
app.command()(retire.retire)
app.command()(status.status)
app.command()(why.why)
app.add_typer(dead_letters.app, name="dead-letters")
app.add_typer(schedules.app, name="schedules")
app.command()(controls.pause)
app.command()(controls.resume)
app.command()(controls.cancel)
app.command()(record.history)
app.command()(record.usage)
app.command()(record.refusals)
app.command()(console.console)
app.command()(migrate.migrate)
app.command()(move_store.move_store)
app.command()(worker.models)
app.command()(worker.auth_methods)
app.command()(worker.authenticate)


def _print_version(asked: bool) -> None:
    if asked:
        print_text(f"buzz-gateway {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Keeps a team's ACP agents answering in Buzz.

    With no command it does `run`. See `buzz-gateway run --help` for every setting.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done or stopped on purpose, 1 on failure, and 2 for wrong usage or settings."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For locales that cannot show every character.
    # Importing makes many objects and no garbage. Collecting as usual, then and at exit, is a fifth of `status`.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    arguments = list(sys.argv[1:] if arguments is None else arguments) or [_DEFAULT_COMMAND]
    if alone := _app_of_one_command(arguments[0]):
        root = typer.main.get_command(alone)
    else:
        root = typer.main.get_command(app)
        arguments = _command_first(root, arguments)
    if _HELP_OPTIONS.intersection(arguments):
        _hide_switch_types(root)
    try:
        code = root.main(arguments, prog_name="buzz-gateway", standalone_mode=False)
    except typer.Abort:
        fail("stopped before it was done.", FAILED)
    except typer.TyperException as error:
        # The parser quotes the arguments that it did not expect, and one of them may be a key.
        fail(f"{redact(error.format_message())}\nSee --help.", WRONG_USAGE)
    raise SystemExit(code if isinstance(code, int) else 0)


def _app_of_one_command(name: str) -> typer.Typer | None:
    """Typer builds the options of every command that it is given, and they have over 900 in all."""
    for command in app.registered_commands:
        if command.callback and typer.main.get_command_name(command.callback.__name__) == name:
            alone = copy.copy(app)
            alone.registered_commands, alone.registered_groups = [command], []
            return alone
    return None


def _hide_switch_types(command: Any, parent: Any = None) -> None:
    """Typer shows `<bool>` beside a switch, which reads as if it took a value."""
    context = command.context_class(command, parent=parent, **command.context_settings)
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_switch_types(subcommand, context)


def _command_first(root: Any, arguments: list[str]) -> list[str]:
    """Move options that precede the command's name behind it, and supply the default command."""
    default = root.commands[_DEFAULT_COMMAND]
    takes_value = {name for option in default.params if not option.is_flag for name in option.opts}
    command, names, options, rest = root, [], [], list(arguments)
    while rest and hasattr(command, "commands"):
        if rest[0] in command.commands:
            command = command.commands[rest[0]]
            names.append(rest.pop(0))
        elif rest[0].startswith("-"):
            length = 2 if rest[0] in takes_value else 1
            options += rest[:length]
            del rest[:length]
        else:
            break
    if "--version" in options:
        return ["--version"]
    if names:
        return [*names, *options, *rest]
    if arguments and (arguments[0] in _ROOT_OPTIONS or not options):
        return arguments
    return [_DEFAULT_COMMAND, *arguments]
