"""`models`, `auth-methods` and `authenticate`."""

import json
import os

import pytest

from tests.support.command import command
from tests.support.gateway import SCRIPTED_AGENT

__all__ = ["command"]

AGENT = ("--agent-command", SCRIPTED_AGENT)


async def test_models_are_listed_with_the_current_one_marked(command):
    code, out, _ = await command("models", *AGENT)
    assert (code, out.splitlines()[1:]) == (0, ["  small (current)", "  large"])


async def test_models_as_json_have_the_shape_that_the_desktop_app_reads(command):
    listing = json.loads((await command("models", "--json", *AGENT))[1])
    assert (listing["agent"].keys(), listing["unstable"]) == ({"name", "version"}, None)
    (option,) = listing["stable"]["configOptions"]
    assert [each["value"] for each in option["options"]] == ["small", "large"]


async def test_a_listed_login_method_is_sent_and_any_other_is_refused(command, monkeypatch, tmp_path):
    monkeypatch.setenv("SCRIPTED_LOG", str(log := tmp_path / "agent.jsonl"))
    (method,) = json.loads((await command("auth-methods", "--json", *AGENT))[1])["methods"]
    assert (await command("auth-methods", *AGENT))[1] == f"{method['id']}\t{method['name']}\n"

    authenticate = ("authenticate", *AGENT, "--pass-env", "SCRIPTED_LOG", "--method-id")
    code, _, err = await command(*authenticate, "other")
    assert (code, f"It offers: {method['id']}" in err) == (1, True)
    assert await command(*authenticate, method["id"]) == (0, "", "")
    sent = [json.loads(line)["message"] for line in log.read_text().splitlines()]
    assert [each["params"] for each in sent if each["method"] == "authenticate"] == [
        {"methodId": method["id"]}
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run processes as other users")
async def test_a_login_is_made_as_the_workers_user_even_before_the_workspace_exists(command):
    code, _, err = await command(
        *("authenticate", "--method-id", "any", "--worker-user", "54321", "--workspace", "missing"),
        *("--agent-command", "/bin/sh", "--agent-args", "-c,ls && exit $(($(id -u) % 100))"),
    )
    assert (code, "status 21" in err) == (1, True), err


@pytest.mark.parametrize("name", ["models", "auth-methods"])
async def test_a_missing_program_exits_with_1(command, name):
    code, out, err = await command(name, "--agent-command", "no-such-agent")
    assert (code, out) == (1, "")
    assert err.startswith("error: Cannot find the command no-such-agent")
