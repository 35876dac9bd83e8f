"""`--mcp`: the tools as an MCP server on standard input and output."""

import json
import os
import select
import socket
import time
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable

from gateway.tools.helper.catalog import all_tools, find_tool
from gateway.tools.helper.connection import Json
from gateway.tools.helper.errors import GoneError, HelperError, RpcError, UsageError
from gateway.tools.helper.output import STDIN, STDOUT, write_all
from gateway.tools.helper.post import split_lines
from gateway.tools.helper.server import ANSWER_SECONDS, IDENTITY, PROTOCOL, Server
from gateway.tools.helper.wire import CHUNK_BYTES, dial

# After its input ends, a script that piped in its requests still gets the answers that come this soon.
DRAIN_SECONDS = 5.0

PARSE_ERROR, INVALID_REQUEST, NO_SUCH_METHOD, INVALID_PARAMS, FAILED = -32700, -32600, -32601, -32602, -32603


def serve(inherited: Server | None) -> None:
    """Serve until either side closes."""
    if inherited and inherited.connection.socket_path:
        _pipe(dial(inherited.connection, time.monotonic() + ANSWER_SECONDS))
        return
    if inherited:
        inherited.initialize()
    _Bridge(inherited).run()


class _Threads:
    """Threads that are never joined: `wait` returns as soon as one of them ends the program."""

    def __init__(self) -> None:
        self._signal, self._trigger = os.pipe()
        self._error: Exception | None = None

    def start(self, work: Callable[[], None], *, ends: bool) -> None:
        """Run `work` on a thread. The program ends if it fails, and with `ends` also when it returns."""

        def run() -> None:
            try:
                work()
                if not ends:
                    return
            except ConnectionError:
                pass  # One side has closed.
            except Exception as error:
                self._error = error
            os.write(self._trigger, b".")

        start_new_thread(run, ())

    def wait(self) -> None:
        os.read(self._signal, 1)
        if self._error:
            raise self._error


def _read_input() -> bytes:
    select.select([STDIN], [], [])  # The parent may have left it non-blocking.
    return os.read(STDIN, CHUNK_BYTES)


def _pipe(connected: socket.socket) -> None:
    def to_server() -> None:
        for data in iter(_read_input, b""):
            connected.sendall(data)
        connected.shutdown(socket.SHUT_WR)
        time.sleep(DRAIN_SECONDS)

    def to_client() -> None:
        while data := connected.recv(CHUNK_BYTES):
            write_all(STDOUT, data)

    connected.settimeout(None)
    threads = _Threads()
    threads.start(to_server, ends=True)
    threads.start(to_client, ends=True)
    threads.wait()


class _Bridge:
    """Answers the handshake itself, and passes on each request on a thread so that none waits for another."""

    def __init__(self, inherited: Server | None) -> None:
        self._inherited = inherited
        self._threads = _Threads()
        self._writing = allocate_lock()
        self._unanswered: set[object] = set()

    def run(self) -> None:
        self._threads.start(self._read_requests, ends=True)
        self._threads.wait()

    def _read_requests(self) -> None:
        for line in split_lines(iter(_read_input, b"")):
            if line.strip():
                self._start_answer(line)
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._unanswered and time.monotonic() < deadline:
            time.sleep(0.005)

    def _start_answer(self, line: bytes) -> None:
        request = object()

        def answer() -> None:
            self._answer(line)
            self._unanswered.remove(request)

        self._unanswered.add(request)
        self._threads.start(answer, ends=False)

    def _answer(self, line: bytes) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            self._refuse(None, PARSE_ERROR, "Each line must be one JSON-RPC message.")
            return
        match message:
            case {"id": request_id, "method": str(method)}:
                self._answer_request(request_id, method, message.get("params"))
            case {"method": str()} | {"result": _} | {"error": _}:
                pass  # A notification or a response is never answered.
            case _:
                self._refuse(None, INVALID_REQUEST, 'A request is an object with an "id" and a "method".')

    def _answer_request(self, request_id: object, method: str, params: object) -> None:
        try:
            self._write({"id": request_id, "result": self._result(method, params)})
        except RpcError as error:
            self._refuse(request_id, error.code, str(error))
        except HelperError as error:
            self._refuse(request_id, INVALID_PARAMS if isinstance(error, UsageError) else FAILED, str(error))
            if self._inherited and isinstance(error, GoneError):
                raise

    def _result(self, method: str, params: object) -> Json:
        match method, params:
            case "initialize", _:
                return {"protocolVersion": PROTOCOL, "capabilities": {"tools": {}}, "serverInfo": IDENTITY}
            case "ping", _:
                return {}
            case "tools/list", _:
                return {"tools": all_tools(self._inherited)}
            case "tools/call", {"name": str(name), **rest}:
                server = self._inherited or find_tool(None, name)[0]
                return server.call_tool({"name": name, "arguments": rest.get("arguments") or {}})
            case "tools/call", _:
                raise RpcError(INVALID_PARAMS, 'tools/call needs the "name" of a tool.')
        raise RpcError(NO_SUCH_METHOD, f"Method not found: {method}")

    def _refuse(self, request_id: object, code: int, message: str) -> None:
        self._write({"id": request_id, "error": {"code": code, "message": message}})

    def _write(self, message: Json) -> None:
        line = json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"
        with self._writing:
            write_all(STDOUT, line)
