"""A JSON-RPC 2.0 peer, one message a line, as ACP and MCP speak it. It is client and server at once."""

import asyncio
import itertools
import json
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, TypeAlias

LINE_LIMIT = 10_000_000
UNSENT_LIMIT = 64_000_000
OPEN_REQUEST_LIMIT = 256
NOISE_LINE_LIMIT = 100_000
NOISE_BYTE_LIMIT = 50_000_000
"""How much output in a row may hold no message."""
LINES_AT_A_TIME = 200

METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REQUEST_CANCELLED = -32800

_OBJECT_START = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder()

Json: TypeAlias = dict[str, Any]
Direction: TypeAlias = Literal["sent", "received"]
Tap: TypeAlias = Callable[[Direction, Json], None]
RequestHandler: TypeAlias = Callable[[str, Json], Awaitable[Any]]
NotificationHandler: TypeAlias = Callable[[str, Json], None]


class RpcError(Exception):
    """An error reply: raised by a request that got one, and by a handler to send one."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.data = data


class ConnectionClosed(Exception):
    """The other side is gone, or was given up on. The text says which."""


def dig(value: Any, *path: str) -> Any:
    """What lies at `path` in nested objects, or None where the other side sent another shape."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects(value: Any) -> list[Json]:
    """The objects in what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def string(value: object) -> str | None:
    return value if isinstance(value, str) else None


def numbers(source: object, keys: dict[str, str]) -> dict[str, float]:
    """For each name, the plausible count that `source` has under that name's key."""
    found = ((name, dig(source, key)) for name, key in keys.items())
    return {name: value for name, value in found if type(value) in (int, float) and 0 <= value < 1e15}


class Peer:
    """One end of a connection. Nothing is received until `run` is awaited.

    Both handlers are called by the reader, in wire order, with a method and its params (always an object).
    What `on_request` returns is awaited in a task of the peer's own, and its value is the result.
    Sending never waits, so a side that stops reading cannot stall this one.
    """

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        *,
        on_request: RequestHandler | None = None,
        on_notification: NotificationHandler | None = None,
        tap: Tap | None = None,
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._on_request = on_request
        self._on_notification = on_notification
        self._tap = tap
        self._ids = itertools.count()
        self._awaited: dict[int, tuple[asyncio.Future[Any], Callable[[], None] | None]] = {}
        self._serving: dict[asyncio.Future[Any], int | str | None] = {}
        self._noise_lines = self._noise_bytes = 0
        self.closed: str | None = None
        """Why the connection ended, once it has."""
        self.fault: str | None = None
        """The same, only if the other side broke a limit."""

    def request(
        self, method: str, params: Json, *, on_reply: Callable[[], None] | None = None
    ) -> asyncio.Future[Any]:
        """Send at once. The future gives the result, or raises RpcError or ConnectionClosed.

        Whoever awaits the future wakes only after later lines were handled. `on_reply` runs before them.
        """
        reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if self.closed:
            reply.set_exception(ConnectionClosed(self.closed))
            return reply
        request_id = next(self._ids)
        self._awaited[request_id] = reply, on_reply
        reply.add_done_callback(partial(self._forget, request_id))
        self._send({"id": request_id, "method": method, "params": params})
        return reply

    def notify(self, method: str, params: Json) -> None:
        self._send({"method": method, "params": params})

    def show_tap(self, method: str, params: Json) -> None:
        """Show the tap a notification that the other side owed and did not send."""
        call_guarded(self._tap, "received", {"jsonrpc": "2.0", "method": method, "params": params})

    def cancel_request(self, request_id: object, *, reply: bool = True) -> None:
        """Stop serving a request that the other side withdrew. ACP expects a reply to it, MCP none."""
        for task, served_id in self._serving.items():
            if served_id == request_id:
                task.cancel()
                if not reply:
                    self._serving[task] = None

    def close(self, reason: str = "the connection was closed") -> None:
        """Fail what is awaited, cancel what is being served, and close the output."""
        if self.closed:
            return
        self.closed = reason
        for reply, _ in self._awaited.values():
            if not reply.done():
                reply.set_exception(ConnectionClosed(reason))
        for task in self._serving:
            task.cancel()
        self._writer.close()
        self._reader.set_exception(ConnectionAbortedError(reason))

    async def run(self) -> None:
        """Handle lines until the input ends or breaks a limit, then close. `closed` says why."""
        try:
            await self._read_lines()
        except OSError:
            pass
        finally:
            self.close()
            if self._serving:
                await asyncio.wait(self._serving)

    async def _read_lines(self) -> None:
        line, line_numbers = bytearray(), itertools.count(1)
        while chunk := await self._reader.read(1 << 16):
            for index, piece in enumerate(chunk.split(b"\n")):
                if index:
                    self._receive(line)
                    line = bytearray()
                    if next(line_numbers) % LINES_AT_A_TIME == 0:
                        await asyncio.sleep(0)  # Reading from a full buffer never lets other tasks run.
                line += piece
                if len(line) > LINE_LIMIT:
                    self.fault = f"it sent a line of more than {LINE_LIMIT:,} bytes"
                elif self._noise_lines > NOISE_LINE_LIMIT or self._noise_bytes > NOISE_BYTE_LIMIT:
                    self.fault = f"it wrote {self._noise_lines:,} lines in a row that were no messages"
                if self.fault:
                    self.close(self.fault)
                    return
        self._receive(line)

    def _receive(self, line: bytearray) -> None:
        message = _find_message(line.decode(errors="replace"))
        if message is None or self.closed:
            self._noise_lines += 1
            self._noise_bytes += len(line)
            return
        self._noise_lines = self._noise_bytes = 0
        call_guarded(self._tap, "received", message)
        method, request_id, params = message.get("method"), message.get("id"), message.get("params")
        params = params if isinstance(params, dict) else {}
        if not isinstance(method, str):
            self._resolve(request_id, message)
        elif request_id is None:
            call_guarded(self._on_notification, method, params)
        elif type(request_id) in (int, str):
            self._serve(request_id, method, params)

    def _resolve(self, request_id: object, message: Json) -> None:
        if type(request_id) is not int or request_id not in self._awaited:
            return
        reply, on_reply = self._awaited[request_id]
        if reply.done():
            return
        if message.get("error") is not None:
            reply.set_exception(_read_error(message["error"]))
        elif "result" in message:
            reply.set_result(message["result"])
        else:
            return
        call_guarded(on_reply)

    def _forget(self, request_id: int, reply: asyncio.Future[Any]) -> None:
        del self._awaited[request_id]
        if not reply.cancelled():
            reply.exception()  # A caller that has given up must not cause a "never retrieved" warning.

    def _serve(self, request_id: int | str, method: str, params: Json) -> None:
        try:
            if self._on_request is None:
                raise RpcError(METHOD_NOT_FOUND, "Method not found")
            if len(self._serving) >= OPEN_REQUEST_LIMIT:
                raise RpcError(INTERNAL_ERROR, f"More than {OPEN_REQUEST_LIMIT} requests are open")
            task = asyncio.ensure_future(self._on_request(method, params))
        except Exception as error:
            self._send_error(request_id, error)
            return
        self._serving[task] = request_id
        task.add_done_callback(self._reply)

    def _reply(self, task: asyncio.Future[Any]) -> None:
        request_id = self._serving.pop(task)
        if request_id is None:
            return
        try:
            self._send({"id": request_id, "result": task.result()})
        except asyncio.CancelledError:
            self._send_error(request_id, RpcError(REQUEST_CANCELLED, "Request cancelled"))
        except Exception as error:
            self._send_error(request_id, error)

    def _send_error(self, request_id: int | str, error: Exception) -> None:
        if not isinstance(error, RpcError):
            _report(error)
            error = RpcError(INTERNAL_ERROR, "Internal error")
        data = {} if error.data is None else {"data": error.data}
        self._send({"id": request_id, "error": {"code": error.code, "message": error.message, **data}})

    def _send(self, fields: Json) -> None:
        if self.closed or self._writer.is_closing():
            return
        if self._writer.transport.get_write_buffer_size() > UNSENT_LIMIT:
            self._writer.transport.abort()
            self.fault = "it stopped reading its input"
            self.close(self.fault)
            return
        message = {"jsonrpc": "2.0", **fields}
        self._writer.write(json.dumps(message, separators=(",", ":")).encode() + b"\n")
        call_guarded(self._tap, "sent", message)


def _find_message(line: str) -> Json | None:
    """The message on a line. Programs put escape codes and progress text around it, with no line break."""
    for start in itertools.islice(_OBJECT_START.finditer(line), 4):
        try:
            message: Json = _DECODER.raw_decode(line, start.start())[0]
        except (ValueError, RecursionError):
            continue
        if "jsonrpc" in message or (start.start() == 0 and ("id" in message or "method" in message)):
            return message
    return None


def _read_error(error: object) -> RpcError:
    code, text = dig(error, "code"), error if isinstance(error, str) else dig(error, "message")
    return RpcError(
        code if type(code) is int else INTERNAL_ERROR,
        text if isinstance(text, str) else "",
        dig(error, "data"),
    )


def call_guarded(callback: Callable[..., None] | None, *arguments: Any) -> None:
    """One message that trips a callback must not end the connection."""
    try:
        if callback is not None:
            callback(*arguments)
    except Exception as error:
        _report(error)


def _report(error: Exception) -> None:
    context = {"message": "A JSON-RPC handler failed", "exception": error}
    asyncio.get_running_loop().call_exception_handler(context)
