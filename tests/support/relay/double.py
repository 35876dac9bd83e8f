"""The relay double as tests see it: its life cycle, direct set-up, records and waits."""

import asyncio
import socket
import uuid

from aiohttp import web

from gateway.nostr.event import encode_json
from tests.support.relay import ingest, media, routes
from tests.support.relay.access import Access
from tests.support.relay.channels import Channel
from tests.support.relay.community import Community


class RelayDouble:
    """A Buzz relay on a loopback port. Call it only from the loop that runs it.

    url: where to dial. With `public_url`, the Host header and signed URLs must name that instead.
    published: the events that clients sent and that were new, ephemeral ones included, in order.
    offered: every event that clients sent, with repeats and refused ones.
    requests, frames: what came over HTTP (see `routes.Request`) and over sockets.
    faults, limits: see `faults.Faults` and `limits.RateLimits`.
    """

    def __init__(self, public_url=None, closed=False):
        community = self._community = Community(Access(public_url, closed))
        self._channels = community.channels
        self._runner = None
        self.keys = community.keys
        self.faults = community.faults
        self.limits = community.limits
        self.published = community.published
        self.offered = community.offered
        self.requests = community.requests
        self.frames = community.frames
        self.owners = community.access.owners

    async def __aenter__(self):
        # Bound but never listening, this keeps the port from other tests while the relay is stopped.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = f"ws://127.0.0.1:{self.port}"
        self.http_url = f"http://127.0.0.1:{self.port}"
        self.public_url = self._community.access.public_url = self._community.access.public_url or self.url
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()
        self._reservation.close()

    async def start(self):
        app = routes.application(self._community)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, reuse_address=True, backlog=1024).start()

    async def stop(self):
        """Close sockets with 1012, as a restarting relay does, and refuse connections."""
        if (runner := self._runner) is None:
            return
        self._runner = None
        for site in runner.sites:
            await site.stop()
        for connection in self._community.fanout.connections:
            connection.close(1012, "relay restarting")
        # One turn of the loop lets each writer send its close frame.
        await asyncio.sleep(0)
        for handler in runner.server.connections:
            if handler.transport:
                handler.transport.abort()
        await runner.cleanup()

    async def restart(self):
        await self.stop()
        await self.start()

    @property
    def clock_offset(self):
        """Seconds added to the clock of the ±900 s window. Logins keep the true time, so they still work."""
        return self._community.clock_offset

    @clock_offset.setter
    def clock_offset(self, seconds):
        self._community.clock_offset = seconds

    def require_federation(self):
        """Refuse every key, as a community that enforces NIP-FI does without a JWT. From its specification."""
        self._community.access.requires_federation = True

    def make_guests_read_only(self):
        """As Buzz 0.3 does, going by its source. Call it before the channels are made or changed."""
        self._channels.has_read_only_guests = True

    def admit(self, *members):
        """Make these keys members of a closed relay. Their attested agents get in too."""
        self._community.access.members.update(keys.pubkey for keys in members)

    def create_channel(
        self, *members, id=None, name="general", type="stream", private=False, owner=None, bots=()
    ):
        """`owner` and `bots` are members as well, with those roles. Nobody else runs the channel."""
        roles = {keys.pubkey: "member" for keys in members} | {keys.pubkey: "bot" for keys in bots}
        if owner:
            roles[owner.pubkey] = "owner"
        channel = Channel(id or str(uuid.uuid4()), name, type, private or type == "dm", roles=roles)
        self._channels.create(channel, (owner or self.keys).pubkey)
        return channel.id

    def open_dm(self, *participants):
        return self._channels.open_dm([keys.pubkey for keys in participants])[0].id

    def add_member(self, channel, keys, role="member"):
        self._channels.add_member(self._channels.by_id[channel], keys.pubkey, role, self.keys.pubkey)

    def remove_member(self, channel, keys):
        self._channels.remove_member(self._channels.by_id[channel], keys.pubkey, self.keys.pubkey)

    def edit_channel(self, channel, **changes):
        """Change name, about, topic, purpose, visibility or archived, as a kind 9002 would."""
        self._channels.edit(self._channels.by_id[channel], changes, self.keys.pubkey)

    def archive(self, channel):
        self.edit_channel(channel, archived="true")

    def delete_channel(self, channel):
        self._channels.delete(self._channels.by_id[channel], self.keys.pubkey)

    def add_blob(self, data, mime=None):
        """Store a blob, and return what an upload would: url, sha256, size and type."""
        return media.keep(self._community, data, mime)

    def host_git(self, host):
        """Let a `GitHost` serve the paths under /git."""
        self._community.git_host = host

    def inject(self, event, *, live=True):
        """Store and push an event with no checks. It displaces any with the same id or address."""
        ingest.plant(self._community, event, live=live)
        return event

    def push_raw(self, frame):
        """Send text, bytes or a JSON value to every socket as one text frame."""
        data = frame.encode() if isinstance(frame, str) else frame
        for connection in self._community.fanout.connections:
            connection.send_raw(data if isinstance(data, bytes) else encode_json(data))

    def events(self, kind=None, author=None, channel=None):
        """What is stored and not deleted, in order of arrival. `author` is Keys or a pubkey."""
        pubkey = getattr(author, "pubkey", author)
        return [
            row.event
            for row in self._community.store.rows.values()
            if not row.deleted
            and kind in (None, row.event.kind)
            and pubkey in (None, row.event.pubkey)
            and channel in (None, row.channel)
        ]

    def subscriptions(self, keys):
        """The key's subscriptions that can still hear: each has an `id`, `filters` and `scopes`."""
        return [each for each in self._community.fanout.subscriptions() if _hears(each, keys)]

    async def wait_for(self, predicate, count=1, timeout=10):
        """Return the published events that satisfy `predicate`, once there are `count` of them."""
        found, checked = [], 0

        def is_enough():
            nonlocal checked
            found.extend(filter(predicate, self.published[checked:]))
            checked = len(self.published)
            return len(found) >= count

        def explain():
            latest = [(event.kind, event.content[:80]) for event in self.published[-10:]]
            return f"{len(found)} of {count} events matched among {checked} published; the latest: {latest}"

        await self._community.changes.wait(is_enough, timeout, explain)
        return found

    async def subscribed(self, keys, channel=None, timeout=10):
        """Return the key's subscription to a channel (None: a global one), once one can hear."""
        listening_to = self._community.fanout.listening_to
        return await self._community.changes.wait(
            lambda: next((each for each in listening_to(channel) if _hears(each, keys)), None),
            timeout,
            lambda: f"{keys} is not subscribed to {channel}: {[s.scopes for s in self.subscriptions(keys)]}",
        )

    async def until(self, condition, timeout=10):
        """Return `condition()` once it is true. It is tried after each frame, request and disconnection."""
        return await self._community.changes.wait(
            condition,
            timeout,
            lambda: f"still false; latest requests: {[(r.path, r.status) for r in self.requests[-10:]]}",
        )


def _hears(subscription, keys):
    connection = subscription.connection
    return connection.pubkey == keys.pubkey and not (subscription.deaf or connection.is_dead)
