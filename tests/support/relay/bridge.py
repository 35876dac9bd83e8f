"""The HTTP bridge: `/query`, `/count` and `/events`."""

import json

from aiohttp import web

from gateway.nostr.event import decode_event, encode_json
from tests.support.relay import ingest, queries
from tests.support.relay.faults import refusal
from tests.support.relay.filters import Filter, check_channel_count, check_gates, check_search
from tests.support.relay.refusal import Refused

_MAX_BODY = 1024 * 1024


async def query(community, request, entry):
    filters = await _filters(community, request, entry)
    if fault := community.faults.find("query", *entry.body):
        status, body = fault.effect["status"], fault.effect["body"]
        if fault.effect["hang"]:
            await fault.released.wait()
        if body is not None:
            return _answer(body, status or 200)
        if status is not None:
            raise refusal(status)
    check_search(filters, "mixed search and non-search filters not supported")
    return _answer(
        [
            event
            for each in filters
            for event in queries.query(community, each, entry.pubkey)
            if not community.faults.find("omit", event)
            and (each.raw.get("consistency") == "strong" or not community.faults.find("lag", event))
        ]
    )


async def count(community, request, entry):
    filters = await _filters(community, request, entry)
    return _answer({"count": queries.count(community, filters, entry.pubkey)})


async def submit(community, request, entry):
    body = await _authenticate(community, request, entry)
    try:
        event = decode_event(body)
    except ValueError as error:
        raise Refused(f"invalid event JSON: {error}") from None
    community.access.check_member(request, entry.pubkey)
    accepted, message = ingest.accept(community, event, entry.pubkey, over_http=True)
    if accepted and community.faults.find("ack", event) and request.transport:
        request.transport.abort()
    return _answer({"event_id": event.id, "accepted": accepted, "message": message})


async def _authenticate(community, request, entry):
    body = await request.read()
    if len(body) > _MAX_BODY:
        raise Refused("length limit exceeded", 413)
    community.access.check_host(request)
    token = community.access.signer(request, body)
    entry.pubkey = token.pubkey
    community.limits.spend("http", token.pubkey)
    community.access.spend(token)
    return body


async def _filters(community, request, entry):
    body = await _authenticate(community, request, entry)
    community.access.check_member(request, entry.pubkey)
    try:
        if not isinstance(raw := json.loads(body), list):
            raise ValueError("expected a sequence")
        filters = [Filter(each) for each in raw]
    except ValueError as error:
        raise Refused(f"invalid filters: {error}") from None
    check_channel_count(filters, "too many explicit channels")
    check_gates(filters, entry.pubkey, "restricted: p-gated kinds require #p tag matching your pubkey")
    return filters


def _answer(body, status=200):
    data = body.encode() if isinstance(body, str) else body if isinstance(body, bytes) else encode_json(body)
    return web.Response(body=data, status=status, content_type="application/json")
