"""`buzz-gateway demo`."""

import os
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.console import offer
from gateway.cli.output import WRONG_USAGE, fail, print_text
from gateway.model.text import printable

_WIDTH = 100
_INDENT = 13
_GREETING = "Say hello in one sentence, and name the model that you are."
# The embedded relay refuses an event over 64 KiB, and the stand-in's answer quotes the question.
_LONGEST_MESSAGE_BYTES = 16_000
_COLOURS = {"owner": "cyan", "sibling": "blue", "stranger": "red", "agent": "green"}


def demo(
    message: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Ask this as the owner, and print only the answer.")
    ] = None,
    agent_command: Annotated[
        str | None, typer.Option(metavar="PROGRAM", help="Ask your own ACP agent, in place of the stand-in.")
    ] = None,
    agent_args: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Its arguments.")] = None,
    console: Annotated[
        bool, typer.Option("--console", help="Then serve the console on the demo's data, until Ctrl-C.")
    ] = False,
) -> None:
    """See the whole job on an embedded relay. It needs no account, key or network."""
    if message is not None and not 0 < len(os.fsencode(message.strip())) <= _LONGEST_MESSAGE_BYTES:
        fail(f"--message needs some text, of at most {_LONGEST_MESSAGE_BYTES} bytes.", WRONG_USAGE)
    if agent_command is not None and not agent_command.strip():
        fail("--agent-command needs the name or path of a program.", WRONG_USAGE)
    if agent_args and not agent_command:
        fail("--agent-args needs --agent-command.", WRONG_USAGE)

    from gateway.cli.running import run_to_end
    from gateway.config.report import ConfigError
    from gateway.demo.harness import STAND_IN, StepFailed
    from gateway.store.errors import StoreError

    worker = {"BUZZ_ACP_AGENT_COMMAND": agent_command} if agent_command else STAND_IN
    if agent_args:
        worker["BUZZ_ACP_AGENT_ARGS"] = ",".join(agent_args)
    try:
        if message or agent_command:
            run_to_end(_ask(worker, message or _GREETING, agent_command or "the stand-in", console))
        else:
            run_to_end(_walk_through(worker, console))
    except ConfigError as error:
        fail("\n".join(error.problems), WRONG_USAGE)
    except (StepFailed, StoreError, OSError) as error:
        fail(str(error))


async def _ask(worker: dict[str, str], message: str, command: str, with_console: bool) -> None:
    from gateway.demo.harness import STAND_IN, open_harness
    from gateway.demo.question import ask

    async with open_harness(worker, os.environ) as harness:
        print_text(await ask(harness, message, command))
        if with_console:
            if worker is STAND_IN:
                typer.echo(
                    "The stand-in has no model. The model name, tokens and cost that it reports are made up."
                )
            await _serve_console(harness.data_dir)


async def _walk_through(worker: dict[str, str], with_console: bool) -> None:
    from gateway.demo.harness import open_harness
    from gateway.demo.walkthrough import Walkthrough

    async with open_harness(worker, os.environ) as harness:
        typer.echo("The real gateway, on an embedded Nostr relay. The agent is a stand-in with no model.")
        typer.echo("The model name, tokens and cost that it reports are made up.")
        walkthrough = Walkthrough(harness, _Transcript())
        typer.echo("\n" + _styled(await walkthrough.run(), bold=True))
        if with_console:
            await walkthrough.leave_dead_letter()
            typer.echo("One more is left as a dead letter, for you to replay. Ctrl-C ends the demo.")
            await _serve_console(harness.data_dir)
    typer.echo("Next, try your own agent: buzz-gateway demo --agent-command claude-agent-acp")


async def _serve_console(data_dir: Path) -> None:
    from gateway.console.server import Store, serving

    async with serving(Store(data_dir, None), ("127.0.0.1", 0)) as link:
        await offer(link)


class _Transcript:
    def __init__(self) -> None:
        self._steps = 0

    def heading(self, title: str) -> None:
        self._steps += 1
        typer.echo("\n" + _styled(f"{self._steps}. {title}", bold=True))

    def message(self, author: str, text: str) -> None:
        typer.echo(_styled(f"   {author}".ljust(_INDENT), fg=_COLOURS.get(author)) + _wrapped(text))

    def record(self, text: str) -> None:
        typer.echo(_styled("   [store]".ljust(_INDENT) + _wrapped(text), dim=True))


def _wrapped(text: str) -> str:
    # One column is spare, since a notice starts with a symbol that may be drawn two wide.
    return ("\n" + " " * _INDENT).join(textwrap.wrap(printable(text), _WIDTH - _INDENT - 1))


def _styled(text: str, *, fg: str | None = None, bold: bool = False, dim: bool = False) -> str:
    return (
        text if os.environ.get("NO_COLOR") else typer.style(text, fg=fg, bold=bold or None, dim=dim or None)
    )
