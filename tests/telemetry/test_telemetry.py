import json
import socket
import subprocess
import sys

import pytest
from structlog.testing import capture_logs

from gateway.telemetry import server
from gateway.telemetry.server import ListenError, serving


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        yield holder.getsockname()


@pytest.fixture
def logs(monkeypatch):
    with capture_logs() as captured:
        monkeypatch.setattr(server, "log", server.structlog.get_logger())
        yield captured


async def test_a_default_address_that_is_taken_only_warns(taken, logs):
    async with serving(taken, is_chosen=False, scrape=None, readiness=None):
        assert [(entry["event"], entry["log_level"]) for entry in logs] == [("not_listening", "warning")]


async def test_a_chosen_address_that_is_taken_fails_and_names_the_setting(taken):
    with pytest.raises(ListenError, match=f"{taken[1]}.*BUZZ_GATEWAY_LISTEN"):
        async with serving(taken, is_chosen=True, scrape=None, readiness=None):
            pass


async def test_off_listens_nowhere(logs):
    async with serving(None, is_chosen=True, scrape=None, readiness=None):
        assert logs == []


def logged(log_format):
    program = f"""
import logging, structlog
from gateway.telemetry.logs import configure_logs
configure_logs("info", {log_format!r})
structlog.get_logger().debug("hidden")
structlog.get_logger().info("ours", reason="a\\nb\\x1b[2J")
logging.getLogger("library").info("a whole frame")
logging.getLogger("library").warning("theirs")
"""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()


def test_logs_are_json_lines_off_a_terminal_and_libraries_only_warn():
    assert [json.loads(line)["event"] for line in logged("auto")] == ["ours", "theirs"]


def test_text_logs_keep_control_characters_from_the_terminal():
    ours, _ = logged("text")
    assert r"a\nb\x1b[2J" in ours
