"""The relay's HTTP side: NIP-11, the NIP-98 bridge and the media store."""

import base64
import hashlib
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
import msgspec

from gateway import __version__
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter, Tag, encode_json
from gateway.nostr.identity import Identity
from gateway.relay.address import RelayAddress
from gateway.relay.clock import RelayClock
from gateway.relay.errors import Refused, RelayError, TooLarge, rate_limit, refusal
from gateway.relay.frames import Page, parse_page

MAX_BODY_BYTES = 16 * 2**20
REQUEST_SECONDS = 10.0
_MEDIA_SECONDS = 60.0
# The longest life that a relay with federated identity allows a media token.
_TOKEN_SECONDS = 60
# NIP-11 may be requested between connecting and logging in, and the relay allows only 5 s for the login.
_INFO_SECONDS = 3.0


def open_http_session() -> aiohttp.ClientSession:
    """One session serves every agent of a process."""
    return aiohttp.ClientSession(
        # With a cap on connections, hanging lookups could make a reply queue behind them.
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": f"buzz-gateway/{__version__}"},
    )


class Bridge:
    """Each method makes one request, with no retry, and raises RelayError if it fails."""

    def __init__(self, session: aiohttp.ClientSession, address: RelayAddress, identity: Identity) -> None:
        self._session = session
        self._address = address
        self._identity = identity
        self.clock = RelayClock()

    async def info(self) -> dict[str, Any]:
        headers = {"Accept": "application/nostr+json"}
        return _object(await self._request("GET", "/", headers, timeout=_INFO_SECONDS))

    async def query(self, filters: Sequence[Filter], *, timeout: float = REQUEST_SECONDS) -> Page:
        page = parse_page(await self._post("/query", encode_json(filters), timeout))
        if page is None:
            raise RelayError("the answer to a query was not a list of events")
        return page

    async def submit(self, event: Event) -> str:
        """Returns the relay's message once it has the event, whether from this request or an earlier one."""
        answer = _object(await self._post("/events", encode_json(event), REQUEST_SECONDS))
        message = str(answer.get("message", ""))
        if answer.get("accepted") is True or message.startswith("duplicate:"):
            return message
        if answer.get("accepted") is False:
            raise refusal(message, now=self.clock.now())
        raise RelayError("the answer to an event did not say whether it was accepted")

    async def download(self, path: str, sha256: str, *, max_bytes: int) -> bytes:
        """Fetch `path` from the relay's own media store. The caller checks the hash."""
        headers = self._media_headers("get", sha256)
        return await self._request("GET", path, headers, timeout=_MEDIA_SECONDS, max_bytes=max_bytes)

    async def upload(self, data: bytes, media_type: str) -> dict[str, Any]:
        """Returns the relay's description of the blob: `url`, `sha256`, `size` and `type`."""
        sha256 = hashlib.sha256(data).hexdigest()
        headers = self._media_headers("upload", sha256) | {"X-SHA-256": sha256, "Content-Type": media_type}
        return _object(await self._request("PUT", "/upload", headers, data, timeout=_MEDIA_SECONDS))

    async def _post(self, path: str, body: bytes, timeout: float) -> bytes:
        tags = [
            ["u", self._address.public_http + path],
            ["method", "POST"],
            # The relay takes each signed event once; without this, equal requests in one second collide.
            ["nonce", secrets.token_hex(8)],
            ["payload", hashlib.sha256(body).hexdigest()],
        ]
        headers = self._signed_headers(kinds.HTTP_AUTH, "", tags) | {"Content-Type": "application/json"}
        return await self._request("POST", path, headers, body, timeout=timeout)

    def _media_headers(self, action: str, sha256: str) -> dict[str, str]:
        # A media token may be only 5 s ahead of the relay's clock, where a login may be 60 s off.
        now = int(self.clock.now())
        expires = str(now + _TOKEN_SECONDS)
        tags = [["t", action], ["expiration", expires], ["server", self._address.host], ["x", sha256]]
        return self._signed_headers(kinds.MEDIA_AUTH, f"{action} media", tags, at=now)

    def _signed_headers(
        self, kind: int, content: str, tags: Sequence[Tag], at: float | None = None
    ) -> dict[str, str]:
        token = base64.b64encode(encode_json(self._identity.sign(kind, content, tags, at=at))).decode()
        headers = {"Authorization": f"Nostr {token}"}
        if self._identity.auth_tag:
            headers["x-auth-tag"] = encode_json(self._identity.auth_tag).decode()
        return headers

    async def _request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        *,
        timeout: float,
        max_bytes: int | None = None,
    ) -> bytes:
        try:
            async with self._session.request(
                method,
                self._address.dial_http + path,
                headers={"Host": self._address.host, **headers},
                data=body,
                allow_redirects=False,
                proxy=self._address.proxy,
                ssl=self._address.tls or self._address.proxy_tls or True,
                server_hostname=self._address.tls_name,
                timeout=aiohttp.ClientTimeout(total=timeout),
            ) as response:
                # A cache may have kept a download, or any answer with an `Age`, together with its old `Date`.
                if response.status == 200 and max_bytes is None and "Age" not in response.headers:
                    self.clock.observe(response.headers.get("Date", ""), accepted_our_time=method == "POST")
                limit = max_bytes if response.status == 200 else None
                data = await _read(response, MAX_BODY_BYTES if limit is None else limit)
        except TimeoutError:
            raise RelayError(f"no answer in {timeout:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            # The text of a proxy's refusal holds the proxy's URL, with its password.
            reason = (
                f"HTTP {error.status} {error.message}"
                if isinstance(error, aiohttp.ClientResponseError)
                else str(error) or type(error).__name__
            )
            raise RelayError(f"cannot reach the relay{self._address.route}: {reason}") from None
        if response.status != 200:
            raise _status_error(response.status, data, response.headers.get("Retry-After", ""))
        return data


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > max_bytes:
            raise TooLarge(f"the answer is over {max_bytes} bytes")
    return bytes(data)


def _object(data: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError):
        raise RelayError("the answer was not a JSON object") from None


def _status_error(status: int, data: bytes, retry_after: str) -> RelayError:
    try:
        reason = str(_object(data).get("error", ""))
    except RelayError:
        reason = ""
    if status == 429 or reason.startswith("rate-limited:"):
        # The relay states the wait in its text; a proxy in front of it uses the header.
        hint = f"; retry in {retry_after}s" if retry_after else ""
        return rate_limit(f"{reason or 'HTTP 429'}{hint}", status=status)
    if status == 413:
        return Refused(f"HTTP 413: {reason or 'the request is too large'}", status=status)
    # Only a refusal in the relay's own format is final. A bare status may come from a proxy, and be temporary.
    if reason and status in (400, 403, 415, 422):
        return refusal(reason, now=time.time(), status=status)
    return RelayError(f"HTTP {status}: {reason}" if reason else f"HTTP {status}", status=status)
