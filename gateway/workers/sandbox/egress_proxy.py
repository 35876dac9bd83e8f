"""A sandboxed worker's way to the network: an HTTP proxy that obeys BUZZ_GATEWAY_EGRESS and opens no TLS."""

import asyncio
import base64
import hmac
import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import structlog
from cachetools import LRUCache

from gateway.config.network import is_exempt
from gateway.model.egress import Egress

log = structlog.get_logger()

# Each connection costs the gateway descriptors that all its agents share.
MAX_CONNECTIONS = 256
_MAX_LOOKUPS = 4
_HEAD_SECONDS = 30
_DIAL_SECONDS = 10
_LINGER_SECONDS = 60
_END_OF_HEAD = b"\r\n\r\n"
_REQUEST_LINE = re.compile(r"([A-Z]{1,20}) ([!-~]+) HTTP/1\.[01]")
_is_host = re.compile(r"[a-z0-9_.:-]{1,253}").fullmatch

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _Declined(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


class _Request(NamedTuple):
    host: str
    port: int
    credentials: str
    head: bytes | None
    """What to send on for a plain `http://` request. None for CONNECT."""


class EgressProxy:
    """Serves one worker."""

    def __init__(
        self, egress: Egress, token: str | None, env: Mapping[str, str], on_refusal: Callable[[], None]
    ) -> None:
        """Without a `token`, only the worker may be able to reach the listener. `env` may name an outer proxy."""
        self._egress = egress
        self._token = token
        self._env = env
        self._on_refusal = on_refusal
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)
        self._logged: LRUCache[str, None] = LRUCache(256)
        self._server: asyncio.Server | None = None
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}

    def url(self, port: int) -> str:
        return f"http://{f'worker:{self._token}@' if self._token else ''}127.0.0.1:{port}"

    async def serve(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_server(self._accept, sock=listener)

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for task, writer in self._connections.items():
            writer.transport.abort()
            task.cancel()
        if self._connections:
            await asyncio.wait(self._connections)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            writer.write(_response(503, f"A worker may hold {MAX_CONNECTIONS} connections at once"))
            writer.close()
            return
        task = asyncio.create_task(self._handle(reader, writer), name="egress connection")
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_writer = None
        try:
            request = _parse(await asyncio.wait_for(reader.readuntil(_END_OF_HEAD), _HEAD_SECONDS))
            if self._token and not hmac.compare_digest(
                request.credentials.encode(), _basic("worker", self._token).encode()
            ):
                raise _Declined(407, "This proxy serves one worker only")
            far_reader, far_writer = await self._dial(request.host, request.port)
            if request.head:
                far_writer.write(request.head)
            else:
                writer.write(b"HTTP/1.1 200 Connection established" + _END_OF_HEAD)
            await _join((reader, writer), (far_reader, far_writer))
        except _Declined as declined:
            writer.write(_response(declined.status, declined.reason))
        except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            pass
        finally:
            writer.close()
            if far_writer:
                far_writer.transport.abort()

    async def _dial(self, host: str, port: int) -> Streams:
        """The name is resolved once, and the very address that was judged is dialled."""
        if not self._egress.may_look_up(host, port):
            raise self._refusal(host, port)
        proxy = outer_proxy(self._env, f"https://{_authority(host, port)}")
        try:
            # Behind an outer proxy there is often no DNS, and a name that the operator vouches for needs none.
            targets = [host] if proxy and self._egress.names(host, port) else await self._resolve(host, port)
        except (OSError, UnicodeError):
            raise _Declined(502, f"The name {host} is not known") from None
        for target in targets:
            with suppress(OSError, ValueError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                async with asyncio.timeout(_DIAL_SECONDS):
                    return await (
                        _tunnel(proxy, target, port) if proxy else asyncio.open_connection(target, port)
                    )
        raise _Declined(502, f"{host} does not answer on port {port}")

    async def _resolve(self, host: str, port: int) -> list[str]:
        # A lookup holds one of the threads that the whole gateway shares.
        async with self._lookups:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = dict.fromkeys(str(each[4][0]) for each in found)
        if allowed := [each for each in addresses if self._egress.may_dial(host, port, ip_address(each))]:
            return allowed
        raise self._refusal(host, port)

    def _refusal(self, host: str, port: int) -> _Declined:
        self._on_refusal()
        # curl and git show nothing but the status, so the log is where an operator learns why.
        if host not in self._logged:
            self._logged[host] = None
            log.warning(
                "egress_refused", host=host, port=port, fix="To allow it, list it in BUZZ_GATEWAY_EGRESS."
            )
        return _Declined(403, f"BUZZ_GATEWAY_EGRESS does not allow {host} on port {port}")


def outer_proxy(env: Mapping[str, str], address: str) -> str | None:
    """The HTTP proxy through which a worker with this environment would have reached the URL."""

    def variable(name: str) -> str:
        return env.get(f"{name}_proxy") or env.get(f"{name.upper()}_PROXY", "")

    url = urlsplit(address)
    proxy = (variable(url.scheme) or variable("all")).strip()
    if (
        not proxy
        or proxy.startswith("socks")
        or is_exempt(url, f"localhost,127.0.0.0/8,::1,{variable('no')}")
    ):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _parse(head: bytes) -> _Request:
    first, *headers = head.removesuffix(_END_OF_HEAD).decode("latin-1").split("\r\n")
    try:
        if not (line := _REQUEST_LINE.fullmatch(first)):
            raise ValueError
        method, is_tunnel = line[1], line[1] == "CONNECT"
        url = urlsplit(f"//{line[2]}" if is_tunnel else line[2])
        host, port = url.hostname or "", url.port or (0 if is_tunnel else 80)
        if not (_is_host(host) and port and (is_tunnel or url.scheme == "http")):
            raise ValueError
    except ValueError:
        raise _Declined(400, "This proxy takes CONNECT HOST:PORT, or a request for an http:// URL") from None
    named = [(header.partition(":")[0].lower(), header) for header in headers]
    credentials = next(
        (text.partition(":")[2].strip() for name, text in named if name == "proxy-authorization"), ""
    )
    if is_tunnel:
        return _Request(host, port, credentials, None)
    # The connection leads to one host, so it must not be kept for a request to another.
    kept = [
        text for name, text in named if not name.startswith("proxy-") and name not in ("connection", "host")
    ]
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    lines = [
        f"{method} {target} {first[-8:]}",
        f"Host: {url.netloc.rpartition('@')[2]}",
        *kept,
        "Connection: close",
    ]
    return _Request(host, port, credentials, "\r\n".join(lines).encode("latin-1") + _END_OF_HEAD)


def _basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _response(status: int, reason: str) -> bytes:
    challenge = 'Proxy-Authenticate: Basic realm="worker"\r\n' if status == 407 else ""
    headers = f"{challenge}Content-Type: text/plain\r\nContent-Length: {len(reason) + 2}\r\nConnection: close"
    return f"HTTP/1.1 {status} {reason}\r\n{headers}\r\n\r\n{reason}.\n".encode()


async def _tunnel(proxy: str, host: str, port: int) -> Streams:
    url, target = urlsplit(proxy), _authority(host, port)
    is_tls = url.scheme == "https"
    reader, writer = await asyncio.open_connection(
        url.hostname, url.port or (443 if is_tls else 80), ssl=is_tls
    )
    try:
        lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if url.username:
            lines.append(f"Proxy-Authorization: {_basic(unquote(url.username), unquote(url.password or ''))}")
        writer.write("\r\n".join(lines).encode() + _END_OF_HEAD)
        if not re.match(rb"HTTP/1\.[01] 2", await reader.readuntil(_END_OF_HEAD)):
            raise ConnectionRefusedError
    except BaseException:
        writer.close()
        raise
    return reader, writer


async def _join(near: Streams, far: Streams) -> None:
    """Until the far side has finished. Once the worker has, the far side may stay silent only for a while."""
    sending = asyncio.create_task(_send(near[0], far[1]), name="egress upload")
    try:
        while True:
            try:
                async with asyncio.timeout(_LINGER_SECONDS):
                    data = await far[0].read(1 << 16)
            except TimeoutError:
                if sending.done() or far[0].exception():
                    return
                continue
            if not data:
                return
            near[1].write(data)
            await near[1].drain()
    finally:
        sending.cancel()
        await asyncio.wait([sending])


async def _send(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()
    except OSError:
        writer.transport.abort()
