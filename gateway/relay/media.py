"""Putting a file in the relay's media store, ready to be attached to a message."""

import asyncio
import mimetypes
import re
from dataclasses import dataclass
from typing import Annotated

import msgspec

from gateway.model.screen import SCREEN
from gateway.model.text import one_line
from gateway.relay.client import Relay
from gateway.relay.errors import Refused, RelayError
from gateway.relay.images import image_type, without_metadata


class HoldsSecret(Refused):
    """The gateway itself refuses the file."""


class _Blob(msgspec.Struct):
    url: Annotated[str, msgspec.Meta(pattern=r"\A[^\s()<>]{1,500}\Z")]
    sha256: str
    size: int
    type: str
    dim: str | None = None


@dataclass(frozen=True, slots=True)
class Upload:
    url: str
    imeta: list[str]
    """The tag that attaches the file to a message."""
    link: str
    """The Markdown that shows the file in that message's text."""


async def upload(relay: Relay, data: bytes, filename: str) -> Upload:
    """An image goes without its metadata, which the relay refuses. Raises RelayError, and Refused if it is final."""
    if not relay.is_buzz:
        raise Refused("this relay has no media store")
    if await asyncio.to_thread(SCREEN.finds_secret_in, data):
        raise HoldsSecret("the file holds a signing key or another secret")
    # The name must not end the link's text, mention anybody, or read as a path.
    name = re.sub(r"[/\\\[\]@`:]", "_", one_line(filename, 60)) or "file"
    data = await asyncio.to_thread(without_metadata, data)
    media_type = image_type(data) or mimetypes.guess_type(name)[0] or "application/octet-stream"
    try:
        blob = msgspec.convert(await relay.bridge.upload(data, media_type), _Blob)
    except msgspec.ValidationError:
        raise RelayError("its answer did not describe the uploaded file") from None
    fields = {
        "url": blob.url,
        "m": blob.type,
        "x": blob.sha256,
        "size": blob.size,
        "dim": blob.dim,
        "filename": name,
    }
    family = blob.type.partition("/")[0]
    return Upload(
        blob.url,
        ["imeta", *(f"{key} {value}" for key, value in fields.items() if value is not None)],
        f"![{family}]({blob.url})" if family in ("image", "video") else f"[{name}]({blob.url})",
    )
