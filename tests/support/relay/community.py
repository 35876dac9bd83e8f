"""All that the double knows. It outlives a restart, as the real relay's database does."""

import time

from gateway.nostr.event import encode_json, sign_event
from gateway.nostr.keys import Keys
from tests.support.relay.changes import Changes
from tests.support.relay.channels import Channels
from tests.support.relay.fanout import Fanout
from tests.support.relay.faults import Faults
from tests.support.relay.filters import is_private_from
from tests.support.relay.limits import RateLimits
from tests.support.relay.store import Row, Store


class Community:
    def __init__(self, access):
        self.keys = Keys.generate()
        self.access = access
        self.changes = Changes()
        self.store = Store()
        self.fanout = Fanout()
        self.channels = Channels(self)
        self.limits = RateLimits()
        self.faults = Faults(self.fanout, self.changes)
        self.clock_offset = 0
        self.presence = {}
        self.reactions = {}
        self.blobs = {}
        self.git_host = None
        self.offered = []
        self.published = []
        self.requests = []
        self.frames = []

    def push(self, row):
        if not self.faults.deaf:
            self.fanout.push(row)

    def is_readable(self, row, reader):
        in_reach = row.channel is None or self.channels.is_readable(row.channel, reader)
        return in_reach and not is_private_from(row.event, reader)

    def sign(self, kind, content, tags):
        return sign_event(self.keys, kind, content, tags, created_at=time.time())

    def announce(self, kind, tags, body, channel):
        """Store and push an event of the relay's own, dated late enough to be news."""
        content = "" if body is None else encode_json(dict(sorted(body.items()))).decode()
        standing = self.store.current(kind, self.keys.pubkey, channel)
        second = max(time.time(), standing.event.created_at + 1 if standing else 0)
        while not self.store.is_news(event := sign_event(self.keys, kind, content, tags, created_at=second)):
            second += 1
        row = Row(event, channel)
        self.store.add(row)
        self.push(row)
