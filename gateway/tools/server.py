"""Serving the chat tools as MCP, on a socket that belongs to one worker."""

import asyncio
import contextlib
import os
import pwd
import shutil
import sys
import sysconfig
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import structlog

from gateway import __version__
from gateway.acp.jsonrpc import INVALID_PARAMS, METHOD_NOT_FOUND, Json, Peer, RpcError
from gateway.config.settings import AgentSettings
from gateway.model.scope import Scope
from gateway.outbox.sender import Sender
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.store.database import AgentStore, Database
from gateway.tools import catalog
from gateway.tools.call import NO_TURN, Call, PassesGate
from gateway.tools.folder import SocketFolder, is_abandoned
from gateway.tools.helper.advertisements import advertise, read_advertisements
from gateway.tools.helper.connection import VARIABLE, unix_connection
from gateway.tools.helper.errors import HelperError
from gateway.tools.helper.peer import peer_uid
from gateway.tools.workspace import Workspace

log = structlog.get_logger()

_HELPER = "buzz-agent-command"
_VERSIONS = ("2025-06-18", "2025-11-25", "2025-03-26", "2024-11-05")
_MAX_CONNECTIONS = 512

NewCall = Callable[[Workspace, Scope, Callable[[], bool]], Call]


class _Client(Peer):
    async def _read_lines(self) -> None:
        """A client that has closed only its output still waits for its answers."""
        await super()._read_lines()
        if self._serving:
            await asyncio.wait(self._serving)


class ToolServer:
    _listener: asyncio.Server

    def __init__(self, new_call: NewCall, workspace: Workspace, user: int) -> None:
        self.scope: Scope | None = None
        """The worker's current turn. While there is none, every call is refused."""
        self._new_call = new_call
        self._workspace = workspace
        self._user = user
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._folder = SocketFolder(None if user == os.geteuid() else user)
        self.environment = {VARIABLE: unix_connection(self._folder.socket_path, os.geteuid())}

    @classmethod
    async def open(
        cls,
        settings: AgentSettings,
        relay: Relay,
        community: Community,
        store: AgentStore,
        sender: Sender,
        passes_gate: PassesGate,
        *,
        for_worker: bool = True,
    ) -> "ToolServer":
        """Raises OSError if there is nowhere to put the socket, or the workers' user does not exist."""
        user = _uid_of(settings.worker_user) if for_worker and settings.worker_user else os.geteuid()
        private = (*settings.secret_files, *_store_files(store.database))
        workspace = Workspace(
            settings.workspace.resolve(), settings.keys, private, None if user == os.geteuid() else user
        )
        server = cls(partial(Call, settings, relay, community, store, sender, passes_gate), workspace, user)
        try:
            server._listener = await asyncio.start_unix_server(server._accept, sock=server._folder.bind())
        except BaseException:
            server._folder.remove()
            raise
        return server

    @property
    def mcp_server(self) -> Json:
        """The entry for `mcpServers` in ACP's `session/new`."""
        env = [{"name": name, "value": value} for name, value in self.environment.items()]
        return {"name": "buzz", "command": str(helper_directory() / _HELPER), "args": ["--mcp"], "env": env}

    async def close(self) -> None:
        """What a call has already put in the outbox still goes out."""
        self.scope = None
        self._listener.close()
        self._folder.remove()
        for task, writer in self._connections.items():
            writer.transport.abort()
            task.cancel()
        if self._connections:
            await asyncio.wait(self._connections)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        is_open = self._listener.is_serving() and len(self._connections) < _MAX_CONNECTIONS
        if not (is_open and self._is_our_user(writer)):
            log.warning("tool_connection_refused", open_connections=len(self._connections))
            writer.transport.abort()
            return

        def on_notification(method: str, params: Json) -> None:
            if method == "notifications/cancelled":
                client.cancel_request(params.get("requestId"), reply=False)

        client = _Client(reader, writer, on_request=self._on_request, on_notification=on_notification)
        task = asyncio.create_task(client.run(), name="tool connection")
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)

    def _is_our_user(self, writer: asyncio.StreamWriter) -> bool:
        try:
            return peer_uid(writer.get_extra_info("socket"), deadline=0) == self._user
        except OSError:
            return False

    def _on_request(self, method: str, params: Json) -> Awaitable[Json]:
        # A call belongs to the turn in which it arrived, even if it starts to run in the next.
        return self._answer(method, params, self.scope)

    async def _answer(self, method: str, params: Json, scope: Scope | None) -> Json:
        match method:
            case "initialize":
                wanted = params.get("protocolVersion")
                return {
                    "protocolVersion": wanted if wanted in _VERSIONS else _VERSIONS[0],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "buzz", "version": __version__},
                }
            case "ping":
                return {}
            case "tools/list":
                return {"tools": catalog.listing()}
            case "tools/call":
                name = params.get("name")
                if not isinstance(name, str) or name not in catalog.TOOLS:
                    raise RpcError(INVALID_PARAMS, f"Unknown tool. There are: {', '.join(catalog.TOOLS)}.")
                if scope is None:
                    return catalog.failure(NO_TURN)
                call = self._new_call(self._workspace, scope, lambda: self.scope is scope)
                return await catalog.run_tool(name, params.get("arguments"), call)
        raise RpcError(METHOD_NOT_FOUND, "Method not found")


def helper_directory() -> Path:
    """Where `buzz-agent-command` was installed."""
    usual = Path(sysconfig.get_path("scripts"))
    likely = os.pathsep.join([str(usual), str(Path(sys.argv[0]).resolve().parent), *os.get_exec_path()])
    found = shutil.which(_HELPER, path=likely)
    return Path(found).absolute().parent if found else usual


async def advertised(open_server: Callable[..., Awaitable[ToolServer]]) -> None:
    """Offer the tools to this user's other agents until cancelled. If that fails, warn and return."""
    server = advertisement = None
    try:
        server = await open_server(for_worker=False)
        server.scope = Scope(None, trusted=True, turn=None)
        _withdraw_abandoned()
        advertisement = advertise(server.environment[VARIABLE])
        log.info("tools_advertised", path=str(advertisement))
        await asyncio.Event().wait()
    except (HelperError, OSError) as error:
        log.warning("advertising_failed", reason=str(error))
    finally:
        if advertisement:
            with contextlib.suppress(OSError):
                advertisement.unlink()
        if server:
            await server.close()


def _withdraw_abandoned() -> None:
    for connection, path in read_advertisements():
        if is_abandoned(Path(os.fsdecode(connection.socket_path))):
            Path(path).unlink(missing_ok=True)


def _store_files(database: Database) -> list[Path]:
    endings = () if database.is_shared else ("", "-wal", "-shm", "-journal")
    return [Path(f"{database.engine.url.database}{end}") for end in endings]


def _uid_of(user: str) -> int:
    """`user` is a name, `uid` or `uid:gid`."""
    if (number := user.partition(":")[0]).isdecimal():
        return int(number)
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise OSError(f"there is no user {user!r}; check BUZZ_GATEWAY_WORKER_USER") from None
