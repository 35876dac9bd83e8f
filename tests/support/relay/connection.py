"""One client's socket: its send queue, heartbeat and ending."""

import asyncio
import secrets
from contextlib import suppress

from aiohttp import WSMsgType

from gateway.nostr.event import encode_json

_AUTH_DEADLINE = 5
_PING_INTERVAL = 30
_DROPS_BEFORE_CLOSE = 15


class Connection:
    def __init__(self, socket, transport, faults):
        self.challenge = secrets.token_hex(32)
        self.pubkey = None
        self.is_agent = False
        self.auth_failed = False
        self.half_open = False
        self.subscriptions = {}
        self._socket = socket
        self._transport = transport
        self._faults = faults
        self._queue = asyncio.Queue()
        self._drops = 0
        self._unanswered_pings = 0

    @property
    def is_dead(self):
        return self.half_open or self._transport.is_closing()

    def send(self, *frame):
        """Queue a frame. False if it was dropped because the queue is full."""
        if frame[0] == "EVENT" and self._faults.drop_events:
            self._faults.drop_events -= 1
            return True
        if self._faults.send_buffer is not None and self._queue.qsize() >= self._faults.send_buffer:
            self._drops += 1
            if self._drops == _DROPS_BEFORE_CLOSE:
                self.close()
            return False
        self._drops = 0
        self.send_raw(encode_json(frame))
        return True

    def send_raw(self, data, opcode=WSMsgType.TEXT):
        if not self.half_open:
            self._queue.put_nowait((data, opcode))

    async def send_now(self, data):
        """Write a text frame ahead of the queue, so that the caller knows when it left."""
        await self._socket.send_frame(data, WSMsgType.TEXT)

    def close(self, code=None, reason=""):
        self.send_raw(code.to_bytes(2) + reason.encode() if code else b"", WSMsgType.CLOSE)

    def cut(self):
        self._transport.abort()

    async def serve(self, handle):
        """Hand each message to `handle` until the socket ends."""
        self.send("AUTH", self.challenge)
        deadline = asyncio.get_running_loop().call_later(_AUTH_DEADLINE, lambda: self.pubkey or self.close())
        tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._ping())]
        try:
            await self._read(handle)
        finally:
            deadline.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _read(self, handle):
        async for message in self._socket:
            if self.is_dead:
                continue
            if message.type is WSMsgType.PING:
                self.send_raw(message.data, WSMsgType.PONG)
            elif message.type is WSMsgType.PONG:
                self._unanswered_pings = 0
            elif message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                handle(message.data)
        if self.half_open and not self._transport.is_closing():
            # The client's close frame gets no answer either: it has to give up by itself.
            await asyncio.Future()

    async def _write(self):
        with suppress(ConnectionError):
            while not self._transport.is_closing():
                data, opcode = await self._queue.get()
                await self._socket.send_frame(data, opcode)
                if opcode is WSMsgType.CLOSE:
                    self._transport.close()

    async def _ping(self):
        while self._unanswered_pings < 2:
            self._unanswered_pings += 1
            self.send_raw(b"", WSMsgType.PING)
            await asyncio.sleep(_PING_INTERVAL)
        self.close()
