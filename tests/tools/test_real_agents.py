"""Real agents calling the tools, with a scripted model. Opt in with BUZZ_TEST_AGENTS=claude,codex,…"""

import json
import os

import pytest

from gateway.acp.launch import make_launch
from gateway.acp.worker import SessionSpec, Worker
from gateway.model.outcome import Completed
from gateway.tools.server import helper_directory
from tests.acp.driving import outcome_of
from tests.support.model_server import running_model_server
from tests.support.real_agents import chosen_agents, real_agent, shell_call

SEND = 'send_message {"text": "by tool"}'
# Qwen and Vibe call MCP tools through one of their own. Copilot and pi start no stdio server for a client.
CALLS = {
    "qwen": 'tool_search {"query": "send_message"} then '
    'tool_call {"name": "mcp__buzz__send_message", "arguments": {"text": "by tool"}}',
    "vibe": "run_typescript "
    + json.dumps({"code": "async function main() { await tools.mcp_buzz.send_message({text: 'by tool'}) }"}),
    **{
        name: shell_call(name, "buzz-agent-command send_message --text 'by tool'")
        for name in ("copilot", "pi")
    },
}


@pytest.mark.timeout(180)
@pytest.mark.parametrize("name", chosen_agents())
async def test_a_real_agent_posts_through_the_tools(chat, tmp_path, name):
    spec = SessionSpec(
        chat.workspace, mcp_servers=[chat.server.mcp_server()], permission_mode="bypassPermissions"
    )
    with running_model_server() as model:
        agent = real_agent(name, tmp_path / "home", model.url)
        env = (
            agent.env
            | chat.server.environment
            | {"PATH": f"{helper_directory()}{os.pathsep}{agent.env['PATH']}"}
        )
        worker = await Worker.start(make_launch(agent.command, agent.args, env=env, cwd=chat.workspace))
        try:
            session = await worker.open_session(spec, None)
            outcome = await outcome_of(session, f"[[tool {CALLS.get(name, SEND)}]]")
        finally:
            await worker.stop()

    assert outcome == Completed("The answer is 42.")
    assert [(event.content, event.value("e")) for event in await chat.posted()] == [
        ("by tool", chat.question.id)
    ]
