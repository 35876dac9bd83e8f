"""The program over stdio, judged by what the provider received. One process serves each provider's tests."""

import json
import os
import re
from contextlib import contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from gateway.prompts import files
from tests.assistant.rig import (
    Held,
    Unfinished,
    assistant,
    call,
    local_model,
    remote_server,
    say,
    scripted_provider,
    text,
    tool_server,
)
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("assistant")
both_providers = pytest.mark.parametrize("pair", ["openai", "anthropic"], indirect=True)

CAPS = {
    "MCP_HOOK_SERVERS": "kit, any name",
    "BUZZ_AGENT_MAX_ROUNDS": "12",
    "BUZZ_AGENT_MAX_SESSIONS": "2",
    "BUZZ_AGENT_MAX_CONTEXT_TOKENS": "10000",
    "BUZZ_AGENT_KEEPALIVE_SECS": "1",
}


@contextmanager
def running(folders, settings, *models):
    with (
        scripted_provider(*models) as provider,
        assistant(folders.mktemp("home"), **CAPS, **settings(provider)) as agent,
    ):
        yield agent, provider


@pytest.fixture(scope="module")
def openai(tmp_path_factory):
    def settings(provider):
        return local_model(provider) | {"OPENAI_API_KEY": "for-another-server"}

    with running(tmp_path_factory, settings, "large", "medium") as started:
        yield started


@pytest.fixture(scope="module")
def anthropic(tmp_path_factory):
    def settings(provider):
        return {"ANTHROPIC_API_KEY": "invalid x-api-key", "ANTHROPIC_BASE_URL": provider.url}

    with running(tmp_path_factory, settings) as started:
        yield started


@pytest.fixture
def pair(request):
    return request.getfixturevalue(getattr(request, "param", "openai"))


@pytest.fixture
def agent(pair):
    client = pair[0]
    client.permission = "allow_once"
    yield client
    client.tell("session/close")


@pytest.fixture
def model(pair):
    pair[1].will(say("Done."))
    return pair[1]


def statuses(agent):
    return [update["status"] for update in agent.updates("tool_call", "tool_call_update")]


def tool_output(agent):
    return agent.updates("tool_call_update")[-1]["content"][0]["content"]["text"]


def run_ids(agent):
    return [update["_meta"]["goose"]["activeRunId"] for update in agent.updates("session_info_update")]


# Turns


@both_providers
def test_a_turn_calls_a_tool_and_reports_its_usage_before_the_result(agent, model, pair):
    agent.open(tool_server())
    agent.prompt("Remember the number 7.")
    model.will(call("kit__echo", "Let me see.", text="pong"), say("It said ", "pong."))

    result = agent.prompt()

    assert (result["stopReason"], agent.answer()) == ("end_turn", "It said pong.")
    assert statuses(agent) == ["pending", "in_progress", "completed"]
    assert "number 7" in model.saw(0)
    assert "pong" in json.dumps(model.requests[1]["messages"][-1])
    assert [result["usage"][key] for key in ("inputTokens", "outputTokens", "totalTokens")] == [240, 24, 264]
    assert agent.updates("usage_update")[0]["accumulatedInputTokens"] == 360
    assert [bool(run) for run in run_ids(agent)] == [True, False]


@both_providers
@pytest.mark.parametrize(
    ("params", "keeps_own"),
    [
        ({"systemPrompt": "Speak Welsh."}, False),
        ({"systemPrompt": {"mode": "append", "content": text("Speak Welsh.")}}, True),
        ({"systemPrompt": {"mode": "replace", "content": text("Speak Welsh.")}}, False),
        ({"_meta": {"systemPrompt": {"append": "Speak Welsh."}}}, True),
        ({"_meta": {"systemPrompt": "Speak Welsh."}}, False),
    ],
)
def test_the_system_prompt_arrives_in_each_form(agent, model, pair, params, keeps_own):
    agent.open(**params)
    agent.prompt()
    system = json.dumps(model.requests[0].get("system") or model.requests[0]["messages"][0])
    assert "Speak Welsh." in system
    assert ("team chat" in system) == keeps_own


def test_gooses_system_prompt_and_the_agents_files_of_the_repository_arrive(agent, model, tmp_path):
    (tmp_path / "repo/.git").mkdir(parents=True)
    (tmp_path / "repo/src").mkdir()
    for folder, words in {".": "Outside.", "repo": "Root.", "repo/src": "Inner."}.items():
        (tmp_path / folder / "AGENTS.md").write_text(words)
    agent.open(cwd=str(tmp_path / "repo/src"))
    agent.tell("_goose/unstable/session/system-prompt/set", mode="set", key="buzz", text="Speak Welsh.")
    agent.prompt()
    assert model.requests[0]["messages"][0] == {
        "role": "system",
        "content": "Speak Welsh.\n\nRoot.\n\nInner.",
    }


@both_providers
def test_images_reach_the_model_from_prompts_and_from_tools(agent, model, pair):
    agent.open(tool_server())
    model.will(call("kit__picture"), say("A cat."))
    image = {"type": "image", "mimeType": "image/png", "data": "cGhvdG8="}
    assert agent.tell("session/prompt", prompt=[*text("Odd \ud800"), image])["stopReason"] == "end_turn"
    assert "cGhvdG8=" in model.saw(0)
    assert "cGljdHVyZQ==" in model.saw(1)


def test_text_streams_and_a_silent_model_brings_keepalives_and_no_second_turn(agent, model):
    agent.open()
    model.will(held := Held(["One", " two"]))
    turn = agent.start()
    agent.wait_for_update(sessionUpdate="keepalive")
    agent.wait_for_update(sessionUpdate="agent_message_chunk")
    assert agent.answer() == "One"
    assert "A turn is running" in agent.tell("session/prompt", prompt=text("Also"))["message"]
    held.release.set()
    assert (agent.reply(turn)["stopReason"], agent.answer()) == ("end_turn", "One two")


def test_rounds_are_capped(agent, model):
    agent.open(tool_server())
    model.will(call("kit__echo"))
    assert (agent.prompt()["stopReason"], len(model.requests)) == ("max_turn_requests", 12)


@both_providers
def test_the_output_limit_is_reported_and_asks_no_hook(agent, model, pair):
    agent.open(tool_server(objections=1))
    model.will(say("Cut", truncated=True))
    assert (agent.prompt()["stopReason"], agent.answer(), len(model.requests)) == ("max_tokens", "Cut", 1)


@pytest.mark.parametrize(
    "prompt", [None, [], text(" "), [7], [{"type": "image", "mimeType": "image/png", "data": "?"}]]
)
def test_a_bad_prompt_is_refused_and_leaves_the_session_usable(agent, model, prompt):
    agent.open()
    assert agent.tell("session/prompt", prompt=prompt)["code"] == -32602
    assert agent.prompt()["stopReason"] == "end_turn"


def test_an_oversize_prompt_never_reaches_the_provider(agent, model):
    agent.open()
    assert agent.prompt("é" * 600_000)["message"].startswith("Prompt is too long")
    assert model.requests == []


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"cwd": "."}, "cwd"),
        ({"systemPrompt": 7}, "systemPrompt"),
        ({"systemPrompt": "x" * 600_000}, "Shorten"),
        ({"mcpServers": [{"name": "web", "type": "http"}]}, "stdio"),
        (
            {"mcpServers": [tool_server(), {"name": "gone", "command": "/no/such/file"}]},
            "'gone' did not start",
        ),
        ({"mcpServers": [tool_server(script="no_such_file.py")]}, "'kit' did not start"),
    ],
)
def test_a_bad_session_is_explained_and_leaves_no_process(agent, params, named):
    assert named in agent.open(**params)["message"]
    assert psutil.Process(agent.process.pid).children() == []


def test_sessions_are_capped_and_closing_one_ends_its_turn_and_servers(agent, model):
    kept = agent.open()["sessionId"]
    closed = agent.open(tool_server())["sessionId"]
    model.will(call("kit__hang"))
    turn = agent.start()
    agent.wait_for_update(status="in_progress")
    assert "BUZZ_AGENT_MAX_SESSIONS" in agent.open()["message"]

    assert agent.ask("session/close", sessionId=closed) == agent.ask("session/close", sessionId=kept) == {}

    assert agent.reply(turn)["stopReason"] == "cancelled"
    assert psutil.Process(agent.process.pid).children() == []
    assert "sessionId" in agent.open()


# Errors


@both_providers
@pytest.mark.parametrize(
    ("fault", "code", "kind"),
    [
        ("auth", -32001, "authentication_failed"),
        ("quota", -32000, "billing_error"),
        ("rate", -32000, "rate_limit"),
        ("model", -32002, "model_not_found"),
        ("context", -32000, "invalid_request"),
        ("overloaded", -32000, "server_error"),
    ],
)
def test_provider_errors_are_told_apart_and_the_prompt_is_forgotten(agent, model, pair, fault, code, kind):
    agent.open()
    model.will(say(error=fault))
    error = agent.prompt("First try")
    assert (error["code"], error["data"]["errorKind"]) == (code, kind)
    assert error["message"].startswith("Prompt is too long") == (fault == "context")
    assert "invalid x-api-key" not in error["message"], "the provider's message quotes the key"
    assert (agent.answer(), run_ids(agent)[-1]) == ("", None)

    model.will(say("Done."))
    agent.prompt("Second try")
    assert "First try" not in model.saw(0)


def test_a_passing_fault_is_retried(agent, model):
    agent.open()
    model.will(say(error="rate"), say("Done."))
    assert (agent.prompt()["stopReason"], agent.answer()) == ("end_turn", "Done.")


@both_providers
@pytest.mark.parametrize("half", [say("Half", drop=True), Unfinished(["Half"])])
def test_a_broken_stream_fails_the_turn_and_is_never_glued_to_a_retry(agent, model, pair, half):
    agent.open()
    model.will(half, say("Whole."))
    assert agent.prompt().get("data") == {"errorKind": "server_error"}
    assert len(model.requests) == 1


def test_what_tools_did_is_remembered_after_a_failure(agent, model):
    agent.open(tool_server())
    model.will(call("kit__echo", text="deployed"), say(error="auth"), say("Done."))
    agent.prompt()
    agent.prompt()
    assert "deployed" in model.saw(2)


def test_a_tools_image_that_the_provider_refuses_does_not_spoil_the_session(agent, model):
    agent.open(tool_server())
    model.will(call("kit__picture"), *[say(error="server")] * 3, say("Done."))
    agent.prompt()
    agent.prompt()
    assert ["cGljdHVyZQ==" in model.saw(n) for n in (1, -1)] == [True, False]
    assert "image was left out" in model.saw(-1)


# Tools and permission


@pytest.mark.parametrize(
    ("mode", "choice", "questions", "status"),
    [
        ("default", "allow_once", 2, "completed"),
        ("default", "allow_always", 1, "completed"),
        ("default", "reject_once", 2, "failed"),
        ("default", "nonsense", 2, "failed"),
        ("bypassPermissions", "reject_once", 0, "completed"),
        ("dontAsk", "allow_once", 0, "failed"),
        ("plan", "allow_once", 0, "failed"),
    ],
)
def test_the_mode_and_the_client_decide_whether_a_tool_runs(agent, model, mode, choice, questions, status):
    assert mode in [listed["id"] for listed in agent.open(tool_server())["modes"]["availableModes"]]
    agent.tell("session/set_mode", modeId=mode)
    agent.permission = choice
    model.will(*[call("kit__echo", text="ab", times=2)] * 2, say("Done."))
    agent.prompt()
    assert (len(agent.permission_requests()), statuses(agent)[-1]) == (questions, status)
    assert ("abab" in model.saw(2)) == (status == "completed")
    assert "[Reflect]" not in model.saw(2)


def test_the_mode_is_a_config_option_too(agent, model):
    agent.open(tool_server())
    options = agent.tell("session/set_config_option", configId="mode", value="plan")["configOptions"]
    assert options[0]["currentValue"] == "plan"
    assert agent.tell("session/set_config_option", configId="mode", value="wild")["code"] == -32602
    model.will(call("kit__echo"), say("Done."))
    agent.prompt()
    assert statuses(agent) == ["pending", "failed"]


def test_keys_reach_neither_tools_nor_a_server_that_they_are_not_for(agent, model):
    agent.open(tool_server(COLOUR="green"))
    model.will(call("kit__env"), say("Done."))
    agent.prompt()
    assert json.loads(tool_output(agent))["COLOUR"] == "green"
    assert "for-another-server" not in tool_output(agent) + str(model.last_headers)


def test_tool_names_suit_providers_and_stay_apart(agent, model):
    agent.open(tool_server("a b"), tool_server("a.b"))
    agent.prompt()
    names = [tool["function"]["name"] for tool in model.requests[0]["tools"]]
    assert (names[0], len(set(names))) == ("a_b__echo", 14)


def test_a_server_that_died_is_started_again(agent, model):
    agent.open(tool_server())
    model.will(call("kit__die"), call("kit__echo", text="back"), say("Done."))
    agent.prompt()
    assert (statuses(agent)[2], tool_output(agent)) == ("failed", "back")


def test_reflect_follows_only_failures_at_most_8_times_a_turn_and_unseen(agent, model):
    agent.open(tool_server())
    model.will(call("kit__echo"), call("no_such_tool"), *[call("kit__fail")] * 9, say("Done."))
    agent.prompt()
    assert [model.saw(n).count("[Reflect]") for n in range(12)] == [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 8, 8]
    assert "[Reflect]" not in json.dumps(agent.seen)

    model.will(call("kit__fail"), say("Done."))
    agent.prompt()
    assert model.saw(1).count("[Reflect]") == 9


# Cancel


async def test_a_cancel_reaches_a_real_mcp_server_and_ends_the_call(agent, model, tmp_path):
    log = tmp_path / "log"
    agent.open(tool_server(script="sdk_tools.py", LOG=log))
    model.will(call("kit__wait"), say("Done."))
    turn = agent.start()
    agent.wait_for_update(status="in_progress")
    await until(log.exists)

    agent.cancel()
    agent.cancel()

    assert agent.reply(turn)["stopReason"] == "cancelled"
    assert (statuses(agent)[-1], run_ids(agent)[-1]) == ("failed", None)
    await until(lambda: log.read_text() == "cancelled")
    assert agent.prompt()["stopReason"] == "end_turn"
    assert [m["role"] for m in model.requests[1]["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "user",
    ]


def test_a_cancel_ends_a_call_that_awaits_permission(agent, model):
    agent.open(tool_server())
    agent.permission = None
    model.will(call("kit__echo"))
    turn = agent.start()
    agent.wait_for(lambda message: message.get("method") == "session/request_permission")
    agent.cancel()
    assert (agent.reply(turn)["stopReason"], statuses(agent)) == ("cancelled", ["pending", "failed"])


@both_providers
def test_a_cancel_mid_stream_keeps_the_prompt(agent, model, pair):
    agent.open()
    model.will(held := Held(["One", " two"]), say("Done."))
    turn = agent.start("Count")
    agent.wait_for_update(sessionUpdate="agent_message_chunk")
    agent.cancel()
    assert agent.reply(turn)["stopReason"] == "cancelled"
    held.release.set()
    agent.prompt()
    assert (agent.answer(), "Count" in model.saw(1)) == ("Done.", True)


def test_a_cancel_right_behind_the_prompt_counts_and_a_stray_one_is_harmless(agent, model):
    params = {"sessionId": agent.open()["sessionId"], "prompt": text("Hello")}
    cancel = {"method": "session/cancel", "params": params}
    agent.write({"id": "early", "method": "session/prompt", "params": params}, cancel)
    assert agent.reply("early")["stopReason"] == "cancelled"
    agent.write(cancel, {"method": "session/cancel", "params": {"sessionId": ["unknown"]}})
    assert agent.prompt()["stopReason"] == "end_turn"


# Steering


@pytest.mark.parametrize("between", [[], [call("kit__echo", "Checking.")]])
def test_a_steer_reaches_the_model_and_both_answers_are_posted(agent, model, between):
    agent.open(tool_server())
    model.will(held := Held(["First", "."]), *between, say("Second."))
    turn = agent.start()
    agent.wait_for_update(sessionUpdate="agent_message_chunk")
    assert agent.tell("_session/steering", prompt=text("And another")) == {"outcome": "injected"}
    held.release.set()
    assert (agent.reply(turn)["stopReason"], agent.answer()) == ("end_turn", "First.\n\nSecond.")
    assert "And another" in model.saw(1)
    assert "Checking." not in json.dumps(agent.seen)

    idle = {"steering": {"idleBehavior": "promptRequired"}}
    assert agent.tell("_session/steering", prompt=text("Late"), _meta=idle) == {"outcome": "promptRequired"}
    agent.prompt()
    assert "Late" not in model.saw(-1)


def test_gooses_steer_needs_the_active_run(agent, model):
    agent.open()
    model.will(held := Held(["First", "."]), say("Second."))
    turn = agent.start()
    agent.wait_for_update(sessionUpdate="agent_message_chunk")
    method, run = "_goose/unstable/session/steer", run_ids(agent)[0]
    assert agent.tell(method, prompt=text("Stale"), expectedRunId="other")["code"] == -32602
    assert agent.tell(method, prompt=text("Fresh"), expectedRunId=run)["runId"] == run
    held.release.set()
    agent.reply(turn)
    assert ("Stale" in model.saw(1), "Fresh" in model.saw(1)) == (False, True)
    assert agent.tell(method, prompt=text("Late"), expectedRunId=run)["code"] == -32602


# Hooks and compaction


@pytest.mark.parametrize(
    ("server", "objections", "generations"),
    [
        ("kit", None, 1),
        ("kit", 0, 1),
        ("any name", 2, 3),
        ("kit", 99, 4),
        ("unlisted", 99, 1),
        ("kit", -1, 1),
    ],
    ids=["no hook", "content", "two objections", "permanent", "not a hook server", "hook hangs"],
)
def test_an_objection_extends_the_turn_unseen(agent, model, server, objections, generations):
    agent.open(tool_server(server, objections=objections))
    model.will(*(say("Draft ", str(n)) for n in range(1, 6)))

    assert agent.prompt()["stopReason"] == "end_turn"

    assert (len(model.requests), agent.answer()) == (generations, f"Draft {generations}")
    assert model.saw(-1).count("Chores remain.") == generations - 1
    shown = json.dumps(agent.seen)
    assert (shown.count("Draft"), "Chores" in shown, statuses(agent)) == (1, False, [])


@both_providers
@pytest.mark.parametrize(
    ("objections", "after"),
    [(1, [say()]), (99, [say(" \n")]), (1, [call("kit__echo", "On it."), say()]), (1, [call("kit__echo")])],
    ids=["silence", "more objections", "a tool first", "out of rounds"],
)
def test_a_vetoed_draft_is_the_answer_if_the_model_writes_no_other(agent, model, pair, objections, after):
    agent.open(tool_server(objections=objections))
    model.will(say("The whole answer."), *after)
    agent.prompt()
    assert agent.answer() == "The whole answer."


def test_hooks_are_hidden_from_the_model_and_cannot_be_called_by_it(agent, model):
    agent.open(tool_server(objections=0))
    model.will(call("kit___PostCompact", "Peeking."), say("Done."))
    agent.prompt()
    assert ("_Stop" in model.saw(0), "plants" in model.saw(1)) == (False, False)
    assert [chunk["content"]["text"] for chunk in agent.updates("agent_message_chunk")] == [
        "Peeking.",
        "Done.",
    ]


@both_providers
def test_long_history_is_summarised_unseen_and_the_hooks_text_added(agent, model, pair):
    agent.open(tool_server(objections=0))
    model.will(call("kit__echo", text="blah ", times=20_000), say("The gist."), say("Done."))

    result = agent.prompt("Read the log")

    assert (agent.answer(), result["usage"]["inputTokens"]) == ("Done.", 360)
    assert "gist" not in json.dumps(agent.seen)
    assert 50_000 < len(tool_output(agent)) < 52_000
    assert 20_000 < len(model.saw(1)) < 30_000
    found = [
        words for words in ("The gist.", "water the plants", "Read the log", "blah") if words in model.saw(2)
    ]
    assert found == ["The gist.", "water the plants", "Read the log"]


LLAMA_CPP_OVERFLOW = {
    "code": 400,
    "message": "request (3036 tokens) exceeds the available context size (1024 tokens), try increasing it",
    "type": "exceed_context_size_error",
}


@pytest.mark.parametrize("body", [None, {"error": LLAMA_CPP_OVERFLOW}], ids=["OpenAI", "llama.cpp"])
def test_an_overflow_that_was_not_foreseen_is_summarised_and_tried_again(agent, model, body):
    agent.open()
    agent.prompt("Old news. " * 500)
    model.will(say(error="context"), say(error="context"), say("The gist."), say("Done."), error_body=body)
    assert (agent.prompt("New question")["stopReason"], agent.answer()) == ("end_turn", "Done.")
    assert len(model.saw(2)) < len(model.saw(1)) / 2
    assert [words in model.saw(3) for words in ("The gist.", "New question", "Old news")] == [
        True,
        True,
        False,
    ]


# Models


@pytest.mark.parametrize(
    ("pair", "listed"),
    [("openai", ["small", "large", "medium"]), ("anthropic", ["claude-sonnet-5-5"])],
    ids=["list omits the current model", "no list"],
    indirect=["pair"],
)
def test_the_current_model_is_always_listed(agent, pair, listed):
    models = agent.open()["models"]
    assert models["currentModelId"] == listed[0]
    assert [entry["modelId"] for entry in models["availableModels"]] == listed


def test_a_switched_model_is_used_from_the_next_prompt(agent, model):
    agent.open(tool_server(objections=1))
    model.will(held := Held(["One", " two"]), say("Done."))
    turn = agent.start()
    assert agent.tell("session/set_model", modelId="large") == {}
    held.release.set()
    agent.reply(turn)
    assert agent.tell("session/set_model", modelId=" ")["code"] == -32602
    assert agent.ask("session/set_model", sessionId="unknown", modelId="medium")["code"] == -32602
    agent.prompt()
    assert [request["model"] for request in model.requests] == ["small", "small", "large"]


# Attachments


def test_a_text_resource_reaches_the_model(agent, model):
    agent.open()
    notes = {"type": "resource", "resource": {"uri": "https://r.example/a.txt", "text": "Pin 4711."}}
    assert agent.tell("session/prompt", prompt=[*text("See"), notes])["stopReason"] == "end_turn"
    assert ("Pin 4711." in model.saw(0), "read_attachment" in model.saw(0)) == (True, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_saved_attachment_is_read_in_parts_unasked(agent, model, tmp_path, encoding):
    words = "a" + "😀" * 20_000
    path = files.save(tmp_path, "ab" * 32, "log.txt", words.encode(encoding), shared=False)
    agent.open(cwd=str(tmp_path))
    model.will(call("read_attachment", path=str(path)), say("Done."))
    agent.prompt()
    first, offset = re.fullmatch(r"(.*)\n.*at offset (\d+)\.]", tool_output(agent)).groups()
    model.will(call("read_attachment", path=str(path), offset=int(offset)), say("Done."))
    agent.prompt()
    assert (first + tool_output(agent) == words, agent.permission_requests()) == (True, [])


@pytest.mark.parametrize("name", ["../own.txt", "link", "binary", "missing", ".", "nul\0"])
def test_nothing_but_a_text_attachment_is_read(agent, model, tmp_path, name):
    (folder := tmp_path / files.FOLDER).mkdir()
    (tmp_path / "own.txt").write_text("private")
    (folder / "link").symlink_to(tmp_path / "own.txt")
    (folder / "binary").write_bytes(b"PK\3\4\0\0private")
    agent.open(cwd=str(tmp_path))
    model.will(call("read_attachment", path=f"{folder}/{name}"), say("Done."))
    agent.prompt()
    assert (statuses(agent)[-1], "private" in tool_output(agent)) == ("failed", False)


# Resuming


def resume(agent, *servers, **params):
    return agent.tell("session/resume", cwd=str(agent.home), mcpServers=servers, **params)


@both_providers
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_resumed_session_has_its_history_and_the_new_instructions(agent, model, pair, is_closed):
    agent.open(tool_server(), systemPrompt="Speak Welsh.")
    model.will(call("kit__picture"), say("A cat."))
    agent.prompt("Remember the number 7.")
    if is_closed:
        agent.tell("session/close")

    assert "modes" in resume(agent, tool_server("other"), systemPrompt="Speak Basque.")
    model.will(say("Done."))
    agent.prompt()

    expected = ("number 7", "A cat.", "cGljdHVyZQ==", "Basque", "other__echo")
    assert [words for words in (*expected, "Welsh") if words not in model.saw(0)] == ["Welsh"]
    (saved,) = agent.home.rglob(f"{agent.session}.json")
    assert saved.stat().st_mode & 0o077 == 0


def test_another_process_resumes_a_running_turn_from_its_last_tool_and_removes_old_sessions(agent, model):
    agent.open(tool_server())
    model.will(call("kit__echo", text="deployed"), held := Held(["One", " two"]), say("Done."))
    turn = agent.start()
    agent.wait_for_update(sessionUpdate="agent_message_chunk")
    (saved,) = agent.home.rglob(f"{agent.session}.json")
    (old := saved.with_stem("0" * 32)).write_text("[]")
    os.utime(old, (0, 0))

    with assistant(agent.home, **local_model(model)) as second:
        second.session = agent.session
        resume(second)
        second.prompt()

    held.release.set()
    agent.reply(turn)
    assert ("deployed" in model.saw(2), old.exists()) == (True, False)


def test_a_session_that_is_unknown_or_damaged_is_not_resumed(agent, model):
    agent.open()
    agent.prompt()
    agent.tell("session/close")
    (saved,) = agent.home.rglob(f"{agent.session}.json")
    saved.parent.with_name("other.json").write_bytes(saved.read_bytes())
    saved.write_text("[{")
    for session in (agent.session, "f" * 32, "../other"):
        agent.session = session
        assert resume(agent)["code"] == -32602


# Remote servers


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_a_remote_server_gets_its_headers_and_is_reached_again_after_a_restart(agent, model, transport):
    with remote_server(transport) as server:
        agent.open(server)
        model.will(call("web__whoami"), say("Done."))
        agent.prompt()
        assert tool_output(agent) == "Bearer t0ken"
    with remote_server(transport, port=urlsplit(server["url"]).port):
        model.will(call("web__whoami"), call("web__whoami"), say("Done."))
        agent.prompt()
        assert tool_output(agent) == "Bearer t0ken"


def test_a_remote_server_that_refuses_is_named_without_its_url(agent, model):
    with remote_server("sse") as server:
        error = agent.open(server | {"url": server["url"] + "/s3cret"})
    assert ("404" in error["message"], "s3cret" in error["message"]) == (True, False)


def test_a_headers_value_is_trimmed_and_a_bad_one_is_not_repeated(agent, model):
    with remote_server("http") as server:
        error = agent.open(server | {"headers": [{"name": "Authorization", "value": "Bearer\ns3cret"}]})
        agent.open(server | {"headers": [{"name": "Authorization", "value": "Bearer t0ken \r\n"}]})
    assert ("header value" in error["message"], "s3cret" in error["message"]) == (True, False)
    assert agent.session
