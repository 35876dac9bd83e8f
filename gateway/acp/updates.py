"""Reading a session's updates into events. No other code knows their form on the wire."""

import base64
import mimetypes
import re
from dataclasses import replace
from pathlib import PurePosixPath

from cachetools import LRUCache

from gateway.acp.agents import AgentProfile
from gateway.acp.events import (
    Activity,
    Attached,
    Echo,
    Event,
    Notice,
    OptionsChanged,
    Plan,
    PlanStep,
    Reconnecting,
    Status,
    SteeringOffer,
    TaskList,
    Text,
    ToolCall,
    UsageReport,
)
from gateway.acp.jsonrpc import Json, dig, numbers, objects, string
from gateway.model.outcome import AnswerFile
from gateway.model.text import one_line

NAME_LIMIT = 200
LINK_LIMIT = 4000
REMEMBERED_CALLS = 1024
# A shorter chunk could as well be the first word of an answer.
SHORTEST_BANNER_PIECE = 8

_RUNNING_TOTALS = {
    "input_tokens": "accumulatedInputTokens",
    "output_tokens": "accumulatedOutputTokens",
    "total_tokens": "accumulatedTotalTokens",
    "cache_read_tokens": "accumulatedCachedInputTokens",
    "cache_write_tokens": "accumulatedCacheWriteTokens",
    "cost_usd": "accumulatedCost",
}


class UpdateParser:
    def __init__(self, profile: AgentProfile) -> None:
        self.banner = ""
        """What the agent announced that it will say on starting, and has not said yet."""
        self.runs_command = False
        """Whether the prompt is a slash command, whose output has no message id and is the answer."""
        self._profile = profile
        self._labels_text = profile.message_ids == "always"
        self._is_in_banner = False
        self._known_calls: LRUCache[int, None] = LRUCache(REMEMBERED_CALLS)

    def parse(self, update: Json) -> Event:
        match update.get("sessionUpdate"):
            case "agent_message_chunk":
                return self._read_chunk(update)
            case "user_message_chunk":
                return Echo()
            case "notice":
                return Notice(
                    ": ".join(filter(None, (string(update.get(key)) for key in ("title", "description"))))
                )
            case "tool_call" | "tool_call_update" if call_id := string(update.get("toolCallId")):
                # Codex reports an MCP server that failed to start as a call, whenever it finds out.
                return Activity() if call_id.startswith("mcp_startup.") else self._read_call(update)
            case "plan":
                entries = (each for each in objects(update.get("entries")) if string(each.get("content")))
                return Plan(
                    tuple(PlanStep(e["content"], string(e.get("status")) or "pending") for e in entries)
                )
            case "usage_update":
                return self._read_usage(update)
            case "config_option_update":
                return OptionsChanged(update.get("configOptions"))
            case None if update.get("subtype") == "background_tasks_changed":
                tasks = (task for task in objects(update.get("tasks")) if not task.get("ambient"))
                return TaskList({str(task.get("task_id")): string(task.get("description")) for task in tasks})
        return _read_extensions(update.get("_meta"))

    def _read_call(self, update: Json) -> ToolCall:
        call = read_tool_call(update)
        # Gemini reports a call that its policy refuses only as the failure of one that it never announced.
        is_unannounced = call.status == "failed" and hash(call.id) not in self._known_calls
        self._known_calls[hash(call.id)] = None
        return replace(call, is_new=True) if is_unannounced else call

    def _read_chunk(self, update: Json) -> Event:
        content, message_id = update.get("content"), update.get("messageId")
        claude = dig(update, "_meta", "claudeCode")
        if dig(claude, "parentToolUseId"):
            return Activity()
        if dig(content, "type") in ("resource_link", "resource", "image", "audio"):
            return Attached(_read_block(content))
        if not (text := string(dig(content, "text"))):
            usage = dig(update, "_meta", "usage")
            return UsageReport(request=usage) if usage else Activity()
        is_remark = any(re.fullmatch(pattern, text.strip()) for pattern in self._profile.notice_chunks)
        if is_remark or self._takes_as_banner(text.strip()):
            return Notice(text)
        if message_id is not None:
            self._labels_text = self._profile.message_ids != "unknown"
        elif dig(claude, "kind") or (self._labels_text and not self.runs_command):
            return Notice(text)
        return Text(text, message_id)

    def _takes_as_banner(self, text: str) -> bool:
        is_telling = self._is_in_banner or text == self.banner or len(text) >= SHORTEST_BANNER_PIECE
        self._is_in_banner = bool(self.banner) and is_telling and self.banner.startswith(text)
        if self._is_in_banner:
            self.banner = self.banner.removeprefix(text).lstrip()
        return self._is_in_banner

    def _read_usage(self, update: Json) -> UsageReport:
        cost = update["cost"] if dig(update, "cost", "currency") == "USD" else None
        origin = dig(update, "_meta", "_claude/origin", "kind")
        return UsageReport(
            numbers(update, _RUNNING_TOTALS) | numbers(cost, {"cost_usd": "amount"}),
            ends_turn=cost is not None and (self._profile.marks_turn_ends or origin is not None),
            unprompted=origin not in (None, "human"),
        )


def read_tool_call(call: object) -> ToolCall:
    return ToolCall(
        string(dig(call, "toolCallId")) or "",
        is_new=dig(call, "sessionUpdate") == "tool_call",
        status=string(dig(call, "status")),
        title=string(dig(call, "title")) or None,
        kind=string(dig(call, "kind")),
        name=_tool_name(call),
        input=dig(call, "rawInput") or None,
        content=dig(call, "content") or dig(call, "locations") or None,
        by_subagent=bool(dig(call, "_meta", "claudeCode", "parentToolUseId")),
        in_background=dig(call, "rawInput", "run_in_background") is True
        or bool(dig(call, "_meta", "claudeCode", "toolResponse", "backgroundTaskId")),
    )


def _tool_name(call: object) -> str | None:
    meta = dig(call, "_meta")
    if mcp := dig(meta, "gemini-cli", "mcp"):
        return f"mcp__{dig(mcp, 'server_name')}__{dig(mcp, 'tool_name')}"
    return string(dig(meta, "claudeCode", "toolName") or dig(meta, "toolName") or dig(meta, "tool_name"))


def _read_block(block: object) -> str | AnswerFile:
    source = dig(block, "resource") or block
    if text := string(dig(source, "text")):
        return text
    uri = one_line(string(dig(source, "uri")) or "", LINK_LIMIT)
    name = one_line(string(dig(source, "title")) or string(dig(source, "name")) or "", NAME_LIMIT)
    encoded = string(dig(source, "data") or dig(source, "blob"))
    if uri and not encoded:
        return f"{name}: {uri}" if name and name != uri else uri
    mime_type = one_line(string(dig(source, "mimeType")) or "", NAME_LIMIT) or "application/octet-stream"
    name = PurePosixPath(name or uri).name[-NAME_LIMIT:].lstrip(".")
    name = name or f"attachment{mimetypes.guess_extension(mime_type) or ''}"
    try:
        data = base64.b64decode(encoded or "")
    except ValueError:
        data = b""
    return (
        AnswerFile(name, mime_type, data)
        if data
        else f"({name} could not be attached: it is empty or damaged.)"
    )


def _read_extensions(meta: object) -> Event:
    if dig(meta, "codex", "error", "willRetry"):
        return Reconnecting()
    if status := string(dig(meta, "codex", "threadStatus", "type")):
        return Status(status)
    if isinstance(goose := dig(meta, "goose"), dict) and "activeRunId" in goose:
        return SteeringOffer(string(goose["activeRunId"]))
    return Activity()
