"""NIP-01 filters: their shape, what they match, and who may ask for the gated kinds."""

import re

from tests.support.relay.refusal import Refused

MAX_LIMIT = 1000
MAX_CHANNELS = 128
_P_GATED = {1059, 24200, 30622, 44100, 44101, 44200}
_AUTHOR_ONLY = {30179, 30300, 30350}
_MEMORY = 30174
_is_key = re.compile(r"[0-9a-fA-F]{64}").fullmatch


class Filter:
    """Raises ValueError for what the relay cannot parse. Unknown fields stay in `raw`."""

    def __init__(self, raw):
        if not isinstance(raw, dict):
            raise ValueError("a filter must be an object")
        self.raw = raw
        self.ids = _values(raw, "ids", _is_hex)
        self.authors = _values(raw, "authors", _is_hex)
        self.kinds = _values(raw, "kinds", lambda kind: _is_count(kind) and kind < 65536)
        self.since, self.until, self.limit = (_number(raw, name) for name in ("since", "until", "limit"))
        self.search = raw.get("search")
        self.tags = {
            name[1]: _values(raw, name, lambda value: isinstance(value, str))
            for name in raw
            if len(name) == 2 and name[0] == "#" and raw[name] is not None
        }
        self.channels = self.tags.get("h")

    def page_size(self, default=MAX_LIMIT, most=MAX_LIMIT):
        return default if self.limit is None else min(self.limit, most)

    def matches(self, row):
        return self.matches_before_limit(row) and self.matches_after_limit(row)

    def matches_before_limit(self, row):
        """The conditions that the relay hands to its database."""
        event = row.event
        return (
            (self.kinds is None or event.kind in self.kinds)
            and (self.authors is None or event.pubkey in self.authors)
            and (self.ids is None or event.id in self.ids)
            and (self.since is None or event.created_at >= self.since)
            and (self.until is None or event.created_at <= self.until)
            and all(self._has_tag(row, name) for name in self.tags if self._is_indexed(name))
        )

    def matches_after_limit(self, row):
        return all(self._has_tag(row, name) for name in self.tags if not self._is_indexed(name))

    def _is_indexed(self, name):
        if name == "p":
            return len(self.tags["p"]) == 1
        if name == "d":
            return bool(self.kinds) and all(30000 <= kind < 40000 for kind in self.kinds)
        return name in "he"

    def _has_tag(self, row, name):
        found = row.event.values(name)
        if name == "h" and not found:
            return row.channel in self.channels
        return not self.tags[name].isdisjoint(found)


def check_channel_count(filters, message):
    if sum(len(each.channels or ()) for each in filters) > MAX_CHANNELS:
        raise Refused(message)


def check_search(filters, message):
    if len({each.search is None for each in filters}) > 1:
        raise Refused(message)


def check_gates(filters, reader, p_gate_message):
    me = {reader}
    for each in filters:
        kinds, to_me = each.kinds, each.tags.get("p") == me
        by_id = bool(each.ids) and not (kinds or set()) & {30622, 44200}
        if (kinds is None or kinds & _P_GATED) and not (to_me or by_id):
            raise Refused(p_gate_message, 403)
        if (kinds is None or _MEMORY in kinds) and not (to_me or each.authors == me or each.ids):
            raise Refused("restricted: agent-engram reads require authors=[self] or #p=[self]", 403)
        if kinds and kinds <= _AUTHOR_ONLY and each.authors != me:
            raise Refused("restricted: author-only kinds require authors=[self]", 403)


def is_private_from(event, reader):
    """Some kinds are withheld from others whatever the filter says."""
    if event.kind in _AUTHOR_ONLY:
        return event.pubkey != reader
    return event.kind in (30622, 44200) and not event.has_tag("p", reader)


def _is_hex(value):
    return isinstance(value, str) and _is_key(value)


def _is_count(value):
    return type(value) is int and value >= 0


def _values(raw, name, is_valid):
    values = raw.get(name)
    if values is None:
        return None
    if not isinstance(values, list) or not all(map(is_valid, values)):
        raise ValueError(f"bad `{name}`")
    return set(values)


def _number(raw, name):
    value = raw.get(name)
    if value is not None and not _is_count(value):
        raise ValueError(f"bad `{name}`")
    return value
