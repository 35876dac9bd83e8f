"""Serving the chat tools as MCP, on sockets that belong to one worker: its own, and one for each session."""

import asyncio
import contextlib
import os
import pwd
import shutil
import sys
import sysconfig
from collections.abc import Awaitable, Callable
from functools import cache, partial
from pathlib import Path

import structlog

from gateway import __version__
from gateway.acp.jsonrpc import INVALID_PARAMS, METHOD_NOT_FOUND, Json, Peer, RpcError
from gateway.config.live import LiveSettings
from gateway.config.mcpfile import OWN_SERVER
from gateway.model.scope import WORKER, Scope, least_of
from gateway.model.states import Trust
from gateway.outbox.sender import Sender
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.store.database import AgentStore, Database
from gateway.tools import catalog
from gateway.tools.call import NO_TURN, Call, PassesGate
from gateway.tools.catalog import TOOLS
from gateway.tools.folder import SocketFolder, is_abandoned
from gateway.tools.helper.advertisements import advertise, read_advertisements
from gateway.tools.helper.connection import VARIABLE, unix_connection
from gateway.tools.helper.errors import HelperError
from gateway.tools.helper.peer import peer_pid, peer_uid
from gateway.tools.workspace import Workspace
from gateway.workspaces.workspaces import Workspaces

log = structlog.get_logger()

_HELPER = "buzz-agent-command"
_VERSIONS = ("2025-06-18", "2025-11-25", "2025-03-26", "2024-11-05")
_MAX_CONNECTIONS = 512

NewCall = Callable[[Scope, Callable[[], bool]], Call]


class _Client(Peer):
    async def _read_lines(self) -> None:
        """A client that has closed only its output still waits for its answers."""
        await super()._read_lines()
        if self._serving:
            await asyncio.wait(self._serving)


class ToolServer:
    reading_tools = frozenset(f"mcp__{OWN_SERVER}__{name}" for name, tool in TOOLS.items() if tool.read_only)

    def __init__(self, new_call: NewCall, user: int) -> None:
        self.scopes: dict[Scope, int] = {}
        """The turns that are open on the worker, each with its session's number. With none, calls are refused."""
        self._listeners: dict[int, asyncio.Server] = {}
        self._new_call = new_call
        self._user = user
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._folder = SocketFolder(None if user == os.geteuid() else user)
        self._keeper: int | None = None
        self.shown_uid = os.geteuid()
        """The gateway's, as the worker sees it."""

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: unix_connection(self._folder.socket_path, self.shown_uid)}

    @property
    def folder(self) -> Path:
        return self._folder.socket_path.parent

    def belong_to(self, keeper: int) -> None:
        """From now on, a process that descends from another worker's keeper is refused."""
        self._keeper = keeper

    @classmethod
    async def open(
        cls,
        settings: LiveSettings,
        relay: Relay,
        community: Community,
        store: AgentStore,
        sender: Sender,
        passes_gate: PassesGate,
        workspaces: Workspaces,
        *,
        for_worker: bool = True,
    ) -> "ToolServer":
        """Raises OSError if there is nowhere to put the socket, or the workers' user does not exist."""
        first = settings.now
        user = _uid_of(first.worker_user) if for_worker and first.worker_user else os.geteuid()
        reader, store_files = None if user == os.geteuid() else user, _store_files(store.database)
        # Each folder is resolved once, and now if it is known, so that the worker cannot put a link in its place.
        resolved = cache(Path.resolve)
        for each in (first, *first.of_channel_files):
            resolved(each.workspace)

        def new_call(scope: Scope, is_current: Callable[[], bool]) -> Call:
            now = settings.now
            folder = scope.workspace or now.workspace
            # A worker can put a link in a checkout's place at any time, so that last step is never followed.
            root = resolved(folder.parent) / folder.name if scope.work else resolved(folder)
            # The MCP files are among these, and the screen does not know every token by its name.
            more = {path for each in (now, *now.of_channel_files) for path in each.layout.secrets}
            workspace = Workspace(root, (*now.secret_files, *more, *store_files), reader)
            return Call(
                now, relay, community, store, sender, passes_gate, workspaces, workspace, scope, is_current
            )

        server = cls(new_call, user)
        try:
            await server.listen(WORKER)
        except BaseException:
            server._folder.remove()
            raise
        return server

    async def listen(self, session: int) -> None:
        """A socket stays until the worker ends: some agents go on using the server of a session that has closed."""
        if session not in self._listeners:
            bound = self._folder.bind(self._socket_of(session))
            self._listeners[session] = await asyncio.start_unix_server(
                partial(self._accept, session), sock=bound
            )

    def mcp_server(self, session: int = WORKER) -> Json:
        """The entry for `mcpServers` in ACP's `session/new`."""
        env = [{"name": VARIABLE, "value": unix_connection(self._socket_of(session), self.shown_uid)}]
        return {
            "name": OWN_SERVER,
            "command": str(helper_directory() / _HELPER),
            "args": ["--mcp"],
            "env": env,
        }

    async def close(self) -> None:
        """What a call has already put in the outbox still goes out."""
        self.scopes.clear()
        for listener in self._listeners.values():
            listener.close()
        self._folder.remove()
        for task, writer in self._connections.items():
            writer.transport.abort()
            task.cancel()
        if self._connections:
            await asyncio.wait(self._connections)

    def _socket_of(self, session: int) -> Path:
        return (
            self._folder.socket_path
            if session == WORKER
            else self._folder.socket_path.with_stem(str(session))
        )

    def _accept(self, session: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        is_open = self._listeners[WORKER].is_serving() and len(self._connections) < _MAX_CONNECTIONS
        if not (is_open and self._is_our_user(writer)):
            log.warning("tool_connection_refused", open_connections=len(self._connections))
            writer.transport.abort()
            return

        def on_notification(method: str, params: Json) -> None:
            if method == "notifications/cancelled":
                client.cancel_request(params.get("requestId"), reply=False)

        client = _Client(
            reader, writer, on_request=partial(self._on_request, session), on_notification=on_notification
        )
        task = asyncio.create_task(client.run(), name="tool connection")
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)

    def _is_our_user(self, writer: asyncio.StreamWriter) -> bool:
        try:
            connected = writer.get_extra_info("socket")
            is_anothers = self._keeper and _keeper_above(peer_pid(connected)) not in (None, self._keeper)
            return peer_uid(connected, deadline=0) == self._user and not is_anothers
        except OSError:
            return False

    def _on_request(self, session: int, method: str, params: Json) -> Awaitable[Json]:
        # A call belongs to the turn in which it arrived, even if it starts to run in the next. Some agents send
        # every session's calls through one session's server, so an idle session's socket is as the worker's.
        turns = [scope for scope, number in self.scopes.items() if number == session]
        return self._answer(method, params, turns or list(self.scopes))

    async def _answer(self, method: str, params: Json, turns: list[Scope]) -> Json:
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
                if not turns:
                    return catalog.failure(NO_TURN)
                call = self._new_call(least_of(turns), lambda: all(each in self.scopes for each in turns))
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
        server.scopes[Scope(None, Trust.OWNER, turn=None)] = WORKER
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


def _keeper_above(pid: int) -> int | None:
    """A keeper is a child of the gateway that leads a session, and it adopts whatever its worker detaches."""
    with contextlib.suppress(OSError):
        while pid > 1:
            _, parent, _, session = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:4]
            if int(parent) == os.getpid():
                return pid if int(session) == pid else None
            pid = int(parent)
    return None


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
