"""The shapes that the relay demands of profiles and of an agent's encrypted events."""

import json
import time

from gateway.nostr.ids import is_hex_id
from tests.support.relay.refusal import Refused


def profile(community, row):
    try:
        json.loads(row.event.content)
    except ValueError:
        raise Refused("invalid: kind:0 content must be valid JSON") from None


def memory(community, row):
    for name in "dp":
        _only_key(row.event, name, "agent-engram event")
    _check_encrypted(row.event, "agent-engram")


def turn_metric(community, row):
    event = row.event
    if event.channel is not None:
        raise Refused("invalid: agent-turn-metric event must not have an `h` tag")
    owner, agent = (_only_key(event, name, "agent-turn-metric event") for name in ("p", "agent"))
    if agent != event.pubkey:
        raise Refused("invalid: agent-turn-metric `agent` tag must equal event pubkey")
    _check_encrypted(event, "agent-turn-metric")
    if community.access.owners.get(agent) != owner:
        raise Refused("restricted: agent-turn-metric `p` tag must be the registered owner of this agent", 403)


def observer_frame(community, event):
    if abs(event.created_at - time.time()) > 300:
        raise Refused("invalid: observer frame timestamp outside ±5 minute freshness window")
    _check_encrypted(event, "observer")
    recipient, agent = (_only_key(event, name, "observer frame") for name in ("p", "agent"))
    if event.pubkey == agent != recipient:
        owner, direction = recipient, "telemetry"
    elif recipient == agent != event.pubkey:
        owner, direction = event.pubkey, "control"
    else:
        raise Refused("invalid: observer frame must be agent-to-owner telemetry or owner-to-agent control")
    if len(event.values("frame")) != 1:
        raise Refused("invalid: observer frame missing frame tag")
    if event.value("frame") != direction:
        return False
    if community.access.owners.get(agent) != owner:
        raise Refused("restricted: observer frame is not authorized for this agent owner")
    return True


def _only_key(event, name, what):
    values = event.values(name)
    if len(values) != 1 or not is_hex_id(values[0]):
        raise Refused(f"invalid: {what} must have exactly one `{name}` tag of 64 lowercase hex chars")
    return values[0]


def _check_encrypted(event, what):
    if not 132 <= len(event.content) <= 87472:
        raise Refused(f"invalid: {what} content must be NIP-44 encrypted")


RULES = {0: profile, 30174: memory, 44200: turn_metric}
