"""The one table of what differs from agent to agent."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

KNOWN_VARIABLES: tuple[str, ...] = (
    # Agents
    "BUZZ_AGENT_*",
    "CLAUDE_*",
    "CODEX_*",
    "COPILOT_*",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_PROMPT_CACHING",
    "DISABLE_TELEMETRY",
    "ENABLE_TOOL_SEARCH",
    "GEMINI_*",
    "GOOSE_*",
    "HERMES_*",
    "IS_SANDBOX",
    "MAX_MCP_OUTPUT_TOKENS",
    "MAX_THINKING_TOKENS",
    "MCP_HOOK_SERVERS",
    "MCP_TIMEOUT",
    "MCP_TOOL_TIMEOUT",
    "OPENCODE_*",
    "PI_*",
    "QWEN_*",
    "VIBE_*",
    # Providers. The clouds' general credentials open far more than a model, so they are not listed.
    "ANTHROPIC_*",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AWS_DEFAULT_REGION",
    "AWS_REGION",
    "AZURE_OPENAI_*",
    "CLOUD_ML_REGION",
    "DATABRICKS_HOST",
    "DATABRICKS_MODEL",
    "DATABRICKS_TOKEN",
    "DEEPSEEK_*",
    "GOOGLE_API_KEY",
    "GOOGLE_CLOUD_LOCATION",
    "GOOGLE_CLOUD_PROJECT",
    "GOOGLE_GEMINI_*",
    "GOOGLE_GENAI_*",
    "GROQ_*",
    "LITELLM_*",
    "MISTRAL_*",
    "OLLAMA_*",
    "OPENAI_*",
    "OPENAI_COMPAT_*",
    "OPENROUTER_*",
    "XAI_*",
)
"""Patterns of the variables that the known agents and their providers read."""


class HomeFiles(NamedTuple):
    """What a worker with a home of its own takes from the usual one, by path. Never transcripts or memories."""

    logins: tuple[str, ...] = ()
    """It renews these, so it may write them."""
    settings: tuple[str, ...] = ()
    cloud_logins: Mapping[str, str] = {}
    """Each is taken only if its variable is set."""
    moved_by: Mapping[str, str] = {}
    """The variables that move a folder out of the home, with that folder."""
    provider: str | None = None
    """With a key for this provider, it needs no login in the sandbox."""


class AgentProfile(NamedTuple):
    """How one agent is started and understood. The defaults describe an agent that is not known."""

    identity: str
    aliases: tuple[str, ...] = ()
    """Other names of its command, and the name that it reports."""
    args: tuple[str, ...] | None = None
    """What replaces arguments that are empty or just `acp`. None keeps them as they are."""
    env: Mapping[str, str] = {}
    """Set unless the operator has set them."""
    config_variable: str | None = None
    """The variable that holds its settings as JSON. Its sandbox is given network access there."""
    config: Mapping[str, Any] = {}
    """Settings for that variable, by dotted path, unless the operator has set them in it."""
    session_meta: Callable[[str, Mapping[str, str]], dict[str, Any]] | None = None
    """From the permission mode and the worker's environment, what to add to `_meta` when a session is opened."""
    modes: Mapping[str, tuple[str, ...]] = {}
    """For a permission mode, its own modes in order of preference. Otherwise the same name is tried."""
    instructions: Literal["prompt", "meta", "goose"] = "prompt"
    """How it takes a system prompt when it does not advertise ACP's own way."""
    error_texts: tuple[str, ...] = ()
    """Patterns of a whole passage that is really its provider's error."""
    streams_errors: bool = False
    """Whether it sends the text of an error as a message, as well as failing the prompt."""
    hides_errors: bool = False
    """Whether its provider's error shows only as a turn that ends with nothing said."""
    notice_texts: tuple[str, ...] = ()
    """Patterns of a whole passage that is really its own remark on an empty answer."""
    notice_chunks: tuple[str, ...] = ()
    """Patterns of a single chunk that is its own remark, wherever it comes."""
    streams_summaries: bool = False
    """Whether it streams a summary of a long conversation as a message before the answer."""
    steer_cuts_text: bool = True
    """Whether a steer breaks off the model's text, rather than waiting for its end."""
    repeats_steered_answers: bool = False
    """Whether it says again, after its last tool call, what it had answered before a steer."""
    message_ids: Literal["unknown", "if_any", "always"] = "unknown"
    """Whether the model's text has message ids, so that text without one is the program's own remark.

    With `if_any` that holds once an id has been seen, because its older releases send none.
    """
    trailing_wait: float = 0
    """Seconds to wait for chunks that it sends after a prompt's result."""
    marks_turn_ends: bool = False
    """Whether it says when a turn that no prompt opened is over."""
    commands_outlive_turn: bool = False
    """Whether a command that is still open at the end of a turn goes on running."""
    ends_turn_at_denial: bool = False
    """Whether a denied permission ends its turn as if it had finished, before the model can say so."""
    hides_tool_calls: bool = False
    """Whether a call that its sandbox stops shows only as a usage report between two texts."""
    usage_scope: Literal["turn", "last_request", "session"] = "turn"
    """What the usage in a prompt's result covers."""
    totals_survive_resume: bool = True
    """Whether its running totals may go on from where an earlier process left them."""
    close_frees_session: bool = True
    shares_mcp_servers: bool = False
    """Whether one session's calls can reach another session's MCP server of the same name."""
    stuck_after_failed_cancel: bool = False
    invents_lost_sessions: bool = False
    """Whether it reports success when asked to resume a session that it does not have."""
    impatient_env: Mapping[str, str] = {}
    """Variables that make it report a provider's error at once, for when a person is waiting to see it."""
    login_hint: str = "renew the agent's login or API key"
    home: HomeFiles | None = None
    """None if its files are not known. Outside the sandbox, guests then share its home."""
    sandbox_env: Mapping[str, str] = {}
    """Set in the gateway's sandbox, over any inherited value. As root, Claude fails with `IS_SANDBOX=yes`."""
    system_settings: tuple[str, ...] = ()
    """Where an administrator sets its policy. The gateway's sandbox shows these, or the policy would lapse."""
    unconfined_modes: tuple[str, ...] = ()
    """For an agent with a sandbox of its own, its modes without that. They stand for bypassPermissions in ours."""


def _claude_meta(mode: str, env: Mapping[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if env.get("CLAUDE_CODE_DISABLE_CRON", "1").strip().lower() in ("1", "true", "yes", "on"):
        # The variable alone leaves some of the tools that start turns by themselves.
        options["disallowedTools"] = ["CronCreate", "ScheduleWakeup", "Monitor", "Workflow"]
    if mode != "bypassPermissions":
        options["allowDangerouslySkipPermissions"] = False
    if mode not in ("bypassPermissions", "auto"):
        # While it plans, which it may begin to do in any mode, a model would decide on commands unasked.
        options["settings"] = {"useAutoModeDuringPlan": False}
    task_lists = [{"type": "system", "subtype": "background_tasks_changed"}]
    return {"claudeCode": {"options": options, "emitRawSDKMessages": task_lists}}


_ACP_MODE = "https://agentclientprotocol.com/protocol/session-modes#"
_REST_OF_LINE = r"[^\n]*"
_GOOGLE_LOGIN = ".config/gcloud/application_default_credentials.json"

PROFILES = (
    AgentProfile(
        "claude",
        aliases=("claude-agent-acp", "claude-code-acp", "claude-code", "claudecode"),
        args=(),
        # It hides bypassPermissions from root. In `default` it asks, and the gateway answers for the mode.
        modes={"bypassPermissions": ("bypassPermissions", "default"), "dontAsk": ("dontAsk", "default")},
        instructions="meta",
        env={
            # A suggestion is a second request with the whole context, and nobody would see it.
            "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
            "CLAUDE_CODE_DISABLE_CRON": "1",
            "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",
        },
        session_meta=_claude_meta,
        streams_errors=True,
        message_ids="if_any",
        marks_turn_ends=True,
        # By default it retries even a rejected key, for minutes.
        impatient_env={"CLAUDE_CODE_MAX_RETRIES": "1"},
        login_hint="run `claude /login`, or renew ANTHROPIC_API_KEY",
        # Not .claude.json, which holds prompts.
        home=HomeFiles(
            (".claude/.credentials.json",),
            tuple(
                f".claude/{name}" for name in ("settings.json", "CLAUDE.md", "skills", "agents", "commands")
            ),
            {"CLAUDE_CODE_USE_BEDROCK": ".aws", "CLAUDE_CODE_USE_VERTEX": _GOOGLE_LOGIN},
            {"CLAUDE_CONFIG_DIR": ".claude"},
            "anthropic",
        ),
        sandbox_env={"IS_SANDBOX": "1"},
        system_settings=("/etc/claude-code",),
    ),
    AgentProfile(
        "codex",
        aliases=("codex-acp",),
        args=(),
        config_variable="CODEX_CONFIG",
        config={
            # An open goal makes it run turn after turn, outside every budget.
            "features.goals": False,
            "features.default_mode_request_user_input": True,
            "tools.update_plan.enabled": True,
        },
        modes={
            # Its sandbox stays on; each request to leave it is granted.
            # The older adapter calls that mode `auto`.
            "bypassPermissions": ("workspace-write", "auto"),
            "auto": ("agent", "auto"),
            "acceptEdits": ("workspace-write", "auto"),
            "default": ("read-only",),
            "dontAsk": ("read-only",),
            "plan": ("read-only",),
        },
        message_ids="always",
        marks_turn_ends=True,
        commands_outlive_turn=True,
        hides_tool_calls=True,
        login_hint="run `codex login`, or renew OPENAI_API_KEY",
        home=HomeFiles(
            (".codex/auth.json",),
            (".codex/config.toml", ".codex/AGENTS.md", ".codex/rules"),
            moved_by={"CODEX_HOME": ".codex"},
            provider="openai",
        ),
        system_settings=("/etc/codex",),
        unconfined_modes=("agent-full-access", "full-access"),
    ),
    AgentProfile(
        "gemini",
        aliases=("gemini-cli",),
        args=("--acp",),
        modes={"bypassPermissions": ("yolo",), "acceptEdits": ("autoEdit",), "dontAsk": ("default",)},
        notice_chunks=(r"\[MODE_UPDATE\] \w+",),
        login_hint="run `gemini` and sign in, or renew GEMINI_API_KEY",
        home=HomeFiles(
            (".gemini/oauth_creds.json", ".gemini/google_accounts.json"),
            (".gemini/settings.json", ".gemini/trustedFolders.json", ".gemini/.env", ".gemini/policies"),
            {"GOOGLE_GENAI_USE_VERTEXAI": _GOOGLE_LOGIN},
            {"GEMINI_CLI_HOME": "."},
            "gemini",
        ),
        system_settings=("/etc/gemini-cli",),
    ),
    AgentProfile(
        "opencode",
        shares_mcp_servers=True,
        args=("acp",),
        modes={"dontAsk": ("plan",)},
        streams_summaries=True,
        trailing_wait=0.3,
        usage_scope="last_request",
        close_frees_session=False,
        login_hint="run `opencode auth login`",
        home=HomeFiles(
            (".local/share/opencode/auth.json",),
            (".config/opencode/opencode.json", ".config/opencode/opencode.jsonc"),
        ),
    ),
    AgentProfile(
        "hermes",
        shares_mcp_servers=True,
        aliases=("hermes-agent", "hermes-acp"),
        args=("acp",),
        env={"HERMES_ACP_SKIP_CONFIGURED_MCP": "1"},
        modes={
            "bypassPermissions": ("dont_ask",),
            "acceptEdits": ("accept_edits",),
            "dontAsk": ("default",),
            "plan": ("default",),
        },
        error_texts=(
            r"HTTP [45]\d\d: " + _REST_OF_LINE,
            r"API call failed after \d+ retries: " + _REST_OF_LINE,
            r"Context length exceeded[ :]" + _REST_OF_LINE,
            r"Queued for the next turn\. \(\d+ queued\)",
        ),
        notice_texts=("⚠️ No reply: " + _REST_OF_LINE,),
        usage_scope="session",
        totals_survive_resume=False,
        close_frees_session=False,
        stuck_after_failed_cancel=True,
        invents_lost_sessions=True,
        login_hint="run `hermes model`, or renew its provider's API key",
        home=HomeFiles(
            (".hermes/auth.json",),
            (".hermes/config.yaml", ".hermes/.env"),
            moved_by={"HERMES_HOME": ".hermes"},
        ),
    ),
    AgentProfile(
        "goose",
        args=("acp",),
        modes={
            "bypassPermissions": ("auto",),
            "acceptEdits": ("smart_approve", "approve"),
            "auto": ("smart_approve", "approve"),
            "default": ("approve",),
            "dontAsk": ("approve",),
            "plan": ("approve",),
        },
        instructions="goose",
        error_texts=(r"(?s)(Ran into this error|Network error):.*",),
        steer_cuts_text=False,
        login_hint="run `goose configure`",
        home=HomeFiles(
            settings=(
                ".config/goose/config.yaml",
                ".config/goose/secrets.yaml",
                ".config/goose/custom_providers",
            )
        ),
    ),
    AgentProfile(
        "cursor-agent",
        aliases=("cursor",),
        error_texts=(rf"Error: \w*Error\b{_REST_OF_LINE}(\n  {_REST_OF_LINE})*",),
        login_hint="run `cursor-agent login`",
    ),
    AgentProfile(
        "copilot",
        aliases=("github-copilot", "copilot-cli"),
        args=("--acp",),
        # Its `autopilot` would go on prompting itself. In `agent` it asks, and the gateway answers for the mode.
        modes=dict.fromkeys(("default", "auto", "acceptEdits", "dontAsk"), (_ACP_MODE + "agent",))
        | {"plan": (_ACP_MODE + "plan",)},
        error_texts=(rf"Error: {_REST_OF_LINE}(\n  {_REST_OF_LINE})*",),
        notice_chunks=(r"Info: \S+ " + _REST_OF_LINE,),
        ends_turn_at_denial=True,
        usage_scope="session",
        login_hint="run `copilot login`",
    ),
    AgentProfile(
        "qwen",
        aliases=("qwen-code",),
        args=("--acp",),
        env={
            "QWEN_CODE_DISABLE_CRON": "1",
            # No variable switches off its goals, or the unreported requests for suggestions and memories.
            # The operator's own settings beat this file.
            "QWEN_CODE_SYSTEM_DEFAULTS_PATH": str(Path(__file__).with_name("qwen-defaults.json")),
        },
        modes={"bypassPermissions": ("yolo",), "acceptEdits": ("auto-edit",), "dontAsk": ("default",)},
        ends_turn_at_denial=True,
        login_hint="run `qwen` and sign in, or renew its provider's API key",
    ),
    AgentProfile(
        "pi",
        aliases=("pi-acp",),
        args=(),
        notice_chunks=(
            r"Retrying( \(attempt [^)]*\))?\.\.\.|Retry finished, resuming\.",
            r"Context nearing limit, running automatic compaction\.\.\.",
            r"Automatic compaction finished; " + _REST_OF_LINE,
        ),
        hides_errors=True,
        login_hint="run `pi` and sign in, or renew its provider's API key",
    ),
    AgentProfile(
        "vibe",
        aliases=("vibe-acp", "mistral-vibe"),
        args=(),
        env={"VIBE_DISABLED_TOOLS": '["cron"]'},
        modes={"bypassPermissions": ("auto-approve",), "acceptEdits": ("accept-edits",)}
        | dict.fromkeys(("default", "auto", "dontAsk", "plan"), ("ask",)),
        usage_scope="session",
        login_hint="run `vibe --setup`, or renew MISTRAL_API_KEY",
    ),
    AgentProfile(
        "buzz-agent",
        args=(),
        steer_cuts_text=False,
        totals_survive_resume=False,
        login_hint="renew its provider's API key",
        home=HomeFiles(settings=("AGENTS.md",)),
    ),
    AgentProfile(
        "buzz-gateway-assistant",
        args=(),
        steer_cuts_text=False,
        repeats_steered_answers=True,
        totals_survive_resume=False,
        login_hint="renew its provider's API key",
        home=HomeFiles(settings=("AGENTS.md",)),
    ),
)


def command_identity(command: str) -> str:
    """A command or a package name without its folder, extension, case or choice of separator."""
    name = command.strip().replace("\\", "/").rstrip("/").rpartition("/")[2].lower()
    for extension in (".exe", ".cmd", ".bat"):
        name = name.removesuffix(extension)
    return name.replace(" ", "-").replace("_", "-")


def profile_for(*names: str) -> AgentProfile:
    """The row of the first name that has one, else the defaults under the first name."""
    identities = [command_identity(name) for name in names]
    for identity in identities:
        for profile in PROFILES:
            if identity == profile.identity or identity in profile.aliases:
                return profile
    return AgentProfile(identities[0])


def profile_started_by(command: str, args: Sequence[str]) -> AgentProfile:
    """A launcher such as `npx` names the agent in an argument, perhaps with a version."""
    return profile_for(command, *(re.sub(r"(?<=.)@[^/]*$", "", arg.strip()) for arg in args))
