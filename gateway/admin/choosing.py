"""From what an operator types to what it names. What is refused is not quoted: it may be a key pasted by mistake."""

import contextlib
import re

from sqlalchemy import Connection

from gateway.admin.errors import BadRequest
from gateway.nostr import nip19
from gateway.store import overview


def agent_ids(connection: Connection, wanted: str | None) -> list[int]:
    """The agents with this name or public key, or all of them."""
    known = overview.names(connection)
    if wanted is None:
        return list(known)
    found = [agent for agent, (name, pubkey) in known.items() if name == wanted or pubkey == _hex_key(wanted)]
    if not found:
        names = ", ".join(sorted({name for name, _ in known.values()})) or "none"
        raise BadRequest(f"--agent names no agent of this store. It has: {names}.")
    return found


def id_prefix(text: str) -> str:
    """An id, or its start, in hex."""
    text = text.strip().lower()
    if re.fullmatch("[0-9a-f]{1,64}", text):
        return text
    if not text.removeprefix("nostr:").startswith(("note1", "nevent1")):
        raise BadRequest("That is not an id. Give it in hex, or its start, or as note1… or nevent1….")
    try:
        return nip19.decode_event_id(text)
    except ValueError as error:
        raise BadRequest(f"That is not an event id: {error}. Copy it again.") from None


def _hex_key(text: str) -> str:
    text = text.strip().lower().removeprefix("nostr:")
    with contextlib.suppress(ValueError):
        return nip19.decode(text)[1].hex() if text.startswith("npub1") else text
    return text
