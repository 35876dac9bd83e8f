"""Permissions that are really plans or questions, and elicitations, from the wire to a person and back."""

import asyncio

import pytest

from gateway.acp.elicitation import FIELD_LIMIT
from gateway.model.outcome import Cancelled, Completed
from gateway.model.question import Decision, QuestionKind
from tests.acp.driving import (
    END,
    PROMPT_ID,
    Person,
    Unanswered,
    canned,
    chunk,
    notification,
    open_session,
    outcome_of,
    send,
)

PLAN = "# Plan\n\n1. Read.\n2. Write."
PLACES = [{"const": "Production", "title": "Production"}, {"const": "Staging", "title": "Staging"}]
CLAUDE_FORM = {
    "question_0": {"type": "string", "title": "Target", "description": "Deploy where?", "oneOf": PLACES},
    "question_0_custom": {"type": "string", "title": "Other"},
}
CODEX_FORM = {
    "place": {
        "type": "string",
        "title": "Deploy where?",
        "description": "Target",
        "oneOf": [*PLACES, {"const": "None of the above"}],
    },
    "place_note": {"type": "string"},
}


def elicitation(properties, **more):
    params = {"sessionId": "s", "mode": "form", "message": "Deploy where?"}
    params |= {"requestedSchema": {"type": "object", "properties": properties}} | more
    return {"id": "q", "method": "elicitation/create", "params": params}


def permission(call, *options):
    options = [{"optionId": name.lower(), "name": name, "kind": kind} for name, kind in options]
    params = {"sessionId": "s", "toolCall": {"toolCallId": "t"} | call, "options": options}
    return {"id": "q", "method": "session/request_permission", "params": params}


YES_OR_NO = (("Always", "allow_always"), ("Yes", "allow_once"), ("No", "reject_once"))
PLACES_OR_SKIP = (("Production", "allow_once"), ("Staging", "allow_once"), ("Skip", "reject_once"))
CLAUDES_PLAN = [
    notification({"sessionUpdate": "tool_call", "toolCallId": "t", "kind": "switch_mode", "title": "Ready?"}),
    notification({"sessionUpdate": "tool_call_update", "toolCallId": "t", "rawInput": {"plan": PLAN}}),
    permission({"rawInput": {}}, *YES_OR_NO),
]
GEMINIS_PLAN = [
    notification(
        {"sessionUpdate": "tool_call", "toolCallId": "w", "status": "completed", "kind": "edit"}
        | {"content": [{"type": "diff", "path": "/plans/a.md", "newText": PLAN}]}
    ),
    permission({"title": "Requesting plan approval for: /plans/a.md", "kind": "other"}, *YES_OR_NO),
]


@pytest.fixture
def converse(attach, wire):
    """Runs a turn that ends once its request is answered. Gives the outcome and the gateway's reply."""

    async def converse(messages, ask, *, mode="bypassPermissions", stop="end_turn"):
        ending = {"id": PROMPT_ID, "result": {"stopReason": stop}}
        worker = await attach(canned({"session/prompt": messages, None: [ending]}))
        outcome = await outcome_of(await open_session(worker, permission_mode=mode), "hello", ask=ask)
        (reply,) = [m["result"] for way, m in wire.messages if way == "sent" and "result" in m]
        return outcome, reply

    return converse


@pytest.mark.parametrize(
    ("form", "words", "content"),
    [
        (CLAUDE_FORM, "2", {"question_0": "Staging"}),
        (CLAUDE_FORM, "production.", {"question_0": "Production"}),
        (CLAUDE_FORM, "My laptop", {"question_0_custom": "My laptop"}),
        (CODEX_FORM, "1", {"place": "Production"}),
        (CODEX_FORM, "My laptop", {"place": "None of the above", "place_note": "My laptop"}),
    ],
)
async def test_an_elicitation_is_answered_by_number_or_in_words(converse, wire, form, words, content):
    person = Person(words)

    _, reply = await converse([elicitation(form)], person)

    assert reply == {"action": "accept", "content": content}
    ((field,),) = [question.fields for question in person.asked]
    assert field.label == "Target: Deploy where?"
    assert [option.label for option in field.options] == ["Production", "Staging"]
    assert wire.sent("initialize")[0]["clientCapabilities"]["elicitation"] == {"form": {}}


@pytest.mark.parametrize(
    "request_",
    [
        elicitation({"token": {"type": "string", "_meta": {"codex": {"isSecret": True}}}}),
        elicitation({"token": {"type": "string", "format": "password"}}),
        elicitation({}, mode="url", url="https://example.org/login"),
        elicitation({str(number): {} for number in range(FIELD_LIMIT + 1)}),
    ],
)
async def test_what_cannot_be_asked_in_chat_is_declined_unasked(converse, request_):
    person = Person("1")

    assert ((await converse([request_], person))[1], person.asked) == ({"action": "decline"}, [])


@pytest.mark.parametrize("ask", [None, Person("skip")])
async def test_an_elicitation_that_nobody_answers_is_declined(converse, ask):
    assert (await converse([elicitation(CLAUDE_FORM)], ask))[1] == {"action": "decline"}


async def test_a_cancel_withdraws_an_elicitation(attach, wire):
    drained = [{"id": PROMPT_ID, "result": {"stopReason": "cancelled"}}]
    worker = await attach(canned({"session/prompt": [elicitation(CLAUDE_FORM)], None: drained}))
    question = Unanswered()
    prompt = send(await open_session(worker), "hello", ask=question)
    await question.asked.wait()

    prompt.cancel()

    assert (await prompt.result()).outcome == Cancelled()
    assert question.withdrawn.is_set()
    assert {"action": "cancel"} in [message.get("result") for _, message in wire.messages]


@pytest.mark.parametrize("plan", [CLAUDES_PLAN, GEMINIS_PLAN])
async def test_in_plan_mode_the_plan_is_denied_and_is_the_answer(converse, wire, plan):
    person = Person("yes")

    outcome, reply = await converse(plan, person, mode="plan", stop="cancelled")

    assert (outcome, reply["outcome"]["optionId"], person.asked) == (Completed(PLAN), "no", [])
    assert len(wire.sent("session/prompt")) == 1


@pytest.mark.parametrize("plan", [CLAUDES_PLAN, GEMINIS_PLAN])
@pytest.mark.parametrize("words", ["yes", "no"])
async def test_in_an_asking_mode_a_person_sees_the_whole_plan_and_decides(converse, plan, words):
    person = Person(words)

    outcome, reply = await converse(plan, person, mode="default")

    assert [(question.kind, question.detail) for question in person.asked] == [(QuestionKind.PLAN, PLAN)]
    assert (outcome, reply["outcome"]["optionId"]) == (Completed(""), words)


@pytest.mark.parametrize(
    ("mode", "ask", "chosen"),
    [
        ("bypassPermissions", Person("2"), "staging"),
        ("bypassPermissions", None, "skip"),
        ("bypassPermissions", lambda _: asyncio.sleep(0, Decision(True, {"choice": "other"})), "skip"),
        ("plan", Person("2"), "skip"),
        ("default", Person("2"), "skip"),
    ],
)
async def test_a_permission_that_is_really_a_question_is_never_answered_by_the_mode(
    converse, mode, ask, chosen
):
    _, reply = await converse([permission({"title": "AskUserQuestion"}, *PLACES_OR_SKIP)], ask, mode=mode)

    assert reply["outcome"]["optionId"] == chosen


@pytest.mark.parametrize("mode", ["bypassPermissions", "plan"])
@pytest.mark.parametrize(
    ("words", "several", "chosen", "answers"),
    [
        ("2", False, "yes", {"0": "Staging"}),
        ("1, 2", True, "yes", {"0": "Production, Staging"}),
        ("My laptop", False, "yes", {"0": "My laptop"}),
        ("skip", False, "no", None),
    ],
)
async def test_qwens_question_is_put_to_a_person_in_any_mode(converse, mode, words, several, chosen, answers):
    asked = {
        "question": "Where?",
        "options": [{"label": "Production"}, {"label": "Staging"}],
        "multiSelect": several,
    }
    request = permission({"_meta": {"qwenQuestions": [asked]}}, *YES_OR_NO)

    _, reply = await converse([request], Person(words), mode=mode)

    assert (reply["outcome"]["optionId"], reply.get("answers")) == (chosen, answers)


async def test_the_words_before_a_question_are_not_the_answer(attach):
    script = {
        "session/prompt": [notification(chunk("One thing first.")), elicitation(CLAUDE_FORM)],
        None: [notification(chunk("Deployed.")), END | {"id": PROMPT_ID}],
    }
    session = await open_session(await attach(canned(script)))

    assert await outcome_of(session, "hello", ask=Person("1")) == Completed("Deployed.")


def text_content(text):
    return [{"type": "content", "content": {"type": "text", "text": text}}]


@pytest.mark.parametrize(
    ("content", "is_one_tool"), [("[current working directory /w]", True), ("Hi", False)]
)
async def test_a_command_that_is_only_a_title_is_shown_whole(converse, wire, content, is_one_tool):
    person, commands = Person("no"), [f"echo {'x' * 300}\n{end}" for end in ("ls", "rm -r data")]

    for command in commands:
        wire.messages.clear()
        call = {"kind": "execute", "title": command, "content": text_content(content)}
        await converse([permission(call, *YES_OR_NO)], person, mode="default")

    assert [question.detail for question in person.asked] == [f"{each}\n{content}" for each in commands]
    assert (person.asked[0].tool == person.asked[1].tool) == is_one_tool
