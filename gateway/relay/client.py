"""One agent's client for its relay, Buzz or plain, which keeps to that agent's rate limits."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

import aiohttp

from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter, is_authentic
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId, Pubkey, is_hex_id
from gateway.relay.address import RelayAddress
from gateway.relay.bridge import REQUEST_SECONDS, Bridge
from gateway.relay.budget import Bucket, HttpBudget, Lane
from gateway.relay.connection import Connection, open_socket
from gateway.relay.errors import Disconnected, FederatedIdentityRequired, RateLimited, Refused, RelayError
from gateway.relay.frames import Page

T = TypeVar("T")

_FEW_REQUESTS = 10
_OPENED_CHANNEL = re.compile(r'"channel_id":\s*"([0-9a-f-]{36})"')


class Relay:
    """Requests wait for their lane's share, are made once, and raise RelayError if they fail."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        address: RelayAddress,
        identity: Identity,
        *,
        kind: str = "auto",
        on_request: Callable[[Lane, RelayError | None], None] = lambda lane, error: None,
    ) -> None:
        self.address = address
        self.identity = identity
        self.bridge = Bridge(session, address, identity)
        self.own_key: Pubkey | None = None
        """The key behind relay-signed events, from NIP-11."""
        self.max_page: int | None = None
        """The most events that it returns for one filter, from NIP-11."""
        self.has_read_only_guests = False
        """Whether the relay is known to refuse a guest's posts. Buzz 0.2 accepts them."""
        self.is_buzz = kind != "plain"
        self.clients_show_edits = False
        """A plain relay stores edits like any event, but its clients are not expected to apply them."""
        self._detect_kind = kind == "auto"
        self._has_info = False
        self._requires_federation = self._offers_federation = False
        self._on_request = on_request
        self._connection: Connection | None = None
        self._budget = HttpBudget()
        # The socket takes 60 events a minute from a key, or 120 from an attested one.
        self._signals = Bucket(15, 110 if identity.auth_tag else 55)

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    @property
    def has_edits(self) -> bool:
        return self.is_buzz or self.clients_show_edits

    def now(self) -> float:
        """The relay's time, which a wrong or jumping local clock does not affect. Date events by it."""
        return self.bridge.clock.now()

    @contextlib.asynccontextmanager
    async def connect(
        self, on_event: Callable[[Event, bool], Awaitable[None]], on_closed: Callable[[str, str], None]
    ) -> AsyncIterator[Connection]:
        """A logged-in socket. If it ends, the body is cancelled and Disconnected is raised."""
        await self._read_info()
        try:
            async with open_socket(self.address) as socket, asyncio.TaskGroup() as group:
                connection = Connection(socket, self.address, self.identity, on_event, on_closed)
                reader = group.create_task(connection.read(), name="relay reader")
                if self._detect_kind and not self._has_info:
                    # No NIP-11 means a plain relay, unless the relay has only just come up, so ask once more.
                    self.is_buzz = False
                    await self._read_info()
                if self.is_buzz:
                    await connection.log_in()
                self._connection = connection
                try:
                    yield connection
                finally:
                    self._connection = None
                reader.cancel()
        except ExceptionGroup as errors:
            # A bug is raised in preference to the relay's errors. The caller's block may have a task group too.
            first: Exception = errors.split(RelayError)[1] or errors
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise self._explained(first) from None
        except RelayError as error:
            raise self._explained(error) from None

    async def confirm_kind(self) -> None:
        """Request NIP-11 again if it has never answered. Raises Disconnected if the relay's kind was misjudged."""
        was_buzz = self.is_buzz
        if not self._has_info:
            await self._read_info()
        if self.is_buzz != was_buzz:
            raise Disconnected("the relay's HTTP side is back, and says that it is Buzz")

    def is_short_of(self, lane: Lane, *, requests: int = _FEW_REQUESTS) -> bool:
        """Whether this lane has fewer requests than that left before it has to wait."""
        return self._budget.wait(lane, now=time.monotonic(), requests=requests) > 0

    async def wait_for(self, lane: Lane, *, requests: int = 1, channel: ChannelId | None = None) -> None:
        """Returns when this lane may send that many requests at once."""
        while seconds := self._budget.wait(lane, now=time.monotonic(), requests=requests, channel=channel):
            await asyncio.sleep(seconds)

    async def query(
        self, filters: Sequence[Filter], lane: Lane, *, timeout: float = REQUEST_SECONDS, strong: bool = False
    ) -> list[Event]:
        """Authentic events, each once. A relay can send anything: check that they are what was asked for.

        `strong` reads the relay's primary database, since a replica may lack what was just accepted. Set it
        wherever an event's absence, or its newest version, decides a write.
        """
        return await authentic((await self.fetch(filters, lane, timeout=timeout, strong=strong)).events)

    async def fetch(
        self, filters: Sequence[Filter], lane: Lane, *, timeout: float = REQUEST_SECONDS, strong: bool = False
    ) -> Page:
        """As `query`, but unverified. The timeout starts when the request is sent."""
        if self.is_buzz:
            sent = [{**each, "consistency": "strong"} for each in filters] if strong else filters
            return await self._spend(lane, lambda: self.bridge.query(sent, timeout=timeout))
        return await self._spend(lane, lambda: _within(timeout, self._socket().fetch(filters)))

    async def publish(self, event: Event, lane: Lane) -> None:
        """Returns once the relay has stored the event."""
        if self.is_buzz:
            await self._spend(lane, lambda: self.bridge.submit(event), event.channel)
        else:
            await self._spend(lane, lambda: self._socket().publish(event), event.channel)

    async def open_dm(self, other: Pubkey) -> ChannelId:
        """The agent's DM with this key, which the relay creates if there is none."""
        if not self.is_buzz:
            raise Refused("this relay has no direct messages")
        event = self.identity.sign_command(kinds.OPEN_DM, [["p", other]], at=self.now())
        answer = await self._spend(Lane.REPLY, lambda: self.bridge.submit(event))
        if opened := _OPENED_CHANNEL.search(answer):
            return ChannelId(opened[1])
        raise RelayError("its answer did not name the DM's channel")

    async def signal(self, event: Event, *, essential: bool = False) -> bool:
        """Send an ephemeral event if the socket and its allowance permit. Says whether it was sent."""
        connection, now = self._connection, time.monotonic()
        if connection is None or connection.is_rate_limited or not self.is_buzz:
            return False
        if not essential and self._signals.wait(now=now) > 0:
            return False
        self._signals.spend(now=now)
        try:
            await connection.announce(event)
        except Disconnected:
            return False
        return True

    async def _spend(
        self, lane: Lane, request: Callable[[], Awaitable[T]], channel: ChannelId | None = None
    ) -> T:
        await self.wait_for(lane, channel=channel)
        if self.is_buzz:
            self._budget.spend(lane, now=time.monotonic())
        try:
            result = await request()
        except RelayError as error:
            # A moderator's time-out (403) stops writing only, so reading goes on.
            if isinstance(error, RateLimited) and error.status != 403:
                self._budget.limit(error.retry_after, now=time.monotonic(), channel=channel)
            self.has_read_only_guests |= "only members can post" in str(error)
            self._on_request(lane, error)
            raise self._explained(error) from None
        self._on_request(lane, None)
        return result

    def _explained(self, error: Exception) -> Exception:
        """A relay that only offers federated identity may not enforce it, so there the refusal's words decide."""
        status = error.status if isinstance(error, RelayError) else None
        is_unauthenticated = status == 401 or "authentication required" in str(error)
        if self._requires_federation and (is_unauthenticated or status == 403):
            return FederatedIdentityRequired()
        if self._offers_federation and "authentication required" in str(error):
            return FederatedIdentityRequired()
        return error

    def _socket(self) -> Connection:
        if self._connection is None:
            raise RelayError("not connected to the relay")
        return self._connection

    async def _read_info(self) -> None:
        """Read NIP-11. If the request fails, the earlier values stay."""
        try:
            info = await self.bridge.info()
        except RelayError:
            return
        self._has_info = True
        own_key = info.get("self")
        self.own_key = Pubkey(own_key) if isinstance(own_key, str) and is_hex_id(own_key) else None
        limits = info["limitation"] if isinstance(info.get("limitation"), dict) else {}
        self._requires_federation = info.get("requires_nip_fi") is True
        self._offers_federation = bool(limits.get("federated_identity"))
        max_page = limits.get("max_limit")
        self.max_page = max_page if type(max_page) is int and max_page > 0 else None
        if self._detect_kind:
            self.is_buzz = "buzz" in str(info.get("software", "")).lower()


async def authentic(events: Iterable[Event]) -> list[Event]:
    """The events that verify, each once, in order."""
    found: dict[str, Event] = {}
    for count, event in enumerate(events, 1):
        if event.id not in found and is_authentic(event):
            found[event.id] = event
        # A full page is 50 ms of signature checks, which a live message should not wait for.
        if count % 16 == 0:
            await asyncio.sleep(0)
    return list(found.values())


async def _within(seconds: float, request: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(request, seconds)
    except TimeoutError:
        raise RelayError(f"no answer in {seconds:g} s") from None
