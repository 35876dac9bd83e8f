"""The worker against real agents and a scripted model. Opt in with BUZZ_TEST_AGENTS=claude,codex,…"""

import asyncio
import json
import os
import signal

import psutil
import pytest

from gateway.acp.launch import make_launch
from gateway.acp.worker import SessionSpec, Worker
from gateway.model.outcome import Cancelled, Completed, FailureKind
from gateway.model.question import Decision
from tests.acp.driving import Wire, blocks, outcome_of, send
from tests.support.model_server import running_model_server
from tests.support.real_agents import NAMES, chosen_agents, real_agent

pytestmark = pytest.mark.timeout(180)
every_agent = pytest.mark.parametrize("name", NAMES)
claude_and_codex = pytest.mark.parametrize("name", ["claude", "codex"])

ANSWER = Completed("The answer is 42.")
TOUCH = {
    "claude": '[[tool Bash {"command": "touch proof"}]]',
    "codex": '[[tool exec_command {"cmd": "touch proof", "sandbox_permissions": "require_escalated", '
    '"justification": "a test"}]]',
}


class Bench:
    def __init__(self, name, folder, model):
        agent = real_agent(name, folder / "home", model.url)
        self.workspace = folder / "workspace"
        self.workspace.mkdir()
        self.launch = make_launch(agent.command, agent.args, env=agent.env, cwd=self.workspace)
        self.model = model
        self.wire = Wire()
        self.workers = []

    async def open(self, *, resume=None, **choices):
        if not (self.workers and self.workers[-1].alive):
            self.workers.append(await Worker.start(self.launch, tap=self.wire))
        return await self.workers[-1].open_session(SessionSpec(self.workspace, **choices), resume)

    def last_request(self):
        """Of a turn. Codex also asks for a title, with tools but with an effort of its own."""
        with_tools = [each["body"] for each in self.model.requests if '"tools": [{' in json.dumps(each)]
        return [body for body in with_tools if "format" not in body.get("text", {})][-1]


@pytest.fixture
async def bench(name, tmp_path):
    if name not in chosen_agents():
        pytest.skip(f"BUZZ_TEST_AGENTS does not name {name}")
    with running_model_server() as model:
        bench = Bench(name, tmp_path, model)
        yield bench
        for worker in bench.workers:
            tree = psutil.Process(worker.pid).children(recursive=True) if worker.alive else []
            await worker.stop()
            assert not [process for process in tree if process.is_running()]


@every_agent
async def test_plain_turns_are_answered_and_counted_one_by_one(bench, name):
    session = await bench.open(instructions="MARK_INSTRUCTIONS", title="Duncan · #general")
    assert session.needs_instructions == (name not in ("claude", "codex"))

    for _ in range(2):
        result = await send(session, "[[text]]").result()
        assert result.outcome == ANSWER
        assert (result.usage.input_tokens, result.usage.output_tokens) == (120, 12)
    assert ("MARK_INSTRUCTIONS" in json.dumps(bench.last_request())) == (name in ("claude", "codex"))
    assert bench.workers[0].info.identity == name
    assert session.warnings == []


@claude_and_codex
async def test_the_chosen_model_and_effort_reach_the_provider(bench, name):
    model = {"claude": "sonnet", "codex": "gpt-5.6-luna"}[name]
    session = await bench.open(model=model, effort="low")

    assert await outcome_of(session, "[[text]]") == ANSWER
    request = bench.last_request()
    assert model in request["model"]
    assert (request.get("output_config") or request["reasoning"])["effort"] == "low"
    assert not await session.switch_model("no-such-model")
    assert (session.model, session.warnings) == (model, [])


@claude_and_codex
async def test_a_title_is_accepted_and_kept_from_the_model(bench, name):
    session = await bench.open(title="Duncan · #marked")

    assert await outcome_of(session, "[[text]]") == ANSWER
    assert bench.wire.sent("session/new")[0]["_meta"] == {"sessionTitle": "Duncan · #marked"}
    assert "#marked" not in json.dumps(bench.last_request())
    if name == "codex":  # Claude makes up its own.
        assert "Duncan · #marked" in [
            update.get("title") for update in bench.wire.updates("session_info_update")
        ]


@claude_and_codex
async def test_a_steer_replaces_the_text_that_it_broke_off(bench):
    prompt = send(await bench.open(), "[[slow 40]]")
    await bench.wire.until_update("agent_message_chunk")

    assert await prompt.steer(blocks("[[say steered]]"))
    assert (await prompt.result()).outcome == Completed("steered")


@claude_and_codex
async def test_a_cancelled_session_takes_the_next_prompt(bench):
    session = await bench.open()
    prompt = send(session, "[[slow 80]]")
    await bench.wire.until_update("agent_message_chunk")
    prompt.cancel()

    assert (await prompt.result()).outcome == Cancelled()
    assert await outcome_of(session, "[[say next]]") == Completed("next")


@claude_and_codex
@pytest.mark.parametrize("ending", ["kill", "close"])
async def test_a_session_is_resumed_with_its_history_and_without_its_bill(bench, name, ending):
    first = await bench.open(instructions="MARK_INSTRUCTIONS")
    await outcome_of(first, "MARK_HISTORY [[say old]]")
    before = (await send(first, "[[say old]]").result()).usage
    if ending == "kill":
        os.kill(bench.workers[0].pid, signal.SIGKILL)
        await bench.workers[0].exited()
    else:
        assert await first.close()

    spent = before.cumulative_cost_usd if ending == "kill" else None  # A live worker remembers it.
    session = await bench.open(resume=first.id, instructions="MARK_INSTRUCTIONS", spent_usd=spent)
    result = await send(session, "[[say new]]").result()

    assert (session.id, session.resumed, result.outcome) == (first.id, True, Completed("new"))
    assert "MARK_HISTORY" in json.dumps(bench.last_request())
    assert "MARK_INSTRUCTIONS" in json.dumps(bench.last_request())
    assert result.usage.total_tokens == 132
    if name == "claude":
        assert 0 < result.usage.cost_usd < result.usage.cumulative_cost_usd
    assert not (await bench.open(resume="00000000-0000-4000-8000-000000000000")).resumed


@claude_and_codex
async def test_a_401_is_an_auth_failure(bench):
    assert (await outcome_of(await bench.open(), "[[error auth]]")).kind is FailureKind.AUTH


@claude_and_codex
@pytest.mark.parametrize(
    ("mode", "verdict", "runs"),
    [
        ("default", True, True),
        ("default", False, False),
        ("bypassPermissions", None, True),
        ("dontAsk", None, False),
        ("plan", None, False),
    ],
)
async def test_a_tool_runs_only_with_permission(bench, name, mode, verdict, runs):
    asked = []

    def ask(request):
        asked.append(request)
        return asyncio.sleep(0, Decision(verdict))

    session = await bench.open(permission_mode=mode)
    outcome = await outcome_of(session, TOUCH[name], ask=ask)

    assert (bench.workspace / "proof").exists() == runs
    assert ["touch proof" in request.detail for request in asked] == ([] if verdict is None else [True])
    assert outcome == ANSWER
