"""`buzz-gateway models`, `auth-methods` and `authenticate`. They need no key and no relay."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import fail, print_json, print_text
from gateway.cli.running import run_to_end
from gateway.config.sources import Sources
from gateway.model.text import one_line

if TYPE_CHECKING:
    from gateway.acp.worker import Session, Worker, WorkerInfo

T = TypeVar("T")


@with_settings(Scope.WORKER)
def models(sources: Sources, as_json: AsJson = False) -> None:
    """List the models that the agent's program offers."""
    from gateway.acp.jsonrpc import dig, objects
    from gateway.acp.options import offered
    from gateway.acp.session import SessionSpec

    async def open_session(worker: "Worker", folder: Path) -> tuple["WorkerInfo", "Session"]:
        return worker.info, await worker.open_session(SessionSpec(cwd=folder))

    info, session = _with_worker(sources, open_session)
    if as_json:
        options = [
            each for each in objects(session.config.get("configOptions")) if each.get("category") == "model"
        ]
        older = {key: dig(session.config, "models", key) for key in ("currentModelId", "availableModels")}
        print_json(
            {
                "agent": {"name": info.name or "unknown", "version": info.version or "unknown"},
                "stable": {"configOptions": options},
                "unstable": older if "models" in session.config else None,
            }
        )
        return
    names = offered(session.config, "model")
    title = f"{info.name} {info.version}".strip()
    print_text(f"{title} offers, for BUZZ_ACP_MODEL:" if names else f"{title} offers no choice of model.")
    for name in names:
        print_text(f"  {one_line(name, 200)}{' (current)' if name == session.model else ''}")


@with_settings(Scope.WORKER)
def auth_methods(sources: Sources, as_json: AsJson = False) -> None:
    """List the ways in which the agent's program can log in."""

    async def greet(worker: "Worker", _folder: Path) -> "WorkerInfo":
        return worker.info

    methods = _with_worker(sources, greet).auth_methods
    if as_json:
        print_json({"methods": methods})
        return
    for method in methods:
        print_text("\t".join(one_line(str(method.get(key, "")), 200) for key in ("id", "name")))
    if not methods:
        typer.echo("The agent offers no login method.", err=True)


@with_settings(Scope.WORKER)
def authenticate(
    sources: Sources,
    method_id: Annotated[str, typer.Option(metavar="ID", help="One that `auth-methods` lists.")],
) -> None:
    """Have the agent's program log in. It waits up to 10 minutes."""
    _with_worker(sources, lambda worker, _folder: worker.authenticate(method_id))


def _with_worker(sources: Sources, use: Callable[["Worker", Path], Awaitable[T]]) -> T:
    from gateway.cli.setup.worker_check import running_worker
    from gateway.config.load import load_worker
    from gateway.model.outcome import WorkerError

    settings = load_worker(sources)

    async def work() -> T:
        async with running_worker(settings) as (worker, folder):
            return await use(worker, folder)

    try:
        return run_to_end(work())
    except WorkerError as error:
        fail(error.failure.detail)
