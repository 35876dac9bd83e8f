"""The assistant with Block's own tool server. Set BUZZ_TEST_DEV_MCP to the path of `buzz-dev-mcp`."""

import json
import os

import pytest

from tests.assistant.rig import assistant, call, local_model, say, scripted_provider

DEV_MCP = os.environ.get("BUZZ_TEST_DEV_MCP")
pytestmark = pytest.mark.skipif(not DEV_MCP, reason="BUZZ_TEST_DEV_MCP does not name buzz-dev-mcp")


def todo(*, done):
    return call("dev__todo", todos=[{"text": "Water the plants", "done": done}])


def test_an_open_todo_item_extends_the_turn_and_survives_compaction(tmp_path):
    with (
        scripted_provider() as model,
        assistant(tmp_path, MCP_HOOK_SERVERS="*", **local_model(model)) as agent,
    ):
        agent.open({"name": "dev", "command": DEV_MCP, "args": [], "env": []})
        overflow = [say(error="context"), say("The gist.")]
        model.will(todo(done=False), say("Too early."), *overflow, todo(done=True), say("All done."))

        assert agent.prompt()["stopReason"] == "end_turn"

        assert (len(model.requests), agent.answer()) == (6, "All done.")
        assert "___Stop" not in model.saw(0)
        assert "open todo items" in model.requests[2]["messages"][-1]["content"]
        assert "# Todo List" in model.saw(4)
        assert "Water the plants" in model.saw(4)
        assert "Too early." not in json.dumps(agent.seen)
        assert "open todo items" not in json.dumps(agent.seen)
