"""What a prompt and a late turn have in common."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.acp.answer import Answer
from gateway.acp.background import Background
from gateway.acp.connection import Connection
from gateway.acp.events import Reader, ToolCall
from gateway.acp.info import WorkerInfo
from gateway.acp.tool_calls import ToolCalls
from gateway.acp.usage import UsageMeter
from gateway.model.outcome import Completed, Failure, FailureKind, Outcome, TurnResult, Usage

TOOL_PATIENCE = 3
"""How many idle timeouts of silence a running tool is given."""


@dataclass(frozen=True)
class Limits:
    idle_timeout: float
    max_duration: float

    @property
    def cap_failure(self) -> Failure:
        return Failure(FailureKind.TURN_CAP, f"The turn took more than {self.max_duration:g} s")


@dataclass(frozen=True)
class TurnContext:
    """What a turn needs of its session."""

    connection: Connection
    info: WorkerInfo
    session_id: str
    permission_mode: str
    free_tools: frozenset[str]
    meter: UsageMeter
    background: Background
    publish: Reader
    spoil: Callable[[], None]
    on_late_answer: Callable[[Answer], None]
    on_end: Callable[[object, TurnResult], None]

    def end_tool_calls(self, tools: ToolCalls, outcome: Outcome | None) -> None:
        """Calls that the agent left open go on in the background, or else are shown as failed."""
        calls, tools.open = tools.open, {}
        if isinstance(outcome, Completed) and self.info.profile.commands_outlive_turn:
            self.background.adopt(
                [calls.pop(call.id) for call in list(calls.values()) if call.kind == "execute"]
            )
        for call_id in calls:
            self.publish(ToolCall(call_id, status="failed"))
            update = {"sessionUpdate": "tool_call_update", "toolCallId": call_id, "status": "failed"}
            self.connection.peer.show_tap("session/update", {"sessionId": self.session_id, "update": update})


def turn_result(outcome: Outcome, usage: Usage | None, answer: Answer, tools: ToolCalls) -> TurnResult:
    has_output = tools.count > 0 or answer.has_model_text or bool(usage and usage.output_tokens)
    return TurnResult(outcome, usage, tools.count, reached_model=has_output or isinstance(outcome, Completed))
