"""Text and images on their way to the model: prompts, the system prompt, and their size caps."""

import base64
import json
from contextlib import suppress
from pathlib import Path

from pydantic_ai.messages import BinaryContent, ModelRequest, UserPromptPart

from gateway.acp.jsonrpc import Json, dig
from gateway.assistant.errors import BadParams, PromptTooLong
from gateway.model.text import encodable

MAX_PROMPT_BYTES = 1 << 20
MAX_SYSTEM_PROMPT_BYTES = 512 << 10
MAX_HINTS_BYTES = 128 << 10
OWN_PROMPT = "You are an assistant in a team chat. Your last message is your answer, so make it complete."
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def clip(text: str, limit: int) -> str:
    """Valid Unicode of about `limit` bytes at most. The ends are kept, since they say the most."""
    data = text.encode(errors="replace")
    if len(data) > limit:
        data = data[: limit // 2] + b"\n[... cut ...]\n" + data[-limit // 2 :]
    return data.decode(errors="ignore")


def read_prompt(params: Json) -> ModelRequest:
    blocks = params.get("prompt")
    content = [item for item in map(_read_block, blocks if isinstance(blocks, list) else []) if item]
    if sum(len(item.encode()) for item in content if isinstance(item, str)) > MAX_PROMPT_BYTES:
        raise PromptTooLong(f"its text is over {MAX_PROMPT_BYTES:,} bytes. Send less.")
    if not content:
        raise BadParams("`prompt` must be a list of content blocks, and not blank.")
    return ModelRequest([UserPromptPart(content)])


def _read_block(block: object) -> str | BinaryContent:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "resource_link", "uri": str(text)}:
            return encodable(text) if text.strip() else ""
        case {"type": "resource", "resource": {"text": str(text), "uri": str(uri)}}:
            return encodable(f"<attachment uri={json.dumps(uri)}>\n{text}\n</attachment>")
        case {"type": "image", "data": str(data), "mimeType": media_type} if media_type in IMAGE_TYPES:
            with suppress(ValueError):
                return BinaryContent(base64.b64decode(data, validate=True), media_type=media_type)
    raise BadParams(
        "A content block must be text, a link, a text resource, or a PNG, JPEG, GIF or WebP in base64."
    )


def read_system_prompt(params: Json) -> str:
    match params.get("systemPrompt") or dig(params, "_meta", "systemPrompt") or OWN_PROMPT:
        case str(text):
            parts = [text]
        case {"append": str(text)}:
            parts = [OWN_PROMPT, text]
        case {"content": list(blocks)} as sent:
            parts = [OWN_PROMPT] if sent.get("mode", "append") == "append" else []
            parts += [text for text in map(_read_block, blocks) if isinstance(text, str)]
        case _:
            raise BadParams("`systemPrompt` must be a string, or an object with `content` or `append`.")
    if len(data := "\n\n".join(parts).encode(errors="replace")) > MAX_SYSTEM_PROMPT_BYTES:
        raise BadParams(f"The system prompt is over {MAX_SYSTEM_PROMPT_BYTES:,} bytes. Shorten it.")
    return data.decode()


def read_hints(cwd: Path) -> str:
    """The AGENTS.md files of the home folder, then of each from the repository's root down to `cwd`."""
    upward, texts = [cwd, *cwd.parents], []
    root = next((depth for depth, folder in enumerate(upward) if (folder / ".git").exists()), 0)
    for folder in dict.fromkeys([Path.home(), *reversed(upward[: root + 1])]):
        with suppress(OSError), (folder / "AGENTS.md").open(encoding="utf-8", errors="replace") as file:
            texts.append(file.read(MAX_HINTS_BYTES))
    return clip("\n\n".join(texts), MAX_HINTS_BYTES)
