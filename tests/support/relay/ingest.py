"""An event's way in: the checks that all kinds share, in the relay's order, then storage."""

import hashlib
import time
from contextlib import suppress

from gateway.nostr.event import encode_json, is_authentic
from gateway.nostr.kinds import is_ephemeral
from tests.support.relay import commands, envelopes, media, messages
from tests.support.relay.refusal import Refused
from tests.support.relay.store import Row

_GLOBAL = {0, 1, 3, 1059, 10000, 10002, 10100, 20001, 24200, 30023, 30078, 30174, 30175, 30177, 30300, 30315}
_GLOBAL |= {1618, 1619, 1630, 1631, 1632, 1633, 30617, 44100, 44101, 44200}
_IN_A_CHANNEL = {9, 9000, 9001, 9002, 9005, 9008, 9021, 9022, 40100, 45001, 45002, 45003, 48106}
_IN_A_CHANNEL |= set(range(40002, 40009))
_KNOWN = _GLOBAL | _IN_A_CHANNEL | {5, 7, 9007, 41010}
_RELAY_ONLY = {13534, 30622, 39005, 39006, 40901, 40902}
_MAX_CONTENT = 262144


def accept(community, event, sender, *, over_http):
    """Returns the flag and the text of the relay's answer, or raises Refused."""
    community.offered.append(event)
    community.changes.announce()
    community.faults.refuse("event", event)
    if not over_http:
        _check_sender(event, sender)
        if is_ephemeral(event.kind):
            return _pass_on(community, event)
    _check_envelope(community, event, over_http)
    _check_sender(event, sender)
    if event.kind not in _KNOWN:
        raise Refused("restricted: unknown event kind")
    row = Row(event, _channel_of(community, event))
    if event.kind in _IN_A_CHANNEL and row.channel is None:
        raise Refused("invalid: channel-scoped events must include an h tag")
    if row.channel is not None and event.kind != 9007:
        _check_channel(community, row)
    try:
        effect = _rules_of_kind(community, row)
    except Refused as refusal:
        if refusal.message.startswith("duplicate:"):
            return False, refusal.message
        raise
    # A deleted reaction that comes again is pushed and takes its place back, but stays out of history.
    if community.store.is_news(event):
        community.store.add(row)
    elif event.kind != 7:
        return True, "duplicate: already processed" if event.kind == 41010 else "duplicate:"
    answer = effect() if effect else None
    _publish(community, row)
    return True, answer or ""


def plant(community, event, *, live):
    """Store any event. A deletion takes effect only if the relay would have allowed it."""
    row = Row(event, event.value("d") if 39000 <= event.kind <= 39002 else event.channel)
    if event.kind in _GLOBAL:
        row.channel = None
    with suppress(Refused):
        if event.kind in (5, 7):
            row.channel = _channel_of(community, event)
        if event.kind in (5, 9005):
            messages.deletion(community, row)()
        messages.place_in_thread(community, row)
    if not is_ephemeral(event.kind):
        community.store.add(row)
    if live:
        community.push(row)


def _publish(community, row):
    community.published.append(row.event)
    if row.event.kind != 41010:
        community.push(row)
    if (root := community.store.get(row.root)) and community.fanout.is_wanted(39005, row.channel):
        community.push(messages.summary(community, root))
    community.changes.announce()


def _pass_on(community, event):
    if event.kind == 22242:
        raise Refused("invalid: AUTH events cannot be submitted via EVENT")
    _check_signature(event)
    row = Row(event, _channel_of(community, event))
    if event.kind == 24200:
        # A frame whose name does not fit its direction is acknowledged and dropped.
        if not envelopes.observer_frame(community, event):
            return True, ""
    elif event.kind == 20001:
        community.presence[event.pubkey] = (event.content, time.monotonic())
    elif row.channel and not community.channels.is_readable(row.channel, event.pubkey):
        raise Refused("restricted: not a channel member")
    _publish(community, row)
    return True, ""


def _check_sender(event, sender):
    if event.pubkey != sender and event.kind != 1059:
        raise Refused("invalid: event pubkey does not match authenticated identity", 403)


def _check_signature(event):
    if is_authentic(event):
        return
    signed = (0, event.pubkey, event.created_at, event.kind, event.tags, event.content)
    if (computed := hashlib.sha256(encode_json(signed)).hexdigest()) != event.id:
        raise Refused(f"invalid: invalid event id: computed {computed}, got {event.id}")
    raise Refused("invalid: invalid schnorr signature")


def _check_envelope(community, event, over_http):
    if event.kind in (44100, 44101):
        raise Refused("invalid: membership notifications are relay-signed only")
    if over_http and event.kind in (1059, 20001):
        raise Refused(f"invalid: kind {event.kind} is only accepted via WebSocket")
    if event.kind in _RELAY_ONLY:
        raise Refused("restricted: relay-only kind")
    _check_signature(event)
    if abs(event.created_at - int(time.time() + community.clock_offset)) > 900:
        raise Refused("invalid: event timestamp too far from server time")
    if (size := len(event.content.encode())) > _MAX_CONTENT:
        raise Refused(f"invalid: content exceeds maximum size of {_MAX_CONTENT} bytes (got {size})")
    if is_ephemeral(event.kind):
        raise Refused("restricted: unknown event kind")
    if "\0" in event.content:
        raise Refused("internal server error" if over_http else "error: internal server error", 500)


def _channel_of(community, event):
    if event.kind in _GLOBAL:
        return None
    if event.kind == 7:
        return messages.reaction_target(community, event).channel
    if event.kind == 5:
        target = community.store.get(event.value("e"))
        return target.channel if target else None
    return commands.parse_channel(event.channel)


def _check_channel(community, row):
    event = row.event
    is_joining = event.kind == 9021 and row.channel in community.channels.by_id
    if not (is_joining or community.channels.is_readable(row.channel, event.pubkey)):
        raise Refused("restricted: not a channel member")
    is_guest = community.channels.by_id[row.channel].roles.get(event.pubkey) == "guest"
    if is_guest and community.channels.has_read_only_guests and not is_joining:
        raise Refused("restricted: only members can post in this channel")
    is_unarchiving = event.kind == 9002 and event.has_tag("archived", "false")
    if community.channels.by_id[row.channel].archived and not is_unarchiving:
        raise Refused("invalid: channel is archived")


def _rules_of_kind(community, row):
    """Check the event, and return what is to be done once it is stored, if anything."""
    rule = (messages.RULES | commands.RULES | envelopes.RULES).get(row.event.kind)
    effect = rule(community, row) if rule else None
    media.check_attachments(community, row.event)
    if row.channel is not None:
        messages.place_in_thread(community, row)
    return effect
