"""A turn's tool calls, and the agent's requests for permission to make them."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

from gateway.acp.jsonrpc import Json, dig, objects
from gateway.model.text import encodable, one_line

OPEN_CALL_LIMIT = 256
TITLE_LIMIT = 200

WITHDRAWN: Json = {"outcome": {"outcome": "cancelled"}}

SETTLED_BY_MODE = {"bypassPermissions": True, "plan": False, "dontAsk": False}
"""The permission modes that allow or reject without asking anyone."""


@dataclass(frozen=True)
class PermissionRequest:
    title: str
    detail: str
    """The tool's whole input. Like the title, it is the model's text and can hold anything."""


Ask: TypeAlias = Callable[[PermissionRequest], Awaitable[bool]]


class ToolCalls:
    """The calls that were announced and have not ended."""

    def __init__(self) -> None:
        self.open: dict[str, Json] = {}
        self.count = 0

    def add(self, update: Json) -> None:
        kind, call_id = update.get("sessionUpdate"), update.get("toolCallId")
        if not isinstance(call_id, str) or kind not in ("tool_call", "tool_call_update"):
            return
        self.count += kind == "tool_call" and call_id not in self.open
        if update.get("status") in ("completed", "failed", "cancelled"):
            self.open.pop(call_id, None)
        elif call_id in self.open or (kind == "tool_call" and len(self.open) < OPEN_CALL_LIMIT):
            self.open[call_id] = self.open.get(call_id, {}) | _described(update)

    def describe(self, params: Json) -> PermissionRequest:
        """Join a request to its call: Codex's request has neither a title nor the input."""
        asked = params.get("toolCall")
        call_id = dig(asked, "toolCallId")
        call = (self.open.get(call_id, {}) if isinstance(call_id, str) else {}) | _described(asked)
        title = one_line(call["title"], TITLE_LIMIT) if isinstance(call.get("title"), str) else ""
        # A title that had to be cut may be all that there is to say what will run.
        shown = call.get("rawInput") or call.get("content") or call.get("locations") or call.get("title", "")
        detail = shown if isinstance(shown, str) else json.dumps(shown, indent=2, ensure_ascii=False)
        return PermissionRequest(title or "a tool", encodable(detail))


def _described(call: object) -> Json:
    return {key: dig(call, key) for key in ("title", "rawInput", "content", "locations") if dig(call, key)}


def permission_reply(params: Json, *, allow: bool, standing: bool = False) -> Json:
    """Select an option by its kind. Only a `standing` permission may allow more than this one call."""
    granting = ("allow_once", "allow_always") if standing else ("allow_once",)
    for kind in (*(granting if allow else ()), "reject_once", "reject_always"):
        for option in objects(params.get("options")):
            if option.get("kind") == kind and isinstance(option.get("optionId"), str):
                return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
    return WITHDRAWN
