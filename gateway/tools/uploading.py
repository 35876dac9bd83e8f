"""The tool that posts a file."""

import asyncio
from pathlib import PurePath
from typing import Annotated

from msgspec import Meta

from gateway.acp.jsonrpc import Json
from gateway.outbox.split import MAX_PART_BYTES
from gateway.relay.media import HoldsSecret, upload
from gateway.tools.call import Call
from gateway.tools.errors import ToolError
from gateway.tools.sending import choose_place, send_text
from gateway.tools.writing import Posting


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
        try:
            file = await upload(relay, data, PurePath(self.path).name)
        except HoldsSecret:
            raise ToolError(
                "That file holds a signing key or another secret, so it cannot be uploaded."
            ) from None
        result = await send_text(call, f"{self.text}\n{file.link}".strip(), to, [file.imeta])
        return result | {"url": file.url}
