"""What happens in a session, as typed events. This is the only code that reads a `session/update`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from gateway.acp.agents import AgentProfile
from gateway.acp.jsonrpc import Json, dig, numbers, objects, string
from gateway.model.outcome import TurnResult
from gateway.model.question import Question

_RUNNING_TOTALS = {
    "input_tokens": "accumulatedInputTokens",
    "output_tokens": "accumulatedOutputTokens",
    "total_tokens": "accumulatedTotalTokens",
    "cache_read_tokens": "accumulatedCachedInputTokens",
    "cache_write_tokens": "accumulatedCacheWriteTokens",
    "cost_usd": "accumulatedCost",
}


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of what the model writes."""

    text: str
    message_id: object = None


@dataclass(frozen=True, slots=True)
class Notice:
    """A remark by the agent's program, and not by its model."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call begins, changes or ends. A field that is None has not changed."""

    id: str
    is_new: bool = False
    status: str | None = None
    title: str | None = None
    kind: str | None = None
    input: object = None
    content: object = None
    by_subagent: bool = False

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "cancelled")


@dataclass(frozen=True, slots=True)
class PlanStep:
    text: str
    status: str
    """`pending`, `in_progress` or `completed`."""


@dataclass(frozen=True, slots=True)
class Plan:
    """The agent's whole to-do list. It replaces the one before."""

    steps: tuple[PlanStep, ...]


@dataclass(frozen=True, slots=True)
class UsageReport:
    totals: dict[str, float] = field(default_factory=dict)
    """The session's running totals, under the names of `Usage`."""


@dataclass(frozen=True, slots=True)
class Asked:
    """The agent wants a permission, approval of a plan, or an answer. The mode may settle it unasked."""

    question: Question


@dataclass(frozen=True, slots=True)
class Steered:
    """The agent took a further message into the running turn."""


@dataclass(frozen=True, slots=True)
class SteeringOffer:
    """goose names the run that can be steered, and None when it is over."""

    run_id: str | None


@dataclass(frozen=True, slots=True)
class Status:
    """Codex says whether it is `active`, `idle` or has met a `systemError`."""

    name: str


@dataclass(frozen=True, slots=True)
class Reconnecting:
    """Codex cannot reach its provider, and says so for as long as that lasts."""


@dataclass(frozen=True, slots=True)
class OptionsChanged:
    options: object


@dataclass(frozen=True, slots=True)
class Activity:
    """Any other sign of life, such as reasoning or a keepalive."""


@dataclass(frozen=True, slots=True)
class TurnEnded:
    result: TurnResult


Event: TypeAlias = (
    Text
    | Notice
    | ToolCall
    | Plan
    | UsageReport
    | Asked
    | Steered
    | SteeringOffer
    | Status
    | Reconnecting
    | OptionsChanged
    | Activity
    | TurnEnded
)
Reader: TypeAlias = Callable[[Event], None]


def read_update(update: Json, profile: AgentProfile) -> Event:
    match update.get("sessionUpdate"):
        case "agent_message_chunk":
            return _read_chunk(update, profile)
        case "tool_call" | "tool_call_update" if call_id := string(update.get("toolCallId")):
            # Codex reports an MCP server that failed to start as a call, whenever it finds out.
            return Activity() if call_id.startswith("mcp_startup.") else read_tool_call(update)
        case "plan":
            entries = (each for each in objects(update.get("entries")) if string(each.get("content")))
            return Plan(tuple(PlanStep(e["content"], string(e.get("status")) or "pending") for e in entries))
        case "usage_update":
            cost = update["cost"] if dig(update, "cost", "currency") == "USD" else None
            return UsageReport(numbers(update, _RUNNING_TOTALS) | numbers(cost, {"cost_usd": "amount"}))
        case "config_option_update":
            return OptionsChanged(update.get("configOptions"))
    return _read_extensions(update.get("_meta"))


def read_tool_call(call: object) -> ToolCall:
    return ToolCall(
        string(dig(call, "toolCallId")) or "",
        is_new=dig(call, "sessionUpdate") == "tool_call",
        status=string(dig(call, "status")),
        title=string(dig(call, "title")) or None,
        kind=string(dig(call, "kind")),
        input=dig(call, "rawInput") or None,
        content=dig(call, "content") or dig(call, "locations") or None,
        by_subagent=bool(dig(call, "_meta", "claudeCode", "parentToolUseId")),
    )


def _read_chunk(update: Json, profile: AgentProfile) -> Event:
    text, message_id = string(dig(update, "content", "text")), update.get("messageId")
    claude = dig(update, "_meta", "claudeCode")
    if not text or dig(claude, "parentToolUseId"):
        return Activity()
    if message_id is None and (dig(claude, "kind") or profile.unlabelled_text_is_notice):
        return Notice(text)
    return Text(text, message_id)


def _read_extensions(meta: object) -> Event:
    if dig(meta, "codex", "error", "willRetry"):
        return Reconnecting()
    if status := string(dig(meta, "codex", "threadStatus", "type")):
        return Status(status)
    if isinstance(goose := dig(meta, "goose"), dict) and "activeRunId" in goose:
        return SteeringOffer(string(goose["activeRunId"]))
    return Activity()
