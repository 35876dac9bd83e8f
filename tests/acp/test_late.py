"""What an agent says and asks with no prompt running, and the background work that leads to it."""

import asyncio

import pytest

from gateway.acp import events
from gateway.model.outcome import Cancelled, Completed, FailureKind
from gateway.model.question import Decision
from tests.acp.driving import (
    END,
    PERMISSION,
    PROMPT_ID,
    TOOL,
    Unanswered,
    canned,
    chunk,
    notification,
    open_session,
    outcome_of,
    permission_replies,
    send,
)

DONE = {"sessionUpdate": "tool_call_update", "toolCallId": "t", "status": "completed"}
STARTED = [notification(chunk("The build is running.", "m1")), END]


def cost(usd, origin="task-notification"):
    meta = {"_claude/origin": {"kind": origin}}
    return {"sessionUpdate": "usage_update", "cost": {"amount": usd, "currency": "USD"}, "_meta": meta}


def tasks(*ids):
    message = {
        "type": "system",
        "subtype": "background_tasks_changed",
        "tasks": [{"task_id": each, "description": f"make {each}"} for each in ids],
    }
    return {"method": "_claude/sdkMessage", "params": {"sessionId": "s", "message": message}}


def status(name):
    return {"sessionUpdate": "session_info_update", "_meta": {"codex": {"threadStatus": {"type": name}}}}


@pytest.fixture
def watched(attach):
    """A worker, its session, and the list of that session's late turns."""

    async def watched(script=None, command="agent", **choices):
        worker = await attach(canned({"session/prompt": STARTED} | (script or {})), command)
        session, late = await open_session(worker, **choices), []
        session.on_late = late.append
        return worker, session, late

    return watched


async def test_a_result_after_the_end_is_one_late_turn_that_ends_after_silence(watched, utter, skip):
    worker, session, late = await watched()
    await outcome_of(session, "build", origin="first")
    seen = []
    session.listen(seen.append)

    await utter(worker, TOOL, DONE, chunk("The build "))
    await skip(1.5)
    await utter(worker, chunk("passed."))
    await skip(1.5)
    assert not isinstance(seen[-1], events.TurnEnded)
    await skip(0.6)

    (turn,) = late
    result = await turn.result()
    assert (turn.origin, result.outcome, result.tool_calls) == ("first", Completed("The build passed."), 1)
    assert (seen[0].id, seen[-1]) == ("t", events.TurnEnded(result, late=True))


@pytest.mark.parametrize(
    ("command", "marker"), [("claude-agent-acp", cost(0.5)), ("codex-acp", status("idle"))]
)
async def test_an_agents_marker_ends_a_late_turn_and_its_model_may_think_until_then(
    watched, utter, skip, command, marker
):
    worker, session, late = await watched(command=command)
    await outcome_of(session, "build")

    await utter(worker, chunk("Let me look.", "m2"), TOOL, DONE)
    await skip(20)
    await utter(worker, chunk("It passed.", "m3"), marker)

    assert [(await turn.result()).outcome for turn in late] == [Completed("It passed.")]


async def test_a_late_turn_is_charged_only_its_own_cost(watched, utter):
    script = {"session/prompt": [notification(cost(0.25, "human")), *STARTED]}
    worker, session, late = await watched(script, "claude-agent-acp")
    await outcome_of(session, "build")

    await utter(worker, chunk("It passed.", "m2"), cost(1.0))

    assert (await late[0].result()).usage.cost_usd == 0.75


async def test_a_running_tool_keeps_a_late_turn_open(watched, utter, skip):
    worker, session, late = await watched()
    await outcome_of(session, "build")

    await utter(worker, chunk("Let me look."), TOOL)
    await skip(30)
    await utter(worker, DONE, chunk("It passed."))
    await skip(2.1)

    assert [(await turn.result()).outcome for turn in late] == [Completed("It passed.")]


@pytest.mark.parametrize("after", ["nothing", "cancel", "timeout"])
async def test_no_late_turn_opens_before_a_prompt_or_after_a_stopped_one(watched, utter, skip, wire, after):
    drained = [{"id": PROMPT_ID, "result": {"stopReason": "cancelled"}}]
    worker, session, late = await watched({"session/prompt": [], "session/cancel": drained})
    if after != "nothing":
        prompt = send(session, "build")
        prompt.cancel() if after == "cancel" else await skip(61)
        await prompt.result()

    await utter(worker, chunk("Stray."), PERMISSION)

    assert (late, permission_replies(wire)) == ([], [{"outcome": "cancelled"}])


@pytest.mark.parametrize(
    "update", [chunk("\n"), DONE, cost(1), {"sessionUpdate": "notice", "title": "Fast mode is off"}]
)
async def test_housekeeping_opens_no_late_turn(watched, utter, update):
    worker, session, late = await watched()
    await outcome_of(session, "build")

    await utter(worker, update)

    assert late == []


async def test_a_chunk_right_behind_the_result_is_a_late_turn(watched, skip):
    _, session, late = await watched({"session/prompt": [*STARTED, notification(chunk("More.", "m1"))]})

    assert await outcome_of(session, "build") == Completed("The build is running.")
    await skip(2.1)

    assert [(await turn.result()).outcome for turn in late] == [Completed("More.")]


async def test_opencodes_trailing_chunks_belong_to_the_answer(watched, utter, skip):
    script = {"session/prompt": [notification(chunk("They add up to ", "m")), END]}
    worker, session, late = await watched(script, "opencode")
    prompt = send(session, "sum")

    await skip(0.05)
    await utter(worker, chunk("4,217 euros.", "m"))
    await skip(1)

    assert ((await prompt.result()).outcome, late) == (Completed("They add up to 4,217 euros."), [])


@pytest.mark.parametrize("has_owner", [True, False])
@pytest.mark.parametrize(("mode", "option"), [("bypassPermissions", "allow_once"), ("plan", "reject_once")])
async def test_the_mode_decides_a_request_between_turns(watched, wire, mode, option, has_owner):
    _, session, _ = await watched({"session/prompt": [*STARTED, PERMISSION]}, permission_mode=mode)
    session.on_late = session.on_late if has_owner else None

    await outcome_of(session, "build")
    await wire.until(lambda: permission_replies(wire))

    assert permission_replies(wire) == [{"outcome": "selected", "optionId": option}]


async def test_a_late_turn_waits_for_a_persons_answer(watched, utter, skip, wire):
    worker, session, late = await watched(permission_mode="default")
    verdict = asyncio.get_running_loop().create_future()
    session.on_late = lambda turn: (late.append(turn), setattr(turn, "ask", lambda _: verdict))
    await outcome_of(session, "build")

    await utter(worker, PERMISSION)
    await skip(50)
    verdict.set_result(Decision(True))
    await skip(1)
    await utter(worker, chunk("Deployed."))
    await skip(2.1)

    assert permission_replies(wire) == [{"outcome": "selected", "optionId": "allow_once"}]
    assert [(await turn.result()).outcome for turn in late] == [Completed("Deployed.")]


async def test_cancelling_a_late_turn_withdraws_its_question_and_opens_no_other(watched, utter, skip, wire):
    worker, session, late = await watched(permission_mode="default")
    question = Unanswered()
    session.on_late = lambda turn: (late.append(turn), setattr(turn, "ask", question))
    await outcome_of(session, "build")
    await utter(worker, PERMISSION)

    late[0].cancel()
    await skip(2.1)
    await utter(worker, chunk("Stray."))

    assert [(await turn.result()).outcome for turn in late] == [Cancelled()]
    assert question.withdrawn.is_set()
    assert wire.sent("session/cancel")


async def test_a_late_turn_that_never_ends_meets_the_cap(watched, utter, skip):
    worker, session, late = await watched()
    await outcome_of(session, "build", max_duration=5)

    for _ in range(8):
        await utter(worker, chunk("More. "))
        await skip(1)

    assert (await late[0].result()).outcome.kind is FailureKind.TURN_CAP
    assert (len(late), session.spoiled) == (1, True)


async def test_a_prompt_waits_for_the_open_late_turn(watched, utter, skip, wire):
    worker, session, late = await watched()
    await outcome_of(session, "build")
    await utter(worker, chunk("It passed."))

    prompt = send(session, "again")
    await skip(1)
    assert len(wire.sent("session/prompt")) == 1
    await skip(1.1)

    assert (await late[0].result()).outcome == Completed("It passed.")
    assert (await prompt.result()).outcome == Completed("The build is running.")


async def test_claudes_own_turn_is_told_from_the_answer_to_a_prompt_that_crossed_it(watched, utter):
    worker, session, late = await watched({"session/prompt": []}, "claude-agent-acp")
    first = send(session, "build", origin="first")
    await utter(worker, END | {"id": PROMPT_ID})
    await first.result()

    second = send(session, "again", origin="second")
    await utter(worker, chunk("It passed.", "a"), cost(1), chunk("42.", "b"), END | {"id": PROMPT_ID + 1})

    assert (await second.result()).outcome == Completed("42.")
    assert [(turn.origin, (await turn.result()).outcome) for turn in late] == [
        ("first", Completed("It passed."))
    ]


async def test_what_was_said_before_the_worker_ended_is_kept(watched, utter):
    worker, session, late = await watched()
    await outcome_of(session, "build")
    await utter(worker, chunk("It passed."))

    await worker.stop()

    assert (await late[0].result()).outcome == Completed("It passed.")


async def test_a_late_turn_goes_to_the_prompt_that_started_its_work(watched, utter):
    worker, session, late = await watched({"session/prompt": []}, "claude-agent-acp")
    for number, (origin, running) in enumerate([("first", "a"), ("second", "ab"), ("third", "ab")]):
        prompt = send(session, "build", origin=origin)
        await utter(worker, tasks(*running), END | {"id": PROMPT_ID + number})
        await prompt.result()
    assert [(work.title, work.origin) for work in session.background] == [
        ("make a", "first"),
        ("make b", "second"),
    ]

    await utter(worker, tasks("a"))
    assert len(session.background) == 2, "its report is still to come"
    await utter(worker, chunk("b passed.", "m"), cost(1))
    await utter(worker, tasks(), chunk("a passed.", "n"), cost(2))

    assert ([turn.origin for turn in late], session.background) == (["second", "first"], ())


async def test_work_that_ends_with_no_report_stops_counting(watched, utter, skip):
    worker, session, _ = await watched({"session/prompt": [tasks("a"), END]}, "claude-agent-acp")
    await outcome_of(session, "build")
    seen = []
    session.listen(seen.append)

    await utter(worker, tasks())
    await skip(61)

    assert (session.background, seen[-1]) == ((), events.BackgroundChanged(()))


async def test_a_call_in_the_background_is_known_work_until_it_is_reported(watched, utter):
    call = {"sessionUpdate": "tool_call", "toolCallId": "t", "title": "make"}
    started = [notification(call | {"rawInput": {"run_in_background": True}}), notification(DONE), END]
    worker, session, _ = await watched({"session/prompt": started})

    await outcome_of(session, "build")
    assert [work.title for work in session.background] == ["make"]
    await utter(worker, chunk("It passed."))

    assert session.background == ()


async def test_a_command_that_outlives_codexs_turn_is_known_work_until_it_ends(watched, utter):
    call = {"sessionUpdate": "tool_call", "toolCallId": "t", "title": "make", "kind": "execute"}
    worker, session, late = await watched({"session/prompt": [notification(call), *STARTED]}, "codex-acp")

    await outcome_of(session, "build")
    assert [work.title for work in session.background] == ["make"]
    await utter(worker, DONE)

    assert (session.background, late) == ((), [])
