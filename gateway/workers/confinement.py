"""Putting a command where a launch's workers live: their user, home and workspace, and the sandbox if it is on."""

import asyncio
import contextlib
import os
import site
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gateway.acp.agents import profile_started_by
from gateway.acp.launch import Launch
from gateway.acp.process import KeptProcess
from gateway.config.settings import AgentSettings
from gateway.model.program import Program
from gateway.model.repository import RepositoryFolder
from gateway.workers.homes import Home, home_for, workspace_for
from gateway.workers.isolation import make_folder, prepare_user
from gateway.workers.sandbox import grants
from gateway.workers.sandbox.installation import PACKAGE
from gateway.workers.sandbox.network import Network
from gateway.workers.sandbox.policy import Policy
from gateway.workers.sandbox.tiers import ENTRY, Bubblewrap, Landlock, Tier


@dataclass(frozen=True)
class Confinement:
    """Where the workers of one launch live. `settings` are those in force in its channels."""

    settings: AgentSettings
    program: Program
    is_guest: bool
    """Workflows count as guests."""
    read: tuple[Path, ...] = ()
    """More paths for a sandboxed worker. They must exist, and not lie in a workspace."""
    repository: RepositoryFolder | None = None
    """In place of the settings' own, for a checkout of one that they may no longer name."""

    @property
    def workspace(self) -> Path:
        return workspace_for(self.settings, is_guest=self.is_guest)

    @property
    def traits(self) -> Hashable:
        """All but the program that decides where a worker lives. When it changes, the worker is replaced."""
        settings = self.settings
        place = (settings.worker_user, self.workspace, self.is_guest)
        if not settings.sandbox:
            return place
        file = settings.channel_file and settings.channel_file.name
        paths = (self.read, self._repository, settings.sandbox_read, settings.sandbox_write)
        # These decide which installations it sees.
        servers = tuple((each.get("command"), *each.get("args", ())) for each in settings.mcp_servers)
        hidden = (settings.layout, settings.secret_files)
        return (place, file, paths, hidden, servers, settings.mcp_command, settings.egress, self._may_nest)

    @property
    def _repository(self) -> RepositoryFolder | None:
        own = self.settings.repository
        return None if self.is_guest else self.repository or (own.folder if own else None)

    @property
    def _may_nest(self) -> bool:
        """Whether the agent's own sandbox is what enforces its permission mode."""
        has_own = profile_started_by(self.program.command, self.program.args).unconfined_modes
        return bool(has_own) and self.settings.permission_mode != "bypassPermissions"

    def gateways_uid(self) -> int:
        """As a worker sees it: in bubblewrap, every user but its own has one number. Blocks. Raises OSError."""
        settings = self.settings
        if settings.sandbox and settings.worker_user and isinstance(grants.tier_for(settings), Bubblewrap):
            return int(Path("/proc/sys/kernel/overflowuid").read_text())
        return os.geteuid()

    def prepare(self, sockets: Sequence[Path] = ()) -> "Prepared":
        """Makes the folders. `sockets` are folders of the worker's sockets. Blocks. Raises OSError."""
        settings, program = self.settings, self.program
        home = home_for(settings, program, is_guest=self.is_guest)
        own = [self.workspace, *([home.path] if home else [])]
        own += [self._repository.checkouts] if self._repository else []
        lent = [self._repository.mirror, self._repository.saved] if self._repository else []
        prepare_user(settings)
        for folder in own:
            make_folder(settings, folder)
        for folder in lent:
            folder.mkdir(exist_ok=True)
        if not (settings.sandbox and home):
            return Prepared(home)
        tier, home = grants.tier_for(settings), grants.without_spare_files(home, program)
        if isinstance(tier, Bubblewrap) and self._may_nest:
            tier = replace(tier, bars_namespaces=False)
        installed = grants.installed_paths(settings, [program], [*own, *settings.sandbox_write])
        read, write = [*installed, *home.settings.values(), *self.read, *lent], [*own, *home.logins.values()]
        return Prepared(
            home, tier, grants.policy_for(settings, tier, read=read, write=write, sockets=sockets)
        )

    @contextlib.asynccontextmanager
    async def around(
        self, launch: Launch, *, sockets: Sequence[Path] = (), on_refusal: Callable[[], None] = lambda: None
    ) -> AsyncIterator["Confined"]:
        """The launch as it must be started. Its proxies serve while this is open. Raises OSError."""
        settings = self.settings
        home, tier, policy = prepared = await asyncio.to_thread(self.prepare, sockets)
        if home is None:
            yield Confined(launch, prepared)
            return
        env, orders = home.environment(launch.env), home.orders()
        if PACKAGE.is_relative_to(site.getuserbase()):
            env["PYTHONUSERBASE"] = site.getuserbase()
        if tier is None or policy is None:
            yield Confined(replace(launch, argv=(*ENTRY, *orders, "--", *launch.argv), env=env), prepared)
            return
        codex = grants.codex_provider(self.program, home)
        is_own = isinstance(tier, Bubblewrap)
        network = Network(settings.egress, self.program.env, codex, is_own=is_own, on_refusal=on_refusal)
        try:
            temporary = str(home.path / "tmp") if isinstance(tier, Landlock) else "/tmp"
            own = profile_started_by(self.program.command, self.program.args).sandbox_env
            env = network.environment({**env, **own}) | dict.fromkeys(("TMPDIR", "TMP", "TEMP"), temporary)
            # The system's settings for git can hold credentials, and git stops at a file that it may not read.
            env["GIT_CONFIG_NOSYSTEM"] = "1"
            prefix = tier.command(policy, launch.cwd, network.orders, [*orders, "mkdir", temporary])
            argv = (*prefix, *network.without_keys(launch.argv))
            yield Confined(
                replace(launch, argv=argv, env=env, descriptors=network.descriptors), prepared, network
            )
        finally:
            await network.close()

    async def run(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] = {},
        stdin: bytes = b"",
        into: BinaryIO | None = None,
        max_bytes: int = 16 << 20,
    ) -> "Finished":
        """Run git or a system program as a worker would, with `env` in place of the operator's variables.

        Its output goes `into` that file, or else into the result. Past `max_bytes` it is ended, and fails.
        It and its children end if this is cancelled, so give it a timeout. Raises OSError.
        """
        basics = {
            name: text for name, text in self.program.env.items() if name in ("PATH", "HOME", "LANG", "TZ")
        }
        launch = Launch(tuple(argv), basics | dict(env), self.workspace, self.settings.worker_user)
        async with self.around(launch) as confined:
            process = await KeptProcess.spawn(confined.launch)
            watch = asyncio.create_task(process.watch(), name="command watch")
            chunks, size = [], 0
            try:
                process.writer.write(stdin)
                process.writer.close()
                while chunk := await process.reader.read(1 << 16):
                    if (size := size + len(chunk)) > max_bytes:
                        return Finished(1, b"", f"{argv[0]} wrote more than {max_bytes} bytes")
                    if into:
                        await asyncio.to_thread(into.write, chunk)
                    else:
                        chunks.append(chunk)
                failure = await asyncio.shield(watch)
            finally:
                process.terminate()
                await asyncio.wait([watch])
        status = 1 if process.status is None else process.status
        return Finished(
            status, b"".join(chunks), failure.detail.replace("The worker", argv[0], 1) if status else ""
        )


class Prepared(NamedTuple):
    home: Home | None
    tier: Tier | None = None
    policy: Policy | None = None


class Confined(NamedTuple):
    launch: Launch
    prepared: Prepared
    network: Network | None = None

    def mcp_server(self, server: dict[str, Any]) -> dict[str, Any]:
        return self.network.mcp_server(server) if self.network else server


class Finished(NamedTuple):
    status: int
    output: bytes
    problem: str
    """If the status is not 0: how it ended, with the end of its error output."""
