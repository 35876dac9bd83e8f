"""A chat user for tests. It shares no code with the gateway's client, and works on a real relay too."""

import asyncio
import base64
import hashlib
import json
import secrets
import time
import uuid
from contextlib import asynccontextmanager

import aiohttp
import msgspec
from websockets.asyncio.client import connect

from gateway.nostr.event import Event, encode_json, sign_event
from gateway.nostr.threads import under


class RelayRefusal(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


class Person:
    """Holds no connection between calls, so it needs no closing. Refusals raise RelayRefusal."""

    def __init__(self, keys, relay_url, auth_tag=None):
        self.keys = keys
        self.pubkey = keys.pubkey
        self.relay_url = relay_url.rstrip("/")
        self.http_url = self.relay_url.replace("ws", "http", 1)
        self.auth_tag = auth_tag
        self._profile_at = 0

    def sign(self, kind, content="", tags=(), at=None):
        return sign_event(self.keys, kind, content, tags, created_at=time.time() if at is None else at)

    async def publish(self, event):
        """Returns the relay's answer: event_id, accepted and message."""
        return await self.post("/events", event)

    async def send(self, kind, content="", tags=(), at=None):
        """Sign and publish an event, and return it. A tag of its own keeps it apart from its twins."""
        event = self.sign(kind, content, [*tags, ["nonce", secrets.token_hex(4)]], at)
        answer = await self.publish(event)
        if not answer["accepted"]:
            raise RelayRefusal(200, answer["message"])
        return event

    async def query(self, *filters):
        return msgspec.convert(await self.post("/query", filters), list[Event])

    async def wait_for(self, wanted, count=1, timeout=10):
        """Return the stored events that match a filter, oldest first, once there are `count`."""
        async with self.listen(wanted) as socket:
            events = await socket.events(count, timeout)
        return sorted(events, key=lambda event: event.created_at)

    async def create_channel(self, name="general", *, type="stream", private=False):
        channel = str(uuid.uuid4())
        visibility = "private" if private else "open"
        await self.send(
            9007, tags=[["h", channel], ["name", name], ["channel_type", type], ["visibility", visibility]]
        )
        return channel

    async def add_member(self, channel, keys, role="bot"):
        return await self.send(9000, tags=[["h", channel], ["p", keys.pubkey], ["role", role]])

    async def remove_member(self, channel, keys):
        return await self.send(9001, tags=[["h", channel], ["p", keys.pubkey]])

    async def open_dm(self, *others):
        tags = [*(["p", keys.pubkey] for keys in others), ["nonce", secrets.token_hex(4)]]
        answer = await self.publish(self.sign(41010, tags=tags))
        return json.loads(answer["message"].removeprefix("response:"))["channel_id"]

    async def say(self, channel, text, *, to=None, reply_to=None, kind=9, tags=(), at=None):
        """`to` is the Keys to mention, or a list of them. `reply_to` is an event."""
        mentioned = [to] if hasattr(to, "pubkey") else to or ()
        thread = under(reply_to).tags() if reply_to else []
        mentions = [["p", keys.pubkey] for keys in mentioned]
        return await self.send(kind, text, [["h", channel], *thread, *mentions, *tags], at)

    async def edit(self, event, text, tags=()):
        return await self.send(40003, text, [["h", event.channel], ["e", event.id], *tags])

    async def delete(self, event, kind=5):
        channel = [["h", event.channel]] if event.channel else []
        return await self.send(kind, tags=[*channel, ["e", event.id]])

    async def react(self, event, emoji="+"):
        return await self.send(7, emoji, [["e", event.id]])

    async def set_profile(self, **fields):
        """Publish a kind 0 with these fields, and with the attestation if there is one."""
        self._profile_at = max(int(time.time()), self._profile_at + 1)
        return await self.send(0, json.dumps(fields), self._attestation, self._profile_at)

    async def upload(self, data):
        """Returns the `imeta` tag that attaches the blob to a message."""
        sha256 = hashlib.sha256(data).hexdigest()
        headers = {"Authorization": self._media_token("upload", sha256), "X-SHA-256": sha256}
        blob = json.loads(await self.request("PUT", "/upload", data, headers))
        return [
            "imeta",
            f"url {blob['url']}",
            f"m {blob['type']}",
            f"x {blob['sha256']}",
            f"size {blob['size']}",
        ]

    async def download(self, url):
        name = url.rpartition("/")[2]
        headers = {"Authorization": self._media_token("get", name.partition(".")[0])}
        return await self.request("GET", f"/media/{name}", None, headers)

    async def post(self, path, value):
        body = encode_json(value)
        headers = {"Authorization": self.http_token(self.http_url + path, body)}
        return json.loads(await self.request("POST", path, body, headers))

    def http_token(self, url, body):
        payload = hashlib.sha256(body).hexdigest()
        return self._token(27235, "", [["u", url], ["method", "POST"], ["payload", payload]])

    async def request(self, method, path, body, headers):
        if self.auth_tag:
            headers = {**headers, "x-auth-tag": json.dumps(self.auth_tag)}
        async with aiohttp.request(method, self.http_url + path, data=body, headers=headers) as response:
            data = await response.read()
        if response.status != 200:
            is_json = response.content_type == "application/json"
            raise RelayRefusal(response.status, json.loads(data)["error"] if is_json else data.decode())
        return data

    @asynccontextmanager
    async def listen(self, *filters):
        """A logged-in Socket. Given filters (or a list of them), it has subscribed and read their history."""
        async with connect(
            self.relay_url, proxy=None, max_size=None, max_queue=None, close_timeout=0.1
        ) as wire:
            socket = Socket(wire)
            _, challenge = await socket.frame("AUTH")
            tags = [["relay", self.relay_url], ["challenge", challenge], *self._attestation]
            accepted, message = await socket.publish(self.sign(22242, tags=tags), verb="AUTH")
            if not accepted:
                raise RelayRefusal(None, message)
            if filters:
                await socket.subscribe(*(filters[0] if isinstance(filters[0], list) else filters))
            yield socket

    @property
    def _attestation(self):
        return [self.auth_tag] if self.auth_tag else []

    def _media_token(self, verb, sha256):
        return self._token(
            24242, verb, [["t", verb], ["x", sha256], ["expiration", str(int(time.time()) + 60)]]
        )

    def _token(self, kind, content, tags):
        event = self.sign(kind, content, [*tags, ["nonce", secrets.token_hex(8)]])
        return "Nostr " + base64.b64encode(encode_json(event)).decode()


class Socket:
    """Reads only while it is asked to wait. `received` holds every event so far, `unread` other frames."""

    def __init__(self, wire):
        self.wire = wire
        self.received = []
        self.unread = []

    async def send(self, *frame):
        await self.wire.send(encode_json(frame), text=True)

    async def publish(self, event, verb="EVENT"):
        """Returns the flag and the text of the OK."""
        await self.send(verb, event)
        return tuple((await self.frame("OK", event.id))[2:])

    async def subscribe(self, *filters):
        """Returns the subscription's id after its EOSE."""
        name = secrets.token_hex(4)
        await self.send("REQ", name, *filters)
        answer = await self._take(lambda frame: frame[:2] in (["EOSE", name], ["CLOSED", name]), "EOSE", 10)
        if answer[0] == "CLOSED":
            raise RelayRefusal(None, answer[2])
        return name

    async def frame(self, *start, timeout=10):
        """Take the first frame, other than an EVENT, that starts with these values."""
        return await self._take(lambda frame: tuple(frame[: len(start)]) == start, start, timeout)

    async def events(self, count=1, timeout=10, where=None):
        """Return the distinct events received (those that satisfy `where`), once there are `count`."""

        def found():
            return list({event.id: event for event in filter(where, self.received)}.values())

        await self._read_until(lambda: len(found()) >= count, f"{count} events", timeout)
        return found()

    async def _take(self, is_wanted, what, timeout):
        await self._read_until(lambda: any(map(is_wanted, self.unread)), what, timeout)
        frame = next(filter(is_wanted, self.unread))
        self.unread.remove(frame)
        return frame

    async def _read_until(self, is_done, what, timeout):
        try:
            async with asyncio.timeout(timeout):
                while not is_done():
                    frame = json.loads(await self.wire.recv())
                    if frame[0] == "EVENT":
                        self.received.append(msgspec.convert(frame[2], Event))
                    else:
                        self.unread.append(frame)
        except TimeoutError:
            latest = [(event.kind, event.content[:80]) for event in self.received[-10:]]
            raise AssertionError(f"no {what} after {timeout} s; got {latest} and {self.unread}") from None
