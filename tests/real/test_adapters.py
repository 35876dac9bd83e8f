"""The worker against real agents and a scripted model. Opt in with BUZZ_TEST_AGENTS=claude,codex,…"""

import asyncio
import itertools
import json
import os
import re
import signal

import psutil
import pytest

from gateway.acp.events import Plan, PlanStep
from gateway.acp.launch import make_launch
from gateway.acp.worker import SessionSpec, Worker
from gateway.model.outcome import Cancelled, Completed, FailureKind
from gateway.model.question import Decision, QuestionKind
from tests.acp.driving import Person, Wire, blocks, outcome_of, send
from tests.support.model_server import LONG_ANSWER, running_model_server
from tests.support.real_agents import BUILD, NAMES, chosen_agents, question_call, real_agent, shell_call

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
        counts = result.usage and (result.usage.input_tokens, result.usage.output_tokens)
        assert counts == (None if name in ("codex-0.16", "pi") else (120, 12))
    assert ("MARK_INSTRUCTIONS" in json.dumps(bench.last_request())) == (name in ("claude", "codex"))
    assert bench.workers[0].info.identity == name.partition("-")[0]
    assert session.warnings == []


@claude_and_codex
async def test_the_chosen_model_and_effort_reach_the_provider(bench, name):
    model = {"claude": "sonnet", "codex": "gpt-5.6-luna"}[name]
    session = await bench.open(model=model, effort="low")

    assert await outcome_of(session, "[[text]]") == ANSWER
    request = bench.last_request()
    assert model in request["model"]
    assert (request.get("output_config") or request["reasoning"])["effort"] == "low"
    assert (session.model, session.warnings) == (model, [])

    await session.use(None, None)
    assert await outcome_of(session, "[[text]]") == ANSWER
    assert model not in bench.last_request()["model"]


@claude_and_codex
async def test_a_title_is_accepted_and_kept_from_the_model(bench, name):
    session = await bench.open(title="Duncan · #marked")

    assert await outcome_of(session, "[[text]]") == ANSWER
    assert bench.wire.sent("session/new")[0]["_meta"]["sessionTitle"] == "Duncan · #marked"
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


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("opencode", "hermes", "pi")])
async def test_plan_and_dont_ask_deny_a_command_and_still_answer(bench, name):
    # Without it Claude hides bypassPermissions from root, and with that one way round `plan`.
    bench.launch.env["IS_SANDBOX"] = "1"
    calls = [shell_call(name, "touch proof"), *([TOUCH["codex"][7:-2]] if name.startswith("codex") else [])]

    for mode, call in itertools.product(("plan", "dontAsk"), calls):
        session = await bench.open(permission_mode=mode)
        outcome = await outcome_of(session, f"[[tool {call}]]", ask=Person("yes"))

        assert not (bench.workspace / "proof").exists(), mode
        assert outcome in (ANSWER, Completed("No tool named run_shell_command was offered."))
        assert session.warnings == []
        await session.close()


@every_agent
async def test_an_answer_before_the_last_tool_call_is_kept_and_narration_is_not(bench, name):
    session, call = await bench.open(), shell_call(name, "touch proof")

    assert await outcome_of(session, f"[[first {call}]]") == Completed(f"{LONG_ANSWER}\n\nDone.")
    assert (bench.workspace / "proof").exists()
    assert await outcome_of(await bench.open(), f"[[tool {call}]]") == ANSWER
    assert await outcome_of(session, "[[say Still here.]]") == Completed("Still here.")


@pytest.mark.parametrize("name", ["claude", "codex", "qwen"])
async def test_a_question_is_answered_by_number_within_the_turn(bench, name):
    person = Person("2")

    assert await outcome_of(await bench.open(), f"[[tool {question_call(name)}]]", ask=person) == ANSWER

    (question,) = person.asked
    assert "Deploy where?" in question.detail + question.fields[0].label
    assert [option.label for option in question.fields[0].options] == ["Production", "Staging"]
    request = json.dumps(bench.last_request())
    assert request.count("Staging") > request.count("Production")


@pytest.mark.parametrize("name", ["claude", "gemini"])
async def test_a_plan_is_the_answer_in_plan_mode(bench, name):
    calls = {
        "claude": 'ExitPlanMode {"plan": "1. Read it."}',
        "gemini": 'write_file {"file_path": "a.md", "content": "1. Read it."} '
        'then exit_plan_mode {"plan_filename": "a.md"}',
    }

    outcome = await outcome_of(await bench.open(permission_mode="plan"), f"[[tool {calls[name]}]]")

    assert outcome.answer.startswith("1. Read it.")


@pytest.mark.parametrize("name", ["claude"])
async def test_an_approved_plan_grants_no_command(bench):
    calls = 'EnterPlanMode {} then ExitPlanMode {"plan": "1. Read it."} then Bash {"command": "touch proof"}'
    person = Person("yes")

    assert (
        await outcome_of(await bench.open(permission_mode="default"), f"[[tool {calls}]]", ask=person)
        == ANSWER
    )
    assert [question.kind for question in person.asked] == [QuestionKind.PLAN, QuestionKind.PERMISSION]


@pytest.mark.parametrize("name", ["claude"])
async def test_background_work_is_known_and_ends_in_a_late_turn(bench):
    session, late = await bench.open(), asyncio.Queue()
    session.on_late = late.put_nowait

    assert await outcome_of(session, f"[[tool {BUILD}]]", origin="first") == ANSWER
    assert await outcome_of(session, "[[say Meanwhile.]]", origin="second") == Completed("Meanwhile.")
    assert [work.title for work in session.background] == ["Build"]
    (bench.workspace / "go").touch()

    turn = await late.get()
    result = await turn.result()
    assert (turn.origin, result.outcome, session.background) == (
        "first",
        Completed("The task has ended."),
        (),
    )
    assert result.usage.cost_usd > 0


@pytest.mark.parametrize("name", ["claude", "codex", "qwen", "vibe"])
async def test_an_agent_has_no_timers_and_makes_one_full_request_a_turn(bench, name):
    session = await bench.open(title="Duncan")  # Without one, Codex asks its model for a title.
    for text in ("One.", "Two.", "Three."):
        await outcome_of(session, f"[[say {text}]]")

    requests = json.dumps(bench.model.requests)
    assert not re.search('ScheduleWakeup|CronCreate|cron_create|"cron"|create_goal|propose_goal', requests)
    assert sum(bool(request["body"].get("tools")) for request in bench.model.requests) == 3


@claude_and_codex
async def test_a_to_do_list_arrives_as_a_plan(bench, name):
    calls = {
        "claude": 'TaskCreate {"subject": "Read it", "description": "All of it"}',
        "codex": 'update_plan {"plan": [{"step": "Read it", "status": "pending"} ]}',
    }
    session, seen = await bench.open(), []
    session.listen(seen.append)

    assert await outcome_of(session, f"[[tool {calls[name]}]]") == ANSWER
    assert Plan((PlanStep("Read it", "pending"),)) in seen
