"""From an agent's settings and a turn's plan to a worker's process and its sessions."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from gateway.acp.jsonrpc import Json, Tap
from gateway.acp.launch import identity_environment, make_launch, session_title
from gateway.acp.session import SessionSpec
from gateway.acp.worker import Worker
from gateway.config.live import LiveSettings
from gateway.config.settings import AgentSettings
from gateway.model.channel import Channel, ChannelType
from gateway.model.outcome import Failure, FailureKind, WorkerError
from gateway.model.plan import TurnPlan
from gateway.model.program import LaunchKind, Program
from gateway.model.scope import Scope
from gateway.nostr.event import encode_json
from gateway.telemetry.metrics import AgentMetrics
from gateway.workers.confinement import Confined, Confinement
from gateway.workers.isolation import make_folder

_NAMED = (ChannelType.STREAM, ChannelType.FORUM)


class Tools(Protocol):
    """The server of one worker's tools."""

    scopes: dict[Scope, int]
    shown_uid: int
    reading_tools: frozenset[str]

    @property
    def environment(self) -> dict[str, str]: ...

    @property
    def folder(self) -> Path: ...

    def belong_to(self, keeper: int) -> None: ...

    async def listen(self, session: int) -> None: ...

    def mcp_server(self, session: int = ...) -> Json: ...

    async def close(self) -> None: ...


class Started(NamedTuple):
    worker: Worker
    tools: Tools
    confined: Confined
    services: AsyncExitStack
    """Closes its tool server and its proxies."""


class Launcher:
    def __init__(
        self, settings: LiveSettings, open_tools: Callable[[], Awaitable[Tools]], metrics: AgentMetrics
    ) -> None:
        self._settings = settings
        self._open_tools = open_tools
        self._metrics = metrics

    def confinement(self, program: Program, kind: LaunchKind) -> Confinement:
        """Where such a worker would be started now."""
        now = self._settings.now
        by_name = {each.channel_file.name: each for each in now.of_channel_files if each.channel_file}
        return Confinement(
            by_name[name] if (name := kind.channel_file) in by_name else now, program, kind.is_guest
        )

    def launch_of(self, program: Program, kind: LaunchKind) -> Hashable:
        """All that a worker is started with. The model and the effort belong to its sessions."""
        confinement = self.confinement(program, kind)
        settings = confinement.settings
        identity = (settings.display_name, settings.git_identity, settings.share_key, settings.launch_prefix)
        return (program.command, program.args, frozenset(program.env.items()), identity, confinement.traits)

    async def prepare_workspace(self, plan: TurnPlan) -> None:
        """For a plan that works in another folder than the worker was started in. Raises WorkerError."""
        confinement = self.confinement(plan.program, plan.launch)
        try:
            if plan.workspace != confinement.workspace:
                await asyncio.to_thread(make_folder, confinement.settings, plan.workspace)
        except OSError as error:
            raise WorkerError(Failure(FailureKind.ERROR, f"Cannot prepare the workspace: {error}")) from None

    async def start(self, program: Program, kind: LaunchKind, tap: Tap | None) -> Started:
        """Raises WorkerError."""
        confinement = self.confinement(program, kind)
        settings = confinement.settings
        try:
            async with AsyncExitStack() as services:
                tools = await self._open_tools()
                services.push_async_callback(tools.close)
                tools.shown_uid = await asyncio.to_thread(confinement.gateways_uid)
                helper = Path(tools.mcp_server()["command"])
                path = os.pathsep.join([program.env.get("PATH", os.defpath), str(helper.parent)])
                launch = make_launch(
                    program.command,
                    program.args,
                    prefix=settings.launch_prefix,
                    env=self._with_identity({**program.env, **tools.environment, "PATH": path}),
                    cwd=confinement.workspace,
                    user=settings.worker_user,
                )
                around = replace(confinement, read=(*confinement.read, helper)).around(
                    launch, sockets=[tools.folder], on_refusal=self._metrics.egress_refusals.inc
                )
                confined = await services.enter_async_context(around)
                worker = await Worker.start(confined.launch, tap=tap, on_keeper=tools.belong_to)
                return Started(worker, tools, confined, services.pop_all())
        except OSError as error:
            raise WorkerError(Failure(FailureKind.ERROR, f"Cannot prepare a worker: {error}")) from None

    def session_spec(
        self, plan: TurnPlan, started: Started, connection: int, instructions: str
    ) -> SessionSpec:
        channel = plan.channel
        name = channel.name if channel and channel.type in _NAMED else None
        thread_root = plan.batch[0].place if channel and plan.conversation != channel.id else None
        tool_server = started.tools.mcp_server(connection)
        servers = [*self._mcp_command(plan.mcp_command, channel), tool_server, *plan.mcp_servers]
        return SessionSpec(
            cwd=plan.workspace,
            mcp_servers=[
                each if each is tool_server else started.confined.mcp_server(each) for each in servers
            ],
            instructions=instructions,
            title=session_title(self._settings.now.session_title, name, thread_root),
            model=plan.model,
            effort=plan.effort,
            permission_mode=plan.permission_mode,
            free_tools=started.tools.reading_tools,
            spent_usd=plan.session.usd if plan.session else None,
            defaults=(plan.session.default_model, plan.session.default_effort)
            if plan.session
            else (None, None),
            is_sandboxed=started.confined.network is not None,
        )

    def _mcp_command(self, command: str | None, channel: Channel | None) -> list[Json]:
        settings = self._settings.now
        if not command:
            return []
        # Some agents hand an MCP server none of their own environment.
        env = self._with_identity({"BUZZ_RELAY_URL": settings.relay_url})
        if channel and channel.type in _NAMED and not channel.private:
            env["BUZZ_GIT_ORIGIN_CHANNEL_ID"] = channel.id
        elif channel and settings.session_title:
            # A commit must not give away the id of a private channel.
            env["BUZZ_GIT_ORIGIN_AGENT_NAME"] = settings.session_title.replace("\0", "")
        variables = [{"name": name, "value": value} for name, value in env.items()]
        name = Path(command).stem
        return [{"name": name, "command": command, "args": [], "env": variables}]

    def _with_identity(self, inherited: Mapping[str, str]) -> dict[str, str]:
        settings = self._settings.now
        return identity_environment(
            settings.keys,
            relay_url=settings.relay_url,
            auth_tag=encode_json(settings.auth_tag).decode() if settings.auth_tag else None,
            display_name=settings.display_name,
            git_identity=settings.git_identity,
            share_key=settings.share_key,
            key_dir=settings.layout.data_dir / "keys",
            inherited=inherited,
        )


def setup_digest(settings: AgentSettings, program: Program) -> str:
    """A resumed session keeps the instructions that it began with, so it is resumed only if they still hold."""
    command = (program.command, program.args, str(settings.workspace))
    # In the sandbox a session lies in the home of its channel file's workers.
    home = (settings.channel_file and settings.channel_file.name,) if settings.sandbox else ()
    prompts = (
        settings.system_prompt,
        settings.team_instructions,
        settings.base_prompt,
        settings.no_base_prompt,
    )
    # A server's variables and headers are left out: a renewed token is no reason to forget a conversation.
    servers = [(each["name"], each.get("command"), each.get("args")) for each in settings.mcp_servers]
    more = (settings.memory, settings.owner, settings.initial_message, settings.mcp_command, servers)
    return "".join(
        hashlib.sha256(ascii(part).encode()).hexdigest()[:16] for part in ((command, prompts, *home), more)
    )


def may_resume(saved: str, setup: str, settings: AgentSettings) -> bool:
    """Release 0.1.0 saved only the digest's first half, so any session of its may hold the core memory."""
    return saved == setup or (saved == setup[:16] and settings.memory)
