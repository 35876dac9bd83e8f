"""`buzz-gateway enroll`."""

import getpass
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.options import with_settings
from gateway.cli.output import WRONG_USAGE, fail, print_text, warn
from gateway.cli.running import run_to_end
from gateway.cli.setup.findings import CheckFailed, Checklist
from gateway.config.catalogue import SETTINGS
from gateway.config.report import redact
from gateway.config.sources import Sources, secret_in
from gateway.model.text import one_line

if TYPE_CHECKING:
    from gateway.cli.setup.agent_file import AgentFile
    from gateway.nostr.keys import Keys

_LONGEST_NAME = 64


@with_settings()
def enroll(
    sources: Sources,
    name: Annotated[str, typer.Argument(metavar="NAME", help="What people type after @.")],
    channel: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Add it to this channel of yours, by name or id. May be repeated."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Its env file, new or not. (default: name.env)"),
    ] = None,
    owner_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read your secret key from here, instead of asking.")
    ] = None,
) -> None:
    """As its owner, make an agent known and mentionable. It is safe to run again.

    Your key is used to sign, and is not stored. Settings given as flags are written to the agent's file.
    """
    from gateway.cli.setup import enrolment
    from gateway.cli.setup.agent_file import plan_agent_file
    from gateway.config.load import load_service

    name = name.removeprefix("@")
    # A name is published, so a key that was pasted in its place must not get through.
    if not name or name != one_line(redact(name), _LONGEST_NAME):
        fail(f"NAME must be one line of up to {_LONGEST_NAME} characters, and not a key.", WRONG_USAGE)
    stem = "-".join(re.findall(r"[^\W_]+", name.lower())) or "agent"
    folder = load_service(sources).agents_dir
    output = output or (folder or Path()) / f"{stem}.env"
    owner = _owner_keys(owner_key_file)
    file = plan_agent_file(output, name, owner, sources)
    for text in file.warnings:
        warn(text)

    checklist = Checklist()
    try:
        run_to_end(enrolment.enroll(file, owner, channel or (), checklist.report))
    except CheckFailed as error:
        checklist.report(error.finding)
    if checklist.failures:
        fail("the agent is not fully enrolled. Once that is fixed, run the same command again.")
    _print_next_steps(file, sources, folder)


def _owner_keys(path: Path | None) -> "Keys":
    from gateway.nostr.keys import Keys

    if path is None and not sys.stdin.isatty():
        fail("there is no terminal to ask for the owner's key. Give --owner-key-file.", WRONG_USAGE)
    try:
        if path is None:
            return Keys.parse(getpass.getpass("Your secret key in Buzz (nsec or hex; not shown or stored): "))
        return Keys.parse(secret_in(path, SETTINGS["private_key"]))
    except EOFError:
        raise typer.Abort from None
    except ValueError as error:
        fail(f"the owner's key cannot be used: {redact(str(error)).rstrip('.')}.", WRONG_USAGE)


def _print_next_steps(file: "AgentFile", sources: Sources, folder: Path | None) -> None:
    from gateway.cli.setup.agent_file import ASSISTANT

    settings = file.settings
    shared = [word for each in sources.env_files if each != file.path for word in ("--env-file", str(each))]
    own = ("--agents-dir", str(folder)) if folder else ("--env-file", str(file.path))
    options = shlex.join([*shared, *own])
    print_text("\nNext:")
    providers = {"ANTHROPIC_API_KEY", "OPENAI_COMPAT_API_KEY", "OPENAI_COMPAT_BASE_URL"}
    if settings.agent_command == ASSISTANT and providers.isdisjoint(settings.worker_env):
        print_text(f"  Add a line to {file.path}: ANTHROPIC_API_KEY=... or OPENAI_COMPAT_API_KEY=...")
    print_text(f"  buzz-gateway doctor {options}\n  buzz-gateway run {options}")
    print_text(f"Then mention @{settings.display_name} in Buzz.")
