"""Reading the store for one filter: plain history, search, and the extras of `/query`."""

import re
import time
from itertools import islice

from gateway.nostr.event import encode_json
from gateway.nostr.ids import is_hex_id
from tests.support.relay.refusal import Refused

_PRESENCE_LIFE = 180


def matching(community, wanted, reader):
    """Rows in the relay's order, before its limit and the conditions that it applies after that."""
    for row in community.store.candidates(wanted):
        is_found = wanted.search is None or _words(wanted.search) <= _words(row.event.content)
        # In history `#h` means where an event is stored, so it never finds a global one with an `h` tag.
        is_there = wanted.channels is None or row.channel in wanted.channels
        if is_found and is_there and wanted.matches_before_limit(row) and community.is_readable(row, reader):
            yield row


def history(community, wanted, reader):
    return _page(matching(community, wanted, reader), wanted)


def count(community, filters, reader):
    return sum(each.matches_after_limit(row) for each in filters for row in matching(community, each, reader))


def query(community, wanted, reader):
    raw = wanted.raw
    if wanted.kinds == {20001} and wanted.authors:
        return _presence(community, wanted.authors)
    if raw.get("top_level") is True:
        return _timeline(community, wanted, reader)
    if "depth_limit" in raw and len(wanted.tags.get("e", ())) == 1:
        return _thread(community, wanted, reader)
    rows = _after_cursor(matching(community, wanted, reader), wanted)
    return _page(islice(rows, max(raw.get("page", 1) - 1, 0) * wanted.page_size(), None), wanted)


def _page(rows, wanted):
    size = wanted.page_size() if wanted.search is None else wanted.page_size(100, 500)
    return [row.event for row in islice(rows, size) if wanted.matches_after_limit(row)]


def _after_cursor(rows, wanted):
    if (last_id := wanted.raw.get("before_id")) is None:
        return rows
    if not (isinstance(last_id, str) and is_hex_id(last_id)):
        raise Refused("before_id must be a 64-char hex event id")
    if wanted.until is None:
        raise Refused("before_id requires until to be set")
    return (row for row in rows if row.event.created_at < wanted.until or row.event.id > last_id)


def _thread(community, wanted, reader):
    (root,), raw = wanted.tags["e"], wanted.raw
    cursor = (raw.get("thread_cursor", -1), raw.get("thread_cursor_id", "g"))
    replies = [
        row.event
        for row in community.store.referring_to(root)
        if row.root == root and row.depth <= raw["depth_limit"] and community.is_readable(row, reader)
    ]
    replies.sort(key=lambda event: (event.created_at, event.id))
    return [event for event in replies if (event.created_at, event.id) > cursor][: wanted.page_size(100, 500)]


def _timeline(community, wanted, reader):
    if len(wanted.channels or ()) != 1:
        raise Refused("top_level requires exactly one #h channel")
    (channel,), size = wanted.channels, max(wanted.page_size(50, 200), 1)
    if not community.channels.is_readable(channel, reader):
        return []
    rows = _after_cursor(matching(community, wanted, reader), wanted)
    shown = (
        row.event for row in rows if not row.depth or (row.depth == 1 and row.event.has_tag("broadcast", "1"))
    )
    events = list(islice(shown, size + 1))
    has_more, events = len(events) > size, events[:size]
    cursor = {"created_at": events[-1].created_at, "id": events[-1].id} if has_more else None
    bounds = encode_json({"has_more": has_more, "next_cursor": cursor}).decode()
    return [*events, community.sign(39006, bounds, [["h", channel]])]


def _presence(community, pubkeys):
    return [
        community.sign(20001, status, [["p", pubkey]])
        for pubkey, (status, seen_at) in community.presence.items()
        if pubkey in pubkeys and status != "offline" and time.monotonic() - seen_at < _PRESENCE_LIFE
    ]


def _words(text):
    return set(re.findall(r"\w+", str(text).lower()))
