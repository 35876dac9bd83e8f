"""Results for a model to read: bounded, paged, and with other people's text kept as data."""

import re
from collections.abc import Collection, Sequence

from gateway.acp.jsonrpc import Json
from gateway.model.text import timestamp
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter, encode_json
from gateway.nostr.ids import ChannelId, EventId
from gateway.nostr.threads import thread_of
from gateway.relay.errors import RelayError
from gateway.tools.call import Call
from gateway.tools.errors import ToolError

PAGE_BYTES = 24_000
NAMES_SECONDS = 3.0
_TEXT_BYTES = 4000
_MAX_ATTACHMENTS = 10
# A plain relay cannot resume inside a second, so what was already shown of it comes again.
_PLAIN_OVERLAP = 100
_BAD_CURSOR = "That is not a cursor of this tool. Pass `next_cursor` unchanged, or leave `cursor` out."


async def newest_messages(
    call: Call, wanted: Filter, channels: Collection[ChannelId], limit: int, cursor: str
) -> Json:
    """The newest messages before the cursor, shown oldest first."""
    wanted = {**wanted, "kinds": kinds.CHAT, "limit": limit + 1}
    position = _parse_position(cursor)
    if position:
        wanted["until"] = -position[0]
        wanted |= {"before_id": position[1]} if call.relay.is_buzz else {"limit": limit + _PLAIN_OVERLAP}
    events = sorted(await call.query(wanted, channels), key=_position)
    events = [event for event in events if not position or _position(event) > position]
    shown = fitting(await show(call, events[:limit]))
    result: Json = {"messages": shown[::-1]}
    if len(shown) < len(events):
        last = events[len(shown) - 1]
        result["next_cursor"] = f"{last.created_at}:{last.id}"
    return result


async def show(call: Call, events: Sequence[Event], text_bytes: int = _TEXT_BYTES) -> list[Json]:
    await call.community.profiles.load([event.pubkey for event in events], timeout=NAMES_SECONDS)
    try:
        edits = await newest_edits(call, events)
    except RelayError:
        return [{**_message(call, event, None, text_bytes), "edits_unknown": True} for event in events]
    return [_message(call, event, edits.get(event.id), text_bytes) for event in events]


async def newest_edits(call: Call, events: Sequence[Event], *, strong: bool = False) -> dict[EventId, Event]:
    """Only a message's author can speak for it."""
    originals = {event.id: event for event in events}
    authors = list({event.pubkey for event in events})
    wanted = {"kinds": [kinds.EDIT], "#e": list(originals), "authors": authors, "limit": 200}
    edits: dict[EventId, Event] = {}
    found = await call.query(wanted, {event.channel for event in events if event.channel}, strong=strong)
    for edit in sorted(found, key=_position):
        original = originals.get(EventId(edit.value("e") or ""))
        if original and (original.pubkey, original.channel) == (edit.pubkey, edit.channel):
            edits.setdefault(original.id, edit)
    return edits


def authorship(call: Call, event: Event, edit: Event | None = None) -> Json:
    channel = call.community.channel(event.channel or ChannelId(""))
    fields: Json = {
        "author": call.community.profiles.get(event.pubkey).name,
        "author_key": event.pubkey,
        "time": timestamp(event.created_at),
    }
    if event.pubkey == call.relay.identity.pubkey:
        fields["yours"] = True
    if not call.passes_gate(event, channel, edit):
        fields["untrusted"] = True
    return fields


def fitting(entries: Sequence[Json]) -> list[Json]:
    """As many as fit in a page, and at least one."""
    size = 0
    for count, entry in enumerate(entries):
        size += len(encode_json(entry))
        if count and size > PAGE_BYTES:
            return list(entries[:count])
    return list(entries)


def offset_page(name: str, entries: Sequence[Json], offset: int, total: int) -> Json:
    shown = fitting(entries)
    return {name: shown, **_next_offset(offset + len(shown), total)}


def text_page(text: str, cursor: str) -> Json:
    offset = parse_offset(cursor)
    shown = _clip(text[offset:], PAGE_BYTES)
    return {"text": shown, **_next_offset(offset + len(shown), len(text))}


def parse_offset(cursor: str) -> int:
    if not re.fullmatch(r"[0-9]{0,9}", cursor):
        raise ToolError(_BAD_CURSOR)
    return int(cursor or 0)


def _next_offset(end: int, total: int) -> Json:
    return {"next_cursor": str(end)} if end < total else {}


def _message(call: Call, event: Event, edit: Event | None, text_bytes: int) -> Json:
    text = (edit or event).content
    shown = _clip(text, text_bytes)
    fields = {"id": event.id, "channel": event.channel, **authorship(call, event, edit), "text": shown}
    if thread := thread_of(event):
        fields |= {"thread": thread.root, "reply_to": thread.parent}
    if edit:
        fields["edited"] = True
    if len(shown) < len(text):
        fields["characters_left_out"] = len(text) - len(shown)
    files = [part[4:304] for tag in (edit or event).attachments for part in tag if part[:4] == "url "]
    if files:
        fields["attachments"] = files[:_MAX_ATTACHMENTS]
    return fields


def _clip(text: str, limit: int) -> str:
    """The start of the text, in at most `limit` bytes of JSON."""
    text = text[:limit]
    while (size := len(encode_json(text))) > limit:
        text = text[: len(text) * limit // size]
    return text


def _position(event: Event) -> tuple[int, str]:
    """The relay's order: newest first, then by id."""
    return -event.created_at, event.id


def _parse_position(cursor: str) -> tuple[int, str] | None:
    if not cursor:
        return None
    if not (found := re.fullmatch(r"([0-9]{1,12}):([0-9a-f]{64})", cursor)):
        raise ToolError(_BAD_CURSOR)
    return -int(found[1]), found[2]
