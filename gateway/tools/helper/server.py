"""An MCP server as its client sees it. Each request has a connection, and so a peer check, of its own."""

import json
import os
import time
from collections.abc import Iterator

from gateway import __version__
from gateway.tools.helper.connection import SESSION_HEADER, Connection, Json
from gateway.tools.helper.errors import GoneError, HelperError, RpcError, UnreachableError
from gateway.tools.helper.wire import Wire, describe, dial

PROTOCOL = "2025-06-18"
IDENTITY = {"name": "buzz-agent-command", "version": __version__}
ANSWER_SECONDS = 10.0
CALL_SECONDS = 120.0


class Server:
    def __init__(self, connection: Connection, advertisement: str | None = None) -> None:
        """`advertisement` is the file that named this server; it is deleted once the server proves gone."""
        self.connection = connection
        self._advertisement = advertisement

    def initialize(self) -> None:
        """Open a session, unless the connection has one saved: the app allows a single `initialize`."""
        if SESSION_HEADER in self.connection.headers:
            return
        deadline = time.monotonic() + ANSWER_SECONDS
        hello = {"protocolVersion": PROTOCOL, "capabilities": {}, "clientInfo": IDENTITY}
        self._request("initialize", hello, deadline)
        if self.connection.needs_session:
            raise HelperError(f"The server at {self.connection.place} did not give a session id.")
        if not self.connection.socket_path:
            self._exchange({"method": "notifications/initialized"}, deadline)

    def list_tools(self) -> list[Json]:
        deadline = time.monotonic() + ANSWER_SECONDS
        tools: list[Json] = []
        params: Json = {}
        while True:
            page = self._request("tools/list", params, deadline)
            if not isinstance(page.get("tools"), list):
                raise UnreachableError(f"{self.connection.place} answered without a list of tools")
            tools += (t for t in page["tools"] if isinstance(t, dict) and isinstance(t.get("name"), str))
            if not page.get("nextCursor"):
                return tools
            params = {"cursor": page["nextCursor"]}

    def call_tool(self, params: Json) -> Json:
        return self._request("tools/call", params, time.monotonic() + CALL_SECONDS)

    def _request(self, method: str, params: Json, deadline: float) -> Json:
        # Other processes share an app's session, and ids must not clash within one.
        request_id = int.from_bytes(os.urandom(4)) >> 1
        match self._exchange({"id": request_id, "method": method, "params": params}, deadline):
            case {"result": dict(result)}:
                return result
            case {"error": {"code": int(code), "message": str(message)}}:
                raise RpcError(code, message)
        raise UnreachableError(f"{self.connection.place} answered with neither a result nor an error")

    def _exchange(self, message: Json, deadline: float) -> Json:
        try:
            with dial(self.connection, deadline) as connected:
                replies = self._send(Wire(connected, deadline), message)
                return _find_reply(replies, message["id"]) if "id" in message else {}
        except GoneError:
            self._remove_advertisement()
            raise
        except OSError as error:
            cause = describe(self.connection, error)
        except (ValueError, RecursionError) as error:
            cause = f"the answer from {self.connection.place} cannot be read: {error}"
        if message["method"] == "tools/call":
            cause += ". The tool may have run: check before you repeat the call"
        raise UnreachableError(cause)

    def _send(self, wire: Wire, message: Json) -> Iterator[bytes]:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        if self.connection.socket_path:
            wire.send(body + b"\n")
            return iter(wire.read_line, None)
        from gateway.tools.helper.post import post

        headers, replies = post(wire, self.connection, body)
        if message["method"] == "initialize" and SESSION_HEADER in headers:
            session = {SESSION_HEADER: headers[SESSION_HEADER], "mcp-protocol-version": PROTOCOL}
            self.connection.headers |= session
        return replies

    def _remove_advertisement(self) -> None:
        if self._advertisement:
            try:
                os.unlink(self._advertisement)  # noqa: PTH108
            except OSError:
                return  # Another caller was first, or this one's sandbox may not write there.


def _find_reply(messages: Iterator[bytes], request_id: int) -> Json:
    for text in filter(None, messages):
        message = json.loads(text)
        # A server that could not read the request answers with a null id.
        if isinstance(message, dict) and "method" not in message and message.get("id") in (request_id, None):
            return message
    raise ValueError("it holds no reply to the request")
