"""A turn's tool calls, put together from the events that begin, change and end them."""

from dataclasses import replace

from gateway.acp.events import Event, ToolCall
from gateway.acp.jsonrpc import objects, string

OPEN_CALL_LIMIT = 256


class ToolCalls:
    def __init__(self) -> None:
        self.open: dict[str, ToolCall] = {}
        self.count = 0
        self.last_written: tuple[str, str] | None = None
        """The path and the new text of the latest file that a call has shown."""

    def read(self, event: Event) -> None:
        if not isinstance(event, ToolCall):
            return
        self.count += event.is_new and event.id not in self.open
        for diff in objects(event.content):
            if (path := string(diff.get("path"))) and (text := string(diff.get("newText"))):
                self.last_written = path, text
        if event.has_ended:
            self.open.pop(event.id, None)
        elif event.id in self.open or (event.is_new and len(self.open) < OPEN_CALL_LIMIT):
            self.open[event.id] = self.completed_from_earlier(event)

    def completed_from_earlier(self, call: ToolCall) -> ToolCall:
        """Fill in what earlier events said of this call. A request for permission often gives only its id."""
        earlier = self.open.get(call.id, call)
        names = ("title", "kind", "name", "input", "content")
        return replace(call, **{name: getattr(call, name) or getattr(earlier, name) for name in names})
