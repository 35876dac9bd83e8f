"""The command's frame, `check` and `keygen`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from gateway import __version__
from gateway.cli.main import _command_first, app, main
from gateway.nostr.keys import Keys
from tests.config.loading import TAG_JSON
from tests.support.people import AGENT, OWNER

KEY = ("--private-key", AGENT.nsec)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("BUZZ_")]:
        monkeypatch.delenv(name)

    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        return caught.value.code, *capsys.readouterr()

    return run


def test_version(cli):
    assert cli("--version") == (0, f"buzz-gateway {__version__}\n", "")


@pytest.mark.parametrize("command", [(), ("dead-letters", "replay")])
def test_help_shows_no_value_for_a_switch(cli, command):
    code, out, _ = cli(*command, "--help")

    assert (code, "Show this message" in out, "<bool>" in out) == (0, True, False)


def test_flags_take_buzz_acps_forms_before_or_after_the_command(cli):
    Path("check").write_text(f"BUZZ_PRIVATE_KEY={AGENT.nsec}")

    code, out, _ = cli(
        *("--env-file", "check", "--no-typing", "check", "--json"),
        *("--agent-args=-c,x", "--agent-args", "y", "--turn-timeout", "9", "--listen", "off"),
    )

    shown = json.loads(out)
    (agent,) = shown["agents"]
    assert (code, agent["pubkey"], shown["service"]["listen"]) == (0, AGENT.pubkey, None)
    assert (agent["typing"], agent["agent_args"], agent["idle_timeout"]) == (False, ["-c", "x", "y"], 9)


@pytest.mark.parametrize(
    ("given", "run"),
    [([], ["run"]), (["--model", "check"], ["run", "--model", "check"]), (["--help"], ["--help"])],
)
def test_run_is_the_default_command(given, run):
    assert _command_first(typer.main.get_command(app), given) == run


def test_a_single_task_is_not_offered(cli):
    code, _, err = cli("run", "--task", "-")

    assert (code, "not offered" in err) == (2, True)


def test_all_bad_settings_are_reported_together(cli):
    Path("a.env").write_text("BUZZ_PRIVAT_KEY=hunter2\nBUZZ_ACP_DEDUP=x\nBUZZ_GATEWAY_LISTEN=x")

    code, out, err = cli("check", "--env-file", "a.env", "--agents", "99")

    assert (code, out, err.count("error: ")) == (2, "", 4)
    for part in (
        "--agents",
        "BUZZ_ACP_DEDUP (a.env, line 2)",
        "BUZZ_GATEWAY_LISTEN",
        "mean BUZZ_PRIVATE_KEY?",
    ):
        assert part in err
    assert "hunter2" not in err


@pytest.mark.parametrize("before", [(), ("check",), ("--privat-key",)])
def test_a_stray_key_is_not_echoed_in_a_usage_error(cli, before):
    code, out, err = cli(*before, AGENT.nsec)

    assert code == 2
    assert AGENT.nsec not in out + err


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_check_masks_every_secret(cli, form):
    servers = {
        "a": {"command": "x", "args": ["--api-key", "hunter2", "--token=hunter2"], "env": {"K": "hunter2"}},
        "b": {"url": "https://b.example/?key=hunter2", "headers": {"H": "hunter2"}},
    }
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    Path("a.env").write_text(
        "TOKEN=hunter2\nBUZZ_GATEWAY_DATABASE_URL=postgres://u:hunter2@db?password=hunter2\n"
        "BUZZ_GATEWAY_CONSOLE_TOKEN=hunter2"
    )

    code, out, err = cli(
        *("check", *form, *KEY, "--env-file", "a.env", "--mcp-config", "mcp.json"),
        *("--system-prompt", AGENT.secret.hex(), "--model", OWNER.nsec),
    )

    assert (code, "TOKEN" in out) == (0, True)
    assert not any(secret in out + err for secret in ("hunter2", "nsec1", AGENT.secret.hex()))


def test_text_stays_text(cli):
    _, out, _ = cli("check", *KEY, "--model", "[/bold]:smile:\x1b[2J")
    _, _, err = cli("check", "--env-file", "\x1b[2J")

    assert "[/bold]:smile:" in out
    assert "\x1b" not in out + err


@pytest.mark.parametrize(
    "needs_cli",
    [("--mcp-command", "/bin/buzz-dev-mcp"), ("--system-prompt", "Reply with buzz messages send.")],
)
def test_check_warns_of_the_buzz_cli_unless_the_key_is_shared(cli, needs_cli):
    assert "BUZZ_GATEWAY_SHARE_KEY" in cli("check", *KEY, *needs_cli)[2]
    assert "BUZZ_GATEWAY_SHARE_KEY" not in cli("check", *KEY, *needs_cli, "--share-key")[2]


def test_check_warns_that_commits_fail_without_the_signing_program(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "git-sign-nostr" in cli("check", *KEY, "--share-key")[2]

    Path("git-sign-nostr").touch(0o700)
    assert "git-sign-nostr" not in cli("check", *KEY, "--share-key")[2]


def test_check_shows_the_good_agents_and_fails_for_a_broken_one(cli):
    cli("keygen", "--output", "good.env")
    Path("bad.env").write_text("")

    code, out, err = cli("check", "--json", "--agents-dir", ".")

    shown = json.loads(out)
    assert (code, [agent["name"] for agent in shown["agents"]], shown["broken"]) == (2, ["good"], ["bad"])
    assert "agent bad: BUZZ_PRIVATE_KEY" in err


def test_keygen_prints_an_env_file_or_json(cli):
    text = cli("keygen")[1]
    made = json.loads(cli("keygen", "--json")[1])

    assert Keys.parse(text.rpartition("BUZZ_PRIVATE_KEY=")[2]).pubkey in text
    assert Keys.parse(made["nsec"]).pubkey == made["pubkey"]


def test_keygen_to_a_file_prints_no_secret_and_keeps_an_old_key(cli):
    code, out, _ = cli("keygen", "--output", "a.env")
    first = Path("a.env").read_text()

    assert (code, "nsec1" in out, "nsec1" in first) == (0, False, True)
    assert cli("keygen", "--output", "a.env")[0] == 2
    assert Path("a.env").read_text() == first


def test_starting_the_command_imports_nothing_heavy():
    program = (
        "import sys, gateway.cli.main; from gateway.config.load import *; load_service(Sources(environ={}));"
        "heavy = {'aiohttp', 'coincurve', 'cryptography', 'lark', 'sqlalchemy', 'structlog'};"
        "print(*heavy & set(sys.modules))"
    )

    loaded = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True
    )

    assert loaded.split() == []


@pytest.mark.parametrize("tag", [TAG_JSON[:-20], TAG_JSON[:-12] + '"]', TAG_JSON[:-10] + '00000000"]'])
def test_a_damaged_auth_tag_fails_the_check_although_an_owner_is_named(cli, tag):
    given = ("check", *KEY, "--agent-owner", OWNER.pubkey, "--auth-tag")

    code, out, err = cli(*given, tag)

    assert (code, "error: agent default: BUZZ_AUTH_TAG" in err, "are valid" in out) == (2, True, False)
    assert cli(*given, TAG_JSON)[0] == 0


def test_check_names_each_secret_that_a_sandboxed_worker_is_given_and_shows_none(
    cli, sandbox, tier, monkeypatch
):
    Path(".claude").mkdir()
    Path(".claude/.credentials.json").write_text("a login")
    server = {"command": "true", "env": {"TRACKER": "hidden-1"}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"tracker": server}}))
    Path("a.env").write_text("OPENAI_API_KEY=sk-hidden-2-0123456789\nGITHUB_TOKEN=hidden-3\nEDITOR=vi")
    monkeypatch.setattr(os, "environ", {"HOME": str(Path.cwd()), **sandbox})

    code, out, _ = cli(
        *("check", "--json", *KEY, "--env-file", "a.env", "--workspace", "work", "--mcp-config", "mcp.json"),
        *("--agent-command", "claude-agent-acp", "--pass-env", "GITHUB_TOKEN,EDITOR"),
    )

    (agent,) = json.loads(out)["agents"]
    assert (code, "hidden-" in out, agent["sandbox_tier"]) == (0, False, tier)
    assert agent["sandbox_proxied_keys"] == ["OPENAI_API_KEY"]
    assert agent["sandbox_secrets_given"] == [
        "GITHUB_TOKEN",
        f"the login {Path.cwd()}/.claude/.credentials.json",
        "TRACKER of the MCP server tracker",
    ]
    assert bool(agent["sandbox_not_enforced"]) == (tier == "Landlock")
