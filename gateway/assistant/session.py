"""One conversation's state, the updates that it sends the client, and its tool calls."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic_ai.messages import ModelMessage, ModelRequest, ToolCallPart, ToolReturnPart
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.usage import RunUsage

from gateway.acp.jsonrpc import ConnectionClosed, Json, Peer, RpcError, dig
from gateway.assistant.attachments import READ_ATTACHMENT, has_attachments, read_attachment
from gateway.assistant.servers import McpServers, ToolResult
from gateway.assistant.settings import Limits

MAX_REFLECTIONS = 8
REFLECT = "\n\n[Reflect] Work out why this call failed before you try again, and change your approach."
REFUSED = "This call was not permitted. Do not try it again; go on without it, or say what you need."
_CHOICES = {"allow_once": "Allow", "allow_always": "Always allow this tool", "reject_once": "Reject"}


@dataclass
class Session:
    id: str
    peer: Peer
    servers: McpServers
    limits: Limits
    cwd: Path
    system_prompt: str
    hints: str
    model: str
    mode: str = "default"
    history: list[ModelMessage] = field(default_factory=list)
    usage: RunUsage = field(default_factory=RunUsage)
    always_allowed: set[str] = field(default_factory=set)

    def tools(self) -> list[ToolDefinition]:
        return self.servers.definitions + ([READ_ATTACHMENT] if has_attachments(self.cwd) else [])

    def update(self, kind: str, /, **fields: Any) -> None:
        # These totals are in goose's format. ACP's own usage_update has other fields.
        method = "_goose/unstable/session/update" if kind == "usage_update" else "session/update"
        self.peer.notify(method, {"sessionId": self.id, "update": {"sessionUpdate": kind, **fields}})

    def report_usage(self, model: str) -> None:
        used = self.usage
        counts = {"Input": used.input_tokens, "Output": used.output_tokens, "Total": used.total_tokens}
        counts |= {"CachedInput": used.cache_read_tokens, "CacheWrite": used.cache_write_tokens}
        totals = {f"accumulated{name}Tokens": count for name, count in counts.items()}
        self.update("usage_update", model=model, **totals)

    async def permits(self, tool: str, tool_call: Json) -> bool:
        """Whether the mode or the client allows the call. If the client cannot be asked, it is refused."""
        is_allowed = self.mode == "bypassPermissions" or tool in self.always_allowed
        if is_allowed or self.mode != "default":
            return is_allowed and self.mode != "plan"
        options = [{"optionId": kind, "kind": kind, "name": name} for kind, name in _CHOICES.items()]
        question = {"sessionId": self.id, "toolCall": tool_call, "options": options}
        try:
            answer = await self.peer.request("session/request_permission", question)
        except (RpcError, ConnectionClosed):
            return False
        if (choice := dig(answer, "outcome", "optionId")) == "allow_always":
            self.always_allowed.add(tool)
        return choice in ("allow_once", "allow_always")


class ToolCalls:
    """The calls of one turn, a round at a time."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._slots = asyncio.Semaphore(session.limits.max_parallel_tools)
        self._reflections = 0
        # Keyed by ids of our own, since some providers use the same ones in every response.
        self._open: dict[str, ToolCallPart] = {}
        self._results: list[ToolReturnPart] = []

    async def run(self, calls: list[ToolCallPart]) -> None:
        async with asyncio.TaskGroup() as group:
            for call in calls:
                self._open[call_id := f"call_{uuid4().hex}"] = call
                shown = {"toolCallId": call_id, "title": call.tool_name, "rawInput": call.args_as_dict()}
                self._session.update("tool_call", kind="other", status="pending", **shown)
                group.create_task(self._run_one(call_id, call, shown))

    def close_round(self) -> None:
        """End what is still open: clients wait for every call, and providers refuse one with no result."""
        for call_id in list(self._open):
            self._finish(call_id, ToolResult("The call was cancelled."), reflect=False)
        if self._results:
            self._session.history.append(ModelRequest(self._results))
            self._results = []

    async def _run_one(self, call_id: str, call: ToolCallPart, shown: Json) -> None:
        session = self._session
        try:
            arguments = call.args_as_dict(raise_if_invalid=True)
        except (ValueError, AssertionError):
            return self._finish(call_id, ToolResult("The arguments are not a JSON object."))
        if call.tool_name == READ_ATTACHMENT.name:
            limit = session.limits.max_tool_result_text_bytes
            return self._finish(call_id, read_attachment(session.cwd, arguments, limit))
        if call.tool_name not in session.servers.routes:
            return self._finish(call_id, ToolResult("There is no tool of that name."))
        async with self._slots:
            if not await session.permits(call.tool_name, shown):
                return self._finish(call_id, ToolResult(REFUSED), reflect=False)
            session.update("tool_call_update", toolCallId=call_id, status="in_progress")
            return self._finish(call_id, await session.servers.call(call.tool_name, arguments))

    def _finish(self, call_id: str, result: ToolResult, *, reflect: bool = True) -> None:
        if (call := self._open.pop(call_id, None)) is None:
            return
        text, status = result.text or "(no text)", "failed" if result.failed else "completed"
        shown = [{"type": "content", "content": {"type": "text", "text": text}}]
        self._session.update("tool_call_update", toolCallId=call_id, status=status, content=shown)
        if result.failed and reflect and self._reflections < MAX_REFLECTIONS:
            self._reflections += 1
            text += REFLECT
        part = ToolReturnPart(call.tool_name, [text, *result.images] if result.images else text)
        part.tool_call_id, part.outcome = call.tool_call_id, "failed" if result.failed else "success"
        self._results.append(part)
