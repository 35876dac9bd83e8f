"""The assistant as a real process, a client for it, and a provider that follows a script."""

import itertools
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.model_server import Handler, ModelServer, Reply, Tool

COMMAND = [sys.executable, "-c", "from gateway.assistant.main import main; main()"]
ROOT = Path(__file__).parents[2]


def say(*chunks, **more):
    return Reply(list(chunks), **more)


def call(tool, narration="", **arguments):
    return Reply([narration] if narration else [], tool=Tool(tool), arguments=arguments)


@dataclass
class Held(Reply):
    """Streams its first chunk, and the rest once it is released."""

    release: threading.Event = field(default_factory=threading.Event)

    def stream(self):
        yield self.chunks[0]
        self.release.wait(30)
        yield from self.chunks[1:]


class Unfinished(Reply):
    """A stream that ends in good order as HTTP, before the model's last event."""

    def stream(self):
        yield from self.chunks
        raise EOFError


class ScriptHandler(Handler):
    def do_GET(self):
        models = [{"id": name} for name in self.server.models]
        self.send_json(200 if models else 404, {"data": models, "has_more": False})

    def send_json(self, status, body):
        super().send_json(status, self.server.error_body or body if status == 400 else body)

    def send_events(self, events, done_marker):
        try:
            super().send_events(events, done_marker)
        except EOFError:
            self.send_chunk("")

    def end_headers(self):
        self.server.last_headers = self.headers
        self.send_header("retry-after-ms", "1")
        super().end_headers()

    disable_nagle_algorithm = True


class ScriptedProvider(ModelServer):
    def __init__(self, models):
        super().__init__()
        self.RequestHandlerClass, self.models, self.script = ScriptHandler, models, []

    def will(self, *replies, error_body=None):
        """The last reply repeats. `error_body` replaces the usual one of a 400."""
        self.script, self.requests, self.error_body = list(replies), [], error_body

    def reply_to(self, path, body):
        self.requests.append(body)
        return self.script.pop(0) if len(self.script) > 1 else self.script[0]

    def saw(self, index):
        return json.dumps(self.requests[index])


@contextmanager
def scripted_provider(*models):
    with ScriptedProvider(models) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def text(words):
    return [{"type": "text", "text": words}]


class Client:
    def __init__(self, process, home):
        self.process, self.home, self.ids = process, home, itertools.count()
        self.seen, self.permission = [], "allow_once"

    def write(self, *messages):
        self.process.stdin.write("".join(json.dumps({"jsonrpc": "2.0", **m}) + "\n" for m in messages))
        self.process.stdin.flush()

    def send(self, method, **params):
        self.write({"id": (number := next(self.ids)), "method": method, "params": params})
        return number

    def wait_for(self, matches):
        while not (found := next(filter(matches, self.seen), None)):
            self.seen.append(message := json.loads(self.process.stdout.readline()))
            if message.get("method") == "session/request_permission" and self.permission:
                outcome = {"outcome": "selected", "optionId": self.permission}
                self.write({"id": message["id"], "result": {"outcome": outcome}})
        return found

    def wait_for_update(self, **wanted):
        return self.wait_for(lambda m: wanted.items() <= m.get("params", {}).get("update", {}).items())

    def reply(self, number):
        """The result or the error."""
        message = self.wait_for(lambda m: m.get("id") == number and "method" not in m)
        return message.get("result", message.get("error"))

    def ask(self, method, **params):
        return self.reply(self.send(method, **params))

    def open(self, *servers, **params):
        self.opened = self.ask("session/new", **{"cwd": str(self.home), "mcpServers": servers, **params})
        self.session = self.opened.get("sessionId")
        return self.opened

    def tell(self, method, **params):
        return self.ask(method, sessionId=self.session, **params)

    def start(self, words="Hello"):
        self.seen = []
        return self.send("session/prompt", sessionId=self.session, prompt=text(words))

    def prompt(self, words="Hello"):
        return self.reply(self.start(words))

    def cancel(self):
        self.write({"method": "session/cancel", "params": {"sessionId": self.session}})

    def updates(self, *kinds):
        updates = [m["params"]["update"] for m in self.seen if "update" in m.get("params", {})]
        return [update for update in updates if update["sessionUpdate"] in kinds]

    def answer(self):
        """The text after the last tool call, which is what gets posted."""
        answer = ""
        for update in self.updates("tool_call", "agent_message_chunk"):
            answer = answer + update["content"]["text"] if "content" in update else ""
        return answer

    def permission_requests(self):
        return [m for m in self.seen if m.get("method") == "session/request_permission"]


@contextmanager
def assistant(home, command=COMMAND, **settings):
    env = {"PATH": os.environ["PATH"], "HOME": str(home), **settings}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (home / "stderr").open("w") as stderr,
        subprocess.Popen(command, env=env, cwd=ROOT, stderr=stderr, **pipes) as process,
    ):
        try:
            yield Client(process, home)
            process.stdin.close()
            assert process.wait(30) == 0
        finally:
            process.kill()
    assert "Traceback" not in (home / "stderr").read_text()


def local_model(provider):
    return {"OPENAI_COMPAT_BASE_URL": f"{provider.url}/v1", "OPENAI_COMPAT_MODEL": "small"}


def tool_server(name="kit", *, objections=None, script="quick_tools.py", **env):
    env |= {} if objections is None else {"OBJECTIONS": objections}
    return {
        "name": name,
        "command": sys.executable,
        "args": [*(["-S"] if script == "quick_tools.py" else []), str(Path(__file__).with_name(script))],
        "env": [{"name": key, "value": str(value)} for key, value in env.items()],
    }


@contextmanager
def remote_server(transport, port=0):
    """A server on the official MCP SDK, whose one tool returns the Authorization header that it was sent."""
    import uvicorn
    from mcp.server.mcpserver import Context, MCPServer

    tools = MCPServer("web")

    @tools.tool()
    def whoami(context: Context) -> str:
        return context.request_context.request.headers["authorization"]

    app, path = (tools.sse_app(), "sse") if transport == "sse" else (tools.streamable_http_app(), "mcp")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0))
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{path}"
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            headers = [{"name": "Authorization", "value": "Bearer t0ken"}]
            yield {"type": transport, "name": "web", "url": url, "headers": headers}
        finally:
            server.should_exit = True
            thread.join()
