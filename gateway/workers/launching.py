"""From an agent's settings to a worker's command line, environment and sessions."""

import hashlib
import os
from pathlib import Path

from gateway.acp.jsonrpc import Json
from gateway.acp.launch import Launch, identity_environment, make_launch, session_title
from gateway.acp.session import SessionSpec
from gateway.config.settings import AgentSettings
from gateway.model.channel import Channel, ChannelType
from gateway.nostr.event import encode_json
from gateway.tools.server import ToolServer, helper_directory


def worker_launch(settings: AgentSettings, tools: ToolServer, data_dir: Path) -> Launch:
    """Raises OSError if the workspace cannot be made."""
    settings.workspace.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([settings.worker_env.get("PATH", os.defpath), str(helper_directory())])
    inherited = {**settings.worker_env, **tools.environment, "PATH": path}
    return make_launch(
        settings.agent_command,
        settings.agent_args,
        prefix=settings.launch_prefix,
        env=_with_identity(settings, inherited, data_dir),
        cwd=settings.workspace,
        user=settings.worker_user,
    )


def session_spec(
    settings: AgentSettings,
    tools: ToolServer,
    data_dir: Path,
    *,
    instructions: str,
    channel: Channel | None,
    thread_root: str | None,
    model: str | None,
    spent_usd: float | None,
) -> SessionSpec:
    is_named = channel is not None and channel.type in (ChannelType.STREAM, ChannelType.FORUM)
    title = session_title(settings.session_title, channel.name if channel and is_named else None, thread_root)
    servers = [*_mcp_command(settings, channel, data_dir), tools.mcp_server, *settings.mcp_servers]
    return SessionSpec(
        cwd=settings.workspace,
        mcp_servers=servers,
        instructions=instructions,
        title=title,
        model=model or settings.model,
        effort=settings.effort_level,
        permission_mode=settings.permission_mode,
        spent_usd=spent_usd,
    )


def setup_digest(settings: AgentSettings) -> str:
    """A resumed session keeps the instructions that it began with, so it is resumed only if they still hold."""
    program = (settings.agent_command, settings.agent_args, str(settings.workspace))
    prompts = (
        settings.system_prompt,
        settings.team_instructions,
        settings.base_prompt,
        settings.no_base_prompt,
    )
    return hashlib.sha256(ascii((program, prompts)).encode()).hexdigest()[:16]


def _mcp_command(settings: AgentSettings, channel: Channel | None, data_dir: Path) -> list[Json]:
    if not settings.mcp_command:
        return []
    # Some agents hand an MCP server none of their own environment.
    env = _with_identity(settings, {"BUZZ_RELAY_URL": settings.relay_url}, data_dir)
    if channel and channel.type in (ChannelType.STREAM, ChannelType.FORUM) and not channel.private:
        env["BUZZ_GIT_ORIGIN_CHANNEL_ID"] = channel.id
    elif channel and settings.session_title:
        # A commit must not give away the id of a private channel.
        env["BUZZ_GIT_ORIGIN_AGENT_NAME"] = settings.session_title.replace("\0", "")
    variables = [{"name": name, "value": value} for name, value in env.items()]
    name = Path(settings.mcp_command).stem
    return [{"name": name, "command": settings.mcp_command, "args": [], "env": variables}]


def _with_identity(settings: AgentSettings, inherited: dict[str, str], data_dir: Path) -> dict[str, str]:
    return identity_environment(
        settings.keys,
        relay_url=settings.relay_url,
        auth_tag=encode_json(settings.auth_tag).decode() if settings.auth_tag else None,
        display_name=settings.display_name,
        git_identity=settings.git_identity,
        share_key=settings.share_key,
        key_dir=data_dir / "keys",
        inherited=inherited,
    )
