"""One turn in a session: its clocks, its permission requests, steering and cancelling."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gateway.acp.answer import Answer
from gateway.acp.classify import judge_error, judge_result, spoils_session
from gateway.acp.connection import Connection
from gateway.acp.events import Event, Reader, Reconnecting, Steered, SteeringOffer, ToolCall, TurnEnded
from gateway.acp.info import WorkerInfo
from gateway.acp.jsonrpc import Json, RpcError, dig
from gateway.acp.questions import Questions
from gateway.acp.tool_calls import ToolCalls
from gateway.acp.usage import UsageMeter
from gateway.model.outcome import Cancelled, Failure, FailureKind, Outcome, TurnResult
from gateway.model.question import Ask

CANCEL_DRAIN = 5.0
TOOL_PATIENCE = 3
"""How many idle timeouts of silence a running tool is given."""

FOLLOW_UP_LIMIT = 2
"""How often an agent that stopped at a denial is asked to answer all the same."""

_ANSWER_WITHOUT_TOOL = {
    "type": "text",
    "text": "Permission for that tool call was denied. Do not try it again. "
    "Answer the request as well as you can without it, and say what was left undone.",
}


@dataclass(frozen=True)
class TurnContext:
    """What a turn needs of its session."""

    connection: Connection
    info: WorkerInfo
    session_id: str
    permission_mode: str
    meter: UsageMeter
    publish: Reader
    spoil: Callable[[], None]


class Prompt:
    def __init__(
        self,
        context: TurnContext,
        blocks: list[Json],
        *,
        idle_timeout: float,
        max_duration: float,
        ask: Ask | None,
    ) -> None:
        self._context = context
        self._connection = context.connection
        self._address = {"sessionId": context.session_id}
        self._idle_timeout = idle_timeout
        self._max_duration = max_duration
        self._answer = Answer(context.info.profile)
        self._tools = ToolCalls()
        self._questions = Questions(
            context.permission_mode, self._tools, ask, context.publish, self._note_life
        )
        self._run_id: str | None = None
        self._interrupted_as: Outcome | None = None
        self._drain_until = math.inf
        self._changed = asyncio.Event()
        self._now = asyncio.get_running_loop().time
        self._heard_at = self._capped_from = self._now()
        self._steers: set[asyncio.Future[bool]] = set()
        self._steering_known = asyncio.Event()
        context.meter.begin_turn()
        self._steered_blocks: list[Json] = []
        self._earlier_results: list[object] = []
        self._reply: asyncio.Future[Any] = self._send(blocks)
        self._task = self._connection.own(self._run())

    async def result(self) -> TurnResult:
        """How the turn ended. Cancelling this wait does not cancel the turn."""
        return await asyncio.shield(self._task)

    def cancel(self) -> None:
        """Ask the agent to stop. A turn that has already ended keeps its outcome."""
        self._interrupt(Cancelled())

    @property
    def can_steer(self) -> bool:
        return self._working and (self._run_id is not None or self._context.info.can_steer)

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
        if self._reply.done():
            return
        self._answer.read(event)
        self._tools.read(event)
        if not isinstance(event, Reconnecting):
            self._heard_at = self._now()
        if isinstance(event, SteeringOffer):
            self._run_id = event.run_id
            if event.run_id is not None:
                self._steering_known.set()
        elif isinstance(event, ToolCall) and event.has_ended:
            self._changed.set()  # The idle deadline moves closer when no tool is running.

    def answer_request(self, params: Json) -> Awaitable[Json] | None:
        return self._questions.answer(params) if self._working else None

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
        """Codex ends its turn when a command is denied, but whoever asked is still owed an answer."""
        if not self._questions.denied or self._interrupted_as or self._reply.exception():
            return
        result = self._reply.result()
        if dig(result, "stopReason") == "cancelled" and len(self._earlier_results) < FOLLOW_UP_LIMIT:
            self._earlier_results.append(result)
            self._questions.denied = False
            self._close_tool_calls()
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
        self._heard_at = self._capped_from = self._now()
        return True

    def _interrupt(self, outcome: Outcome) -> None:
        if self._working:
            self._interrupted_as = outcome
            self._drain_until = self._now() + CANCEL_DRAIN
            self._connection.peer.notify("session/cancel", self._address)
            self._questions.withdraw()
            self._changed.set()

    def _next_deadline(self) -> tuple[float, Failure | None]:
        if self._interrupted_as is not None:
            return self._drain_until, None
        cap_at = self._capped_from + self._max_duration
        patience = self._idle_timeout * (TOOL_PATIENCE if self._tools.open else 1)
        if self._questions.open or cap_at <= self._heard_at + patience:
            return cap_at, Failure(FailureKind.TURN_CAP, f"The turn took more than {self._max_duration:g} s")
        silent = Failure(FailureKind.IDLE_TIMEOUT, f"The agent was silent for {patience:g} s")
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

    async def _run(self) -> TurnResult:
        with self._connection.running_turn():
            await self._await_reply()
        drained = self._reply.done()
        self._reply.cancel()
        self._questions.withdraw()
        self._steering_known.set()
        for steer in self._steers:
            _settle(steer, False)
        self._close_tool_calls()
        error = self._reply.exception() if drained else None
        result = self._reply.result() if drained and error is None else None
        usage = self._context.meter.end_turn(
            [*self._earlier_results, result], used_tools=self._tools.count > 0
        )
        outcome = self._interrupted_as or await self._judge(result, error)
        capped = isinstance(outcome, Failure) and outcome.kind is FailureKind.TURN_CAP
        if capped or not drained:
            await self._connection.stop()
        stuck = self._interrupted_as and error and self._context.info.profile.stuck_after_failed_cancel
        if stuck or spoils_session(outcome):
            self._context.spoil()
        turn_result = TurnResult(outcome, usage, self._tools.count)
        self._context.publish(TurnEnded(turn_result))
        return turn_result

    async def _judge(self, result: object, error: BaseException | None) -> Outcome:
        if error is None:
            return judge_result(
                result, self._answer, self._context.info.profile, denied=self._questions.denied
            )
        if isinstance(error, RpcError):
            return judge_error(error, self._answer, now=time.time())
        return await self._connection.ended()

    def _close_tool_calls(self) -> None:
        """Tell whoever watches that the calls which the agent left open are over."""
        for call_id in list(self._tools.open):
            self._context.publish(ToolCall(call_id, status="failed"))
            update = {"sessionUpdate": "tool_call_update", "toolCallId": call_id, "status": "failed"}
            self._connection.peer.show_tap("session/update", self._address | {"update": update})
        self._tools.open.clear()


def _settle(future: asyncio.Future[bool], value: bool) -> None:
    if not future.done():
        future.set_result(value)
