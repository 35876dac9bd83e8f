"""Fetching attachments from the relay's own media store, and handing them to the agent."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from gateway.acp.info import WorkerInfo
from gateway.acp.jsonrpc import Json
from gateway.config.settings import AgentSettings
from gateway.model.message import Message
from gateway.nostr.event import Tag
from gateway.nostr.ids import EventId
from gateway.prompts import escape, files
from gateway.prompts.history import Earlier
from gateway.relay.client import Relay
from gateway.relay.errors import RelayError, TooLarge
from gateway.relay.images import dimensions, image_type

log = structlog.get_logger()

MAX_COUNT = 10
# As a multiple of the largest attachment.
_TOTAL_FACTOR = 3
# Base64 adds a third. Model providers refuse an image over 5 MB, and agents a line over 10 MB.
IMAGE_BYTES = 3_500_000
# Providers refuse a larger image, and then every later prompt of the session that holds it.
IMAGE_SIDE = 8000
INLINE_BYTES = 5_000_000
_TEXT_BYTES = 32_000
_SLOWEST_BYTES_PER_SECOND = 2_000_000

_media_path = re.compile(r"/media/([0-9a-f]{64})\.([A-Za-z0-9]{1,10})").fullmatch
_is_size = re.compile(r"[0-9]{1,15}").fullmatch


class Unavailable(Exception):
    """Says why an attachment cannot be had."""


@dataclass(slots=True)
class _File:
    message: EventId
    name: str
    is_called_image: bool
    path: str = ""
    sha256: str = ""
    size: int = 0
    data: bytes = b""
    longest_side: int = 0
    problem: str | None = None


@dataclass(slots=True)
class Attachments:
    lines: dict[EventId, list[str]] = field(default_factory=dict)
    """What became of each, by message."""
    blocks: list[Json] = field(default_factory=list)

    def note(self, file: _File, outcome: str) -> None:
        self.lines.setdefault(file.message, []).append(f"{escape.as_json(file.name, 600)} is {outcome}")


def attachment_tags(message: Message) -> list[Tag]:
    """An edit states all of a message's attachments anew."""
    return (message.edit or message.event).attachments


async def fetch_attachments(
    relay: Relay,
    settings: AgentSettings,
    messages: Sequence[Message],
    info: WorkerInfo,
    *,
    patience: float,
    history: Sequence[Earlier] = (),
) -> Attachments:
    """Never fails. Downloads get `patience` seconds, and more for their size.

    The images in `history` get what room the messages leave, newest first. Its other files are only named.
    """
    origin = relay.address.public_http
    found = [(message.event.id, tag) for message in messages for tag in attachment_tags(message)]
    wanted = [_describe(message, tag, origin) for message, tag in found[:MAX_COUNT]]
    named: list[_File] = []
    for earlier in reversed(history):
        for tag in earlier.version.attachments[:MAX_COUNT]:
            file = _describe(earlier.event.id, tag, origin)
            is_wanted = file.is_called_image and earlier.event.pubkey != relay.identity.pubkey
            (wanted if is_wanted and len(wanted) < MAX_COUNT else named).append(file)
    await _download_all(relay, wanted, settings.max_attachment_bytes, patience)

    result, room = Attachments(), INLINE_BYTES
    for file in wanted:
        if not file.problem and file.size <= room and (block := _block(relay, file, info)):
            room -= file.size
            result.blocks.append(block)
            result.note(file, f"included as attachment {len(result.blocks)} at the end of this prompt")
        elif path := await _save(settings, settings.workspace, file):
            result.note(file, f"saved for a day ({file.size} bytes) at {path}")
        else:
            log.info("attachment_skipped", agent=settings.name, event_id=file.message, reason=file.problem)
            result.note(file, f"not available: {file.problem}")
    for file in named:
        at_hand = f"not included ({file.size} bytes). download_file fetches {origin}{file.path}"
        result.note(file, f"not available: {file.problem}" if file.problem else at_hand)
    for message in dict.fromkeys(message for message, _ in found[MAX_COUNT:]):
        result.lines.setdefault(message, []).append(
            f"more are not available: a turn takes {MAX_COUNT} at most"
        )
    return result


async def save_attachment(
    relay: Relay, settings: AgentSettings, workspace: Path, message: EventId, tag: Tag, *, patience: float
) -> Path:
    """Raises Unavailable."""
    file = _describe(message, tag, relay.address.public_http)
    await _download_all(relay, [file], settings.max_attachment_bytes, patience)
    if path := await _save(settings, workspace, file):
        return path
    raise Unavailable(file.problem)


def _describe(message: EventId, tag: Tag, origin: str) -> _File:
    fields = dict(part.partition(" ")[::2] for part in tag[1:])
    media = _media_path(fields.get("url", "").removeprefix(origin))
    name = fields.get("filename") or (f"file.{media[2]}" if media else "file")
    file = _File(message, name, fields.get("m", "").startswith("image/"))
    if media is None:
        file.problem = "it is not in this relay's media store, and no other address is fetched"
    elif fields.get("x") != media[1] or not _is_size(fields.get("size", "")):
        file.problem = "the message does not give its hash and size correctly"
    else:
        file.path, file.sha256, file.size = media[0], media[1], int(fields["size"])
    return file


def _apply_limits(wanted: Sequence[_File], largest: int) -> None:
    room = largest * _TOTAL_FACTOR
    for file in wanted:
        if file.problem:
            continue
        if not largest:
            file.problem = "attachments are switched off for this agent"
        elif file.size > largest:
            file.problem = f"it has {file.size} bytes, and the limit is {largest}"
        elif file.size > room:
            file.problem = f"a turn's attachments may have {largest * _TOTAL_FACTOR} bytes in all"
        else:
            room -= file.size


async def _download_all(relay: Relay, wanted: Sequence[_File], largest: int, patience: float) -> None:
    _apply_limits(wanted, largest)
    allowed = [file for file in wanted if not file.problem]
    seconds = patience + sum(file.size for file in allowed) / _SLOWEST_BYTES_PER_SECOND
    await asyncio.gather(*(_download(relay, file, seconds) for file in allowed))


async def _download(relay: Relay, file: _File, seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            data = await relay.bridge.download(file.path, file.sha256, max_bytes=file.size)
    except TooLarge:
        file.problem = "it is larger than the message says"
    except RelayError as error:
        file.problem = f"the download failed ({escape.inline(str(error), 200)})"
    except TimeoutError:
        file.problem = "the download took too long"
    else:
        digest = await asyncio.to_thread(hashlib.sha256, data)
        if (digest.hexdigest(), len(data)) == (file.sha256, file.size):
            file.data = data
            if image_type(data):
                file.longest_side = max(await asyncio.to_thread(dimensions, data) or (0,))
        else:
            file.problem = "what the relay sent does not match its hash and size"


def _block(relay: Relay, file: _File, info: WorkerInfo) -> Json | None:
    # A provider refuses the whole session over an image of the wrong type, so the sender's word is not taken.
    image = image_type(file.data)
    if image and info.takes_images and file.size <= IMAGE_BYTES and file.longest_side <= IMAGE_SIDE:
        return {"type": "image", "mimeType": image, "data": base64.b64encode(file.data).decode()}
    if image or not info.takes_resources or not 0 < file.size <= _TEXT_BYTES:
        return None
    try:
        text = file.data.decode()
    except UnicodeDecodeError:
        return None
    # Agents paste a resource into the prompt as it is. A file needs no escaping, and so stays exact.
    if escape.defuse(text) != text:
        return None
    uri = relay.address.public_http + file.path
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": text}}


async def _save(settings: AgentSettings, workspace: Path, file: _File) -> Path | None:
    """None if the file has a problem, or now gets one."""
    if file.problem:
        return None
    shared = settings.worker_user is not None or bool(settings.launch_prefix)
    is_checkout = workspace.parent.resolve().is_relative_to(settings.layout.repositories.resolve())
    try:
        return await asyncio.to_thread(
            files.save, workspace, file.sha256, file.name, file.data, shared=shared, is_checkout=is_checkout
        )
    except OSError as error:
        file.problem = f"it could not be saved in {files.FOLDER} in the workspace ({error.strerror})"
        return None
