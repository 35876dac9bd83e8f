import json
import os
import pty
import sys

import pytest

from gateway.tools.helper.connection import Connection
from gateway.tools.helper.errors import UnreachableError
from gateway.tools.helper.server import Server
from tests.tools.helper.servers import TOKEN

HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b31m\rb\u202ec\tgrüße"


def test_help_shows_the_path_it_was_run_as(helper):
    alias = helper.home / "my tools" / "buzz"
    alias.parent.mkdir()
    alias.symlink_to(helper.program)

    assert helper("--help", command=[alias]).stdout.startswith(f"Usage: '{alias}' tools\n")
    bare = helper()
    assert (bare.returncode, bare.stdout.split()[:2]) == (0, ["Usage:", helper.program])
    as_module = helper(command=[sys.executable, "-m", "gateway.tools.helper"])
    assert " -m gateway.tools.helper tools\n" in as_module.stdout


def test_tools_prints_every_page_of_the_catalog(helper, serve, kind):
    server = serve(kind)
    server.page_size = 3

    tools = json.loads(helper("tools", connection=server.connection).stdout)

    assert [tool["name"] for tool in tools] == list(server.tools)


def test_both_forms_of_a_call_send_typed_arguments_without_initialising(helper, serve, kind):
    server = serve(kind)

    for words in (["who", "--text", "7", "--count=7"], ["call", "who", '{"text": "7", "count": 7}']):
        done = helper(*words, connection=server.connection)
        assert (done.returncode, done.stdout, done.stderr) == (0, 'only {"text": "7", "count": 7}\n', "")
    assert server.methods == ["tools/list", "tools/call"] * 2


@pytest.mark.parametrize("framing", ["chunks", "events", "close"])
def test_a_long_answer_arrives_in_every_http_framing(helper, serve, framing):
    text = "ü" * 40_000
    server = serve("http", framing=framing)

    assert helper("say", "--text", text, connection=server.connection).stdout == text + "\n"


def test_a_failed_tool_prints_its_text_and_a_refusal_goes_to_stderr(helper, serve):
    connection = serve("unix").connection

    failed = helper("fail", "--text", "no such channel", connection=connection)
    refused = helper("refuse", connection=connection)

    assert (failed.returncode, failed.stdout) == (1, "no such channel\n")
    assert (refused.returncode, refused.stdout, refused.stderr) == (1, "", "Not offered here\n")


def test_a_terminal_gets_no_escape_sequences_and_a_pipe_gets_the_exact_text(helper, serve):
    connection = serve("unix").connection
    screen, terminal = pty.openpty()

    helper("say", "--text", HOSTILE, connection=connection, stdout=terminal)
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)

    assert shown.rstrip() == r"a\u001b]0;title\u0007\u001b[2J\u009b31m\u000db\u202ec" + "\tgrüße"
    piped = helper("say", "--text", HOSTILE, connection=connection, encoding=None)
    assert piped.stdout.decode() == HOSTILE + "\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sya"], "Did you mean say?"),
        (["say", "--txet", "hi"], "Did you mean --text?"),
        (["say", "--\x1b[2J", "hi"], r"no field --\u001b[2J"),
        (["say", "--text", b"\xff"], "not valid UTF-8"),
        (["call", "say"], "one JSON object"),
        (["--advertize"], "Did you mean --advertise?"),
        (["--launch"], "needs a program"),
        (["tools", "x"], "takes no arguments"),
    ],
)
def test_bad_usage_exits_2_with_the_fix_and_calls_nothing(helper, serve, words, message):
    server = serve("unix")

    done = helper(*words, connection=server.connection)

    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "tools/call" not in server.methods


def test_a_tool_has_its_own_help(helper, serve):
    done = helper("say", "--help", connection=serve("unix").connection)

    assert done.stdout == "say: only\n  --text (text)\n  --count (a whole number)\n"


def test_a_broken_inherited_connection_is_refused_without_showing_it(helper, serve):
    server = serve("http")
    helper.publish(server.connection)

    done = helper("tools", connection=server.connection[:-1])

    assert (done.returncode, server.methods) == (2, [])
    assert done.stderr.startswith("BUZZ_AGENT_CONNECTION is not a connection")
    assert TOKEN not in done.stderr


def test_launch_opens_the_session_once_and_hands_it_to_the_program(helper, serve):
    server = serve("http", session=None)
    script = '"$0" --launch "$0" who; exit 7'

    assert "--launch" in helper("who", connection=server.connection).stderr
    done = helper("--launch", "sh", "-c", script, helper.program, connection=server.connection)

    assert (done.returncode, done.stdout) == (7, "only {}\n")
    assert server.methods == ["initialize", "notifications/initialized", "tools/list", "tools/call"]


def test_a_launched_program_has_the_usual_signals_and_a_missing_one_is_named(helper, serve):
    connection = serve("unix").connection

    assert helper("--launch", "sh", "-c", "kill -PIPE $$", connection=connection).returncode == -13
    missing = helper("--launch", "/no/such/program", connection=connection)
    assert missing.stderr == "Could not run /no/such/program: No such file or directory.\n"


def test_a_call_whose_answer_is_lost_warns_that_it_may_have_run(helper, serve, kind):
    server = serve(kind)
    server.before_reply = lambda request: request["method"] == "tools/call" and server.stop()

    done = helper("who", connection=server.connection)

    assert (done.returncode, server.methods.count("tools/call")) == (1, 1)
    assert "The tool may have run" in done.stderr


@pytest.mark.parametrize(
    "garbage",
    [b"<html>\n", b'{"result": {"tools": 3}}\n', b'{"error": 1}\n', b"[" * 5000 + b"\n", b"x" * 9000],
    ids=["not JSON", "no tools", "no result", "too deep", "too long"],
)
def test_an_unreadable_answer_is_a_plain_failure(serve, monkeypatch, garbage):
    monkeypatch.setattr("gateway.tools.helper.wire.MAX_REPLY_BYTES", 8000)
    server = serve("unix")
    server.garbage = garbage

    with pytest.raises(UnreachableError, match=r"cannot be read|answered with"):
        Server(Connection.parse(server.connection)).list_tools()


@pytest.mark.parametrize("words", [["who"], ["--mcp"]])
def test_it_loads_only_a_few_modules_of_the_standard_library(helper, serve, words):
    helper.publish(serve("unix").connection)
    helper.publish(serve("http", tools=[]).connection)
    script = (
        "import json, socket, sys; before = set(sys.modules)\n"
        "from gateway.tools.helper.main import main\n"
        "assert main() == 0; print(*set(sys.modules) - before, file=sys.stderr)"
    )

    done = helper(*words, command=[sys.executable, "-c", script], input='{"id": 1, "method": "tools/list"}')

    loaded = {name for name in done.stderr.split() if not name.startswith("gateway.tools.helper")}
    assert (done.returncode, bool(done.stdout)) == (0, True)
    assert loaded <= {"gateway", "gateway.tools", "__future__", "collections.abc", "select"}
