"""The socket's messages: AUTH, EVENT, REQ, COUNT and CLOSE."""

import json
from functools import partial

import msgspec
from aiohttp import web

from gateway.nostr.event import Event
from tests.support.relay import ingest, queries
from tests.support.relay.connection import Connection
from tests.support.relay.fanout import Subscription
from tests.support.relay.filters import Filter, check_channel_count, check_gates, check_search
from tests.support.relay.refusal import Refused

MAX_FRAME = 524288
MAX_FILTERS = 10
MAX_SUBSCRIPTIONS = 1024
MAX_SUBSCRIPTION_ID = 256
_UNAUTHENTICATED = "auth-required: not authenticated"
_P_GATE = "restricted: p-gated events require #p matching your pubkey"


async def serve(community, request):
    socket = web.WebSocketResponse(
        autoping=False, autoclose=False, compress=False, max_msg_size=MAX_FRAME + 1
    )
    await socket.prepare(request)
    connection = Connection(socket, request.transport, community.faults)
    fanout = community.fanout
    fanout.connections.append(connection)
    try:
        await connection.serve(partial(_handle, community, connection))
    finally:
        for subscription_id in list(connection.subscriptions):
            fanout.remove(connection, subscription_id)
        fanout.connections.remove(connection)
        if all(other.pubkey != connection.pubkey for other in fanout.connections):
            community.presence.pop(connection.pubkey, None)
        community.changes.announce()
    return socket


def _handle(community, connection, data):
    try:
        frame = json.loads(data)
        handler, arguments = _parse(frame)
    except (ValueError, RecursionError) as error:
        connection.send("NOTICE", f"invalid message: Invalid message format: {error}")
        return
    community.frames.append(frame)
    handler(community, connection, *arguments)
    community.changes.announce()


def _parse(frame):
    match frame:
        case ["AUTH" | "EVENT" as verb, event, *_]:
            return (_auth if verb == "AUTH" else _event), [msgspec.convert(event, Event)]
        case ["CLOSE", str(subscription_id), *_]:
            return _close, [subscription_id]
        case ["REQ" | "COUNT" as verb, str(subscription_id), *filters]:
            if not 0 < len(subscription_id.encode()) <= MAX_SUBSCRIPTION_ID:
                raise ValueError(f"{verb} sub_id must have 1 to {MAX_SUBSCRIPTION_ID} bytes")
            if len(filters) > MAX_FILTERS:
                raise ValueError(f"{verb} contains {len(filters)} filters, maximum is {MAX_FILTERS}")
            return (_req if verb == "REQ" else _count), [subscription_id, [Filter(each) for each in filters]]
    raise ValueError("unknown message type")


def _auth(community, connection, event):
    if connection.pubkey or connection.auth_failed:
        state = "already authenticated" if connection.pubkey else "authentication already failed"
        connection.send("OK", event.id, False, f"auth-required: {state}")
        return
    try:
        connection.is_agent = community.access.log_in(event, connection.challenge) is not None
    except Refused as refusal:
        connection.auth_failed = True
        connection.send("OK", event.id, False, refusal.message)
    else:
        connection.pubkey = event.pubkey
        connection.send("OK", event.id, True, "")


def _event(community, connection, event):
    if connection.pubkey is None:
        connection.send("OK", event.id, False, _UNAUTHENTICATED)
        return
    if not _is_within(community, connection, ("burst", "messages"), "OK", event.id, False):
        return
    try:
        accepted, message = ingest.accept(community, event, connection.pubkey, over_http=False)
    except Refused as refusal:
        accepted, message = False, refusal.message
    if accepted and community.faults.find("ack", event):
        connection.cut()
    else:
        connection.send("OK", event.id, accepted, message)


def _count(community, connection, subscription_id, filters):
    try:
        if connection.pubkey is None:
            raise Refused(_UNAUTHENTICATED)
        if _is_within(community, connection, ("burst",), "CLOSED", subscription_id):
            check_gates(filters, connection.pubkey, _P_GATE)
            connection.send(
                "COUNT", subscription_id, {"count": queries.count(community, filters, connection.pubkey)}
            )
    except Refused as refusal:
        connection.send("CLOSED", subscription_id, refusal.message)


def _is_within(community, connection, budgets, *later_form):
    try:
        for budget in budgets:
            community.limits.spend(budget, connection.pubkey, is_agent=connection.is_agent)
    except Refused as refusal:
        connection.send(*(later_form if community.limits.ok_false else ["NOTICE"]), refusal.message)
        return False
    return True


def _req(community, connection, subscription_id, filters):
    try:
        scopes = _scopes(community, connection, subscription_id, filters)
    except Refused as refusal:
        connection.send("CLOSED", subscription_id, refusal.message)
        return
    if all(each.search is None for each in filters):
        community.fanout.add(Subscription(connection, subscription_id, filters, scopes))
    found = {
        event.id: event for each in filters for event in queries.history(community, each, connection.pubkey)
    }
    is_complete = all(connection.send("EVENT", subscription_id, event) for event in found.values())
    if is_complete and not community.faults.no_eose:
        connection.send("EOSE", subscription_id)


def _scopes(community, connection, subscription_id, filters):
    """Check a REQ, and return the channels that it will hear live: only None, if it is global."""
    reader = connection.pubkey
    if reader is None:
        connection.send("NOTICE", "auth-required: authenticate before subscribing")
        raise Refused(_UNAUTHENTICATED)
    community.limits.spend("burst", reader)
    if subscription_id not in connection.subscriptions and len(connection.subscriptions) >= MAX_SUBSCRIPTIONS:
        raise Refused("error: too many subscriptions")
    check_channel_count(filters, "restricted: too many explicit channels")
    named = {channel for each in filters for channel in each.channels or ()}
    community.faults.refuse("channel", *named)
    scopes = {None}
    if all(each.channels is not None for each in filters):
        scopes = {channel for channel in named if community.channels.is_readable(channel, reader)}
        if not scopes:
            raise Refused("restricted: not a channel member")
    if scopes == {None} or len(named) > 1:
        check_gates(filters, reader, _P_GATE)
    check_search(filters, "error: mixed search and non-search filters not supported")
    return scopes


def _close(community, connection, subscription_id):
    community.fanout.remove(connection, subscription_id)
    connection.send("CLOSED", subscription_id, "")
