"""Running an agent's program outside the service, to check it."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from gateway.acp.agents import profile_for
from gateway.acp.launch import make_launch
from gateway.acp.options import offered
from gateway.acp.session import Session, SessionSpec
from gateway.acp.worker import Worker
from gateway.cli.setup.findings import Finding, Level, failed, ok, warning
from gateway.cli.setup.sandbox_check import scratch_confinement
from gateway.config.settings import AgentSettings, WorkerSettings
from gateway.model.budget import NO_COST
from gateway.model.outcome import Completed, Failure, FailureKind, WorkerError
from gateway.tools.server import helper_directory

PROMPT_SECONDS = 60.0
_PROMPT = "This is a connection test. Use no tools, and reply with the one word OK."


@contextlib.asynccontextmanager
async def running_worker(settings: WorkerSettings) -> AsyncIterator[tuple[Worker, Path]]:
    """A worker with no identity and no chat tools, and the folder that it runs in. Raises WorkerError."""
    # The service's workers find the bundled programs in the same way.
    path = os.pathsep.join([settings.worker_env.get("PATH", os.defpath), str(helper_directory())])
    async with contextlib.AsyncExitStack() as stack:
        confinement = None
        if isinstance(settings, AgentSettings) and settings.sandbox:
            confinement = await stack.enter_async_context(scratch_confinement(settings))
        folder = confinement.workspace if confinement else settings.workspace
        # A missing workspace is left for the service to create, since that may run as another user.
        if not (confinement or os.path.lexists(folder)):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="buzz-check-")))
            if settings.worker_user:
                folder.chmod(0o755)
        launch = make_launch(
            settings.agent_command,
            settings.agent_args,
            prefix=settings.launch_prefix,
            env={**profile_for(settings.agent_command).impatient_env, **settings.worker_env, "PATH": path},
            cwd=folder,
            user=settings.worker_user,
        )
        if confinement:
            try:
                launch = (await stack.enter_async_context(confinement.around(launch))).launch
            except OSError as error:
                raise WorkerError(Failure(FailureKind.ERROR, f"Cannot prepare a worker: {error}")) from None
        worker = await Worker.start(launch)
        stack.push_async_callback(worker.stop)
        yield worker, folder


async def check_worker(settings: AgentSettings, report: Callable[[Finding], None]) -> None:
    """Most agents accept any login and any model until they are prompted, so this sends one short prompt."""
    worker = None
    try:
        async with running_worker(settings) as (worker, folder):
            report(ok("program", f"{worker.info.name} {worker.info.version}".strip()))
            spec = SessionSpec(
                cwd=folder,
                model=settings.model,
                effort=settings.effort_level,
                permission_mode=settings.permission_mode,
                is_sandboxed=settings.sandbox,
            )
            session = await worker.open_session(spec)
            for finding in _check_options(session, settings):
                report(finding)
            report(finding := await _prompt(session, worker.info.login_hint))
            if finding.level is Level.OK and settings.has_dollar_budget and session.meter.spent_usd is None:
                report(warning("budget", NO_COST))
    except WorkerError as error:
        if worker is None and error.failure.kind is not FailureKind.AUTH:
            fix = "BUZZ_ACP_AGENT_COMMAND and BUZZ_ACP_AGENT_ARGS must start an installed ACP agent."
            report(failed("program", error.failure.detail, fix))
        else:
            hint = (worker.info if worker else profile_for(settings.agent_command)).login_hint
            report(_explain(error.failure, hint))


def _check_options(session: Session, settings: AgentSettings) -> list[Finding]:
    if not settings.model or session.model == settings.model:
        return [warning("session", text) for text in session.warnings]
    text = f"The agent does not offer {settings.model}, and would use {session.model or 'its default'}."
    models = ", ".join(offered(session.config, "model")[:20])
    fix = f"Set BUZZ_ACP_MODEL to one of: {models}." if models else "Unset BUZZ_ACP_MODEL."
    return [failed("model", text, fix)]


async def _prompt(session: Session, login_hint: str) -> Finding:
    blocks = [{"type": "text", "text": _PROMPT}]
    prompt = session.prompt(blocks, idle_timeout=2 * PROMPT_SECONDS, max_duration=2 * PROMPT_SECONDS)
    try:
        outcome = (await asyncio.wait_for(prompt.result(), PROMPT_SECONDS)).outcome
    except TimeoutError:
        return failed(
            "prompt",
            f"A short test prompt got no answer in {PROMPT_SECONDS:g} s.",
            f"Check that the agent can reach its provider. Some retry a bad login for minutes: {login_hint}.",
        )
    if isinstance(outcome, Failure):
        return _explain(outcome, login_hint)
    if isinstance(outcome, Completed) and outcome.answer.strip():
        return ok("login", f"It answered one short test prompt (model: {session.model or 'its default'}).")
    return warning("prompt", "A short test prompt ended with no error, but no answer either.")


def _explain(failure: Failure, login_hint: str) -> Finding:
    match failure.kind:
        case FailureKind.AUTH:
            return failed(
                "login", f"The agent is not logged in: {failure.detail}", f"On this host, {login_hint}."
            )
        case FailureKind.MODEL:
            fix = "Set BUZZ_ACP_MODEL to one that `buzz-gateway models` lists."
            return failed("model", f"The provider does not know the model: {failure.detail}", fix)
        case FailureKind.SETUP:
            return failed("program", "The agent is not set up correctly.", failure.detail)
        case FailureKind.USAGE_LIMIT:
            fix = "Add credit, or wait for the limit to end. Messages are kept meanwhile."
            return failed("usage", f"The provider's usage limit is reached: {failure.detail}", fix)
        case _:
            fix = "Check the agent's own settings, and that `buzz-gateway check` withholds none of its variables."
            return failed("prompt", f"The agent could not answer a test prompt: {failure.detail}", fix)
