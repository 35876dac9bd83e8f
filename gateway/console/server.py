"""The console's HTTP server."""

import asyncio
import contextlib
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlencode

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import MultiDict
from sqlalchemy import Connection

from gateway.admin.errors import BadRequest, NotFound
from gateway.console import rendering
from gateway.console.access import FORM_TOKEN, Access
from gateway.console.actions import ACTIONS, Action
from gateway.console.pages import PAGES, Page
from gateway.model.text import printable
from gateway.store.engine import explained, open_engine, reading, refuse_if_moved, require_newest_format
from gateway.store.errors import StoreError
from gateway.telemetry.server import ListenError

log = structlog.get_logger()
T = TypeVar("T")

_RESULT_COOKIE = "buzz_console_result"
_STATUSES = {BadRequest: 400, NotFound: 404, StoreError: 503}
_OWN_ADDRESS = re.compile(r"/(?![/\\])[!-~]*")


class Store:
    """Raises StoreError if there is none that the console can show."""

    def __init__(self, data_dir: Path, database_url: str | None) -> None:
        self._data_dir = None if database_url else data_dir
        self.engine = open_engine(data_dir, database_url, create=False)
        self.run(require_newest_format)

    def run(self, work: Callable[[Connection], T]) -> T:
        try:
            if self._data_dir:
                refuse_if_moved(self._data_dir)
            with explained(self.engine), reading(self.engine) as connection:
                return work(connection)
        finally:
            # An SQLite file must not be open while somebody puts a backup in its place.
            if self._data_dir:
                self.engine.dispose()


@contextlib.asynccontextmanager
async def serving(
    store: Store, address: tuple[str, int], *, token: str | None = None, other_hosts: Collection[str] = ()
) -> AsyncIterator[str]:
    """Yields the login link. Raises ListenError."""
    (host, port), token = address, token or secrets.token_urlsafe(32)
    app = web.Application(middlewares=[Access(token, host, other_hosts).check, _explain_errors])
    app.on_response_prepare.append(_add_headers)
    app.add_routes(web.get(path, partial(_show, store, page)) for path, page in PAGES.items())
    app.add_routes(web.post(path, partial(_act, store, action)) for path, action in ACTIONS.items())
    app.add_routes([web.static("/static", rendering.STATIC)])
    # An access log would hold the login link.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise ListenError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Give --listen a free address."
            ) from None
        shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        yield f"http://{shown}:{runner.addresses[0][1]}/?token={quote(token, safe='')}"
    finally:
        await runner.cleanup()
        store.engine.dispose()


async def _show(store: Store, page: Page, request: web.Request) -> web.Response:
    query = dict(_filled({**request.query, **request.match_info}))

    def render() -> web.Response:
        values = store.run(lambda connection: page(connection, query))
        return rendering.page(f"{page.__name__}.html", **_common(request), **values)

    response = await asyncio.to_thread(render)
    if _RESULT_COOKIE in request.cookies:
        response.del_cookie(_RESULT_COOKIE)
    return response


async def _act(store: Store, action: Action, request: web.Request) -> web.Response:
    form = _filled(await request.post())
    result = await asyncio.to_thread(store.run, lambda connection: action(connection, form))
    log.info("console_action", action=request.path.strip("/"), result=result)
    back = form.get("back", "")
    response = web.Response(status=303, headers={"Location": back if _OWN_ADDRESS.fullmatch(back) else "/"})
    response.set_cookie(_RESULT_COOKIE, quote(result), max_age=30, httponly=True, samesite="Strict")
    return response


@web.middleware
async def _explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        status, problem = 404, "The console has no such page."
    except (BadRequest, NotFound, StoreError) as error:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        # A command's flag is a field here.
        problem = re.sub(r"^--(\w+)", lambda flag: f"“{flag[1].title()}”", str(error))
    return rendering.page("error.html", status=status, **_common(request), problem=problem, code=status)


async def _add_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(rendering.HEADERS)


def _filled(fields: Mapping[str, object]) -> MultiDict[str]:
    """The fields that are not blank."""
    texts = ((name, value.strip()) for name, value in fields.items() if isinstance(value, str))
    return MultiDict((printable(name), printable(text)) for name, text in texts if text)


def _common(request: web.Request) -> dict[str, Any]:
    """What every template is given."""
    query = dict(_filled(request.query))

    def link(path: str = quote(printable(request.path)), /, **changed: object) -> str:
        kept = {name: value for name, value in (query | changed).items() if value is not None}
        return f"{path}?{urlencode(kept)}" if kept else path

    return {
        "now": time.time(),
        "path": request.path,
        "query": query,
        "link": link,
        "csrf": request[FORM_TOKEN],
        "result": unquote(request.cookies.get(_RESULT_COOKIE, "")),
    }
