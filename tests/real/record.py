"""Records a real agent for the tests that replay it: `python -m tests.real.record AGENT [CASE…]`."""

import asyncio
import json
import re
import sys
import tempfile
from pathlib import Path

from gateway.acp.launch import make_launch
from gateway.acp.worker import SessionSpec, Worker
from tests.acp.driving import Wire, send
from tests.support.model_server import running_model_server
from tests.support.real_agents import real_agent, shell_call
from tests.support.replay_agent import RECORDINGS

ERRORS = ("auth", "quota", "rate", "overloaded", "context", "model")
LONGEST_TEXT, LONGEST_LIST = 600, 8


def cases(name):
    """For each case, its permission mode and its prompts."""
    return {
        "turn": ("bypassPermissions", ["[[text]]", "[[think]]"]),
        "passages": ("bypassPermissions", [f"[[first {shell_call(name, 'echo hi')}]]"]),
        "denied": ("dontAsk", [f"[[tool {shell_call(name, 'touch proof')}]]"]),
        "cancel-stream": ("bypassPermissions", ["[[slow 80]]", "[[say next]]"]),
    } | {f"error-{kind}": ("bypassPermissions", [f"[[error {kind}]]"]) for kind in ERRORS}


def shortened(value):
    if isinstance(value, dict):
        return {key: "..." if key == "description" else shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return [shortened(each) for each in value[:LONGEST_LIST]]
    return value[:LONGEST_TEXT] if isinstance(value, str) else value


async def play(worker, wire, workspace, mode, prompts):
    session = await worker.open_session(SessionSpec(workspace, permission_mode=mode))
    for text in prompts:
        prompt = send(session, text, idle_timeout=300, max_duration=400)
        if text.startswith("[[slow"):
            await wire.until(lambda: "w1 " in str(wire.updates("agent_message_chunk")))
            prompt.cancel()
        print(text, (await prompt.result()).outcome, flush=True)
    await session.close()


async def record(name, chosen, folder, model_url):
    agent, wire, workspace = real_agent(name, folder / "home", model_url), Wire(), folder / "work"
    workspace.mkdir()
    launch = make_launch(agent.command, agent.args, env=agent.env, cwd=workspace)
    worker = await Worker.start(launch, tap=wire)
    greeting = list(wire.messages)
    (RECORDINGS / name).mkdir(exist_ok=True)
    try:
        for case in chosen or cases(name):
            wire.messages[:] = greeting
            await play(worker, wire, workspace, *cases(name)[case])
            lines = (
                json.dumps({"dir": "to_agent" if way == "sent" else "from_agent", "msg": shortened(message)})
                for way, message in wire.messages
            )
            text = "\n".join(lines).replace(str(folder), "/workspace")
            text = re.sub(r"(?<![\w/])/[\w./-]*/(?=node_modules/|bin/)", "/usr/", text)
            (RECORDINGS / name / f"{case}.jsonl").write_text(text + "\n")
    finally:
        await worker.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, running_model_server() as model:
        asyncio.run(record(sys.argv[1], sys.argv[2:], Path(scratch), model.url))
