import asyncio
import json
import os
import socket
import stat
import sys
import tempfile
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from structlog.testing import capture_logs

from gateway.acp.jsonrpc import ConnectionClosed, RpcError
from gateway.tools.catalog import TOOLS
from gateway.tools.folder import SocketFolder
from gateway.tools.helper.advertisements import advertise
from gateway.tools.helper.connection import unix_connection
from gateway.tools.server import advertised, helper_directory
from tests.support.waiting import until
from tests.tools.chat import connected, running_chat, socket_of

GUEST = 54321
READ = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read_channel"}}


async def shell(*words, env):
    process = await asyncio.create_subprocess_exec(
        "buzz-agent-command", *words, env={"PATH": str(helper_directory()), **env}, stdout=-1, stderr=-2
    )
    output, _ = await process.communicate()
    return process.returncode, output.decode()


def lines(*messages):
    return b"".join(json.dumps(message).encode() + b"\n" for message in messages)


@pytest.fixture
def temporary_folder(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


async def test_the_official_client_lists_and_calls_the_tools_through_the_helper(chat):
    entry = chat.server.mcp_server()
    env = {each["name"]: each["value"] for each in entry["env"]}

    async with Client(StdioServerParameters(command=entry["command"], args=entry["args"], env=env)) as client:
        tools = (await client.list_tools()).tools
        sent = await client.call_tool("send_message", {"text": "grüße"})
        refused = await client.call_tool("send_message", {})

    assert (entry["name"], [tool.name for tool in tools]) == ("buzz", list(TOOLS))
    fields = [field for tool in tools for field in tool.input_schema["properties"].values()]
    assert all(field["description"] and field["type"] for field in fields)
    assert (await chat.stored(json.loads(sent.content[0].text))).content == "grüße"
    assert refused.is_error


async def test_a_shell_calls_the_tools_until_the_turn_ends(chat):
    env = chat.server.environment

    status, output = await shell("send_message", "--text", "12", "--top_level", "true", env=env)
    assert status == 0, output
    event = await chat.stored(json.loads(output))
    assert (event.content, event.value("e")) == ("12", None)

    chat.server.scopes = {}
    status, output = await shell("call", "read_memory", "{}", env=env)
    assert (status, "No turn is running" in output) == (1, True)
    assert len(json.loads((await shell("tools", env=env))[1])) == len(TOOLS)


async def test_unknown_methods_and_tools_get_protocol_errors(chat):
    async with connected(chat.server) as peer:
        for method, params, code in [("server/discover", {}, -32601), ("tools/call", {"name": []}, -32602)]:
            with pytest.raises(RpcError) as raised:
                await peer.request(method, params)
            assert raised.value.code == code
        for asked, given in [("2024-11-05", "2024-11-05"), ("1999", "2025-06-18")]:
            assert (await peer.request("initialize", {"protocolVersion": asked}))["protocolVersion"] == given


async def test_a_half_closed_client_gets_what_it_did_not_cancel(faulty_chat, relay):
    held = relay.faults.on_query(hang=True)
    reader, writer = await asyncio.open_unix_connection(socket_of(faulty_chat.server))
    cancel = {"method": "notifications/cancelled", "params": {"requestId": 2}}

    writer.write(lines(READ, READ | {"id": 2}, cancel))
    writer.write_eof()
    await held.reached()
    async with connected(faulty_chat.server) as another:
        assert await another.request("ping", {}) == {}
    held.release()

    (answer,) = map(json.loads, (await reader.read()).splitlines())
    writer.close()
    assert (answer["id"], answer["result"]["isError"]) == (1, False)


async def test_closing_ends_open_calls_and_removes_the_private_folder(faulty_chat, relay):
    folder = Path(socket_of(faulty_chat.server)).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    held = relay.faults.on_query(hang=True)
    call = asyncio.create_task(faulty_chat.call("read_channel"))
    await held.reached()

    await faulty_chat.server.close()

    with pytest.raises(ConnectionClosed):
        await call
    assert not folder.exists()


async def test_a_killed_processs_folder_is_removed_and_a_living_ones_is_kept(temporary_folder):
    living = SocketFolder(None)
    code = "import os, gateway.tools.folder as f; f.SocketFolder(None).bind(); os.kill(os.getpid(), 9)"
    env = {**os.environ, "TMPDIR": str(temporary_folder)}
    await (await asyncio.create_subprocess_exec(sys.executable, "-c", code, env=env)).wait()
    assert len(list(temporary_folder.iterdir())) == 2

    new = SocketFolder(None)

    assert set(temporary_folder.iterdir()) == {living.socket_path.parent, new.socket_path.parent}
    living.remove()
    new.remove()


@pytest.mark.parametrize(("name", "guest"), [("long" * 30, None), ("closed", GUEST)])
def test_a_temporary_folder_that_would_not_work_is_passed_over(temporary_folder, monkeypatch, name, guest):
    (temporary_folder / name).mkdir(mode=0o700)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_folder / name))

    folder = SocketFolder(guest)
    folder.bind(folder.socket_path).close()
    folder.remove()

    assert folder.socket_path.parents[1] == Path("/tmp")


async def is_served(server, uid):
    with socket.socket(socket.AF_UNIX) as client:
        path, loop = socket_of(server), asyncio.get_running_loop()
        os.seteuid(uid)
        try:
            failed = client.connect_ex(path)
        finally:
            os.seteuid(0)
        if failed:
            return False
        client.sendall(lines({"id": 1, "method": "ping"}))
        client.setblocking(False)
        try:
            return bool(await loop.sock_recv(client, 100))
        except ConnectionResetError:
            return False


@pytest.mark.skipif(os.geteuid() != 0, reason="connecting as other users takes root")
@pytest.mark.parametrize("may_chown", [True, False])
async def test_only_the_workers_user_is_served(relay, tmp_path, monkeypatch, may_chown):
    def refuse(*_):
        raise PermissionError

    if not may_chown:
        monkeypatch.setattr(os, "chown", refuse)
    async with running_chat(relay.url, tmp_path, BUZZ_GATEWAY_WORKER_USER=f"{GUEST}:{GUEST}") as chat:
        assert [await is_served(chat.server, uid) for uid in (GUEST, GUEST + 1, 0)] == [True, False, False]


async def test_advertised_tools_are_found_with_nothing_inherited_until_cancelled(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    left_behind = advertise(unix_connection(tmp_path / "buzz-tools-killed" / "mcp.sock"))
    folder = left_behind.parent
    task = asyncio.create_task(advertised(chat.opener(chat.agent.settings)))
    await until(lambda: set(folder.iterdir()) - {left_behind})
    assert not left_behind.exists()

    _, output = await shell("send_message", "--text", "hi", "--channel", "plans", env={"HOME": str(tmp_path)})
    task.cancel()
    await asyncio.wait([task])

    assert (await chat.stored(json.loads(output))).channel == chat.other
    assert list(folder.iterdir()) == []


async def test_a_failure_to_advertise_is_a_warning(chat, tmp_path, monkeypatch, temporary_folder):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".buzz-foundation").touch()

    with capture_logs() as logs:
        await advertised(chat.opener(chat.agent.settings))

    assert [(each["event"], each["log_level"]) for each in logs] == [("advertising_failed", "warning")]
    assert list(temporary_folder.iterdir()) == []
