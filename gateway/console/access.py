"""Who gets in: the Host check, the login, its cookie, and the token that each form carries."""

import hmac
import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.console import rendering

FORM_TOKEN = web.RequestKey("form_token", str)


class Access:
    """It keeps no sessions, so a login lasts across restarts and replicas for as long as the token is the same."""

    def __init__(self, token: str, listen_host: str, other_hosts: Collection[str]) -> None:
        self._token = token
        self._session, self._form_token = (_derive(token, purpose) for purpose in (b"session", b"form"))
        # A browser sends a host's cookies to all its ports, so two consoles need different names.
        self._cookie = f"buzz_console_{_derive(token, b'name')[:8]}"
        self._names = {"localhost", *(name.lower() for name in (listen_host, *other_hosts))}
        self._is_local = is_loopback(listen_host)

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_our_host(request.headers.get("Host", "")):
            text = "The console does not answer to this host name. Start it with --allow-host NAME.\n"
            return web.Response(status=403, text=text)
        is_login_form = (request.method, request.path) == ("POST", "/login")
        given = await _form(request) if is_login_form else request.query
        if "token" in given:
            return self._log_in(request, given["token"])
        if not _is_same(request.cookies.get(self._cookie), self._session):
            return rendering.page("login.html", status=401)
        is_action = request.method not in ("GET", "HEAD")
        if is_action and not _is_same((await _form(request)).get("csrf"), self._form_token):
            return web.Response(status=403, text="That form is not from this console. Reload the page.\n")
        request[FORM_TOKEN] = self._form_token
        return await handler(request)

    def _log_in(self, request: web.Request, token: object) -> web.Response:
        if not _is_same(token, self._token):
            return rendering.page("login.html", status=401, is_wrong=True)
        response = web.Response(status=303, headers={"Location": "/"})
        if request.headers.get("Sec-Fetch-Site") == "cross-site":
            # A strict cookie is not sent along a redirect that another site began.
            response = web.Response(text="Logged in.\n", headers={"Refresh": "0; url=/"})
        is_secure = request.headers.get("X-Forwarded-Proto") == "https"
        response.set_cookie(self._cookie, self._session, httponly=True, samesite="Strict", secure=is_secure)
        return response

    def _is_our_host(self, header: str) -> bool:
        """Another site can point a name of its own at this address. A bare address cannot be misused so."""
        try:
            host = urlsplit(f"//{header}").hostname or ""
            return host in self._names or ipaddress.ip_address(host).is_loopback or not self._is_local
        except ValueError:
            return False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


async def _form(request: web.Request) -> Mapping[str, object]:
    """A body that cannot be decoded has no token."""
    try:
        return await request.post()
    except (ValueError, LookupError):
        return {}


def _derive(token: str, purpose: bytes) -> str:
    return hmac.digest(_as_bytes(token), purpose, "sha256").hex()


def _is_same(given: object, secret: str) -> bool:
    return isinstance(given, str) and hmac.compare_digest(_as_bytes(given), _as_bytes(secret))


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
