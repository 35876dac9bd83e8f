"""From what an operator types to what it names. What is refused is not quoted: it may be a key pasted by mistake."""

import contextlib
import re
import uuid
from collections.abc import Mapping

from sqlalchemy import Connection

from gateway.admin.errors import BadRequest
from gateway.nostr import nip19
from gateway.nostr.ids import is_hex_id
from gateway.store import overview


def agent_ids(connection: Connection, wanted: str | None) -> list[int]:
    """The agents with this name or public key, or all of them."""
    known = overview.names(connection)
    if wanted is None:
        return list(known)
    found = [agent for agent, (name, pubkey) in known.items() if name == wanted or pubkey == _hex_key(wanted)]
    if not found:
        names = ", ".join(agent_names(connection)) or "none"
        raise BadRequest(f"--agent names no agent of this store. It has: {names}.")
    return found


def agent_names(connection: Connection) -> list[str]:
    return sorted({name for name, _ in overview.names(connection).values()})


def channel_id(connection: Connection, wanted: str) -> str:
    with contextlib.suppress(ValueError):
        return str(uuid.UUID(wanted.strip()))
    return _by_name(overview.channel_names(connection), wanted, "#", "channel", "id, a UUID")


def person_key(connection: Connection, wanted: str) -> str:
    if is_hex_id(key := _hex_key(wanted)):
        return key
    return _by_name(
        overview.person_names(connection), wanted, "@", "person", "public key, in hex or as npub1…"
    )


def id_prefix(text: str) -> str:
    """An id, or its start, in hex."""
    text = text.strip().strip("<>\"'").lower()
    if text.startswith("buzz:"):
        if not (link := re.match(r"buzz://message/?\?(?:.*[&;])?id=([0-9a-f]{64})\b", text)):
            raise BadRequest(
                "That is not a link to a message. In the app, choose Copy link on the message itself."
            )
        return link[1]
    if re.fullmatch("[0-9a-f]{1,64}", text):
        return text
    if not text.removeprefix("nostr:").startswith(("note1", "nevent1")):
        raise BadRequest(
            "That is not an id. Give it in hex, or its start, as note1… or nevent1…, or as a buzz://message link."
        )
    try:
        return nip19.decode_event_id(text)
    except ValueError as error:
        raise BadRequest(f"That is not an event id: {error}. Copy it again.") from None


def _hex_key(text: str) -> str:
    text = text.strip().lower().removeprefix("nostr:")
    with contextlib.suppress(ValueError):
        return nip19.decode(text)[1].hex() if text.startswith("npub1") else text
    return text


def _by_name(names: Mapping[str, str], wanted: str, sign: str, kind: str, instead: str) -> str:
    """Anyone can take any name, so one that is shared is refused."""
    wanted = wanted.strip().removeprefix(sign).casefold()
    found = sorted(key for key, name in names.items() if name.removeprefix(sign).casefold() == wanted)
    if not found:
        raise BadRequest(f"--{kind} names no {kind} that the store knows by name. Give the {instead}.")
    if len(found) > 1:
        raise BadRequest(f"--{kind} is a name that {len(found)} share. Give one of: {', '.join(found[:10])}.")
    return found[0]
