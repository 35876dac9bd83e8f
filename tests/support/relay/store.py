"""Stored events, indexed so that a query reads little more than it returns."""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

from gateway.nostr.event import Event


@dataclass(slots=True, eq=False)
class Row:
    event: Event
    channel: str | None
    root: str | None = None
    depth: int = 0
    deleted: bool = False


class Store:
    def __init__(self):
        self.rows = {}
        self._current = {}
        # Each index lists (-created_at, id), which is the order of the relay's answers.
        self._indexes = defaultdict(list)

    def get(self, event_id):
        row = self.rows.get(event_id)
        return None if row is None or row.deleted else row

    def current(self, kind, pubkey, name=""):
        """The standing version of a replaceable event."""
        return self.get(self._current.get((kind, pubkey, name)))

    def is_news(self, event):
        """False for an id seen before, even if since deleted, and for a version that loses."""
        if event.id in self.rows:
            return False
        standing = self.get(self._current.get(_address(event)))
        return standing is None or _position(event) < _position(standing.event)

    def add(self, row):
        event = row.event
        if earlier := self.rows.pop(event.id, None):
            self._unindex(earlier)
        if address := _address(event):
            if replaced := self.get(self._current.get(address)):
                self.delete(replaced)
            self._current[address] = event.id
        self.rows[event.id] = row
        position = _position(event)
        for name in _index_names(row):
            insort(self._indexes[name], position)

    def delete(self, row):
        self._unindex(row)
        row.deleted = True

    def candidates(self, wanted):
        """In order, every row that can match the filter, and some that do not."""
        if wanted.ids is not None:
            rows = filter(None, map(self.get, wanted.ids))
            return iter(sorted(rows, key=lambda row: _position(row.event)))
        choices = [[self._indexes["all"]]]
        for name, values in (("h", wanted.channels), ("kind", wanted.kinds), ("by", wanted.authors)):
            if values is not None:
                choices.append([self._indexes.get((name, value), ()) for value in values])
        smallest = min(choices, key=lambda indexes: sum(map(len, indexes)))
        positions = heapq.merge(*(_between(index, wanted.since, wanted.until) for index in smallest))
        return (self.rows[event_id] for _, event_id in positions)

    def referring_to(self, target):
        return [self.rows[event_id] for _, event_id in self._indexes.get(("e", target), ())]

    def _unindex(self, row):
        if not row.deleted:
            for name in _index_names(row):
                index = self._indexes[name]
                del index[bisect_left(index, _position(row.event))]


def _position(event):
    return (-event.created_at, event.id)


def _index_names(row):
    names = ["all", ("kind", row.event.kind), ("by", row.event.pubkey), ("h", row.channel)]
    return names + [("e", target) for target in set(row.event.values("e"))]


def _between(index, since, until):
    start = 0 if until is None else bisect_left(index, (-until,))
    end = len(index) if since is None else bisect_left(index, (1 - since,))
    return map(index.__getitem__, range(start, end))


def _address(event):
    if event.kind in (0, 3) or 10000 <= event.kind < 20000:
        return (event.kind, event.pubkey, "")
    if 30000 <= event.kind < 40000:
        return (event.kind, event.pubkey, event.value("d") or "")
    return None
