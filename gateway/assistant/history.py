"""Measuring a conversation, and making it smaller."""

from collections.abc import Sequence

from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolReturnPart, UserPromptPart

# Low, so that an estimate errs toward summarising early.
BYTES_PER_TOKEN = 3


def estimate_tokens(history: Sequence[ModelMessage]) -> int:
    """The provider's latest count, and a guess for what came after it."""
    tokens = 0
    for message in reversed(history):
        if isinstance(message, ModelResponse) and message.usage.input_tokens:
            return tokens + message.usage.total_tokens
        tokens += len(transcript([message]).encode()) // BYTES_PER_TOKEN
    return tokens


def drop_tool_images(message: ModelMessage) -> None:
    for part in message.parts:
        if isinstance(part, ToolReturnPart) and isinstance(part.content, list):
            part.content = f"{part.content[0]}\n(An image was left out: the request that held it failed.)"


def transcript(history: Sequence[ModelMessage]) -> str:
    """Plain text, which can be cut anywhere without parting a tool call from its result."""
    lines = []
    for part in (part for message in history for part in message.parts):
        if part.part_kind == "tool-call":
            lines.append(f"[tool-call] {part.tool_name} {part.args_as_json_str()}")
        elif isinstance(part, TextPart | UserPromptPart | ToolReturnPart):
            items = part.content if isinstance(part.content, list) else [part.content]
            lines += [f"[{part.part_kind}] {item if isinstance(item, str) else '(image)'}" for item in items]
    return "\n".join(lines)
