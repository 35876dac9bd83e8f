"""The `buzz-gateway-assistant` command. It answers `initialize` before it loads anything heavy."""

import argparse
import asyncio
import gc
import os
import signal
import stat
import sys
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from gateway import __version__
from gateway.acp.jsonrpc import METHOD_NOT_FOUND, Json, Peer, RpcError
from gateway.assistant.errors import BadParams, Failure
from gateway.assistant.settings import Settings

if TYPE_CHECKING:
    from gateway.assistant.methods import Methods

NAME = "buzz-gateway-assistant"
HELP = """An ACP agent on standard input and output, for a client such as buzz-gateway to start. Set
ANTHROPIC_API_KEY or OPENAI_COMPAT_API_KEY; for a local model, OPENAI_COMPAT_BASE_URL and OPENAI_COMPAT_MODEL.
docs/reference/assistant.md lists every setting."""
CAPABILITIES = {
    "promptCapabilities": {"image": True, "embeddedContext": True},
    "mcpCapabilities": {"http": True, "sse": True},
    "sessionCapabilities": {"systemPrompt": {}, "close": {}, "resume": {}},
}
SESSION_METHODS = (
    "session/prompt",
    "session/close",
    "session/set_model",
    "session/set_mode",
    "session/set_config_option",
    "_session/steering",
    "_goose/unstable/session/steer",
    "_goose/unstable/session/system-prompt/set",
)


class Agent:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.peer = Peer(reader, writer, on_request=self._on_request, on_notification=self._on_notification)
        self.methods: Methods | None = None

    def _on_request(self, method: str, params: Json) -> Awaitable[Json]:
        if method == "initialize":
            about = {"agentInfo": {"name": NAME, "version": __version__}, "agentCapabilities": CAPABILITIES}
            return _completed({"protocolVersion": 1, **about, "_meta": {"steering": {"supported": True}}})
        if method in ("session/new", "session/resume"):
            return self._open_session(params, resumes=method == "session/resume")
        if method not in SESSION_METHODS:
            raise RpcError(METHOD_NOT_FOUND, "Method not found")
        if self.methods is None:
            raise BadParams("Unknown session. Open one with session/new.")
        result = self.methods.call(method, params)
        return _completed(result) if isinstance(result, dict) else result

    def _on_notification(self, method: str, params: Json) -> None:
        if method == "session/cancel" and self.methods:
            self.methods.cancel(str(params.get("sessionId")))

    async def _open_session(self, params: Json, *, resumes: bool) -> Json:
        self.methods = self.methods or self._load(Settings(os.environ))
        return await self.methods.open_session(params, resumes=resumes)

    def _load(self, settings: Settings) -> "Methods":
        """Imports the model library. That blocks for seconds, but no session is open yet to be delayed."""
        gc.disable()  # The imports' objects are never garbage, and scanning them slows both start and exit.
        try:
            from gateway.assistant.methods import Methods

            return Methods(self.peer, settings)
        except ImportError as error:
            raise Failure("bad_setup", f"Install 'buzz-gateway[assistant]' first: {error}") from error
        finally:
            gc.freeze()
            gc.enable()


def _completed(result: Json) -> Awaitable[Json]:
    reply: asyncio.Future[Json] = asyncio.Future()
    reply.set_result(result)
    return reply


async def _serve() -> None:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    _, protocol = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    output, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # Logs, and whatever a library prints, must stay clear of the protocol.
    agent = Agent(reader, asyncio.StreamWriter(output, protocol, None, loop))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, agent.peer.close)
    await agent.peer.run()
    if agent.methods:
        await agent.methods.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog=NAME, description=HELP)
    parser.add_argument("--version", action="version", version=f"{NAME} {__version__}")
    parser.add_argument("mode", nargs="?", choices=["acp"], help="ignored; some clients pass it to any agent")
    parser.parse_args()
    if any(stat.S_IFMT(os.fstat(fd).st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK) for fd in (0, 1)):
        sys.exit(f"{NAME}: standard input and output must be pipes. Start it from an ACP client.")
    asyncio.run(_serve())
