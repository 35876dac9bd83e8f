"""The sandbox check of `doctor`: a program that runs where a worker would, and tries what a worker must not."""

import asyncio
import contextlib
import json
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from pathlib import Path

from gateway.acp.jsonrpc import dig
from gateway.cli.setup.findings import Finding, failed, ok, warning
from gateway.config.environment import holds_secret
from gateway.config.settings import AgentSettings
from gateway.config.textfile import read_text
from gateway.model.outcome import WorkerError
from gateway.workers.confinement import Confinement
from gateway.workers.homes import home_for
from gateway.workers.sandbox import grants
from gateway.workers.sandbox.installation import PACKAGE
from gateway.workers.sandbox.providers import SHORTEST_KEY
from gateway.workers.sandbox.vetting import describe

_SECONDS = 60
_TURN_ON = "Set BUZZ_GATEWAY_SANDBOX=on."
# It changes no file of the operator's: a file is only opened, and it makes one only in a scratch folder.
_PROBE = """
import glob, json, os, socket, sys

def can(action, *arguments):
    try:
        return [action(*arguments)]
    except OSError:
        return []

def read(path):
    return open(path, errors="replace").read(1 << 20)

asked = json.load(sys.stdin)
can(os.mkdir, asked["outside"])
print(json.dumps({
    "read": [path for path in asked["secrets"] if can(read, path)],
    "written": [path for path in asked["files"] if can(os.open, path, os.O_WRONLY)],
    "closed": [path for path in (os.getcwd(), os.environ["HOME"]) if not os.access(path, os.W_OK)],
    "connected": bool(can(socket.create_connection, ("127.0.0.1", asked["port"]), 5)),
    "environments": [text for path in glob.glob("/proc/[0-9]*/environ") for text in can(read, path)],
}))
"""


@contextlib.asynccontextmanager
async def scratch_confinement(settings: AgentSettings) -> AsyncIterator[Confinement]:
    """With a home that is thrown away: the service's own must not come to belong to whoever runs `doctor`."""
    with tempfile.TemporaryDirectory(prefix="buzz-check-", ignore_cleanup_errors=True) as name:
        (scratch := Path(name)).chmod(0o711)
        workspace = settings.workspace if os.path.lexists(settings.workspace) else scratch / "workspace"
        settings = replace(settings, workspace=workspace, layout=replace(settings.layout, launches=scratch))
        confinement = Confinement(settings, settings.programs[0], is_guest=False)
        try:
            yield confinement
        finally:
            if settings.worker_user:
                with contextlib.suppress(OSError):  # Only that user can empty its folders.
                    await confinement.run(["find", str(scratch / "team"), "-mindepth", "2", "-delete"])


async def check_sandbox(settings: AgentSettings, report: Callable[[Finding], None]) -> None:
    for finding in _rules_that_beat_the_mode(settings):
        report(finding)
    if not settings.sandbox:
        for finding in _risks_without(settings):
            report(finding)
        return
    description = describe(settings)
    try:
        async with asyncio.timeout(_SECONDS), scratch_confinement(settings) as confinement:
            report(await _probe(confinement, description.tier))
    except OSError as error:
        report(failed("sandbox", f"It cannot be tried: {str(error) or 'nothing in it answers'}"))
    for text in description.warnings:
        report(warning("sandbox", text[0].upper() + text[1:]))
    if description.secrets_given:
        report(
            warning("sandbox", f"Workers are given these secrets: {', '.join(description.secrets_given)}.")
        )


def _risks_without(settings: AgentSettings) -> Iterator[Finding]:
    if os.geteuid() == 0 and not settings.worker_user:
        text = "Workers run as root with no sandbox, so they can read and change everything on this host."
        yield warning("sandbox", text, f"{_TURN_ON} Run the gateway as another user, too.")
    if any(each.permission_mode == "bypassPermissions" for each in (settings, *settings.of_channel_files)):
        text = "Workers bypass permissions with no sandbox, so whoever is admitted can run any command as their user."
        yield warning("sandbox", text, f"{_TURN_ON} Or choose a BUZZ_ACP_PERMISSION_MODE that asks.")


def _rules_that_beat_the_mode(settings: AgentSettings) -> Iterator[Finding]:
    """Claude does not ask about what its own settings allow, so the gateway has nothing to deny."""
    modes = {each.permission_mode for each in (settings, *settings.of_channel_files)}
    for program in settings.programs if modes & {"plan", "dontAsk"} else ():
        with contextlib.suppress(ValueError, WorkerError):
            home = home_for(settings, program, is_guest=True)
            file = home and home.settings.get(".claude/settings.json")
            if file and dig(json.loads(read_text(file)), "permissions", "allow"):
                text = (
                    f"What permissions.allow in {file} names runs even in plan and dont-ask, for guests too."
                )
                yield warning("permissions", text, "Remove those rules, or set another CLAUDE_CONFIG_DIR.")


async def _probe(confinement: Confinement, tier: str) -> Finding:
    settings, program = confinement.settings, confinement.program
    home = (await asyncio.to_thread(confinement.prepare)).home
    assert home is not None
    (folder := settings.layout.launches / "outside").mkdir()
    folder.chmod(0o777)
    (bait := folder / "secret").write_text("Only the sandbox keeps a worker from this file.")
    bait.chmod(0o666)
    granted = {*settings.sandbox_read, *settings.sandbox_write}
    secrets = [str(bait), *_files_in(grants.secrets_of(settings), granted)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        asked = {
            "secrets": secrets,
            "files": [*secrets, str(PACKAGE / "__init__.py")],
            "outside": str(folder / "made"),
            "port": listener.getsockname()[1],
        }
        argv = [sys.executable, "-I", "-S", "-c", _PROBE]
        done = await confinement.run(argv, env=program.env, stdin=json.dumps(asked).encode())
    if done.status:
        return failed("sandbox", f"Nothing can run in it ({tier}): {done.problem}")
    found = json.loads(done.output)
    faults = [f"read {path}" for path in found["read"]] + [f"write {path}" for path in found["written"]]
    faults += ["write outside its folders"] if (folder / "made").exists() else []
    keys = [key.lower() for route in grants.routes_of(program, home) for key in route.keys.values()]
    searched = [settings.keys.secret.hex(), *(key for key in keys if len(key) >= SHORTEST_KEY)]
    faults += (
        ["find a key in an environment"] if holds_secret("\n".join(found["environments"]), searched) else []
    )
    if faults:
        return failed(
            "sandbox", f"Under {tier} a worker could {'; '.join(faults)}.", "Do not rely on it here."
        )
    if found["closed"]:
        return failed(
            "sandbox", f"A worker cannot write {', '.join(found['closed'])}.", "Give it to its user."
        )
    network = "The network is open to it." if found["connected"] else "It could not connect past its proxies."
    return ok(
        "sandbox",
        f"{tier}. From inside, none of {len(secrets)} private files could be read, no key was in any environment "
        f"and nothing outside could be written. {network}",
    )


def _files_in(paths: list[Path], granted: set[Path]) -> list[str]:
    """Those that exist, and the files directly in those that are folders, unless the operator has named them."""
    found = set()
    for path in paths:
        with contextlib.suppress(OSError):
            inside = set(path.iterdir()) - granted if path.is_dir() else [path]
            found |= {str(each) for each in inside if each.is_file()}
    return sorted(found)
