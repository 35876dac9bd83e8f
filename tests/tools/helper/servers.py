"""Real tool servers on a Unix socket and on loopback HTTP, as the gateway and the app run them."""

import contextlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler

from gateway.tools.helper.connection import unix_connection

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "count": {"type": "integer"}}}
TOKEN = "Bearer not-for-strangers"


class ToolServer:
    """A call answers with the server's label and the arguments; `say` and `fail` answer with their text."""

    def __init__(self, label, tools, family, address):
        self.label = label
        self.tools = tools
        self.requests = []
        self.before_reply = lambda request: None
        self.after_client = lambda: None
        self.page_size = 100
        self.released = threading.Event()
        self.clients = []
        self.listener = socket.create_server(address, family=family, dualstack_ipv6=family == socket.AF_INET6)
        self.address = self.listener.getsockname()
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    @property
    def methods(self):
        return [request["method"] for request in self.requests]

    def stall(self, method):
        self.before_reply = lambda request: request["method"] == method and self.released.wait()

    def stop_listening(self):
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join()
        self.listener.close()

    def stop(self) -> None:
        self.stop_listening()
        for client in self.clients:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        self.released.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                self.clients.append(client)
                threading.Thread(target=self._serve_until_closed, args=(client,), daemon=True).start()

    def _serve_until_closed(self, client):
        with client, contextlib.suppress(OSError):
            self.serve(client)
        self.after_client()

    def answer(self, request):
        self.requests.append(request)
        self.before_reply(request)
        if "id" not in request:
            return None
        result = self._result(request["method"], request.get("params") or {})
        unknown = {"error": {"code": -32601, "message": "Not offered here"}}
        return {"jsonrpc": "2.0", "id": request["id"], **(unknown if result is None else {"result": result})}

    def _result(self, method, params):
        if method == "initialize":
            info = {"name": self.label, "version": "1"}
            return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
        if method == "tools/list":
            start = int(params.get("cursor", 0))
            end = start + self.page_size
            tools = [{"name": name, "description": self.label, "inputSchema": SCHEMA} for name in self.tools]
            return {"tools": tools[start:end]} | ({"nextCursor": str(end)} if end < len(tools) else {})
        if method == "tools/call" and params["name"] != "refuse":
            name, arguments = params["name"], params.get("arguments") or {}
            text = arguments["text"] if name in ("say", "fail") else f"{self.label} {json.dumps(arguments)}"
            return {"content": [{"type": "text", "text": text}], "isError": name == "fail"}
        return None


class UnixServer(ToolServer):
    def __init__(self, label, tools, path) -> None:
        super().__init__(label, tools, socket.AF_UNIX, os.fspath(path))
        self.connection = unix_connection(path)
        self.garbage = None

    def serve(self, client):
        with client.makefile("rb") as lines:
            for line in lines:
                if reply := self.answer(json.loads(line)):
                    notice = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
                    client.sendall(self.garbage or f"{json.dumps(notice)}\n{json.dumps(reply)}\n".encode())


class AppServer(ToolServer):
    """One `initialize`, one request for each connection, and 404 for a session that it does not know."""

    def __init__(self, label, tools, *, session="saved", framing="length", family=socket.AF_INET) -> None:
        host = "127.0.0.1" if family == socket.AF_INET else "::ffff:127.0.0.1"
        super().__init__(label, tools, family, (host, 0))
        self.session = session
        self.framing = framing
        self.status = None
        headers = {"Authorization": TOKEN} | ({"Mcp-Session-Id": session} if session else {})
        self.connection = app_connection(self.address[1], headers)

    def serve(self, client):
        _AppRequest(client, self.address, self)


def app_connection(port, headers):
    entries = [{"name": name, "value": value} for name, value in headers.items()]
    return json.dumps({"url": f"http://127.0.0.1:{port}/mcp", "headers": entries})


class _AppRequest(BaseHTTPRequestHandler):
    def do_POST(self):
        app = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if app.status or self.headers["authorization"] != TOKEN or self.path != "/mcp":
            return self._send(app.status or 401, {"location": "/mcp"})
        if request["method"] == "initialize":
            if app.session:
                return self._send(400, {})
            app.session = "opened"
        elif self.headers["mcp-session-id"] != app.session:
            return self._send(404, {})
        reply = app.answer(request)
        return self._send_reply(json.dumps(reply).encode()) if reply else self._send(202, {})

    def _send_reply(self, body):
        headers = {"mcp-session-id": self.server.session, "content-type": "application/json"}
        if self.server.framing == "length":
            headers["content-length"] = str(len(body))
        if self.server.framing == "events":
            headers["content-type"] = "text/event-stream"
            body = b": hello\r\nid: 0\r\ndata:\r\n\r\nevent: message\r\ndata: " + body + b"\r\n\r\n"
        if self.server.framing in ("chunks", "events"):
            headers["transfer-encoding"] = "chunked"
            body = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in (body[:50], body[50:]))
        self._send(200, headers, body + (b"0\r\n\r\n" if self.server.framing == "chunks" else b""))
        if self.server.framing == "events":
            self.server.released.wait()

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
