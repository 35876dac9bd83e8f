"""From a mention that finds the pool asleep to the first request at the model, with real agents."""

import asyncio
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from bench import traffic
from bench.plan import GATEWAY, Plan
from bench.results import Check, Figure, Row, require
from bench.stage import Stage, staged
from gateway.nostr import kinds
from tests.support.model_server import ModelServer, running_model_server
from tests.support.real_agents import RealAgent, real_agent
from tests.support.waiting import until

_BARE = "bare"
_CHANNELS = traffic.channel_ids(1)
_PATIENCE_SECONDS = 60


async def measure(plan: Plan) -> Row:
    figures, checks = [], []
    notes = [
        "Bare, the agent is started, given a session with no tools or instructions, and prompted. The gateway also"
        " fetches context, and the agent starts the chat tools' server. Each trial is a new session."
    ]
    names = ["assistant", *(["claude"] if shutil.which("claude-agent-acp") else [])]
    if "claude" not in names:
        notes.append("Claude was not measured: claude-agent-acp is not on PATH.")
    for name in names:
        samples = await _trials(plan, name)
        through, bare = (Figure(f"{name}, {way}", "ms", samples[way]) for way in (GATEWAY, _BARE))
        figures += [through, bare]
        checks.append(Check.ratio(name, through, bare, 1.1))
    return Row("Mention to the first model request, from a sleeping pool", figures, checks, notes)


async def _trials(plan: Plan, name: str) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {GATEWAY: [], _BARE: []}
    with running_model_server() as model:
        async with staged(plan, _CHANNELS) as stage:
            agent = _agent(name, stage.folder / "home", model.url)
            settings = agent.env | {
                "BUZZ_ACP_AGENT_COMMAND": agent.command,
                "BUZZ_ACP_AGENT_ARGS": ",".join(agent.args),
                "BUZZ_ACP_LAZY_POOL": "true",
                "BUZZ_ACP_IDLE_POOL_SLEEP": "1",
                "BUZZ_ACP_SESSION_POLICY": "thread",
            }
            program = await stage.start(GATEWAY, **settings)
            for way in [_BARE, GATEWAY, *plan.alternating([_BARE, GATEWAY], times=2)]:
                model.requests.clear()
                began = await (_drive_bare(agent, stage, model) if way == _BARE else _mention(stage, model))
                samples[way].append((model.requests[0]["time"] - began) * 1000)
                while 'buzz_gateway_workers{agent="default"} 0' not in await program.get("/metrics"):
                    await asyncio.sleep(0.2)
                await program.quiet()
    # An agent fills its home at its first start.
    return {way: times[1:] for way, times in samples.items()}


def _agent(name: str, home: Path, model_url: str) -> RealAgent:
    if name == "claude":
        return real_agent(name, home, model_url)
    env = {"OPENAI_COMPAT_BASE_URL": f"{model_url}/v1", "OPENAI_COMPAT_MODEL": "mock-model"}
    return RealAgent(str(Path(sys.executable).with_name("buzz-gateway-assistant")), (), env)


async def _mention(stage: Stage, model: ModelServer) -> float:
    event, before = traffic.mention(_CHANNELS[0], text="[[text]] "), len(stage.relay.events(kinds.MESSAGE))
    began = time.time()
    await stage.send(event)
    await until(lambda: len(stage.relay.events(kinds.MESSAGE)) > before + 1, _PATIENCE_SECONDS, 0.1)
    require(model.requests, "the gateway answered without the model")
    return began


async def _drive_bare(agent: RealAgent, stage: Stage, model: ModelServer) -> float:
    began, pipe, folder = time.time(), asyncio.subprocess.PIPE, stage.folder / "workspace"
    process = await asyncio.create_subprocess_exec(
        agent.command,
        *agent.args,
        env=stage.environment(None) | agent.env,
        cwd=folder,
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.DEVNULL,
        limit=2**24,
        start_new_session=True,
    )

    async def call(method: str, **params: object) -> Any:
        assert process.stdin
        assert process.stdout
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        process.stdin.write(json.dumps(request).encode() + b"\n")
        while (reply := json.loads(await process.stdout.readline())).get("id") != method:
            pass
        require("result" in reply, f"the agent refused {method}: {reply}")
        return reply["result"]

    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await call("initialize", protocolVersion=1, clientCapabilities={})
            session = await call("session/new", cwd=str(folder), mcpServers=[])
            await call(
                "session/prompt",
                sessionId=session["sessionId"],
                prompt=[{"type": "text", "text": "[[text]]"}],
            )
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
    require(model.requests, "the agent answered without the model")
    return began
