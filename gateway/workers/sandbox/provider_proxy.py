"""A sandboxed worker's way to its model. The worker holds dummy keys, and this puts the real ones in their place."""

import asyncio
import hmac
import secrets
import socket
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import aiohttp
import structlog
from aiohttp import web
from multidict import CIMultiDict, MultiDict
from yarl import URL

from gateway.workers.sandbox.egress_proxy import MAX_CONNECTIONS, outer_proxy
from gateway.workers.sandbox.providers import CERTIFICATE_FILES, Route

log = structlog.get_logger()

# A key goes in no other header, since a provider's error may quote one.
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_HOP_HEADERS = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
# These would let a request mean another host, path or method than the one that was judged.
_REROUTING = (
    "host",
    "forwarded",
    "proxy-",
    "x-forwarded-",
    "x-http-method",
    "x-method-",
    "x-original-",
    "x-rewrite-",
)
_MAX_ERROR_BYTES = 1 << 20
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


class ProviderProxy:
    """Serves one worker."""

    def __init__(self, routes: Sequence[Route], env: Mapping[str, str]) -> None:
        """`env` may name an outer proxy and more certificate authorities."""
        self._routes = {route.provider.name: route for route in routes}
        self._env = env
        self._token = secrets.token_hex(16)
        self.dummies = {
            key: f"sandboxed-{secrets.token_hex(16)}" for route in routes for key in route.keys.values()
        }
        """By real key."""
        self._handler = web.Server(
            self._handle, handler_cancellation=True, access_log=None, auto_decompress=False
        )
        self._server: asyncio.Server | None = None
        self._session: aiohttp.ClientSession | None = None

    def url(self, port: int, route: Route) -> str:
        return f"http://127.0.0.1:{port}/{self._token}/{route.provider.name}"

    async def serve(self, listener: socket.socket) -> None:
        self._session = aiohttp.ClientSession(
            cookie_jar=aiohttp.DummyCookieJar(), timeout=_TIMEOUT, skip_auto_headers=("Content-Type",)
        )
        self._server = await asyncio.get_running_loop().create_server(self._protocol, sock=listener)

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for connection in self._handler.connections:
            if connection.transport:
                connection.transport.abort()
        await self._handler.shutdown(0.1)
        if self._session:
            await self._session.close()

    def _protocol(self) -> asyncio.Protocol:
        return self._handler() if len(self._handler.connections) < MAX_CONNECTIONS else _HangUp()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        _, token, name, path = [*request.rel_url.raw_path.split("/", 3), "", "", ""][:4]
        route = self._routes.get(name)
        if not (route and _is_same(token, self._token)):
            return _error(401, "This proxy serves one worker only.")
        if not (address := route.url_for(request.method, f"/{path}")):
            return _error(404, "The gateway's sandbox passes on only the provider's calls to a model.")
        headers = CIMultiDict(
            (name, value)
            for name, value in request.headers.items()
            if name.lower() not in (*_HOP_HEADERS, "accept-encoding")
            and not name.lower().startswith(_REROUTING)
        )
        query = MultiDict(request.query)
        if route.keys and not self._add_key(route, headers, query.popall("key", [""])[0]):
            return _error(401, "This proxy takes only the key that its worker was given.")
        try:
            return await self._forward(request, route, URL(address).extend_query(query), headers)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The library's own text can hold the URL, and with it a password.
            cause = getattr(error, "strerror", None) or type(error).__name__
            log.warning("provider_unreachable", provider=route.provider.name, error=cause)
            return _error(502, f"The gateway cannot reach the provider: {cause}.")

    def _add_key(self, route: Route, headers: CIMultiDict[str], in_query: str) -> bool:
        """Says whether the request held a dummy of this route. Gemini also takes its key in the query."""
        offered = {name: headers.popall(name, [""])[0] for name in _KEY_HEADERS}
        offered["x-goog-api-key"] = offered["x-goog-api-key"] or in_query
        for name, value in offered.items():
            for key in route.keys.values():
                if _is_same(value.rpartition(" ")[2], self.dummies[key]):
                    headers[name] = f"Bearer {key}" if name == "authorization" else key
        return any(name in headers for name in _KEY_HEADERS)

    async def _forward(
        self, request: web.BaseRequest, route: Route, url: URL, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        assert self._session is not None
        async with self._session.request(
            request.method,
            url,
            headers=headers,
            data=request.content if request.body_exists else None,
            # A redirect could take the key to another host.
            allow_redirects=False,
            proxy=outer_proxy(self._env, str(url)),
            ssl=self._trusted,
        ) as upstream:
            # The client has undone any compression.
            dropped = (*_HOP_HEADERS, "content-length", "content-encoding")
            passed = [
                (name, value)
                for name, value in upstream.headers.items()
                if name.lower() not in dropped and not any(key in value for key in route.keys.values())
            ]
            if upstream.status >= 300:
                return web.Response(status=upstream.status, headers=passed, body=await self._masked(upstream))
            response = web.StreamResponse(status=upstream.status, headers=passed)
            await response.prepare(request)
            try:
                async for chunk in upstream.content.iter_any():
                    await response.write(chunk)
            except (aiohttp.ClientError, OSError):
                # A stream that was cut must not end as a whole one does.
                if request.transport:
                    request.transport.close()
            return response

    async def _masked(self, upstream: aiohttp.ClientResponse) -> bytes:
        """Some servers quote the key that they refuse."""
        try:
            body = await upstream.content.readexactly(_MAX_ERROR_BYTES)
        except asyncio.IncompleteReadError as whole:
            body = whole.partial
        for key, dummy in self.dummies.items():
            body = body.replace(key.encode(), dummy.encode())
        return body

    @cached_property
    def _trusted(self) -> ssl.SSLContext | bool:
        files = {self._env[name] for name in CERTIFICATE_FILES if self._env.get(name)}
        if not files:
            return True
        context = ssl.create_default_context()
        for file in files:
            with suppress(OSError):
                context.load_verify_locations(file)
        return context


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


def _is_same(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), secret.encode())


def _error(status: int, message: str) -> web.Response:
    """In a shape that all three providers' SDKs can read."""
    error = {"type": "gateway_error", "code": status, "message": message}
    return web.json_response({"type": "error", "error": error}, status=status)
