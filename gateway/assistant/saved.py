"""Conversations on disk, so that a later process can resume them."""

import re
import time
from contextlib import suppress
from pathlib import Path

import structlog
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter

from gateway.assistant.errors import BadParams
from gateway.config.envfile import write_private_file

KEEP_SECONDS = 30 * 86_400

_is_session_id = re.compile(r"[0-9a-f]{32}").fullmatch


def _folder() -> Path:
    # XDG_STATE_HOME is not used, since it would let workers with separate homes share their conversations.
    return Path.home() / ".local/state/buzz-gateway-assistant"


def save_history(session_id: str, history: list[ModelMessage]) -> None:
    """Never fails: a home that cannot be written only means that the session cannot be resumed."""
    try:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        text = ModelMessagesTypeAdapter.dump_json(history).decode()
        write_private_file(_folder() / f"{session_id}.json", text, overwrite=True)
    except (OSError, ValueError) as error:
        structlog.get_logger().warning("session_not_saved", error=type(error).__name__)


def read_history(session_id: str) -> list[ModelMessage]:
    if _is_session_id(session_id):
        with suppress(OSError, ValueError):
            return ModelMessagesTypeAdapter.validate_json((_folder() / f"{session_id}.json").read_bytes())
    raise BadParams("No such session is saved. Open one with session/new.")


def remove_old_histories() -> None:
    for file in _folder().glob("*"):
        with suppress(OSError):
            if file.stat().st_mtime < time.time() - KEEP_SECONDS:
                file.unlink()
