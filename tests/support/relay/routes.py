"""The one port's routes, and the log of what was asked."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web

from tests.support.relay import bridge, filters, media, protocol
from tests.support.relay.refusal import Refused


@dataclass
class Request:
    """Logged on arrival. `pubkey` is set once it is proven, and `status` once it is answered."""

    method: str
    path: str
    headers: Mapping[str, str]
    body: Any = None
    pubkey: str | None = None
    status: int | None = None
    at: float = field(default_factory=time.monotonic)


def application(community):
    app = web.Application(client_max_size=100 * 1024 * 1024)
    for method, path, handler in (
        ("GET", "/", _root),
        ("GET", "/info", _information),
        ("POST", "/query", bridge.query),
        ("POST", "/count", bridge.count),
        ("POST", "/events", bridge.submit),
        ("PUT", "/upload", media.upload),
        ("GET", "/media/{name}", media.download),
    ):
        app.router.add_route(method, path, partial(_serve, community, handler))
    app.router.add_route("*", "/git/{path:.*}", partial(_git, community))
    return app


async def _serve(community, handler, request):
    entry = Request(request.method, request.path, request.headers)
    if request.method == "POST":
        with suppress(ValueError):
            entry.body = json.loads(await request.read())
    community.requests.append(entry)
    community.changes.announce()
    try:
        community.faults.refuse("http", request.path)
        response = await handler(community, request, entry)
    except Refused as refusal:
        if request.path == "/":
            response = web.Response(text=refusal.message, status=refusal.status)
        else:
            response = web.json_response({"error": refusal.message, **refusal.extra}, status=refusal.status)
    entry.status = response.status
    community.changes.announce()
    return response


async def _git(community, request):
    return await community.git_host.serve(request)


async def _root(community, request, entry):
    if "application/nostr+json" in request.headers.get("Accept", ""):
        return await _information(community, request, entry)
    community.access.check_host(request)
    if "Upgrade" not in request.headers:
        return await _information(community, request, entry)
    return await protocol.serve(community, request)


async def _information(community, request, entry):
    nips = [1, 2, 10, 11, 16, 17, 23, 25, 29, 33, 38, 42, 50, 56]
    limitation = {
        "max_message_length": protocol.MAX_FRAME,
        "max_subscriptions": protocol.MAX_SUBSCRIPTIONS,
        "max_filters": protocol.MAX_FILTERS,
        "max_limit": filters.MAX_LIMIT,
        "max_subid_length": protocol.MAX_SUBSCRIPTION_ID,
        "auth_required": True,
        "payment_required": False,
        "restricted_writes": True,
    }
    return web.json_response(
        {
            "name": "Buzz Relay",
            "pubkey": None,
            "supported_nips": [*nips, 43] if community.access.closed else nips,
            "software": "https://github.com/block/buzz",
            "version": "0.2.1",
            "self": community.keys.pubkey,
            "limitation": limitation,
            **({"requires_nip_fi": True} if community.access.requires_federation else {}),
        }
    )
