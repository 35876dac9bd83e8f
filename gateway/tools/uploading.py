"""The tool that posts a file."""

import asyncio
import mimetypes
import re
from pathlib import PurePath
from typing import Annotated

import msgspec
from msgspec import Meta

from gateway.acp.jsonrpc import Json
from gateway.model.text import one_line
from gateway.outbox.split import MAX_PART_BYTES
from gateway.relay.errors import RelayError
from gateway.tools.call import Call
from gateway.tools.errors import ToolError
from gateway.tools.sending import choose_place, send_text
from gateway.tools.writing import Posting


class _Blob(msgspec.Struct):
    url: Annotated[str, Meta(pattern=r"\A[^\s()<>]{1,500}\Z")]
    sha256: str
    size: int
    type: str


class UploadFile(Posting, kw_only=True):
    """Post a file from your workspace in Buzz chat, by default where you are answering."""

    path: Annotated[str, Meta(max_length=4096, description="Absolute, or relative to your workspace.")]
    # Even at four bytes a character, the text and the link stay in the one part that has the `imeta` tag.
    text: Annotated[str, Meta(max_length=MAX_PART_BYTES // 8, description="A message to go with it.")] = ""

    async def run(self, call: Call) -> Json:
        relay, max_bytes = call.relay, call.settings.max_attachment_bytes
        if not (relay.is_buzz and max_bytes):
            raise ToolError("Files cannot be posted here. Send the content as text instead.")
        to = await choose_place(call, self.channel, self.reply_to, top_level=self.top_level)
        data = await asyncio.to_thread(call.workspace.read, self.path, max_bytes)
        name = one_line(re.sub(r"[\\\[\]@`:]", "_", PurePath(self.path).name), 60) or "file"
        answer = await relay.bridge.upload(data, mimetypes.guess_type(name)[0] or "application/octet-stream")
        try:
            blob = msgspec.convert(answer, _Blob)
        except msgspec.ValidationError:
            raise RelayError("its answer did not describe the uploaded file") from None
        fields = {"url": blob.url, "m": blob.type, "x": blob.sha256, "size": blob.size, "filename": name}
        imeta = ["imeta", *(f"{key} {value}" for key, value in fields.items())]
        family = blob.type.partition("/")[0]
        link = f"![{family}]({blob.url})" if family in ("image", "video") else f"[{name}]({blob.url})"
        return await send_text(call, f"{self.text}\n{link}".strip(), to, [imeta]) | {"url": blob.url}
