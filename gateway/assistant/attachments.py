"""The assistant's one tool of its own, for attachments that the gateway saved and did not put in the prompt."""

import codecs
import json
from pathlib import Path

from pydantic_ai.tools import ToolDefinition

from gateway.acp.jsonrpc import Json
from gateway.assistant.servers import ToolResult
from gateway.prompts.files import FOLDER

READ_ATTACHMENT = ToolDefinition(
    name="read_attachment",
    description="Read a text file that was attached to a message and saved. A long one comes in parts.",
    parameters_json_schema={
        "type": "object",
        "properties": {
            "path": {"type": "string", "description": "Where the message says that it is saved."},
            "offset": {"type": "integer", "description": "Where the previous part said to go on."},
        },
        "required": ["path"],
    },
    strict=False,
)


def has_attachments(cwd: Path) -> bool:
    return (cwd / FOLDER).is_dir()


def read_attachment(cwd: Path, arguments: Json, limit: int) -> ToolResult:
    """At most `limit` bytes of the file. It needs no permission, so it reads no other folder."""
    offset = arguments.get("offset") or 0
    if type(offset) is not int or offset < 0:
        return ToolResult("`offset` must be a whole number, 0 or more.")
    try:
        path = (cwd / str(arguments.get("path"))).resolve()
        if path.parent != cwd.resolve() / FOLDER or not path.is_file():
            return ToolResult("No attachment is saved at that path. Attachments are kept for a day.")
        with path.open("rb") as file:
            start = file.read(4)
            file.seek(offset)
            data, size = file.read(max(limit, 8)), path.stat().st_size
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        return ToolResult(f"The attachment cannot be read: {error}")
    # A later part has no byte-order mark, so the order is named.
    order = "-be" if start.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "-le"
    encoding = json.detect_encoding(start).removesuffix("-sig")
    encoding += order if encoding in ("utf-16", "utf-32") else ""
    decoder, end = codecs.getincrementaldecoder(encoding)("replace"), offset + len(data)
    text = decoder.decode(data, final=end >= size).removeprefix("\ufeff")
    if "\0" in text:
        return ToolResult("This attachment is not text.")
    if end < size:
        text += f"\n[The file has {size} bytes. Go on at offset {end - len(decoder.getstate()[0])}.]"
    return ToolResult(text, failed=False)
