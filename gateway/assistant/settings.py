"""Settings, read from the environment under the names that buzz-agent uses."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields

from gateway.assistant.errors import Failure

# Each provider's prefix for its settings, its own address, and the model used there when none is named.
_PROVIDERS = {
    "anthropic": ("ANTHROPIC", "https://api.anthropic.com", "claude-sonnet-5-5"),
    "openai": ("OPENAI_COMPAT", "https://api.openai.com/v1", "gpt-5.5"),
}
_MAY_BE_ZERO = ("max_rounds", "max_sessions", "max_output_tokens", "max_handoffs", "stop_max_rejections")
# A shell tool shows its environment to the model, and so to anyone who can ask.
_HIDDEN_FROM_TOOLS = re.compile(r"^(ANTHROPIC|OPENAI)_|_API_KEY$")


@dataclass(frozen=True)
class Limits:
    """Each is set by `BUZZ_AGENT_` and its name in capitals."""

    max_rounds: int = 0
    max_sessions: int = 0
    max_output_tokens: int = 0
    max_context_tokens: int = 200_000
    max_history_bytes: int = 16 << 20
    max_handoffs: int = 10
    max_tool_result_text_bytes: int = 50 << 10
    max_parallel_tools: int = 8
    stop_max_rejections: int = 3
    llm_timeout_secs: int = 240
    tool_timeout_secs: int = 660
    mcp_init_timeout_secs: int = 30
    hook_timeout_ms: int = 2500
    keepalive_secs: int = 30


class Settings:
    def __init__(self, environ: Mapping[str, str]) -> None:
        """Raises one Failure that names every bad setting and its fix."""
        env = {name: value.strip() for name, value in environ.items() if value.strip()}
        self.provider = _choose_provider(env)
        prefix, home_url, default_model = _PROVIDERS[self.provider]
        self.prefix, self.api_key = prefix, env.get(f"{prefix}_API_KEY", "")
        self.base_url = env.get(f"{prefix}_BASE_URL", home_url).rstrip("/")
        # OpenAI itself can stand behind another address, such as the sandbox's proxy.
        is_openai = self.base_url == home_url or env.get("OPENAI_COMPAT_API", "").lower() == "responses"
        self.is_compatible_server = self.provider == "openai" and not is_openai
        if not self.api_key and not self.is_compatible_server:
            raise Failure("authentication_failed", f"Authentication required: set {prefix}_API_KEY.")
        model = env.get("BUZZ_AGENT_MODEL") or env.get(f"{prefix}_MODEL")
        self.model = model or default_model
        self.hook_servers = {name.strip() for name in env.get("MCP_HOOK_SERVERS", "").split(",")}
        self.tool_env = {name: text for name, text in environ.items() if not _HIDDEN_FROM_TOOLS.search(name)}
        problems, limits = [], {}
        if not re.fullmatch(r"[ -~]*", self.api_key):
            problems.append(f"{prefix}_API_KEY has characters that no key has. Copy it again.")
        if not re.fullmatch(r"https?://([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/\S*)?", self.base_url):
            problems.append(f"Set {prefix}_BASE_URL to a URL such as {home_url}.")
        if self.is_compatible_server and not model:
            problems.append(f"Set {prefix}_MODEL to a model that the server at {prefix}_BASE_URL has.")
        for limit in fields(Limits):
            name, least = f"BUZZ_AGENT_{limit.name.upper()}", 0 if limit.name in _MAY_BE_ZERO else 1
            text = env.get(name, str(limit.default))
            limits[limit.name] = int(text) if re.fullmatch(r"\d{1,12}", text) else -1
            if limits[limit.name] < least:
                problems.append(f"{name} is {text!r}. Set it to a whole number, {least} or more.")
        if problems:
            raise Failure("bad_setup", " ".join(problems))
        self.limits = Limits(**limits)


def _choose_provider(env: Mapping[str, str]) -> str:
    named = env.get("BUZZ_AGENT_PROVIDER", "").lower().removesuffix("-compat")
    found = [named] if named else [name for name, row in _PROVIDERS.items() if f"{row[0]}_API_KEY" in env]
    if not found and "OPENAI_COMPAT_BASE_URL" in env:
        return "openai"
    if not found:
        fix = "set ANTHROPIC_API_KEY or OPENAI_COMPAT_API_KEY, or OPENAI_COMPAT_BASE_URL for a local model"
        raise Failure("authentication_failed", f"Authentication required: {fix}.")
    if len(found) > 1 or found[0] not in _PROVIDERS:
        cause = f"There is no provider {named!r}" if named else "Both providers have a key"
        raise Failure("bad_setup", f"{cause}. Set BUZZ_AGENT_PROVIDER to anthropic or openai.")
    return found[0]
