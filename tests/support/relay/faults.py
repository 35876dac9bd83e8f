"""The ways in which the double can be told to misbehave, at any moment."""

import asyncio
import random

from tests.support.relay.refusal import Refused

_HTTP_ERRORS = {
    404: "relay: no community is configured for this host",
    429: "rate-limited: quota exceeded; retry in 0s",
    503: "rate-limited: shared admission unavailable",
}
_EVENT_STATUSES = {"error": 500, "rate-limited": 429, "blocked": 403}


class Fault:
    """Applies to what `match` chooses, `times` times or until it is released."""

    def __init__(self, changes, match, times, **effect):
        self.hits = 0
        self.effect = effect
        self.released = asyncio.Event()
        self._changes = changes
        self._match = match
        self._times = times

    def release(self):
        """End the fault. Requests that it holds go on."""
        self.released.set()

    async def reached(self, count=1, timeout=10):
        await self._changes.wait(
            lambda: self.hits >= count, timeout, lambda: f"{self.effect} applied {self.hits} of {count} times"
        )

    def strikes(self, subjects):
        if self.released.is_set() or self.hits == self._times:
            return False
        if self._match is not None and not any(map(self._match, subjects)):
            return False
        self.hits += 1
        self._changes.announce()
        return True


class Faults:
    """Flags are set directly. A method that returns a `Fault` lasts until that is released.

    deaf: every subscription is acknowledged, and nothing is pushed live.
    no_eose: history is not followed by EOSE.
    send_buffer: a connection drops frames while this many wait, and closes after 15 drops in a row.
    drop_events: this many EVENT frames to come are dropped without notice.
    """

    def __init__(self, fanout, changes):
        self._fanout = fanout
        self._changes = changes
        self._faults = {"query": [], "http": [], "event": [], "ack": [], "channel": [], "omit": [], "lag": []}
        self.clear()

    def clear(self):
        """End every fault. Deafened subscriptions and half-open sockets stay as they are."""
        self.deaf = False
        self.no_eose = False
        self.send_buffer = None
        self.drop_events = 0
        for faults in self._faults.values():
            while faults:
                faults.pop().release()

    def deafen(self, channel=None):
        """Silence the subscriptions that exist now (those of one channel, if given). New ones work."""
        chosen = self._fanout.subscriptions() if channel is None else self._fanout.listening_to(channel)
        for subscription in chosen:
            subscription.deaf = True

    def half_open(self):
        """The sockets that exist now stay open, but send nothing more, not even a pong."""
        for connection in self._fanout.connections:
            connection.half_open = True

    def disconnect(self):
        """Cut every socket with no close frame."""
        for connection in self._fanout.connections:
            connection.cut()

    def refuse_channel(self, channel, reason="restricted: not a channel member", *, times=None):
        """Answer CLOSED to each REQ that names the channel."""
        return self._add("channel", lambda named: named == channel, times, message=reason)

    def on_query(self, match=None, *, status=None, body=None, hang=False, times=None):
        """Spoil each `/query` for one of whose filters (a dict) `match` is true.

        It hangs until released, or gets the error `status`, or `body` (bytes, text or JSON).
        """
        return self._add("query", match, times, status=status, body=body, hang=hang)

    def omit(self, match):
        """Leave the events for which `match` is true out of every `/query`, with no error."""
        return self._add("omit", match, None)

    def lag(self, match):
        """As `omit`, but not from a strong read: a read replica has yet to get these events."""
        return self._add("lag", match, None)

    def fail_http(self, status, *, path=None, message=None, times=None):
        """Answer this status on every route, or on one. The socket's upgrade is the path `/`."""
        match = None if path is None else lambda asked: asked == path
        return self._add("http", match, times, status=status, message=message)

    def refuse_events(self, message, match=None, *, status=None, times=None):
        """Refuse the events for which `match` is true, on the socket and over HTTP."""
        status = status or _EVENT_STATUSES.get(message.partition(":")[0], 400)
        return self._add("event", match, times, status=status, message=message)

    def lose_acks(self, times=None, match=None, *, share=1.0, seed=0):
        """Accept an event, then cut the connection instead of answering."""
        chance = random.Random(seed).random
        return self._add("ack", lambda event: (not match or match(event)) and chance() < share, times)

    def find(self, place, *subjects):
        return next((fault for fault in self._faults[place] if fault.strikes(subjects)), None)

    def refuse(self, place, *subjects):
        if fault := self.find(place, *subjects):
            raise refusal(fault.effect.get("status", 400), fault.effect["message"])

    def _add(self, place, match, times, **effect):
        fault = Fault(self._changes, match, times, **effect)
        self._faults[place].append(fault)
        return fault


def refusal(status, message=None):
    return Refused(_HTTP_ERRORS.get(status, "internal server error") if message is None else message, status)
