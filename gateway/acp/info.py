"""What an agent says of itself in `initialize`."""

from dataclasses import dataclass

from gateway.acp.agents import AgentProfile, profile_for
from gateway.acp.jsonrpc import Json, dig, objects, string
from gateway.model.text import one_line


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    name: str
    version: str
    profile: AgentProfile
    auth_methods: list[Json]
    can_steer: bool
    """Whether it advertises steering. goose offers it prompt by prompt instead: see `Prompt.can_steer`."""
    resume_method: str | None
    takes_close: bool
    takes_system_prompt: bool
    takes_title: bool
    takes_images: bool
    takes_resources: bool
    mcp_transports: frozenset[str]

    @property
    def identity(self) -> str:
        return self.profile.identity

    @property
    def login_hint(self) -> str:
        return self.profile.login_hint

    @property
    def can_close(self) -> bool:
        """Whether closing a session frees what it holds."""
        return self.takes_close and self.profile.close_frees_session


def read_info(result: Json, command: str) -> WorkerInfo:
    about = result.get("agentInfo") or result.get("serverInfo")
    name, version = (one_line(string(dig(about, key)) or "", 100) for key in ("name", "version"))
    profile = profile_for(command, name)
    if profile.identity == "codex" and version.startswith("0."):
        # The older adapter of the same name sends no message ids, and no status.
        profile = profile._replace(message_ids="if_any", marks_turn_ends=False)
    capabilities = result.get("agentCapabilities")

    def offers(*path: str) -> bool:
        return dig(capabilities, *path) not in (None, False)  # An empty object is a yes.

    resume_method = "session/load" if offers("loadSession") else None
    if offers("sessionCapabilities", "resume") and not profile.invents_lost_sessions:
        resume_method = "session/resume"
    return WorkerInfo(
        name=name or profile.identity,
        version=version,
        profile=profile,
        auth_methods=objects(result.get("authMethods")),
        can_steer=dig(result, "_meta", "steering", "supported") is True,
        resume_method=resume_method,
        takes_close=offers("sessionCapabilities", "close"),
        takes_system_prompt=offers("sessionCapabilities", "systemPrompt"),
        takes_title=offers("sessionCapabilities", "title"),
        takes_images=offers("promptCapabilities", "image"),
        takes_resources=offers("promptCapabilities", "embeddedContext"),
        mcp_transports=frozenset(["stdio", *(t for t in ("http", "sse") if offers("mcpCapabilities", t))]),
    )
