"""`buzz-gateway console` as a command. tests/console has its pages."""

import socket
import subprocess
import urllib.request

from gateway.store.engine import open_engine
from tests.store.sample import restore
from tests.support.gateway import BIN


def test_it_serves_with_the_token_from_a_file_and_stops_with_0(cli, tmp_path):
    open_engine(tmp_path, None).dispose()
    (tmp_path / "token").write_bytes("\ufeffa long & gr\u00fcn token\r\n".encode())
    command = [BIN / "buzz-gateway", "console", "--listen", "0", "--console-token-file", tmp_path / "token"]
    browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor, urllib.request.ProxyHandler({}))

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as console:
        try:
            link = console.stdout.readline().split()[-1]
            assert link.startswith("http://127.0.0.1:")
            assert link.endswith("/?token=a%20long%20%26%20gr%C3%BCn%20token")
            assert b"No agents yet" in browser.open(link).read()
        finally:
            console.terminate()
        assert (console.communicate(), console.returncode) == (("", ""), 0)


def test_what_cannot_work_is_refused_with_its_fix(cli, tmp_path):
    assert "There is no store" in cli("console", code=1)
    for address in ("off", "127.0..1:9465"):
        assert "HOST:PORT" in cli("console", "--listen", address, code=2)
    assert "not a URL" in cli("console", "--allow-host", "https://console.example", code=2)
    assert "BUZZ_GATEWAY_CONSOLE_TOKEN" in cli("console", "--no-link", code=2)
    restore("0001", tmp_path)
    assert "buzz-gateway migrate" in cli("console", code=1)


def test_a_port_that_is_taken_is_named(cli, tmp_path):
    open_engine(tmp_path, None).dispose()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [BIN / "buzz-gateway", "console", "--listen", str(taken.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "Give --listen a free address" in done.stderr
