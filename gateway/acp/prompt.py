"""A turn that the gateway asked for: its clocks, steering and cancelling."""

import asyncio
import math
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from gateway.acp.answer import Answer
from gateway.acp.classify import judge_error, judge_result, spoils_session
from gateway.acp.events import (
    Echo,
    Event,
    Reconnecting,
    Stalled,
    Steered,
    SteeringOffer,
    Text,
    ToolCall,
    UsageReport,
)
from gateway.acp.jsonrpc import Json, RpcError, dig
from gateway.acp.late import opens_turn
from gateway.acp.questions import Questions
from gateway.acp.tool_calls import ToolCalls
from gateway.acp.turn import TOOL_PATIENCE, Limits, TurnContext, turn_result
from gateway.model.outcome import Cancelled, Failure, FailureCause, FailureKind, Outcome, TurnResult
from gateway.model.question import Ask

CANCEL_DRAIN = 5.0
TRAILING_LIMIT = 10.0

FOLLOW_UP_LIMIT = 2
"""How often an agent that stopped at a denial is asked to answer all the same."""

_ANSWER_WITHOUT_TOOL = {
    "type": "text",
    "text": "Permission for that tool call was denied. Do not try it again. "
    "Answer the request as well as you can without it, and say what was left undone.",
}


class Prompt:
    """It is sent by `begin`, which its session calls as soon as no late turn is open."""

    def __init__(self, context: TurnContext, blocks: list[Json], limits: Limits, ask: Ask | None) -> None:
        self.blocks = blocks
        self.is_sent = False
        self._context = context
        self._connection = context.connection
        self._address = {"sessionId": context.session_id}
        self._limits = limits
        self._answer = Answer(context.info.profile)
        self._late_answer: Answer | None = None
        self._may_follow_late_turn = True
        self._tools = ToolCalls()
        self._questions = Questions(
            context.permission_mode,
            context.free_tools,
            self._tools,
            lambda text: self._answer.keep(text),
            ask,
            context.publish,
            self._note_life,
        )
        self._run_id: str | None = None
        self._interrupted_as: Outcome | None = None
        self._drain_until = math.inf
        self._is_reconnecting = False
        self._takes_trailing_text = context.info.profile.trailing_wait > 0
        self._changed = asyncio.Event()
        self._now = asyncio.get_running_loop().time
        self._heard_at = self._capped_from = self._now()
        self._steers: set[asyncio.Future[bool]] = set()
        self._steering_known = asyncio.Event()
        self._steered_blocks: list[Json] = []
        self._earlier_results: list[object] = []
        self._reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._task = self._connection.own(self._run())

    def begin(self) -> None:
        if self._interrupted_as is None:
            self.is_sent = True
            self._capped_from = self._now()
            self._context.meter.begin_turn()
            self._reply = self._send(self.blocks)
            self._note_life()
            if self.can_steer:
                self._steering_known.set()

    @property
    def has_reply(self) -> bool:
        return self._reply.done()

    def takes(self, event: Event) -> bool:
        return self.is_sent and (
            not self.has_reply or (self._takes_trailing_text and isinstance(event, Text))
        )

    async def result(self) -> TurnResult:
        """How the turn ended. Cancelling this wait does not cancel the turn."""
        return await asyncio.shield(self._task)

    def cancel(self) -> None:
        """Ask the agent to stop. A turn that has already ended keeps its outcome."""
        self._interrupt(Cancelled())

    @property
    def can_steer(self) -> bool:
        return self.is_sent and self._working and (self._run_id is not None or self._context.info.can_steer)

    async def steerable(self) -> bool:
        """`can_steer`, after waiting for it: goose offers steering only some time into each turn."""
        if self._working and not self.can_steer:
            await self._steering_known.wait()
        return self.can_steer

    async def steer(self, blocks: list[Json]) -> bool:
        """Add to the running turn. True only if this prompt's result will cover it."""
        if not self.can_steer:
            return False
        by_run_id = self._run_id is not None
        if by_run_id:
            method, extra = "_goose/unstable/session/steer", dict[str, object](expectedRunId=self._run_id)
        else:
            method, extra = "_session/steering", {"_meta": {"steering": {"idleBehavior": "promptRequired"}}}
        injected: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

        def on_reply() -> None:
            accepted = reply.exception() is None and self._steer_was_taken(reply.result(), by_run_id)
            self._steered_blocks += blocks if accepted else []
            _settle(injected, accepted)

        params = self._address | {"prompt": blocks} | extra
        reply = self._connection.peer.request(method, params, on_reply=on_reply)
        self._steers.add(injected)
        # No timeout but the turn's end: a steer that was given up and then taken would be answered twice.
        try:
            return await injected
        finally:
            self._steers.discard(injected)

    def read(self, event: Event) -> None:
        self._separate_late_turn(event)
        self._answer.read(event)
        self._tools.read(event)
        self._is_reconnecting |= isinstance(event, Reconnecting)
        # A wedged agent can still take a steer and repeat it, and one that is cut off can say so for ever.
        if not isinstance(event, Reconnecting | Steered | Echo | Stalled):
            self._heard_at, self._is_reconnecting = self._now(), False
        if isinstance(event, SteeringOffer):
            self._run_id = event.run_id
            if event.run_id is not None:
                self._steering_known.set()
        elif isinstance(event, ToolCall) and event.has_ended:
            self._changed.set()  # The idle deadline moves closer when no tool is running.

    def answer_request(self, method: str, params: Json) -> Awaitable[Json]:
        return self._questions.answer(method, params)

    def _separate_late_turn(self, event: Event) -> None:
        """Claude may have begun a turn of its own, with nothing said yet, when this prompt was sent.

        Only the end of that turn shows it. Claude then either answers the prompt, or has done so within that turn.
        """
        if isinstance(event, UsageReport) and event.ends_turn:
            if event.unprompted and self._may_follow_late_turn and self._answer.has_model_text:
                self._late_answer, self._answer = self._answer, Answer(self._context.info.profile)
            self._may_follow_late_turn &= event.unprompted
        elif self._late_answer is not None and opens_turn(event):
            answer, self._late_answer = self._late_answer, None
            self._context.on_late_answer(answer)

    def _note_life(self) -> None:
        self._heard_at = self._now()
        self._changed.set()

    @property
    def _working(self) -> bool:
        return not self._reply.done() and self._interrupted_as is None

    def _send(self, blocks: list[Json]) -> asyncio.Future[Any]:
        params = self._address | {"prompt": blocks}
        reply = self._connection.peer.request("session/prompt", params, on_reply=self._go_on_after_denial)
        reply.add_done_callback(lambda _: self._changed.set())
        return reply

    def _go_on_after_denial(self) -> None:
        """Some agents end their turn when a command is denied, but whoever asked is still owed an answer."""
        if (
            not self._questions.denied
            or self._questions.plan_is_answer
            or self._interrupted_as
            or self._reply.exception()
        ):
            return
        result = self._reply.result()
        ended_silently = self._context.info.profile.ends_turn_at_denial and not self._answer.text
        stopped = ended_silently or dig(result, "stopReason") == "cancelled"
        if stopped and len(self._earlier_results) < FOLLOW_UP_LIMIT:
            self._earlier_results.append(result)
            self._questions.denied = False
            self._context.end_tool_calls(self._tools, None)
            # What was steered in may not have reached the model before the turn ended.
            self._reply = self._send([_ANSWER_WITHOUT_TOOL, *self._steered_blocks])

    def _steer_was_taken(self, result: object, by_run_id: bool) -> bool:
        outcome = "injected" if by_run_id else dig(result, "outcome")
        if outcome == "startedNewTurn":
            # No result will end that turn, and its text would run into the next prompt's.
            self._context.spoil()
            if self._reply.done():
                self._connection.peer.notify("session/cancel", self._address)
        if outcome != "injected" or not self._working:
            return False
        self._context.publish(Steered())
        self._capped_from = self._now()
        return True

    def _interrupt(self, outcome: Outcome) -> None:
        if self._working:
            self._interrupted_as = outcome
            self._drain_until = self._now() + CANCEL_DRAIN
            if self.is_sent:
                self._connection.peer.notify("session/cancel", self._address)
            self._questions.withdraw()
            self._changed.set()

    def _next_deadline(self) -> tuple[float, Failure | None]:
        if self._interrupted_as is not None:
            return self._drain_until, None
        cap_at = self._capped_from + self._limits.max_duration
        patience = self._limits.idle_timeout * (TOOL_PATIENCE if self._tools.open else 1)
        if self._questions.open or cap_at <= self._heard_at + patience:
            return cap_at, self._limits.cap_failure
        cause = FailureCause.NETWORK if self._is_reconnecting else None
        silent = Failure(FailureKind.IDLE_TIMEOUT, f"The agent was silent for {patience:g} s", cause=cause)
        return self._heard_at + patience, silent

    async def _await_reply(self) -> None:
        """Return when the agent has replied, or has had its time to after a cancel."""
        while not self._reply.done():
            deadline, failure = self._next_deadline()
            if self._now() < deadline:
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await self._changed.wait()
            elif failure is None:
                return
            else:
                self._interrupt(failure)
                if failure.kind is FailureKind.IDLE_TIMEOUT:
                    self._context.publish(Stalled(self._now() - self._heard_at))

    async def _await_trailing_text(self) -> None:
        self._heard_at = replied_at = self._now()
        wait = self._context.info.profile.trailing_wait
        while self._now() < min(self._heard_at + wait, replied_at + TRAILING_LIMIT):
            await asyncio.sleep(self._heard_at + wait - self._now())

    async def _run(self) -> TurnResult:
        while not self.is_sent and self._interrupted_as is None:
            self._changed.clear()
            await self._changed.wait()
        if self.is_sent:
            with self._connection.running_turn():
                await self._await_reply()
        drained = self._reply.done()
        self._reply.cancel()
        self._questions.withdraw()
        self._steering_known.set()
        for steer in self._steers:
            _settle(steer, False)
        result = await self._conclude(drained=drained) if self.is_sent else TurnResult(Cancelled())
        self._context.on_end(self, result)
        return result

    async def _conclude(self, *, drained: bool) -> TurnResult:
        error = self._reply.exception() if drained else None
        result = self._reply.result() if drained and error is None else None
        ended_well = error is None and self._interrupted_as is None
        if ended_well and self._takes_trailing_text:
            await self._await_trailing_text()
        self._takes_trailing_text = False
        if self._late_answer is not None and ended_well:
            self._answer = self._late_answer
        elif self._late_answer is not None:
            self._context.on_late_answer(self._late_answer)
        usage = self._context.meter.end_turn(
            [*self._earlier_results, result], used_tools=self._tools.count > 0
        )
        outcome = self._interrupted_as or await self._judge(result, error)
        self._context.end_tool_calls(self._tools, outcome)
        capped = isinstance(outcome, Failure) and outcome.kind is FailureKind.TURN_CAP
        if capped or not drained:
            await self._connection.stop()
        stuck = self._interrupted_as and error and self._context.info.profile.stuck_after_failed_cancel
        if stuck or spoils_session(outcome):
            self._context.spoil()
        return turn_result(outcome, usage, self._answer, self._tools)

    async def _judge(self, result: object, error: BaseException | None) -> Outcome:
        profile, zone = self._context.info.profile, self._connection.zone
        if error is None:
            return judge_result(result, self._answer, profile, denied=self._questions.denied, zone=zone)
        if isinstance(error, RpcError):
            return judge_error(error, self._answer, profile, zone=zone)
        return await self._connection.ended()


def _settle(future: asyncio.Future[bool], value: bool) -> None:
    if not future.done():
        future.set_result(value)
