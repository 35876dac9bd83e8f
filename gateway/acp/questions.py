"""The questions of one turn. The permission mode settles those that it can, and a person the rest."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

import structlog

from gateway.acp.elicitation import read_fields, read_qwen_fields
from gateway.acp.events import Asked, Reader, ToolCall
from gateway.acp.jsonrpc import Json, dig, objects, string
from gateway.acp.tool_calls import ToolCalls
from gateway.acp.updates import read_tool_call
from gateway.model.question import Ask, Decision, Field, Option, Question, QuestionKind
from gateway.model.text import encodable, one_line

TITLE_LIMIT = 200

PERMISSION, ELICITATION = "session/request_permission", "elicitation/create"
WITHDRAWN: dict[str, Json] = {
    PERMISSION: {"outcome": {"outcome": "cancelled"}},
    ELICITATION: {"action": "cancel"},
}
"""For each request that an agent may make, the reply when nobody will answer it."""

_ACTING_KINDS = ("read", "edit", "delete", "move", "search", "execute", "fetch", "switch_mode")
# Gemini gives a command as the title, with no input, and says in this way where it will run.
_GEMINIS_FOLDER = ("[current working directory ", "[in ")

SETTLED_BY_MODE = {"bypassPermissions": True, "plan": False, "dontAsk": False}
"""The permission modes that allow or reject without asking anyone."""

log = structlog.get_logger()


class Questions:
    def __init__(
        self,
        mode: str,
        free_tools: Collection[str],
        tools: ToolCalls,
        keep: Callable[[str], None],
        ask: Ask | None,
        publish: Reader,
        on_closed: Callable[[], None],
    ) -> None:
        self.ask = ask
        self.denied = False
        """Whether a permission has been refused."""
        self.plan_is_answer = False
        """Whether a plan was refused with nobody asked. It is then posted as the answer."""
        self.open: set[asyncio.Future[Decision]] = set()
        self._settled = SETTLED_BY_MODE.get(mode)
        self._free_tools = free_tools
        self._tools = tools
        self._keep_in_answer = keep
        self._publish = publish
        self._on_closed = on_closed
        self._withdrawn = False

    def answer(self, method: str, params: Json) -> Awaitable[Json]:
        """The reply to a request. The request is read at once, before later events change its tool call."""
        if method == ELICITATION:
            if (fields := read_fields(params)) is None:
                return asyncio.sleep(0, {"action": "decline"})
            message = string(params.get("message")) or ""
            question, settle = _question(QuestionKind.ELICITATION, message, message, fields), self._elicit
        elif fields := read_qwen_fields(params):
            question, settle = _question(QuestionKind.ELICITATION, "", "", fields), self._answer_qwen
        else:
            call = self._tools.completed_from_earlier(read_tool_call(params.get("toolCall")))
            question = _read_permission(call, params, self._tools.last_written)
            settle = self._choose if question.fields else self._grant_or_refuse
        self._publish(Asked(question))
        return settle(question, params)

    def withdraw(self) -> None:
        """End the open questions, and any that come later."""
        if not self._withdrawn:
            self._withdrawn = True
            for asking in self.open:
                if not (isinstance(asking, asyncio.Task) and asking.cancelling()):
                    asking.cancel()

    async def _elicit(self, question: Question, params: Json) -> Json:
        decision = await self._ask_person(question)
        if self._withdrawn:
            return WITHDRAWN[ELICITATION]
        return (
            {"action": "accept", "content": dict(decision.content)}
            if decision.accepted
            else {"action": "decline"}
        )

    async def _answer_qwen(self, question: Question, params: Json) -> Json:
        decision = await self._ask_person(question)
        if self._withdrawn:
            return WITHDRAWN[PERMISSION]
        if not decision.accepted:
            self.denied = True
            return _select(params, "reject_once")
        answers = {
            name: ", ".join(value) if isinstance(value, list) else value
            for name, value in decision.content.items()
        }
        return _select(params, "allow_once") | {"answers": answers}

    async def _choose(self, question: Question, params: Json) -> Json:
        # On the wire a choice grants a permission, which an asker may do only where the mode grants everything.
        decision = await self._ask_person(question) if self._settled else Decision(False)
        if self._withdrawn:
            return WITHDRAWN[PERMISSION]
        (field,) = question.fields
        if decision.accepted and (choice := decision.content.get(field.name)) in [
            o.value for o in field.options
        ]:
            return {"outcome": {"outcome": "selected", "optionId": choice}}
        self.denied = True
        return _select(params, "reject_once", "reject_always")

    async def _grant_or_refuse(self, question: Question, params: Json) -> Json:
        allow = self._settled or question.tool in self._free_tools
        if not allow and self._settled is None:
            allow = (await self._ask_person(question)).accepted
        if self._withdrawn:
            return WITHDRAWN[PERMISSION]
        self.denied |= not allow
        if (
            question.kind is QuestionKind.PLAN
            and not allow
            and (self._settled is not None or self.ask is None)
        ):
            self._keep_in_answer(question.detail)
            self.plan_is_answer = True
        # A person's approval is for this one call. Only the mode may allow more.
        granting = ("allow_once", "allow_always") if self._settled else ("allow_once",)
        return _select(params, *(granting if allow else ()), "reject_once", "reject_always")

    async def _ask_person(self, question: Question) -> Decision:
        if self.ask is None or self._withdrawn:
            return Decision(False)
        asking = asyncio.ensure_future(self.ask(question))
        self.open.add(asking)
        try:
            return await asking
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            return Decision(False)
        except Exception:
            log.exception("question_failed")
            return Decision(False)
        finally:
            self.open.discard(asking)
            self._on_closed()


def _read_permission(call: ToolCall, params: Json, last_written: tuple[str, str] | None) -> Question:
    title = call.title or "a tool"
    texts = [string(dig(each, "content", "text")) or "" for each in objects(call.content)]
    if call.kind == "switch_mode" and (plan := string(dig(call.input, "plan")) or "\n\n".join(texts).strip()):
        return _question(QuestionKind.PLAN, title, plan)
    # Gemini writes its plan to a file, and then names only the file.
    if last_written and call.kind == "other" and title == f"Requesting plan approval for: {last_written[0]}":
        return _question(QuestionKind.PLAN, "Approve the plan", last_written[1])
    options = [each for each in objects(params.get("options")) if string(each.get("optionId"))]
    choices = [each for each in options if each.get("kind") == "allow_once"]
    # Some agents put a question as a request for permission, with an option for each answer.
    if (
        len(choices) > 1
        and call.kind not in _ACTING_KINDS
        and all(o.get("kind") != "allow_always" for o in options)
    ):
        labels = (one_line(string(each.get("name")) or each["optionId"], TITLE_LIMIT) for each in choices)
        answers = tuple(Option(each["optionId"], label) for each, label in zip(choices, labels, strict=True))
        asked = next(iter(objects(dig(call.input, "questions"))), call.input)
        message = "\n\n".join(texts).strip() or string(dig(asked, "question")) or title
        field = Field("choice", one_line(message, TITLE_LIMIT), options=answers, required=True)
        return _question(QuestionKind.ELICITATION, message, message, (field,))
    shown = call.input or ("\n".join(texts) if all(texts) else call.content) or ""
    detail = shown if isinstance(shown, str) else json.dumps(shown, indent=2, ensure_ascii=False)
    # With no input, only the title says what will run, so it must be seen whole.
    if not call.input and title != one_line(title, TITLE_LIMIT):
        detail = f"{title}\n{detail}"
    tool = _tool_of(call, params, texts) or title
    if tool != one_line(tool, TITLE_LIMIT):
        # An approval of one long title must not cover another that starts alike.
        tool = f"{one_line(tool, TITLE_LIMIT)} {hashlib.sha256(encodable(tool).encode()).hexdigest()[:16]}"
    return replace(_question(QuestionKind.PERMISSION, title, detail), tool=tool)


def _tool_of(call: ToolCall, params: Json, texts: list[str]) -> str | None:
    """None if only the title tells it from other tools. The title of a command is the model's to choose."""
    if dig(params, "_meta", "is_mcp_tool_approval"):
        return f"mcp__{dig(call.input, 'server')}__{dig(call.input, 'tool')}"
    if call.name or call.kind in (None, "other"):
        return call.name
    is_command = dig(call.input, "command") or any(text.startswith(_GEMINIS_FOLDER) for text in texts)
    return "shell" if call.kind == "execute" and is_command else f"{call.kind}: {call.title}"


def _question(kind: QuestionKind, title: str, detail: str, fields: tuple[Field, ...] = ()) -> Question:
    return Question(kind, one_line(title, TITLE_LIMIT) or "a question", encodable(detail), fields)


def _select(params: Json, *kinds: str) -> Json:
    """Choose the request's option of the first of these kinds that it has."""
    for kind in kinds:
        for option in objects(params.get("options")):
            if option.get("kind") == kind and isinstance(option.get("optionId"), str):
                return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
    return WITHDRAWN[PERMISSION]
