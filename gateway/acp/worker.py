"""One ACP agent process: starting it, opening its sessions and stopping it."""

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import structlog
from cachetools import LRUCache

from gateway import __version__
from gateway.acp.connection import Connection
from gateway.acp.info import WorkerInfo, read_info
from gateway.acp.jsonrpc import METHOD_NOT_FOUND, Json, RpcError, Tap, dig, objects
from gateway.acp.launch import Launch
from gateway.acp.process import KeptProcess, Process
from gateway.acp.session import Session, SessionSpec
from gateway.acp.usage import UsageMeter
from gateway.model.outcome import Failure, FailureKind, WorkerError

__all__ = ["Session", "SessionSpec", "Worker", "WorkerError", "WorkerInfo"]

PROTOCOL_VERSION = 1
START_TIMEOUT = 60.0
OPEN_TIMEOUT = 120.0
LOGIN_TIMEOUT = 600.0
UNATTENDED_LOGIN_TIMEOUT = 20.0
REMEMBERED_COSTS = 4096

_INITIALIZE = {
    "protocolVersion": PROTOCOL_VERSION,
    "clientCapabilities": {
        "auth": {"terminal": True},
        "elicitation": {"form": {}},
        "session": {"notices": {}},
        "_meta": {"goose": {"customNotifications": True}, "terminal-auth": True},
    },
    "clientInfo": {"name": "buzz-gateway", "version": __version__},
}

log = structlog.get_logger()


class Worker:
    """Every method may be cancelled at any point, and leaves no process or session behind."""

    def __init__(self, connection: Connection, info: WorkerInfo, env: Mapping[str, str]) -> None:
        self.info = info
        self._env = env
        self._connection = connection
        self._spent_usd: LRUCache[str, float | None] = LRUCache(REMEMBERED_COSTS)

    @classmethod
    async def start(
        cls, launch: Launch, *, tap: Tap | None = None, on_keeper: Callable[[int], None] | None = None
    ) -> "Worker":
        """Start the agent and greet it, or raise WorkerError.

        `tap` sees every message, both ways. `on_keeper` gets the keeper's process id before the agent runs.
        """
        try:
            process = await KeptProcess.spawn(launch)
        except OSError as error:
            raise WorkerError(Failure(FailureKind.ERROR, f"Cannot start a worker: {error}")) from None
        if on_keeper:
            on_keeper(process.keeper_pid)
        return await cls.attach(process, launch.command or launch.argv[0], tap=tap, env=launch.env)

    @classmethod
    async def attach(
        cls, process: Process, command: str, *, tap: Tap | None = None, env: Mapping[str, str] = {}
    ) -> "Worker":
        """Greet an agent that is already running, and take charge of its process."""
        connection = Connection(process, tap, env.get("TZ"))
        try:
            result = await connection.call("initialize", _INITIALIZE, timeout=START_TIMEOUT)
            if result.get("protocolVersion", PROTOCOL_VERSION) != PROTOCOL_VERSION:
                detail = (
                    f"{command} does not speak version {PROTOCOL_VERSION} of ACP. Use a release that does."
                )
                raise WorkerError(Failure(FailureKind.ERROR, detail))
            return cls(connection, read_info(result, command), env)
        except BaseException:
            await connection.stop()
            raise

    @property
    def alive(self) -> bool:
        return self._connection.alive

    @property
    def pid(self) -> int | None:
        return self._connection.process.pid

    async def exited(self) -> Failure:
        """Wait until the process and all its descendants are gone, and say how it ended."""
        return await self._connection.ended()

    async def stop(self) -> None:
        """End the process and all its descendants: SIGTERM, and after a short grace SIGKILL."""
        await self._connection.stop()

    async def authenticate(self, method_id: str) -> None:
        known = [str(method.get("id")) for method in self.info.auth_methods]
        if method_id not in known:
            detail = f"The agent has no login method {method_id}. It offers: {', '.join(known) or 'none'}"
            raise WorkerError(Failure(FailureKind.ERROR, detail))
        await self._connection.call("authenticate", {"methodId": method_id}, timeout=LOGIN_TIMEOUT)

    async def open_session(self, spec: SessionSpec, resume: str | None = None) -> Session:
        """Resume the session with that id where the agent can, else open a new one. Raises WorkerError."""
        opening = self._connection.own(self._open_logged_in(spec, resume))
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            self._connection.own(_close_unclaimed(opening))
            raise

    async def _open_logged_in(self, spec: SessionSpec, resume: str | None) -> Session:
        """Some agents use a key or a stored token only after `authenticate` has named it."""
        methods = [each["id"] for each in self.info.auth_methods if self._needs_no_person(each)]
        while True:
            try:
                return await self._open(spec, resume)
            except WorkerError as error:
                if error.failure.kind is not FailureKind.AUTH or not await self._log_in(methods):
                    raise

    async def _log_in(self, methods: list[str]) -> bool:
        """Use up `methods` until one is accepted."""
        while methods and self.alive:
            with suppress(WorkerError):
                params = {"methodId": methods.pop(0)}
                await self._connection.call("authenticate", params, timeout=UNATTENDED_LOGIN_TIMEOUT)
                return True
        return False

    def _needs_no_person(self, method: Json) -> bool:
        name = method.get("id")
        if (
            not isinstance(name, str)
            or method.get("type") == "terminal"
            or dig(method, "_meta", "terminal-auth")
        ):
            return False
        if method.get("type") == "env_var":
            needed = [each for each in objects(method.get("vars")) if not each.get("optional")]
            return bool(needed) and all(self._env.get(str(each.get("name"))) for each in needed)
        # An older agent does not say what a method needs, but `gemini-api-key` reads GEMINI_API_KEY.
        variable = re.sub(r"\W", "_", name)
        owners = (self.info.identity, dig(method, "_meta", "api-key", "provider"))
        variables = [f"{owner}_{variable}" for owner in owners] if variable == "api_key" else [variable]
        has_key = any(self._env.get(each.upper()) for each in variables)
        return name.startswith("cached") or (variable.lower().endswith("key") and has_key)

    async def _open(self, spec: SessionSpec, resume: str | None) -> Session:
        servers = [s for s in spec.mcp_servers if s.get("type", "stdio") in self.info.mcp_transports]
        params = {"cwd": str(Path(spec.cwd).absolute()), "mcpServers": servers} | self._extras(spec)
        resumed = await self._resume(spec, params, resume) if resume else None
        session, opened = resumed or await self._create(spec, params)
        try:
            for server in spec.mcp_servers:
                if server not in servers:
                    session.warn(f"The agent takes no {server['type']} MCP server: {server.get('name')}")
            session.needs_instructions = not await self._has_instructions(session, spec.instructions)
            await session.configure(opened)
        except WorkerError:
            await session.close()
            raise
        return session

    def _extras(self, spec: SessionSpec) -> Json:
        extras: Json = {}
        own_meta = self.info.profile.session_meta
        meta = own_meta(spec.permission_mode, self._env) if own_meta else {}
        meta |= {"sessionTitle": spec.title} if spec.title else {}
        if spec.instructions and self.info.takes_system_prompt:
            extras["systemPrompt"] = {
                "mode": "append",
                "content": [{"type": "text", "text": spec.instructions}],
            }
        elif spec.instructions and self.info.profile.instructions == "meta":
            meta["systemPrompt"] = {"append": spec.instructions}
        return extras | ({"_meta": meta} if meta else {})

    async def _create(self, spec: SessionSpec, params: Json) -> tuple[Session, Json]:
        opened = await self._connection.call("session/new", params, timeout=OPEN_TIMEOUT)
        session_id = opened.get("sessionId")
        if not isinstance(session_id, str) or not session_id:
            raise WorkerError(Failure(FailureKind.ERROR, "The agent opened a session without giving its id"))
        meter = UsageMeter(self.info.profile, resumed=False)
        return self._listen(spec, session_id, meter, resumed=False), opened

    def _listen(self, spec: SessionSpec, session_id: str, meter: UsageMeter, *, resumed: bool) -> Session:
        session = Session(
            self._connection, self.info, spec, session_id, meter=meter, resumed=resumed, on_freed=self._forget
        )
        self._connection.listeners[session_id] = session
        return session

    def _forget(self, session: Session) -> None:
        if self._connection.listeners.get(session.id) is session:
            del self._connection.listeners[session.id]
            self._spent_usd[session.id] = session.meter.spent_usd

    async def _resume(self, spec: SessionSpec, params: Json, session_id: str) -> tuple[Session, Json] | None:
        listeners = self._connection.listeners
        earlier = listeners.get(session_id)
        earlier = earlier if isinstance(earlier, Session) else None
        if self.info.resume_method is None or (earlier and earlier.spoiled):
            return None
        spent_usd = spec.spent_usd or self._spent_usd.get(session_id)
        # A session that this process never freed goes on counting from where it was.
        meter = earlier.meter if earlier else UsageMeter(self.info.profile, resumed=True, spent_usd=spent_usd)
        # It has no prompt yet, so replayed history goes nowhere, while replayed totals are kept.
        session = self._listen(spec, session_id, meter, resumed=True)
        try:
            opened = await self._connection.call(
                self.info.resume_method, params | {"sessionId": session_id}, timeout=OPEN_TIMEOUT
            )
            if opened or not self.info.profile.invents_lost_sessions:
                if self.info.resume_method == "session/load":
                    await session.await_replay()
                return session, opened
        except WorkerError as error:
            # A new session would fare no better with these, and would cost the conversation its history.
            if error.failure.kind in (FailureKind.AUTH, FailureKind.USAGE_LIMIT):
                listeners.pop(session_id, None)
                raise
            if not self.alive:
                raise WorkerError(Failure(FailureKind.SESSION_LOST, error.failure.detail)) from None
        listeners.pop(session_id, None)
        log.info("session_not_resumed", session=session_id)
        return None

    async def _has_instructions(self, session: Session, instructions: str) -> bool:
        """Whether the agent has them as a system prompt. goose takes them in a request of its own."""
        route = self.info.profile.instructions
        if self.info.takes_system_prompt or route == "meta":
            return True
        if route != "goose" or not instructions:
            return False
        params = {"sessionId": session.id, "mode": "set", "key": "buzz", "text": instructions}
        try:
            await self._connection.call(
                "_goose/unstable/session/system-prompt/set", params, timeout=OPEN_TIMEOUT
            )
        except WorkerError as error:
            if isinstance(error.__cause__, RpcError) and error.__cause__.code == METHOD_NOT_FOUND:
                return False
            raise
        return True


async def _close_unclaimed(opening: asyncio.Task[Session]) -> None:
    with suppress(WorkerError):
        await (await opening).close()
