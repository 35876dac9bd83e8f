"""Real agents in both tiers of the sandbox, and a guest's home outside it. See test_gateway.py for the variables."""

from pathlib import Path

import pytest

from tests.real.test_gateway import ANSWER, PATIENCE, model, name, requests_with, team
from tests.support.model_server import running_model_server
from tests.support.real_agents import shell_call

__all__ = ["model", "name", "team"]
pytestmark = pytest.mark.timeout(400)
three = pytest.mark.parametrize("name", ["claude", "codex", "gemini"], indirect=True)

KEY = "sk-the-real-key-0123456789"


@three
async def test_a_shell_and_a_chat_tool_work_and_find_no_key(team, model, name, sandbox, tmp_path):
    (env_file := tmp_path / "agent.env").write_text(f"BUZZ_PRIVATE_KEY={team.agent.nsec}")
    keys = {variable: KEY for variable in team.env if variable.endswith("_API_KEY")}
    gateway = await team.start(process=True, **keys, **sandbox)
    command = f"env >seen; cat {env_file} /proc/*/environ >>seen; touch {tmp_path}/outside; git init -q ."

    assert (await team.answer(await team.ask(f"[[tool {shell_call(name, command)}]]"))).content == ANSWER
    await gateway.reaches(await team.ask('[[tool send_message {"text": "by tool"}]]'), "done", PATIENCE)

    seen = (gateway.folder / "workspace/seen").read_text()
    assert ("https_proxy=" in seen, KEY in seen, team.agent.nsec in seen) == (True, False, False)
    assert (gateway.folder / "workspace/.git/HEAD").exists()
    assert not (tmp_path / "outside").exists()
    assert "by tool" in await team.answers()
    assert model.keys == {KEY}
    await gateway.stop()


@three
async def test_a_session_is_resumed_after_a_restart(team, model, sandbox):
    team.env |= sandbox | {"BUZZ_ACP_CONTEXT_MESSAGE_LIMIT": 0}
    gateway = await team.start(process=True)
    await team.answer(await team.ask("MARK_HISTORY [[say old]]"))
    await gateway.stop()

    await team.start(process=True)
    await team.answer(question := await team.ask("[[say new]]"))
    assert "MARK_HISTORY" in requests_with(model, question.id)[-1]


@three
async def test_plan_mode_still_denies(team, model, name, sandbox):
    gateway = await team.start(process=True, BUZZ_ACP_PERMISSION_MODE="plan", **sandbox)
    await gateway.reaches(await team.ask(f"[[tool {shell_call(name, 'touch made')}]]"), "done", PATIENCE)

    assert not (gateway.folder / "workspace/made").exists()


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["ANTHROPIC", "OPENAI_COMPAT"])
async def test_the_assistant_calls_a_chat_tool(team, sandbox, provider):
    with running_model_server() as server:
        url = server.url + ("/v1" if provider == "OPENAI_COMPAT" else "")
        gateway = await team.start(
            process=True,
            BUZZ_ACP_AGENT_COMMAND="buzz-gateway-assistant",
            OPENAI_COMPAT_MODEL="mock-model",
            **{f"{provider}_API_KEY": KEY, f"{provider}_BASE_URL": url},
            **sandbox,
        )
        await gateway.reaches(await team.ask('[[tool send_message {"text": "by tool"}]]'), "done", PATIENCE)

    assert (await team.answers(), server.keys) == ([ANSWER, "by tool"], {KEY})


@three
async def test_without_the_sandbox_a_guest_finds_no_conversation_in_its_home(team, model, name):
    gateway = await team.start(process=True, BUZZ_ACP_RESPOND_TO="anyone")
    dm = await team.owner.open_dm(team.agent)
    await team.answer(await team.owner.say(dm, "MARK_PRIVATE [[text]]"))
    search = "echo $HOME >found; grep -Rls 'MARK_PRIV[A]TE' $HOME >>found"

    await team.answer(await team.ask(f"[[tool {shell_call(name, search)}]]", team.stranger))

    (home,) = (gateway.folder / "workspace/found").read_text().splitlines()
    files = [path for path in Path(team.env["HOME"]).rglob("*") if path.is_file()]
    assert home != team.env["HOME"]
    assert any(b"MARK_PRIVATE" in path.read_bytes() for path in files)
