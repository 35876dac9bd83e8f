"""Everything that happens before the model library is loaded."""

import subprocess
import sys

import pytest

from gateway import __version__
from gateway.acp.classify import classify_error
from gateway.assistant.errors import Failure
from gateway.assistant.settings import Settings
from gateway.model.outcome import FailureKind
from tests.assistant.rig import COMMAND, ROOT, assistant

LOCAL = {"OPENAI_COMPAT_BASE_URL": "http://127.0.0.1:1/v1", "OPENAI_COMPAT_MODEL": "small"}


def test_initialize_needs_no_library_and_a_session_names_the_missing_extra(tmp_path):
    without_packages = [sys.executable, "-S", *COMMAND[1:]]
    with assistant(tmp_path, without_packages, **LOCAL) as agent:
        assert agent.ask("initialize", protocolVersion=2) == {
            "protocolVersion": 1,
            "agentInfo": {"name": "buzz-gateway-assistant", "version": __version__},
            "agentCapabilities": {
                "promptCapabilities": {"image": True, "embeddedContext": True},
                "mcpCapabilities": {"http": True, "sse": True},
                "sessionCapabilities": {"systemPrompt": {}, "close": {}, "resume": {}},
            },
            "_meta": {"steering": {"supported": True}},
        }
        error = agent.open()
        assert "buzz-gateway[assistant]" in error["message"]
        assert error["data"] == {"errorKind": "bad_setup"}


def test_a_missing_key_is_an_auth_error_at_the_first_session(tmp_path):
    with assistant(tmp_path) as agent:
        error = agent.open()
        assert (error["code"], error["data"]) == (-32001, {"errorKind": "authentication_failed"})
        assert "ANTHROPIC_API_KEY" in error["message"]
        agent.cancel()
        assert agent.prompt()["code"] == -32602
        assert agent.ask("session/load")["code"] == -32601


@pytest.mark.parametrize(("flag", "shown"), [("--help", "ANTHROPIC_API_KEY"), ("--version", __version__)])
def test_help_and_version(flag, shown):
    assert shown in subprocess.check_output([*COMMAND, flag], cwd=ROOT, text=True)


@pytest.mark.parametrize("stream", ["stdin", "stdout"])
def test_a_file_in_place_of_a_pipe_is_explained(tmp_path, stream):
    with (tmp_path / "file").open("w+") as file:
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, stream: file}
        ended = subprocess.run(COMMAND, cwd=ROOT, text=True, stderr=subprocess.PIPE, **streams)
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert "ACP client" in ended.stderr


def test_an_empty_input_is_explained_too():
    ended = subprocess.run(COMMAND, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    assert (ended.returncode, ended.stderr.count(b"\n")) == (1, 1)


@pytest.mark.parametrize(
    ("env", "provider", "model"),
    [
        ({"ANTHROPIC_API_KEY": "k", "OPENAI_COMPAT_API_KEY": " "}, "anthropic", "claude-sonnet-5-5"),
        ({"OPENAI_COMPAT_API_KEY": "k"}, "openai", "gpt-5.5"),
        (LOCAL, "openai", "small"),
        (LOCAL | {"BUZZ_AGENT_MODEL": "large"}, "openai", "large"),
        (LOCAL | {"ANTHROPIC_API_KEY": "k", "BUZZ_AGENT_PROVIDER": "OpenAI"}, "openai", "small"),
    ],
)
def test_the_provider_follows_from_what_is_set(env, provider, model):
    settings = Settings(env)
    assert (settings.provider, settings.model) == (provider, model)


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({"ANTHROPIC_API_KEY": "k", "OPENAI_COMPAT_API_KEY": "k"}, ["BUZZ_AGENT_PROVIDER"]),
        ({"BUZZ_AGENT_PROVIDER": "other"}, ["'other'", "anthropic or openai"]),
        ({"BUZZ_AGENT_PROVIDER": "openai"}, ["OPENAI_COMPAT_API_KEY"]),
        ({"ANTHROPIC_API_KEY": "secret\nsecret"}, ["ANTHROPIC_API_KEY"]),
        ({"OPENAI_COMPAT_BASE_URL": "localhost:8080"}, ["Set OPENAI_COMPAT_BASE_URL", "OPENAI_COMPAT_MODEL"]),
        (
            LOCAL | {"BUZZ_AGENT_MAX_ROUNDS": "many", "BUZZ_AGENT_MAX_PARALLEL_TOOLS": "0"},
            ["BUZZ_AGENT_MAX_ROUNDS", "BUZZ_AGENT_MAX_PARALLEL_TOOLS"],
        ),
    ],
)
def test_bad_settings_are_all_named_and_keys_never_shown(env, named):
    with pytest.raises(Failure) as raised:
        Settings(env)
    assert [name for name in named if name not in raised.value.message] == []
    assert "secret" not in raised.value.message
    assert classify_error(raised.value, now=0).kind in (FailureKind.SETUP, FailureKind.AUTH), "it is retried"
