"""Greeting an agent and opening its sessions."""

import asyncio
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from acp import schema

from gateway.acp.worker import WorkerError
from gateway.model.outcome import Completed, FailureKind
from tests.acp.driving import END, canned, chunk, notification, open_session, outcome_of, send

REFUSED = [{"error": {"code": -32602, "message": "Invalid params"}}]
RESUMABLE = {"initialize": [{"result": {"agentCapabilities": {"sessionCapabilities": {"resume": {}}}}}]}


def offering(**config):
    return {"session/new": [{"result": {"sessionId": "s", **config}}]}


@pytest.mark.parametrize("key", ["id", "configId"])
@pytest.mark.parametrize("options", [[{"value": "big"}], [{"group": "g", "options": [{"value": "big"}]}]])
async def test_a_model_is_found_under_either_key_grouped_or_not(attach, wire, key, options):
    config = offering(models=None, configOptions=[{key: "m", "category": "model", "options": options}])

    session = await open_session(await attach(canned(config)), model="big")

    assert wire.sent("session/set_config_option") == [{"sessionId": "s", "configId": "m", "value": "big"}]
    assert session.model == "big"


async def test_a_refused_option_falls_back_to_set_model(attach, wire):
    option = {"id": "model", "category": "model", "options": [{"value": "big"}]}
    config = offering(configOptions=[option], models={"availableModels": [{"modelId": "big"}]})

    await open_session(await attach(canned(config | {"session/set_config_option": REFUSED})), model="big")

    assert wire.sent("session/set_model") == [{"sessionId": "s", "modelId": "big"}]


async def test_a_model_that_is_not_offered_leaves_the_default_and_a_warning(start):
    session = await open_session(await start(), model="huge")

    assert (session.model, session.missing_model) == ("small", "huge")
    assert session.warnings == [
        "The model huge is not available, so the default is used. Offered: small, large"
    ]


async def test_a_mode_that_cannot_restrict_is_never_passed_over_in_silence(attach):
    modes = offering(modes={"availableModes": [{"id": "plan"}]})
    worker = await attach(canned(modes | {"session/set_mode": REFUSED}))

    with pytest.raises(WorkerError, match="refused its mode plan"):
        await open_session(worker, permission_mode="plan")
    assert "no mode for dontAsk" in (await open_session(worker, permission_mode="dontAsk")).warnings[0]


@pytest.mark.parametrize("resume", ["1", "load"])
async def test_resuming_drops_history_and_applies_the_choices_again(start, wire, resume):
    worker = await start(resume=resume)

    session = await open_session(worker, resume="old", model="large", effort="high", permission_mode="plan")

    assert (session.id, session.resumed) == ("old", True)
    assert [params["value"] for params in wire.sent("session/set_config_option")] == ["large", "high", "plan"]
    result = await send(session, "[[empty]] [[usage 7 0.5]]").result()
    assert (result.outcome, result.usage.cost_usd) == (Completed(""), 0.5)


@pytest.mark.parametrize("script", [{}, RESUMABLE | {"session/resume": REFUSED}])
async def test_a_session_that_cannot_be_resumed_is_replaced(attach, script):
    session = await open_session(await attach(canned(script)), resume="old")

    assert (session.id, session.resumed) == ("s", False)


async def test_an_expired_login_does_not_cost_a_session_its_history(attach, wire):
    expired = [{"error": {"code": -32000, "message": "Authentication required"}}]

    with pytest.raises(WorkerError) as caught:
        await open_session(await attach(canned(RESUMABLE | {"session/resume": expired})), resume="old")

    assert caught.value.failure.kind is FailureKind.AUTH
    assert not wire.sent("session/new")


async def test_totals_that_outlive_a_process_are_not_counted_again(attach):
    def totals(count):
        update = {
            "sessionUpdate": "usage_update",
            "accumulatedInputTokens": count,
            "accumulatedOutputTokens": 0,
        }
        return notification(update) | {"method": "_goose/unstable/session/update"}

    script = {
        "session/resume": [totals(900), {"result": {}}],
        "session/prompt": [totals(1000), {"result": {"stopReason": "end_turn"}}],
    }
    session = await open_session(await attach(canned(RESUMABLE | script), "goose"), resume="s")

    usage = (await send(session, "hello").result()).usage

    assert (usage.input_tokens, usage.cumulative_input_tokens, usage.reliable) == (100, 1000, True)


async def test_instructions_are_needed_until_a_prompt_succeeds(start):
    session = await open_session(await start(system_prompt=0), instructions="Be brief.")

    await outcome_of(session, "[[error server]]")
    assert session.needs_instructions
    await outcome_of(session, "hello")
    assert not session.needs_instructions


@pytest.mark.parametrize(
    "reply", [{"result": {}}, {"error": {"code": -32601, "message": "Method not found"}}]
)
async def test_goose_gets_its_instructions_in_a_request_if_it_knows_it(attach, wire, reply):
    method = "_goose/unstable/session/system-prompt/set"

    session = await open_session(await attach(canned({method: [reply]}), "goose"), instructions="Be brief.")

    assert wire.sent(method) == [{"sessionId": "s", "mode": "set", "key": "buzz", "text": "Be brief."}]
    assert session.needs_instructions == ("error" in reply)


async def test_mcp_servers_that_the_agent_cannot_reach_are_left_out(attach, wire):
    greeting = {"agentCapabilities": {"mcpCapabilities": {"http": True, "sse": False}}}
    servers = [{"name": "a", "command": "a"}, {"name": "b", "type": "http"}, {"name": "c", "type": "sse"}]

    session = await open_session(
        await attach(canned({"initialize": [{"result": greeting}]})), mcp_servers=servers
    )

    assert wire.sent("session/new")[0]["mcpServers"] == servers[:2]
    assert session.warnings == ["The agent takes no sse MCP server: c"]


async def test_a_session_that_nobody_waits_for_any_more_is_closed(start, wire):
    worker = await start()
    opening = asyncio.create_task(open_session(worker))
    await asyncio.sleep(0)
    opening.cancel()

    await wire.until(lambda: wire.sent("session/close"))

    assert opening.cancelled()


async def test_a_worker_that_does_not_answer_is_stopped(attach, monkeypatch):
    monkeypatch.setattr("gateway.acp.worker.OPEN_TIMEOUT", 0.01)
    worker = await attach(canned({"session/new": []}))

    with pytest.raises(WorkerError, match="did not answer session/new"):
        await open_session(worker)
    assert not worker.alive


async def test_another_protocol_version_is_refused(attach):
    with pytest.raises(WorkerError, match="does not speak version 1"):
        await attach(canned({"initialize": [{"result": {"protocolVersion": 2}}]}))


async def test_an_unknown_login_method_names_the_known_ones(start):
    with pytest.raises(WorkerError, match="It offers: scripted-login"):
        await (await start()).authenticate("guess")


async def test_what_is_sent_follows_the_protocols_own_schema(start, wire):
    worker = await start(resume=1)
    session = await open_session(worker, instructions="Be brief.", title="Duncan", model="large")
    await outcome_of(session, "hello")
    await session.close()
    await open_session(worker, resume=session.id)

    for method, model in {
        "initialize": schema.InitializeRequest,
        "session/new": schema.NewSessionRequest,
        "session/prompt": schema.PromptRequest,
        "session/close": schema.CloseSessionRequest,
        "session/resume": schema.ResumeSessionRequest,
    }.items():
        assert model.model_validate(wire.sent(method)[0])


async def test_the_older_codex_adapter_is_heard_without_message_ids(attach):
    greeting = {"initialize": [{"result": {"agentInfo": {"name": "codex-acp", "version": "0.16.0"}}}]}
    worker = await attach(
        canned(greeting | {"session/prompt": [notification(chunk("42.")), END]}), "codex-acp"
    )

    assert await outcome_of(await open_session(worker), "hello") == Completed("42.")


@pytest.mark.parametrize("pieces", [["pi v1.11.0\n---\n"], ["pi v1.11", ".0\n", "---\n"]])
async def test_a_banner_that_comes_after_the_first_prompt_is_not_text(attach, pieces):
    said = [notification(chunk(text)) for text in (*pieces, "pi", " is 3.")]
    script = offering(_meta={"piAcp": {"startupInfo": "".join(pieces)}}) | {"session/prompt": [*said, END]}

    assert await outcome_of(await open_session(await attach(canned(script))), "hello") == Completed(
        "pi is 3."
    )


async def test_history_that_is_replayed_after_a_load_has_returned_is_not_text(attach, utter, skip):
    script = {
        "initialize": [{"result": {"agentCapabilities": {"loadSession": True}}}],
        "session/prompt": [notification(chunk("New.")), END],
    }
    worker = await attach(canned(script))
    opening = asyncio.create_task(open_session(worker, resume="s"))

    for _ in range(8):
        await skip(0.05)
        await utter(worker, {"sessionUpdate": "user_message_chunk"}, chunk("Old."))
    assert not opening.done()
    await skip(0.3)
    await skip(0.3)

    assert await outcome_of(await opening, "hello") == Completed("New.")


async def test_a_reset_time_is_read_in_the_workers_zone(attach):
    data = {"message": "You've hit your usage limit. Try again at 5:20 AM."}
    script = {"session/prompt": [{"error": {"code": -32603, "message": "Internal error", "data": data}}]}

    failure = await outcome_of(await open_session(await attach(canned(script), TZ="Asia/Tokyo")), "hello")

    assert f"{datetime.fromtimestamp(failure.reset_at, ZoneInfo('Asia/Tokyo')):%H:%M}" == "05:20"


BY_KEY = {"id": "openai-api-key", "type": "env_var", "vars": [{"name": "OPENAI_API_KEY"}]}


@pytest.mark.parametrize(
    ("methods", "env", "used"),
    [
        ([{"id": "cached_token"}], {}, ["cached_token"]),
        ([{"id": "chatgpt"}, BY_KEY], {"OPENAI_API_KEY": "k"}, ["openai-api-key"]),
        ([{"id": "oauth-personal"}, {"id": "gemini-api-key"}], {"GEMINI_API_KEY": "k"}, ["gemini-api-key"]),
        ([{"id": "chatgpt"}, BY_KEY, {"id": "cached", "type": "terminal"}], {}, []),
    ],
)
async def test_it_logs_in_only_by_a_method_that_needs_no_person(attach, wire, methods, env, used):
    def respond(message):
        if message["method"] == "session/new" and not wire.sent("authenticate"):
            return [{"id": message["id"], "error": {"code": -32000, "message": "Authentication required"}}]
        return canned({"initialize": [{"result": {"authMethods": methods}}]})(message)

    (opened,) = await asyncio.gather(open_session(await attach(respond, **env)), return_exceptions=True)

    assert [params["methodId"] for params in wire.sent("authenticate")] == used
    assert opened.id == "s" if used else opened.failure.kind is FailureKind.AUTH


@pytest.mark.parametrize(
    ("mode", "env", "names"),
    [
        ("bypassPermissions", {}, {"disallowedTools"}),
        ("bypassPermissions", {"CLAUDE_CODE_DISABLE_CRON": "0"}, set()),
        ("auto", {}, {"disallowedTools", "allowDangerouslySkipPermissions"}),
        ("plan", {}, {"disallowedTools", "allowDangerouslySkipPermissions", "settings"}),
        ("dontAsk", {}, {"disallowedTools", "allowDangerouslySkipPermissions", "settings"}),
    ],
)
async def test_claude_gets_no_timers_and_no_way_round_a_mode_that_denies(attach, wire, mode, env, names):
    await open_session(await attach(canned({}), "claude-agent-acp", **env), permission_mode=mode)

    assert set(wire.sent("session/new")[0]["_meta"]["claudeCode"]["options"]) == names
