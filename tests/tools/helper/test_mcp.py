import json
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

CALL = {"jsonrpc": "2.0", "id": "call", "method": "tools/call", "params": {"name": "who", "arguments": {}}}
LIST = {"jsonrpc": "2.0", "id": "list", "method": "tools/list"}


@pytest.fixture
def start(helper):
    started = []

    def start_mcp(connection=None, command=(helper.program,)):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([*command, "--mcp"], env=helper.environment(connection), **pipes))
        return started[-1]

    yield start_mcp
    for process in started:
        with process:
            process.kill()


def send(process, message):
    process.stdin.write(json.dumps(message).encode() + b"\n")
    process.stdin.flush()


def receive(process):
    return next(message for message in map(json.loads, process.stdout) if "id" in message)


@pytest.mark.parametrize("way", ["unix", "saved session", "new session", "advertised"])
async def test_the_official_client_lists_and_calls_the_tools(helper, serve, way):
    options = {"session": None} if way == "new session" else {}
    server = serve("unix" if way == "unix" else "http", tools=["say"], **options)
    if way == "advertised":
        helper.publish(server.connection)
        helper.publish(serve("unix", "newer", ["who"]).connection)
    environment = helper.environment(None if way == "advertised" else server.connection)
    text = "grüße\n" * 30_000

    async with Client(
        StdioServerParameters(command=helper.program, args=["--mcp"], env=environment)
    ) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        result = await client.call_tool("say", {"text": text})

    assert names == (["who", "say"] if way == "advertised" else ["say"])
    assert result.content[0].text == text
    assert server.methods.count("initialize") == (way in ("unix", "new session"))


def test_it_answers_what_was_asked_and_ends_when_its_input_closes(helper, serve, kind):
    done = helper("--mcp", connection=serve(kind).connection, input=json.dumps(CALL) + "\n")

    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout.splitlines()[-1])["result"]["content"][0]["text"] == "only {}"


def test_a_stalled_call_does_not_keep_it_running_after_its_input_closes(serve, start, kind):
    server = serve(kind)
    server.stall("tools/call")
    script = "from gateway.tools.helper import main, stdio; stdio.DRAIN_SECONDS = 0; exit(main.main())"
    process = start(server.connection, [sys.executable, "-c", script])

    send(process, CALL)
    process.stdin.close()

    assert process.wait() == 0


def test_the_pipe_ends_when_the_server_closes(serve, start):
    server = serve("unix")
    process = start(server.connection)
    send(process, LIST)
    receive(process)

    server.stop()

    assert (process.wait(), process.stderr.read()) == (0, b"")


def test_the_bridge_ends_when_its_session_is_gone(serve, start):
    server = serve("http")
    server.session = "another"
    process = start(server.connection)

    send(process, CALL)

    assert "HTTP 404" in receive(process)["error"]["message"]
    assert process.wait() == 1


def test_a_stalled_call_does_not_hold_up_the_next_request(serve, start):
    server = serve("http")
    server.stall("tools/call")
    process = start(server.connection)

    send(process, CALL)
    send(process, LIST)

    assert receive(process)["id"] == "list"
    server.released.set()
    assert receive(process)["id"] == "call"


def test_it_outlives_bad_requests_and_finds_a_server_that_starts_later(helper, serve, start):
    process = start()
    process.stdin.write(b"not json\n")
    process.stdin.flush()
    assert receive(process)["error"]["code"] == -32700
    for message, code in [([], -32600), (LIST | {"method": "x"}, -32601), (CALL | {"params": 3}, -32602)]:
        send(process, message)
        assert receive(process)["error"]["code"] == code
    send(process, LIST)
    assert receive(process)["error"]["message"].startswith("No running Buzz")

    helper.publish(serve("unix").connection)
    send(process, CALL)

    assert receive(process)["result"]["content"][0]["text"] == "only {}"
