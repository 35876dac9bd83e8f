"""A stand-in for an ACP agent: it speaks the protocol, has no model, and only says what it was given.

It runs as a script, on the standard library alone. The demo directs it with files in its working folder.
In a checkout, it commits what it was told and proposes that. Asked to do something later, it sets a schedule.
Its model name, tokens and cost are made up, so that the console has something to show.
"""

import itertools
import json
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

BUSY_FILE = "busy"
"""While this exists, a turn does not end."""
WORKING_FILE = "working"
"""Made when a turn is being kept from ending."""
LOGGED_OUT_FILE = "logged-out"
"""While this exists, a prompt fails as it does when a login has expired."""

# A message's further lines are indented, so its text cannot pose as another message.
_CONTENT = re.compile(r"^Content: (.*(?:\n[ \t].*)*)", re.MULTILINE)
_LATER = re.compile(r"In (\d+) seconds?: (.+)")
_session_numbers = itertools.count(1)
_folders: dict[str, Path] = {}
_turns: Counter[str] = Counter()


def answer_to(prompt: str) -> str:
    texts = [" ".join(text.split()) for text in _CONTENT.findall(prompt)]
    if len(texts) == 1 and (later := _LATER.fullmatch(texts[0])):
        return _schedule(later[2], later[1])
    if len(texts) == 1:
        return f'Stand-in: I read "{texts[0]}"'
    return f"Stand-in: I read {len(texts)} messages in one prompt."


def _schedule(text: str, seconds: str) -> str:
    done = _run("buzz-agent-command", "schedule", f"--text={text}", f"--in-seconds={seconds}")
    return _failure(done) if done.returncode else f"Stand-in: I will, on {json.loads(done.stdout)['next']}."


def _propose(checkout: Path, title: str) -> str:
    with (checkout / "NOTES.md").open("a", encoding="utf-8") as notes:
        notes.write(f"{title}\n")
    for command in (
        ["git", "commit", "--all", "--no-gpg-sign", "--no-verify", f"--message={title}"],
        ["buzz-agent-command", "open_pull_request", f"--title={title}"],
    ):
        if (done := _run(*command, folder=checkout)).returncode:
            return _failure(done)
    return "NO_REPLY"


def _run(*command: str, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def _failure(done: subprocess.CompletedProcess[str]) -> str:
    return f"Stand-in: {done.args[0]} failed: {done.stderr}{done.stdout}"


def _send(**fields: Any) -> None:
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def _turn(params: dict[str, Any]) -> dict[str, Any]:
    if Path(LOGGED_OUT_FILE).exists():
        return {"error": {"code": -32603, "message": "API Error: 401 the login has expired"}}
    if Path(BUSY_FILE).exists():
        steps = {"Fetch the sources": "completed", "Build": "in_progress", "Report": "pending"}
        entries = [
            {"content": text, "priority": "medium", "status": status} for text, status in steps.items()
        ]
        plan = {"sessionUpdate": "plan", "entries": entries}
        _send(method="session/update", params={"sessionId": params["sessionId"], "update": plan})
    while Path(BUSY_FILE).exists():
        Path(WORKING_FILE).touch()
        time.sleep(0.02)
    prompt = "\n".join(block.get("text", "") for block in params["prompt"])
    folder = _folders[params["sessionId"]]
    text = _propose(folder, _CONTENT.findall(prompt)[-1]) if (folder / ".git").exists() else answer_to(prompt)
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    _send(method="session/update", params={"sessionId": params["sessionId"], "update": update})
    usage = _make_up_usage(params["sessionId"], prompt, text)
    return {"result": {"stopReason": "end_turn", "usage": usage}}


def _make_up_usage(session: str, prompt: str, answer: str) -> dict[str, int]:
    """A token for each word, and a cent for each turn. ACP reports the cost as the session's total."""
    _turns[session] += 1
    update = {"sessionUpdate": "usage_update", "cost": {"amount": _turns[session] / 100, "currency": "USD"}}
    _send(method="session/update", params={"sessionId": session, "update": update})
    return {"inputTokens": len(prompt.split()), "outputTokens": len(answer.split())}


def _reply_to(method: str, params: dict[str, Any]) -> dict[str, Any]:
    match method:
        case "initialize":
            return {"result": {"protocolVersion": 1, "agentInfo": {"name": "stand-in", "version": "1"}}}
        case "session/new":
            _folders[session := f"stand-in-{next(_session_numbers)}"] = Path(params["cwd"])
            return {"result": {"sessionId": session, "models": {"currentModelId": "made-up-model"}}}
        case "session/prompt":
            return _turn(params)
        case _:
            return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if "id" in request and "method" in request:
            _send(id=request["id"], **_reply_to(request["method"], request.get("params", {})))
