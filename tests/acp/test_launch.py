import json
import os
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from gateway.acp.agents import KNOWN_VARIABLES
from gateway.acp.launch import identity_environment, make_launch, session_title
from gateway.nostr.keys import Keys, npub

KEYS = Keys(b"\x07" * 32)
ROOT = "abcdef0123456789"


def identity(tmp_path, **changes):
    inherited = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)} | changes.pop("inherited", {})
    settings = {"relay_url": "wss://relay.example:8443/", "auth_tag": '["auth"]', "display_name": "Duncan"}
    settings |= {"git_identity": "agent", "share_key": False, "key_dir": tmp_path / "keys"}
    return identity_environment(KEYS, inherited=inherited, **settings | changes)


def git(tmp_path, env, *args):
    return subprocess.run(
        ["git", *args], cwd=tmp_path, env=env, capture_output=True, text=True
    ).stdout.strip()


@pytest.mark.parametrize(
    ("command", "args", "expected"),
    [
        ("goose", [], ["acp"]),
        ("/opt/Claude_Agent ACP.exe", ["ACP"], []),
        ("codex-acp", ["acp"], []),
        ("codex-acp", [" -c ", "", "x"], ["-c", "x"]),
        ("buzz-agent", ["acp"], []),
        ("buzz-gateway-assistant", ["acp"], []),
        ("gemini", ["acp"], ["--acp"]),
        ("hermes", ["acp"], ["acp"]),
        ("hermes-acp", ["acp"], []),
        ("other-acp", ["acp"], ["acp"]),
    ],
)
def test_default_arguments_fit_the_agent(command, args, expected):
    launch = make_launch(command, args, prefix=["/bin/nice"], env={}, cwd=Path("/"))

    assert launch.argv == ("/bin/nice", command, *expected)


def test_a_relative_command_is_found_from_the_gateways_folder():
    assert make_launch("./agent", [], env={}, cwd=Path("/")).argv == (str(Path.cwd() / "agent"),)


def test_an_agents_tweaks_keep_what_the_operator_set():
    def env(command, **given):
        return make_launch(command, [], env=given, cwd=Path("/")).env

    closed = '{"model": "m", "sandbox_workspace_write": {"network_access": false}}'
    assert env("hermes-acp") == {"HERMES_ACP_SKIP_CONFIGURED_MCP": "1"}
    assert env("hermes-acp", HERMES_ACP_SKIP_CONFIGURED_MCP="0") == {"HERMES_ACP_SKIP_CONFIGURED_MCP": "0"}
    assert json.loads(env("codex-acp")["CODEX_CONFIG"]) == {
        "sandbox_workspace_write": {"network_access": True},
        "features": {"goals": False, "default_mode_request_user_input": True},
        "tools": {"update_plan": {"enabled": True}},
    }
    for relay, is_open in (({}, False), ({"BUZZ_RELAY_URL": "x"}, True)):
        config = json.loads(env("codex-acp", CODEX_CONFIG=closed, **relay)["CODEX_CONFIG"])
        assert (config["model"], config["sandbox_workspace_write"]) == ("m", {"network_access": is_open})
    for goals in ('{"features": {"goals": true}}', '{"features.goals": true}'):
        assert '"goals": false' not in env("codex-acp", CODEX_CONFIG=goals)["CODEX_CONFIG"]
    suggestion = "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION"
    assert env("claude-agent-acp")[suggestion] == "false"
    assert env("claude-agent-acp", **{suggestion: "true"})[suggestion] == "true"


@pytest.mark.parametrize(
    "name", ["BUZZ_PRIVATE_KEY", "NOSTR_PRIVATE_KEY", "AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN"]
)
def test_no_general_secret_is_a_known_variable(name):
    assert not any(fnmatchcase(name, pattern) for pattern in KNOWN_VARIABLES)


@pytest.mark.parametrize(
    ("name", "channel", "root", "title"),
    [
        (" Dun\0can\n", "gene\x1cral \t chat", None, "Duncan · #general chat"),
        ("Duncan", None, None, "Duncan"),
        ("Duncan", "unknown", None, "Duncan"),
        ("Duncan", "c" * 99, None, "Duncan · #" + "c" * 70),
        ("Duncan", "c" * 99, ROOT, "Duncan · #" + "c" * 59 + " · abcdef01"),
        ("n" * 76, "general", None, "n" * 76),
        ("n" * 99, "general", ROOT, "n" * 69 + " · abcdef01"),
        ("\x07 ", "general", ROOT, None),
        (None, "general", None, None),
    ],
)
def test_session_titles(name, channel, root, title):
    assert session_title(name, channel, root) == title


@pytest.mark.parametrize(
    ("display_name", "author"),
    [
        ("Duncan <evil@x.com>", "Duncan evil@x.com"),
        ("Dun\u200bcan\0\u202e\n Idaho", "Duncan Idaho"),
        ("O'Brien", "O'Brien"),
        ("é" * 99, "é" * 80),
        *[(name, npub(KEYS.pubkey)) for name in (";;", "\u200b", "\u202e", None)],
    ],
)
def test_git_commits_under_the_cleaned_name_and_the_key(tmp_path, display_name, author):
    env = identity(tmp_path, display_name=display_name, inherited={"GIT_AUTHOR_NAME": "The operator"})
    git(tmp_path, env, "init")
    git(tmp_path, env, "commit", "--allow-empty", "-m", "test")

    assert git(tmp_path, env, "log", "--format=%an|%ae") == f"{author}|{KEYS.pubkey}@relay.example"


def test_the_key_stays_away_unless_it_is_shared(tmp_path):
    env = identity(tmp_path, relay_url="ws://127.0.0.1:3000")

    assert not any(
        secret in str(env) for secret in (KEYS.nsec, KEYS.secret.hex(), "auth", "gpg", "credential")
    )
    assert not (tmp_path / "keys").exists()
    assert git(tmp_path, env, "config", "user.email") == f"{KEYS.pubkey}@buzz"


def test_a_shared_key_signs_and_is_offered_to_the_relay_alone(tmp_path):
    earlier = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.pager", "GIT_CONFIG_VALUE_0": "cat"}
    env = identity(tmp_path, share_key=True, inherited=earlier)
    key_file = Path(git(tmp_path, env, "config", "nostr.keyfile"))

    def helper(url):
        return git(tmp_path, env, "config", "--get-urlmatch", "credential.helper", url)

    assert (env["BUZZ_PRIVATE_KEY"], env["BUZZ_AUTH_TAG"], key_file.read_text()) == (
        KEYS.nsec,
        '["auth"]',
        KEYS.nsec,
    )
    assert (key_file.stat().st_mode & 0o777, key_file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert [git(tmp_path, env, "config", key) for key in ("core.pager", "commit.gpgSign")] == ["cat", "true"]
    assert helper("https://relay.example:8443/git/a/b") == "nostr"
    assert helper("https://other.example/git/a/b") != "nostr"


def test_the_users_own_git_identity_is_left_alone(tmp_path):
    env = identity(
        tmp_path, git_identity="user", share_key=True, inherited={"GIT_AUTHOR_NAME": "The operator"}
    )

    assert env["GIT_AUTHOR_NAME"] == "The operator"
    assert not {"user.name", "commit.gpgSign"} & set(env.values())
