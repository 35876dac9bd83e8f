"""`buzz-gateway enroll`."""

import getpass
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.options import with_settings
from gateway.cli.output import WRONG_USAGE, fail, print_text, warn
from gateway.cli.running import run_to_end
from gateway.cli.setup.findings import CheckFailed, Checklist, ok
from gateway.cli.stored import opened
from gateway.config.catalogue import SETTINGS
from gateway.config.report import redact
from gateway.config.sources import Sources, secret_in
from gateway.model.text import one_line
from gateway.store.errors import NoStore, StoreError

if TYPE_CHECKING:
    from gateway.cli.setup.agent_file import AgentFile
    from gateway.nostr.keys import Keys

_LONGEST_NAME = 64
_MODE = "BUZZ_ACP_RESPOND_TO"
OwnerKeyFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Read your secret key from here, instead of asking.")
]


@with_settings()
def enroll(
    sources: Sources,
    name: Annotated[str, typer.Argument(metavar="NAME", help="What people type after @.")],
    channel: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Add it to this channel, by name or id. May be repeated."),
    ] = None,
    team_channel: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Answer the people of this private channel, by name or id, with settings fit for a team.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Its env file, new or not. (default: name.env)"),
    ] = None,
    owner_key_file: OwnerKeyFile = None,
) -> None:
    """As its owner, make an agent known and mentionable. It is safe to run again.

    Your key is used to sign, and is not stored. In its place, --auth-tag takes the Buzz app's ownership proof.
    Settings given as flags are written to the agent's file.
    """
    from gateway.cli.setup import enrolment
    from gateway.cli.setup.agent_file import plan_agent_file
    from gateway.cli.setup.checks import team_finding
    from gateway.config.load import load_service

    name = name.removeprefix("@")
    # A name is published, so a key that was pasted in its place must not get through.
    if not name or name != one_line(redact(name), _LONGEST_NAME):
        fail(f"NAME must be one line of up to {_LONGEST_NAME} characters, and not a key.", WRONG_USAGE)
    stem = "-".join(re.findall(r"[^\W_]+", name.lower())) or "agent"
    folder = load_service(sources).agents_dir
    output = output or (folder or Path()) / f"{stem}.env"
    has_proof = any(flag.startswith("BUZZ_AUTH_TAG") for flag in sources.flags)
    may_ask = sys.stdin.isatty() and not has_proof
    owner = owner_keys(owner_key_file, may_ask=may_ask, otherwise="to use the Buzz app instead")
    # The mode waits for the team's channel, which can be looked up only with the other settings.
    alone = {flag: text for flag, text in sources.flags.items() if not (team_channel and flag == _MODE)}
    file = plan_agent_file(output, name, owner, replace(sources, flags=alone))

    checklist, channels, more = Checklist(), list(channel or ()), {}
    try:
        if file.settings.auth_tag is None:
            more["BUZZ_AUTH_TAG"] = _proof_from_app(file)
            file = plan_agent_file(output, name, None, replace(sources, flags=alone | more))
        if team_channel:
            team = run_to_end(enrolment.find_team(file.settings, owner, team_channel))
            flags = {_MODE: "allowlist", **sources.flags, **more, "BUZZ_GATEWAY_TEAM_CHANNEL": team.id}
            file = plan_agent_file(output, name, owner, replace(sources, flags=flags))
            checklist.report(team_finding(team))
            channels.append(team.id)
        for text in file.warnings:
            warn(text)
        if owner:
            run_to_end(enrolment.enroll_as_owner(file, owner, channels, checklist.report))
        else:
            run_to_end(enrolment.enroll_as_agent(file, channels, checklist.report))
    except CheckFailed as error:
        checklist.report(error.finding)
    if checklist.failures:
        fail("the agent is not fully enrolled. Once that is fixed, run the same command again.")
    # An agent that runs alone comes back at its next start. One of a folder stays stopped across restarts.
    if folder:
        _bring_back(sources, file, checklist)
    _print_next_steps(file, sources, folder)


def _bring_back(sources: Sources, file: "AgentFile", checklist: Checklist) -> None:
    from gateway.admin.controls import bring_back

    try:
        with opened(sources, to_change=True) as store:
            if bring_back(store, file.settings.keys.pubkey):
                checklist.report(ok("status", "no longer retired"))
    except NoStore:
        pass
    except StoreError as error:
        warn(f"if the agent was retired, send its service SIGHUP to bring it back. {error}")


def owner_keys(path: Path | None, *, may_ask: bool, otherwise: str) -> "Keys | None":
    from gateway.nostr.keys import Keys

    try:
        if path is not None:
            return Keys.parse(secret_in(path, SETTINGS["private_key"]))
        prompt = f"Your secret key in Buzz (nsec or hex; not shown or stored), or Enter {otherwise}: "
        typed = getpass.getpass(prompt).strip() if may_ask else ""
        return Keys.parse(typed) if typed else None
    except EOFError:
        raise typer.Abort from None
    except ValueError as error:
        fail(f"the owner's key cannot be used: {redact(str(error)).rstrip('.')}.", WRONG_USAGE)


def _proof_from_app(file: "AgentFile") -> str:
    from gateway.cli.setup.enrolment import save

    if not sys.stdin.isatty():
        fail(
            "there is no terminal to ask for the owner's key. Give --owner-key-file, or make the agent's key "
            f"with `buzz-gateway keygen -o {file.path}`, authorize it in the Buzz app and give --auth-tag.",
            WRONG_USAGE,
        )
    # The proof is for this key alone, so the key must outlive an interrupted run.
    save(file)
    print_text(
        "In the Buzz app, open Settings, Security, Authorize external identity, and paste the agent's key:\n"
        f"  {file.settings.keys.pubkey}\nConfirm, and choose Copy ownership proof."
    )
    return str(typer.prompt("The proof")).strip()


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
