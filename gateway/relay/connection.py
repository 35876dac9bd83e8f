"""One WebSocket to the relay: login, subscriptions and acknowledgements."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import structlog
from websockets.asyncio.client import ClientConnection, connect
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.uri import parse_uri

from gateway.model.text import one_line
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter, encode_json
from gateway.nostr.identity import Identity
from gateway.relay import frames
from gateway.relay.address import RelayAddress
from gateway.relay.errors import Disconnected, RateLimited, rate_limit, refusal

log = structlog.get_logger()

MAX_FRAME_BYTES = 4 * 2**20
ANSWER_SECONDS = 10.0
PING_SECONDS = 20.0
# The next of a host's addresses is tried after this long, so one that drops packets costs no time-out (RFC 8305).
_NEXT_ADDRESS_SECONDS = 0.25


class Connection:
    """`on_event` gets each event unverified, and whether it came before EOSE and so may be an old one.

    `on_closed` gets a subscription that the relay ended, and why.
    """

    def __init__(
        self,
        socket: ClientConnection,
        address: RelayAddress,
        identity: Identity,
        on_event: Callable[[Event, bool], Awaitable[None]],
        on_closed: Callable[[str, str], None],
    ) -> None:
        self._socket = socket
        self._address = address
        self._identity = identity
        self._on_event = on_event
        self._on_closed = on_closed
        self._serial = itertools.count()
        self._answers: dict[str, asyncio.Future[str | None]] = {}
        self._collecting: dict[str, list[Event]] = {}
        self._challenge: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._login_lock = asyncio.Lock()
        self._used_challenge: str | None = None
        self._limited_until = 0.0

    @property
    def is_rate_limited(self) -> bool:
        return time.monotonic() < self._limited_until

    async def log_in(self) -> None:
        """Answer the NIP-42 challenge, once for each."""
        async with self._login_lock:
            await asyncio.wait([self._challenge], timeout=ANSWER_SECONDS)
            if not self._challenge.done():
                raise Disconnected("the relay sent no login challenge")
            challenge = self._challenge.result()
            if challenge == self._used_challenge:
                return
            tags = [
                ["relay", self._address.public_url],
                ["challenge", challenge],
                *self._identity.attestation,
            ]
            event = self._identity.sign(kinds.SOCKET_AUTH, "", tags)
            reason = await self._exchange(event.id, ["AUTH", event])
            if reason is not None:
                raise Disconnected(f"the relay refused the login: {reason}")
            self._used_challenge = challenge

    async def subscribe(self, filters: Sequence[Filter]) -> str:
        """Returns the subscription's id once it is live."""
        return await self._request(filters, None)

    async def unsubscribe(self, subscription: str) -> None:
        await self._send(["CLOSE", subscription])

    async def fetch(self, filters: Sequence[Filter]) -> frames.Page:
        """Stored events, for a relay that has no HTTP bridge."""
        events: list[Event] = []
        await self.unsubscribe(await self._request(filters, events))
        return frames.Page(events, len(events))

    async def publish(self, event: Event) -> None:
        await self._ask(event.id, ["EVENT", event])

    async def announce(self, event: Event) -> None:
        """Send an ephemeral event, with no wait for its acknowledgement."""
        await self._send(["EVENT", event])

    async def read(self) -> None:
        """Handle frames until the socket ends, then raise Disconnected."""
        try:
            for count in itertools.count(1):
                frame = frames.parse_frame(await self._socket.recv(decode=False))
                if isinstance(frame, frames.Delivery):
                    await self._deliver(frame)
                elif frame is not None:
                    self._handle(frame)
                # recv() does not yield while frames are buffered, and other agents share the loop.
                if count % 64 == 0:
                    await asyncio.sleep(0)
        except ConnectionClosed as error:
            raise Disconnected(f"the connection closed: {error}") from None

    async def _deliver(self, frame: frames.Delivery) -> None:
        if frame.subscription in self._collecting:
            self._collecting[frame.subscription].append(frame.event)
        else:
            end_of_stored = self._answers.get(frame.subscription)
            await self._on_event(frame.event, end_of_stored is not None and not end_of_stored.done())

    def _handle(self, frame: frames.Frame) -> None:
        match frame:
            case frames.Ok(event_id, accepted, message):
                self._note_limit(message)
                self._answer(event_id, None if accepted or message.startswith("duplicate:") else message)
            case frames.EndOfStored(subscription):
                self._answer(subscription, None)
            case frames.Closed(subscription, reason):
                self._note_limit(reason)
                if not self._answer(subscription, reason):
                    self._on_closed(subscription, reason)
            case frames.Notice(message):
                self._note_limit(message)
                log.debug("relay_notice", notice=one_line(message, 200))
            case frames.Challenge(challenge):
                if self._challenge.done():
                    self._challenge = asyncio.get_running_loop().create_future()
                self._challenge.set_result(challenge)

    def _note_limit(self, message: str) -> None:
        if message.startswith("rate-limited:"):
            self._limited_until = time.monotonic() + rate_limit(message).retry_after

    def _answer(self, name: str, refusal_reason: str | None) -> bool:
        answer = self._answers.get(name)
        if answer is None or answer.done():
            return False
        answer.set_result(refusal_reason)
        return True

    async def _request(self, filters: Sequence[Filter], collect_into: list[Event] | None) -> str:
        # Ids are never reused, so the CLOSED that answers an old CLOSE cannot end a new subscription.
        subscription = f"s{next(self._serial)}"
        if collect_into is not None:
            self._collecting[subscription] = collect_into
        try:
            await self._ask(subscription, ["REQ", subscription, *filters])
        finally:
            self._collecting.pop(subscription, None)
        return subscription

    async def _ask(self, name: str, frame: list[Any]) -> None:
        reason = await self._exchange(name, frame)
        if reason is not None and reason.startswith("auth-required:"):
            # A plain relay may send its challenge only once it has refused something.
            await self.log_in()
            reason = await self._exchange(name, frame)
        if reason is not None:
            raise refusal(reason, now=time.time())

    async def _exchange(self, name: str, frame: list[Any]) -> str | None:
        """Send a frame and wait for its answer: None for yes, else the relay's reason."""
        self._answers[name] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._send(frame)
                return await self._answers[name]
        except TimeoutError:
            if frame[0] == "EVENT" and self._limited_until > time.monotonic() - ANSWER_SECONDS:
                # A rate-limited event can be dropped with only a NOTICE, which names no id.
                raise RateLimited("rate-limited", max(self._limited_until - time.monotonic(), 0)) from None
            raise Disconnected(f"no answer to {frame[0]} in {ANSWER_SECONDS:g} s") from None
        finally:
            self._answers.pop(name, None)

    async def _send(self, frame: list[Any]) -> None:
        try:
            await self._socket.send(encode_json(frame), text=True)
        except ConnectionClosed as error:
            raise Disconnected(f"the connection closed: {error}") from None


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """The login is signed for one address, and the HTTP side follows no redirect either."""
        return exc


@contextlib.asynccontextmanager
async def open_socket(address: RelayAddress) -> AsyncIterator[ClientConnection]:
    class PublicHostConnection(ClientConnection):
        def __init__(self, protocol: ClientProtocol, **options: Any) -> None:
            # websockets takes both the proxy's target and the Host header from its URI. This changes the header.
            protocol.uri = parse_uri(address.public_url)
            super().__init__(protocol, **options)

    tls: dict[str, Any] = {
        "ssl": address.tls,
        "server_hostname": address.tls_name,
        "proxy_ssl": address.proxy_tls,
    }
    try:
        socket = await _ConnectWithoutRedirects(
            address.dial_socket,
            create_connection=PublicHostConnection,
            proxy=address.proxy,
            happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS,
            compression=None,
            max_size=MAX_FRAME_BYTES,
            ping_interval=PING_SECONDS,
            ping_timeout=ANSWER_SECONDS,
            close_timeout=1,
            **{name: value for name, value in tls.items() if value},
        )
    except InvalidStatus as error:
        status, body = error.response.status_code, bytes(error.response.body or b"")
        raise Disconnected(f"HTTP {status}: {body.decode(errors='replace')}", status=status) from None
    except (OSError, WebSocketException, ValueError) as error:
        raise Disconnected(
            f"cannot reach the relay{address.route}: {str(error) or type(error).__name__}"
        ) from None
    async with socket:
        yield socket
