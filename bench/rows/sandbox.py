"""What the sandbox costs a real agent: Claude, against the scripted model server."""

import shutil
import tempfile
import time
from pathlib import Path

from bench.plan import Plan
from bench.results import Check, Figure, Row, require
from bench.stage import identity
from gateway.acp.jsonrpc import Json, dig
from gateway.acp.launch import make_launch
from gateway.acp.session import SessionSpec
from gateway.acp.worker import Worker
from gateway.config.load import load
from gateway.config.settings import AgentSettings
from gateway.config.sources import Sources
from gateway.model.outcome import Completed
from gateway.telemetry.logs import configure_logs
from gateway.workers.confinement import Confinement
from gateway.workers.isolation import vetted
from gateway.workers.sandbox.grants import tier_for
from tests.support.model_server import running_model_server
from tests.support.people import AGENT
from tests.support.real_agents import real_agent

_TITLE = "Claude in the sandbox"


async def measure(plan: Plan) -> Row:
    if not shutil.which("claude-agent-acp"):
        return Row(_TITLE, notes=["Not measured: claude-agent-acp is not on PATH."])
    configure_logs("warning", "text")  # The workers are started from this process.
    with running_model_server() as model:
        cases = {switch: _settings(plan, switch, model.url) for switch in ("on", "off")}
        for settings in cases.values():
            await _trial(settings)  # Claude fills its home at its first start.
        trials: dict[str, list[tuple[float, float]]] = {switch: [] for switch in cases}
        for switch in plan.alternating(list(cases), times=3):
            trials[switch].append(await _trial(cases[switch]))
    figures, checks = [], []
    for index, (what, limit) in enumerate([("start", 1.15), ("first token", 1.1)]):
        on, off = (
            Figure(f"{what}, {switch}", "ms", [each[index] for each in trials[switch]]) for switch in cases
        )
        figures += [on, off]
        checks.append(Check.ratio(what, on, off, limit))
    note = (
        f"With {tier_for(cases['on']).name}. The start runs until a session is open. The first token is the "
        "first prompt's, from a model that answers at once."
    )
    return Row(_TITLE, figures, checks, [note])


def _settings(plan: Plan, switch: str, model_url: str) -> AgentSettings:
    folder = Path(tempfile.mkdtemp(dir=plan.scratch))
    agent = real_agent("claude", folder / "home", model_url)
    environ = (
        identity(AGENT)
        | agent.env
        | {
            "BUZZ_ACP_AGENT_COMMAND": agent.command,
            "BUZZ_GATEWAY_WORKSPACE": str(folder / "workspace"),
            "BUZZ_GATEWAY_SANDBOX": switch,
        }
    )
    return vetted(load(Sources(environ=environ))).agents[0]


async def _trial(settings: AgentSettings) -> tuple[float, float]:
    """Milliseconds to an open session, and from the prompt to its first text."""
    program, texts = settings.programs[0], list[float]()

    def tap(_: str, message: Json) -> None:
        if dig(message, "params", "update", "sessionUpdate") == "agent_message_chunk":
            texts.append(time.monotonic())

    began = time.monotonic()
    launch = make_launch(program.command, program.args, env=program.env, cwd=settings.workspace)
    async with Confinement(settings, program, is_guest=False).around(launch) as confined:
        worker = await Worker.start(confined.launch, tap=tap)
        try:
            session = await worker.open_session(SessionSpec(settings.workspace))
            opened = time.monotonic()
            prompt = session.prompt([{"type": "text", "text": "[[text]]"}], idle_timeout=60, max_duration=90)
            outcome = (await prompt.result()).outcome
        finally:
            await worker.stop()
    require(isinstance(outcome, Completed) and texts, f"Claude did not answer: {outcome}")
    return (opened - began) * 1000, (texts[0] - opened) * 1000
