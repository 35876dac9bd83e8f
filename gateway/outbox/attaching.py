"""Turning an answer's files, and the end of a very long answer, into attachments."""

import asyncio
from dataclasses import replace

import structlog

from gateway.model.outcome import AnswerFile, Completed
from gateway.model.screen import SCREEN
from gateway.nostr.event import Tag
from gateway.outbox import notices
from gateway.outbox.split import split_text
from gateway.relay.client import Relay
from gateway.relay.errors import Refused, RelayError
from gateway.relay.media import HoldsSecret, Upload, upload

log = structlog.get_logger()

MAX_POSTS = 4
REST_FILE = "rest-of-the-answer.md"
_UPLOAD_SECONDS = 60.0
_TRIES = 3
_RETRY_SECONDS = 1.0


async def attach(relay: Relay, outcome: Completed, *, max_bytes: int) -> tuple[Completed, list[Tag]]:
    """The answer with a link for each file or a line on why there is none, and the tags that attach them."""
    text, uploads, lines = SCREEN.mask(outcome.answer), list[Upload](), list[str]()
    deadline = asyncio.get_running_loop().time() + _UPLOAD_SECONDS
    if len(split_text(text, most=MAX_POSTS + 1)) > MAX_POSTS:
        *head, rest = split_text(text, most=MAX_POSTS)
        file = AnswerFile(REST_FILE, "text/markdown", rest.encode(errors="replace"))
        # If the upload fails, the whole answer goes out as posts.
        if isinstance(result := await _upload(relay, file, max_bytes, deadline), Upload):
            text = "\n\n".join(head)
            uploads.append(result)
            lines.append(notices.rest_attached(len(rest), result.link))
    for file in outcome.files:
        if isinstance(result := await _upload(relay, file, max_bytes, deadline), Upload):
            uploads.append(result)
            lines.append(result.link)
        else:
            lines.append(notices.not_attached(file.name, result))
    answer = "\n\n".join(filter(None, [text, *lines]))
    return replace(outcome, answer=answer, files=()), [each.imeta for each in uploads]


async def _upload(relay: Relay, file: AnswerFile, max_bytes: int, deadline: float) -> Upload | str:
    """The upload, or why there is none, in words that may be posted."""
    if not (relay.is_buzz and max_bytes):
        return "files cannot be posted here"
    if len(file.data) > max_bytes:
        return f"it is over {max_bytes:,} bytes"
    for attempt in range(_TRIES):
        try:
            async with asyncio.timeout_at(deadline):
                await asyncio.sleep(attempt * _RETRY_SECONDS)
                return await upload(relay, file.data, file.name)
        except HoldsSecret:
            return "it holds a secret"
        except TimeoutError:
            break
        except RelayError as error:
            log.warning("attachment_failed", reason=str(error))
            if isinstance(error, Refused):
                return "the relay refused it"
    return "the relay's media store is not working"
