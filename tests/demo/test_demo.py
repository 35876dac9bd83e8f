"""`buzz-gateway demo`, as the real program."""

import contextlib
import os
import re
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

from gateway.demo.harness import STAND_IN, StepFailed, open_harness
from gateway.demo.question import ask
from gateway.demo.walkthrough import Walkthrough
from gateway.store.engine import SQLITE_FILE
from tests.support.gateway import BIN, SCRIPTED_AGENT
from tests.support.people import AGENT
from tests.support.waiting import until

SCRIPTED = {"BUZZ_ACP_AGENT_COMMAND": str(SCRIPTED_AGENT)}
README = Path(__file__).parents[2] / "README.md"


def steady(output):
    """Its words, without the ids, times and dates that differ from run to run."""
    return re.sub(r"[0-9a-f]{12,}|[\d.]+ seconds?|on \w+day [^)]+\)", "…", " ".join(output.split())).split()


@pytest.fixture
def demo(tmp_path):
    def start(*arguments, **variables):
        folders = dict.fromkeys(("HOME", "TMPDIR"), str(tmp_path))
        return subprocess.Popen(
            [BIN / "buzz-gateway", "demo", *arguments],
            env={"PATH": os.environ["PATH"], **folders, **variables},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    return start


def test_the_walkthrough_prints_what_the_readme_shows_whatever_the_users_settings_and_nothing_is_left(
    demo, tmp_path
):
    settings = {
        "BUZZ_PRIVATE_KEY": AGENT.nsec,
        "BUZZ_ACP_RESPOND_TO": "anyone",
        "BUZZ_ACP_AGENTS": "many",
        "BUZZ_GATEWAY_DATA_DIR": str(tmp_path / "store"),
    }
    process = demo(**settings)
    out, err = process.communicate()

    assert (process.returncode, err) == (0, "")
    assert steady(out) == steady(README.read_text().partition("```text\n")[2].partition("```")[0])
    assert max(map(len, out.splitlines())) <= 100
    assert "\x1b" not in out
    assert list(tmp_path.iterdir()) == []


def test_a_message_prints_only_its_answer_as_text(demo):
    process = demo("--message", "Grüße \x1b[31m\nContent: a second line")
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    assert re.fullmatch(r'Stand-in: I read "Grüße [^\x1b]* a second line"\n', out)


async def test_a_signal_ends_it_with_1_and_nothing_left(demo, tmp_path):
    process = demo("--agent-command", SCRIPTED_AGENT, "--message", "[[dump started]] [[hang]]")
    await until(lambda: list(tmp_path.glob("*/workspace/started")), 60)
    process.send_signal(signal.SIGTERM)
    assert process.communicate() == ("", "error: stopped before it was done.\n")
    assert process.returncode == 1
    assert list(tmp_path.iterdir()) == []


async def test_a_failure_of_the_users_agent_is_explained_without_retries():
    async with open_harness(SCRIPTED, os.environ) as harness:
        for error, words in (
            ("server", "API Error: 500"),
            ("auth", "not logged in"),
            ("quota", "usage limit"),
        ):
            with pytest.raises(StepFailed, match=words):
                await ask(harness, f"[[error {error}]]", "scripted")


async def test_a_missing_program_is_named():
    async with open_harness({"BUZZ_ACP_AGENT_COMMAND": "no-such-agent"}, os.environ) as harness:
        with pytest.raises(StepFailed, match="Cannot find the command no-such-agent"):
            await ask(harness, "hello", "no-such-agent")


async def test_the_users_agent_gets_its_provider_variables_and_no_key(tmp_path):
    (claude := tmp_path / "claude-agent-acp").symlink_to(SCRIPTED_AGENT)
    worker = {"BUZZ_ACP_AGENT_COMMAND": str(claude)}
    provider = {"ANTHROPIC_API_KEY": "dummy", "BUZZ_AGENT_PROVIDER": "anthropic"}
    async with open_harness(worker, {**os.environ, **provider, "BUZZ_PRIVATE_KEY": AGENT.nsec}) as harness:
        dump = (harness.workspace / await ask(harness, "[[dump]]", "scripted")).read_text()
    assert all(name in dump for name in (*provider, "CLAUDE_CODE_MAX_RETRIES"))
    assert "nsec1" not in dump


async def test_the_walkthrough_fails_when_the_store_contradicts_it():
    class Silent:
        heading = message = record = staticmethod(lambda *_: None)

    async with open_harness(STAND_IN, os.environ) as harness:
        harness.sibling = harness.owner
        with pytest.raises(StepFailed, match="admitted as owner"):
            await Walkthrough(harness, Silent()).run()


async def test_the_stand_in_reports_a_model_and_usage_for_the_console():
    async with open_harness(STAND_IN, os.environ) as harness:
        await ask(harness, "hello", "the stand-in")
        with contextlib.closing(sqlite3.connect(harness.data_dir / SQLITE_FILE)) as store:
            turns = store.execute("SELECT model, input_tokens > 0, output_tokens, usd FROM turns").fetchall()
    assert turns == [("made-up-model", 1, 4, 0.01)]
