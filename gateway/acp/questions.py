"""The questions of one turn. The permission mode settles those that it can, and a person the rest."""

import asyncio
import json
from collections.abc import Awaitable, Callable

import structlog

from gateway.acp.events import Asked, Reader, read_tool_call
from gateway.acp.jsonrpc import Json, objects
from gateway.acp.tool_calls import ToolCalls
from gateway.model.question import Ask, Decision, Question, QuestionKind
from gateway.model.text import encodable, one_line

TITLE_LIMIT = 200

WITHDRAWN: Json = {"outcome": {"outcome": "cancelled"}}

SETTLED_BY_MODE = {"bypassPermissions": True, "plan": False, "dontAsk": False}
"""The permission modes that allow or reject without asking anyone."""

log = structlog.get_logger()


class Questions:
    def __init__(
        self, mode: str, tools: ToolCalls, ask: Ask | None, publish: Reader, on_closed: Callable[[], None]
    ) -> None:
        self.ask = ask
        self.denied = False
        """Whether a permission has been refused."""
        self.open: set[asyncio.Future[Decision]] = set()
        self._settled = SETTLED_BY_MODE.get(mode)
        self._tools = tools
        self._publish = publish
        self._on_closed = on_closed
        self._withdrawn = False

    def answer(self, params: Json) -> Awaitable[Json]:
        """The reply to a request. The request is read at once, before later events change its tool call."""
        call = self._tools.completed_from_earlier(read_tool_call(params.get("toolCall")))
        # A title that had to be cut may be all that there is to say what will run.
        shown = call.input or call.content or call.title or ""
        detail = shown if isinstance(shown, str) else json.dumps(shown, indent=2, ensure_ascii=False)
        title = one_line(call.title or "", TITLE_LIMIT) or "a tool"
        question = Question(QuestionKind.PERMISSION, title, encodable(detail))
        self._publish(Asked(question))
        return self._grant_or_refuse(question, params)

    def withdraw(self) -> None:
        """End the open questions, and any that come later."""
        if not self._withdrawn:
            self._withdrawn = True
            for asking in self.open:
                if not (isinstance(asking, asyncio.Task) and asking.cancelling()):
                    asking.cancel()

    async def _grant_or_refuse(self, question: Question, params: Json) -> Json:
        allow = (await self._ask_person(question)).accepted if self._settled is None else self._settled
        if self._withdrawn:
            return WITHDRAWN
        self.denied |= not allow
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
            log.exception("permission_question_failed")
            return Decision(False)
        finally:
            self.open.discard(asking)
            self._on_closed()


def _select(params: Json, *kinds: str) -> Json:
    """Choose the request's option of the first of these kinds that it has."""
    for kind in kinds:
        for option in objects(params.get("options")):
            if option.get("kind") == kind and isinstance(option.get("optionId"), str):
                return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
    return WITHDRAWN
