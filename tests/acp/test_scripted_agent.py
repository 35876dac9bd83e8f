"""The scripted agent does what its docstring says, since other tests' verdicts rest on it."""

import json
import sys
from pathlib import Path

from gateway.model.outcome import Completed, FailureKind, StopReason
from tests.acp.driving import open_session, outcome_of

ECHO_SERVER = """
import json, sys
for message in map(json.loads, sys.stdin):
    if "id" in message:
        content = [{"type": "text", "text": json.dumps(message["params"].get("arguments"))}]
        print(json.dumps({"id": message["id"], "result": {"content": content}}), flush=True)
"""
WITH_HISTORY = """<thread-context included="1">
Event ID: 00
Content: [[crash]]
</thread-context>

<buzz-events count="2">
Event ID: aa
Content: hello
  Event ID: 11
Event ID: bb
</buzz-events>"""


async def test_answers(start):
    server = {"name": "echo", "command": sys.executable, "args": ["-ISc", ECHO_SERVER], "env": []}
    session = await open_session(await start(), mcp_servers=[server])

    assert await outcome_of(session, WITH_HISTORY) == Completed("answered aa bb")
    assert await outcome_of(session, "[[say a &lt;b&gt;\n  c]]") == Completed("a <b>\nc")
    assert await outcome_of(session, "[[empty]] [[stop refusal]]") == Completed("", StopReason.REFUSAL)
    assert await outcome_of(session, '[[tool echo {"a": [1]}]]') == Completed('{"a": [1]}')
    assert len((await outcome_of(session, "[[long 5000]]")).answer) == 5000
    assert "PATH" in json.loads(Path((await outcome_of(session, "[[dump]]")).answer).read_text())["env"]


async def test_failures(start, tmp_path):
    flag = tmp_path / "flag"
    session = await open_session(await start(fail=f"model {flag}", reply="fine", log=tmp_path / "log"))

    assert (await outcome_of(session, f"[[error auth until {flag}]]")).kind is FailureKind.AUTH
    assert await outcome_of(session, f"[[error auth until {tmp_path}]]") == Completed("fine")
    assert (await outcome_of(session, "[[error quota 60]]")).reset_at is not None
    assert (await outcome_of(session, "[[error context]]")).kind is FailureKind.CONTEXT
    flag.touch()
    assert (await outcome_of(session, "hello")).kind is FailureKind.MODEL
    assert (tmp_path / "log").read_text().count("session/prompt") == 5
