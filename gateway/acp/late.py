"""A turn that no prompt opened: what an agent says or asks when its background work has ended."""

import asyncio
from collections.abc import Awaitable
from contextlib import ExitStack

from gateway.acp.answer import Answer
from gateway.acp.classify import judge_result
from gateway.acp.events import Attached, Event, Status, Text, ToolCall, UsageReport
from gateway.acp.jsonrpc import Json
from gateway.acp.questions import Questions
from gateway.acp.tool_calls import ToolCalls
from gateway.acp.turn import TOOL_PATIENCE, Limits, TurnContext, turn_result
from gateway.model.outcome import Cancelled, Failure, FailureKind, Outcome, TurnResult
from gateway.model.question import Ask

SILENCE = 2.0
MARKER_WAIT = 60.0
"""How long the model gets to go on after a tool call, where the agent will mark the end of the turn."""


def opens_turn(event: Event) -> bool:
    if isinstance(event, ToolCall):
        return event.is_new and not event.by_subagent
    return isinstance(event, Attached) or (isinstance(event, Text) and not event.text.isspace())


class LateTurn:
    def __init__(
        self, context: TurnContext, limits: Limits, origin: object, answer: Answer | None = None
    ) -> None:
        self.origin = origin
        """What was passed with the prompt that started the work, or else with the session's last prompt."""
        self._context = context
        self._limits = limits
        self._answer = answer or Answer(context.info.profile)
        self._tools = ToolCalls()
        self._questions = Questions(
            context.permission_mode,
            context.free_tools,
            self._tools,
            self._answer.keep,
            None,
            context.publish,
            self._set_timer,
        )
        self._loop = asyncio.get_running_loop()
        self._result: asyncio.Future[TurnResult] = self._loop.create_future()
        self._interrupted_as: Outcome | None = None
        self._spoke_last = True
        self._on_end = ExitStack()
        self._on_end.enter_context(context.connection.running_turn())
        self._on_end.callback(self._loop.call_later(limits.max_duration, self._reach_cap).cancel)
        self._timer = self._loop.call_later(SILENCE, self._on_silence)

    @property
    def ask(self) -> Ask | None:
        """Set it within `on_late`. Without it, whatever needs a person is refused."""
        return self._questions.ask

    @ask.setter
    def ask(self, ask: Ask | None) -> None:
        self._questions.ask = ask

    async def result(self) -> TurnResult:
        """How the turn ended. Cancelling this wait does not cancel the turn."""
        return await asyncio.shield(self._result)

    def cancel(self) -> None:
        """Ask the agent to stop. A turn that has already ended keeps its outcome."""
        self._interrupt(Cancelled())

    def read(self, event: Event) -> None:
        self._answer.read(event)
        self._tools.read(event)
        match event:
            case UsageReport(ends_turn=True) | Status("idle"):
                self.finish()
            case ToolCall(by_subagent=False) | Text() | Attached():
                self._spoke_last = not isinstance(event, ToolCall)
        if self._interrupted_as is None:
            self._set_timer()

    def answer_request(self, method: str, params: Json) -> Awaitable[Json]:
        self._spoke_last = False
        return self._questions.answer(method, params)

    def finish(self) -> None:
        """End the turn now, with what has been said so far."""
        if self._result.done():
            return
        self._timer.cancel()
        self._on_end.close()
        self._questions.withdraw()
        profile = self._context.info.profile
        outcome = self._interrupted_as or judge_result(
            {"stopReason": "end_turn"}, self._answer, profile, denied=False
        )
        if self._context.connection.peer.closed and not (self._interrupted_as or self._answer.text):
            outcome = Failure(
                FailureKind.WORKER_EXIT, "The worker ended before it had reported on its background work"
            )
        self._context.end_tool_calls(self._tools, outcome)
        usage = self._context.meter.end_turn([None], used_tools=self._tools.count > 0)
        self._result.set_result(turn_result(outcome, usage, self._answer, self._tools))
        self._context.on_end(self, self._result.result())

    def _set_timer(self) -> None:
        self._timer.cancel()
        if self._result.done():
            return
        seconds = SILENCE
        if not self._spoke_last and self._interrupted_as is None:
            if self._tools.open:
                seconds = self._limits.idle_timeout * TOOL_PATIENCE
            elif self._context.info.profile.marks_turn_ends:
                seconds = MARKER_WAIT
        self._timer = self._loop.call_later(seconds, self._on_silence)

    def _on_silence(self) -> None:
        if not self._questions.open:  # The timer starts again when a question closes.
            self.finish()

    def _reach_cap(self) -> None:
        self._context.spoil()
        self._interrupt(self._limits.cap_failure)

    def _interrupt(self, outcome: Outcome) -> None:
        if not self._result.done() and self._interrupted_as is None:
            self._interrupted_as = outcome
            self._context.connection.peer.notify("session/cancel", {"sessionId": self._context.session_id})
            self._questions.withdraw()
            # It stays open a moment longer, so that its last chunks do not run into the next prompt.
            self._set_timer()
