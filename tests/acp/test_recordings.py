"""Recordings of real agents, through the real worker."""

import asyncio
import sys

import pytest

from gateway.acp.launch import make_launch
from gateway.acp.worker import Worker, WorkerError
from gateway.model.outcome import Cancelled, Completed, FailureKind, StopReason
from tests.acp.driving import blocks, open_session, outcome_of, send
from tests.support import replay_agent
from tests.support.model_server import LONG_ANSWER
from tests.support.replay_agent import RECORDINGS, Replay

ANSWER = Completed("The answer is 42.")
CUT = "The answer was cut"
NAMES = ("claude", "codex", "gemini", "opencode", "hermes")

TYPED = {kind: getattr(FailureKind, kind.upper()) for kind in ("auth", "context", "model")}
TYPED["quota"] = FailureKind.USAGE_LIMIT
# Everything else is ERROR: hermes and copilot only have text, pi has nothing, and a throttle or an outage passes.
FAILURES = {
    "claude": TYPED | {"forbidden": FailureKind.AUTH},
    "claude-0.49": TYPED,
    "codex": TYPED,
    "gemini": TYPED,
    "opencode": TYPED,
    "hermes": {},
    "copilot": {},
    "pi": {},
    # These pass on only the status of a spent quota, 429.
    **dict.fromkeys(("codex-0.16", "qwen", "vibe"), TYPED | {"quota": FailureKind.ERROR}),
}


def recorded(*patterns, but=()):
    paths = (path for pattern in patterns for path in sorted(RECORDINGS.glob(f"*/{pattern}.jsonl")))
    names = (f"{path.parent.name}/{path.stem}" for path in paths)
    return pytest.mark.parametrize("recording", [name for name in names if name not in but])


@pytest.fixture
def replay(attach):
    return lambda recording, process=0: attach(Replay(RECORDINGS / f"{recording}.jsonl", process).respond)


@recorded("turn")
async def test_each_turn_gives_its_answer_and_its_own_usage(replay, recording):
    session = await open_session(await replay(recording))

    results = [await send(session, "hello").result() for _ in range(2)]

    assert [result.outcome for result in results] == [ANSWER, ANSWER]
    if recording in ("codex-0.16/turn", "pi/turn"):
        assert [result.usage for result in results] == [None, None]
        return
    assert [(r.usage.input_tokens, r.usage.output_tokens, r.usage.reliable) for r in results] == [
        (120, 12, True)
    ] * 2
    assert results[1].usage.cumulative_total_tokens == 264
    assert results[1].usage.cost_usd == {"claude/turn": 0.00144, "claude-0.49/turn": 0.0009}.get(recording)


@recorded("error-*", "unreachable", but=["opencode/error-context", "codex/unreachable"])
async def test_a_providers_error_is_classed_and_never_an_answer(replay, recording):
    agent, case = recording.split("/")
    worker = await replay(recording)
    session = await open_session(worker)

    failure = await outcome_of(session, "hello")

    assert failure.kind is FAILURES[agent].get(case.removeprefix("error-"), FailureKind.ERROR)
    assert session.usable == (case != "error-context" or agent == "pi")
    if case in ("error-rate", "error-overloaded", "error-server", "unreachable"):
        assert failure.transient == (agent != "pi")
    assert worker.alive


@recorded("passages")
async def test_an_answer_before_the_last_tool_call_is_kept(replay, recording):
    outcome = await outcome_of(await open_session(await replay(recording)), "hello")

    assert outcome == Completed(f"{LONG_ANSWER}\n\nDone.")


@recorded("denied")
async def test_a_denied_command_still_gets_an_answer_and_an_agent_that_cannot_deny_a_warning(
    replay, recording
):
    session = await open_session(await replay(recording), permission_mode="dontAsk")

    assert await outcome_of(session, "hello") == ANSWER
    assert bool(session.warnings) == recording.startswith("pi")


async def test_the_summary_of_a_compacted_conversation_is_not_the_answer(replay):
    assert await outcome_of(await open_session(await replay("opencode/error-context")), "hello") == ANSWER


async def test_endless_reconnecting_ends_as_an_idle_timeout(replay, monkeypatch):
    monkeypatch.setattr("gateway.acp.prompt.CANCEL_DRAIN", 0.05)
    session = await open_session(await replay("codex/unreachable"))

    assert (await outcome_of(session, "hello", idle_timeout=0.05)).kind is FailureKind.IDLE_TIMEOUT


@pytest.mark.parametrize("agent", ["codex", "gemini", "hermes"])
async def test_missing_credentials_fail_the_session_as_auth(replay, agent):
    with pytest.raises(WorkerError) as caught:
        await open_session(await replay(f"{agent}/no_credentials"))

    assert caught.value.failure.kind is FailureKind.AUTH


async def test_claude_without_credentials_fails_the_prompt_as_auth(replay):
    session = await open_session(await replay("claude/no_credentials"))

    assert (await outcome_of(session, "hello")).kind is FailureKind.AUTH


async def test_opencode_without_credentials_shows_the_hosted_model_that_it_chose(replay):
    assert (await open_session(await replay("opencode/no_credentials"))).model == "opencode/big-pickle"


@pytest.mark.parametrize(
    ("agent", "after_a_cut_stream", "at_the_output_limit"),
    [
        ("claude", ANSWER, Completed(" ".join([CUT] * 4), StopReason.TOKEN_LIMIT)),
        ("codex", ANSWER, Completed(CUT, StopReason.TOKEN_LIMIT)),
        ("gemini", FailureKind.ERROR, Completed(CUT)),
        # These two give no sign of where the second attempt begins.
        ("opencode", Completed("Half an answer The answer is 42."), Completed(CUT)),
        ("hermes", Completed("Half an answer The answer is 42."), Completed(" ".join([CUT] * 4))),
    ],
)
async def test_cut_empty_and_overlong_replies(replay, agent, after_a_cut_stream, at_the_output_limit):
    worker = await replay(f"{agent}/odd_replies")

    cut, empty, overlong = [await outcome_of(await open_session(worker), "hello") for _ in range(3)]

    assert getattr(cut, "kind", cut) == after_a_cut_stream
    assert (empty, overlong) == (Completed(""), at_the_output_limit)


@recorded("cancel-*")
async def test_a_cancel_ends_the_turn_and_every_tool_call(replay, wire, recording):
    worker = await replay(recording)
    mode = "default" if recording.endswith("permission") else "bypassPermissions"
    session = await open_session(worker, permission_mode=mode)
    prompt = send(session, "hello", ask=lambda _: asyncio.Event().wait())
    await wire.until_settled()

    prompt.cancel()
    prompt.cancel()

    assert (await prompt.result()).outcome == Cancelled()
    assert len(wire.sent("session/cancel")) == 1
    ended = {
        u["toolCallId"]
        for u in wire.updates("tool_call_update")
        if u.get("status") in ("completed", "failed")
    }
    assert ended == {update["toolCallId"] for update in wire.updates("tool_call")}
    assert worker.alive
    assert session.usable == (not recording.startswith("hermes") or recording.endswith("stream"))
    if session.usable:
        assert await outcome_of(session, "next") == Completed("next")
    else:
        assert (await outcome_of(session, "next")).kind is FailureKind.ERROR


@recorded("steer*")
async def test_only_an_agent_that_offers_steering_is_steered(replay, wire, recording):
    prompt = send(await open_session(await replay(recording)), "hello")
    await wire.until_settled()

    injected = await prompt.steer(blocks("more"))

    assert injected == recording.startswith(("claude", "codex")) == bool(wire.sent("_session/steering"))
    if injected:
        assert wire.sent("_session/steering")[0]["_meta"] == {"steering": {"idleBehavior": "promptRequired"}}
        assert (await prompt.result()).outcome == Completed("steered")
        assert not await prompt.steer(blocks("too late"))


@pytest.mark.parametrize("agent", NAMES)
async def test_a_resumed_session_repeats_neither_its_history_nor_its_bill(replay, agent):
    recording = f"{agent}/restart-{'load' if agent in ('gemini', 'hermes') else 'resume'}"
    first = await open_session(await replay(recording))
    assert await outcome_of(first, "hello") == ANSWER

    worker = await replay(recording, process=1)
    session = await open_session(worker, resume=first.id)
    result = await send(session, "again").result()

    assert (session.id, session.resumed, result.outcome) == (first.id, True, ANSWER)
    # opencode counts only the last of the turn's two requests.
    assert result.usage.total_tokens == (132 if agent == "opencode" else 264)
    # Nothing says whether Claude's cost includes the turns before.
    assert (result.usage.cost_usd, result.usage.reliable) == (None, agent not in ("opencode", "claude"))
    with pytest.raises(WorkerError, match="no more of these"):  # It went on to ask for a new session.
        await open_session(worker, resume="00000000-0000-4000-8000-000000000000")


@recorded("restart-*")
async def test_a_session_that_the_agent_forgot_is_lost(attach, recording):
    replay = Replay(RECORDINGS / f"{recording}.jsonl")
    last_prompt = Replay(RECORDINGS / f"{recording}.jsonl", process=1).steps[-1]
    replay.steps[2:] = [last_prompt]
    session = await open_session(await attach(replay.respond))

    assert (await outcome_of(session, "hello")).kind is FailureKind.SESSION_LOST
    assert not session.usable


@pytest.mark.parametrize(
    ("agent", "kind"), [("claude", FailureKind.SESSION_LOST), ("codex", FailureKind.ERROR)]
)
async def test_the_death_of_an_inner_process_is_retried(replay, agent, kind):
    session = await open_session(await replay(f"{agent}/kill-child"))

    assert (await outcome_of(session, "hello")).kind is kind


@pytest.mark.parametrize(
    ("agent", "model", "method"),
    [
        ("claude", "haiku", "session/set_config_option"),
        ("codex", "gpt-5.6-luna", "session/set_config_option"),
        ("codex", "gpt-6.2-sol[low]", "session/set_model"),
        ("gemini", "gemini-3-flash-preview", "session/set_model"),
        ("opencode", "mock/mock-two", "session/set_config_option"),
        ("hermes", "custom:mock-model", "session/set_model"),
    ],
)
async def test_a_model_is_chosen_in_the_agents_own_way(replay, wire, agent, model, method):
    session = await open_session(await replay(f"{agent}/model"), model=model)

    assert model in wire.sent(method)[0].values()
    assert session.warnings == []
    await session.use("no-such-model", None)
    assert "no-such-model" not in str(wire.messages)
    assert (session.model, session.missing_model) == (model, "no-such-model")
    assert await outcome_of(session, "hello") == ANSWER


@pytest.mark.parametrize(
    ("agent", "fields"),
    [
        ("claude", {"systemPrompt": {"mode": "append", "content": blocks("Be brief.")}}),
        ("codex", {"systemPrompt": {"mode": "append", "content": blocks("Be brief.")}}),
        ("claude-0.49", {"_meta": {"systemPrompt": {"append": "Be brief."}}}),
        *[(agent, {}) for agent in ("gemini", "opencode", "hermes")],
    ],
)
async def test_instructions_take_the_route_that_reaches_the_model(replay, wire, agent, fields):
    session = await open_session(await replay(f"{agent}/turn"), instructions="Be brief.")

    (params,) = wire.sent("session/new")
    params.setdefault("_meta", {}).pop("claudeCode", None)
    assert params == {"cwd": "/", "mcpServers": [], "_meta": {}} | fields
    assert session.needs_instructions == (not fields)


@pytest.mark.parametrize("agent", NAMES)
async def test_close_says_whether_the_session_was_freed(replay, agent):
    session = await open_session(await replay(f"{agent}/turn"))

    assert await session.close() == await session.close() == (agent in ("claude", "codex"))
    assert not session.usable


async def test_a_recording_also_plays_as_a_process(workers, tmp_path):
    args = [replay_agent.__file__, str(RECORDINGS / "codex/error-auth.jsonl")]
    workers.append(await Worker.start(make_launch(sys.executable, args, env={}, cwd=tmp_path)))

    assert (await outcome_of(await open_session(workers[0]), "hello")).kind is FailureKind.AUTH
    assert "codex login" in workers[0].info.login_hint
