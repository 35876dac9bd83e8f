import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gateway.tools.helper import peer
from gateway.tools.helper.catalog import all_tools
from gateway.tools.helper.errors import HelperError

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

# Listens as another user, and prints how many bytes its one client sent.
STRANGER = f"""
import json, os, socket, sys
address = json.loads(sys.argv[1])
is_unix = isinstance(address, str)
listener = socket.socket(socket.AF_UNIX if is_unix else socket.AF_INET)
listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
listener.bind(address if is_unix else tuple(address))
os.setuid({NOBODY})
listener.listen()
print("listening", flush=True)
print(len(listener.accept()[0].recv(65536)), flush=True)
"""


@pytest.fixture
def take_over():
    """Stops a server and gives its address to another user."""
    strangers = []

    def start(server):
        server.stop_listening()
        if isinstance(server.address, str):
            Path(server.address).unlink()
        command = [sys.executable, "-S", "-c", STRANGER, json.dumps(server.address)]
        strangers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        assert strangers[-1].stdout.readline() == "listening\n"
        return strangers[-1]

    yield start
    for stranger in strangers:
        with stranger:
            stranger.kill()


def bytes_received(stranger):
    return int(stranger.stdout.readline())


def expecting(connection, uid):
    return json.dumps(json.loads(connection) | {"uid": uid})


@as_root
def test_a_listener_that_another_user_holds_receives_no_bytes(helper, serve, take_over, kind):
    server = serve(kind)
    # An advertisement cannot vouch for the other user.
    file = helper.publish(expecting(server.connection, NOBODY))
    stranger = take_over(server)

    done = helper("who")

    assert (bytes_received(stranger), done.returncode, file.exists()) == (0, 1, True)
    assert done.stderr.startswith("Could not reach Buzz: ")
    assert f"another user (uid {NOBODY}, not 0)" in done.stderr


@as_root
def test_a_listener_taken_between_discovery_and_the_call_receives_no_bytes(helper, serve, take_over, kind):
    server = serve(kind)
    file = helper.publish(server.connection)
    strangers = []
    server.before_reply = lambda request: strangers.append(take_over(server))

    done = helper("say", "--text", "private")

    assert server.methods == ["tools/list"]
    assert (bytes_received(strangers[0]), done.returncode, file.exists()) == (0, 1, True)


@as_root
def test_an_inherited_connection_may_name_another_user(helper, serve, take_over, kind):
    server = serve(kind)
    stranger = take_over(server)

    helper("who", connection=expecting(server.connection, NOBODY))

    assert bytes_received(stranger) > 0


@pytest.mark.parametrize("words", [["who"], ["--mcp"], ["--launch", "true"]], ids=lambda words: words[0])
def test_an_inherited_connection_is_checked_on_every_way_in(helper, serve, words):
    server = serve("unix")
    connection = expecting(server.connection, os.geteuid() + 1)

    done = helper(*words, connection=connection, input='{"id": 1, "method": "tools/list"}\n')

    assert (done.returncode, server.requests) == (1, [])
    assert "another user" in done.stderr


@as_root
def test_a_file_or_folder_that_another_user_owns_is_not_trusted(helper, serve):
    server = serve("unix")

    os.chown(helper.publish(server.connection), NOBODY, NOBODY)
    assert helper("who").stderr.startswith("No running Buzz")
    os.chown(helper.folder, NOBODY, NOBODY)
    assert "not a folder of your own" in helper("who").stderr
    assert server.clients == []


def test_a_connection_that_nobody_has_accepted_has_no_owner_yet():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        client.connect(listener.getsockname())
        with pytest.raises(OSError, match="no process accepted"):
            peer.peer_uid(client, deadline=0)
        with listener.accept()[0]:
            assert peer.peer_uid(client, time.monotonic() + 30) == os.geteuid()


def test_a_server_on_an_ipv6_socket_is_recognised(helper, serve):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this system has no IPv6")

    assert helper("who", connection=serve("http", family=socket.AF_INET6).connection).stdout == "only {}\n"


def test_when_the_check_cannot_be_made_nothing_is_sent_and_the_file_stays(helper, serve, monkeypatch):
    monkeypatch.setenv("HOME", str(helper.home))
    monkeypatch.setattr(peer, "TCP_TABLES", (helper.home / "missing",) * 2)
    server = serve("http")
    file = helper.publish(server.connection)

    with pytest.raises(HelperError, match=r"could not be checked \(.*missing\)"):
        all_tools(None)
    assert (server.requests, file.exists()) == ([], True)
