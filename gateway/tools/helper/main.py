"""The command line of `buzz-agent-command`."""

import json
import os
import sys

from gateway.tools.helper.arguments import Signature, parse_object, split_flags
from gateway.tools.helper.catalog import all_tools, find_tool
from gateway.tools.helper.connection import VARIABLE, Connection, Json
from gateway.tools.helper.errors import HelperError, UsageError
from gateway.tools.helper.output import report, show, suggest
from gateway.tools.helper.server import Server

USAGE = """\
Usage: {program} tools
       {program} TOOL --field value ...
       {program} call TOOL '<JSON object>'

Lists and calls the tools of a running Buzz gateway or app: the one in
BUZZ_AGENT_CONNECTION, or else all that are advertised to this user.

  tools                 Print every tool and its input schema, as JSON
  TOOL --help           Print one tool's fields
  --mcp                 Serve the tools over MCP on standard input and output
  --advertise           Offer the inherited connection to this user's other agents
  --launch PROGRAM ...  Open the inherited connection's session, and run a program with it

Exit status: 0 done, 1 the tool or the connection failed, 2 wrong usage."""


def main() -> int:
    try:
        return _run(sys.argv[1:])
    except HelperError as error:
        report(str(error))
        return error.exit_code
    except BrokenPipeError:
        return 1
    except OSError as error:
        report(f"Could not use standard input or output: {error.strerror}.")
        return 1
    except KeyboardInterrupt:
        return 130


def _run(words: list[str]) -> int:
    match words:
        case [] | ["--help" | "-h", *_] | ["tools" | "call", "--help" | "-h"]:
            show(USAGE.format(program=_program()))
        case ["--mcp"]:
            from gateway.tools.helper.stdio import serve

            serve(_inherited())
        case ["--advertise"]:
            from gateway.tools.helper.advertisements import advertise

            advertise(_required("--advertise").connection.to_json())
        case ["--launch", program, *arguments] if program:
            _launch(_required("--launch"), program, arguments)
        case ["--launch", *_]:
            raise UsageError("--launch needs a program to run: --launch PROGRAM ARG...")
        case ["tools"]:
            show(json.dumps(all_tools(_in_session()), ensure_ascii=False))
        case ["--mcp" | "--advertise" | "tools" as command, *_]:
            raise UsageError(f"{command} takes no arguments.")
        case [option, *_] if option.startswith("-"):
            hint = suggest(option, ["--help", "--mcp", "--advertise", "--launch", "tools"])
            raise UsageError(f"There is no option {option}.{hint} See {_program()} --help.")
        case [name, "--help" | "-h"]:
            show(Signature(find_tool(_in_session(), name)[1]).describe())
        case _:
            return _show_result(_call(words))
    return 0


def _call(words: list[str]) -> Json:
    try:
        "".join(words).encode()
    except UnicodeEncodeError:
        raise UsageError("An argument is not valid UTF-8. Convert the text first.") from None
    name, *rest = words
    if name != "call":
        pairs = split_flags(rest)
        server, tool = find_tool(_in_session(), name)
        arguments = Signature(tool).from_flags(pairs)
    elif len(rest) == 2:
        given = parse_object(rest[1])
        server, tool = find_tool(_in_session(), rest[0])
        arguments = Signature(tool).from_object(given)
    else:
        raise UsageError("""call takes a tool and one JSON object: call TOOL '{"field": "value"}'""")
    return server.call_tool({"name": tool["name"], "arguments": arguments})


def _show_result(result: Json) -> int:
    content = result.get("content")
    for block in content if isinstance(content, list) else []:
        if isinstance(block, dict) and isinstance(block.get("text"), str):
            show(block["text"])
    return 1 if result.get("isError") else 0


def _launch(server: Server, program: str, arguments: list[str]) -> None:
    import signal

    server.initialize()
    # Python ignores these, and the program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(program, [program, *arguments], os.environ | {VARIABLE: server.connection.to_json()})
    except OSError as error:
        raise HelperError(f"Could not run {program}: {error.strerror}.") from None


def _inherited() -> Server | None:
    text = os.environ.get(VARIABLE)
    try:
        return Server(Connection.parse(text)) if text else None
    except ValueError as error:
        raise UsageError(f"{VARIABLE} is not a connection: {error}. Correct it or unset it.") from None


def _required(option: str) -> Server:
    if server := _inherited():
        return server
    raise UsageError(f"{option} needs a connection in {VARIABLE}. Run it from an agent that Buzz started.")


def _in_session() -> Server | None:
    server = _inherited()
    # The Buzz app allows one session for a connection. Opening it here would leave none for the next call.
    if server and server.connection.needs_session:
        raise UsageError(f"{VARIABLE} has no session yet. Start the agent with --launch PROGRAM.")
    return server


def _program() -> str:
    """What to type to run this again: an agent may have found it outside its PATH."""
    from shlex import quote

    if sys.argv[0].endswith("__main__.py"):
        return f"{quote(sys.executable)} -m {__package__}"
    return quote(sys.argv[0])
