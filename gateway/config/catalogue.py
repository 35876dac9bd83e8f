"""Every setting, declared once. Flags, variables, `--help` and the reference page all come from here."""

from dataclasses import dataclass
from enum import Flag, auto

from gateway.config import parsers
from gateway.config.parsers import Choice, ListOf, boolean, forgiving, path, prose, seconds, whole
from gateway.config.settings import Dedup, Handling, SessionPolicy
from gateway.gate.modes import RespondTo
from gateway.model.egress import Egress


class Scope(Flag):
    """Which commands a setting matters to."""

    SERVICE = auto()
    WORKER = auto()
    AGENT = auto()
    ALL = SERVICE | WORKER | AGENT


@dataclass(frozen=True)
class Setting:
    variable: str
    parse: parsers.Parser
    default: str | None
    help: str
    scope: Scope = Scope.AGENT
    default_means: str = ""
    """Words for a default that depends on other things, such as "the current folder"."""
    aliases: tuple[str, ...] = ()
    secret: bool = False
    has_file: bool = False
    """Whether `VARIABLE_FILE` can name a file that holds the value."""
    has_flag: bool = True
    hidden: bool = False
    keeps_empty: bool = False
    """Whether an empty value counts as set. For other settings it means unset."""
    per_channel: bool = False
    """Whether a channel file may set it. Code reads such a setting through `AgentSettings.for_channel`."""

    @property
    def key(self) -> str:
        """The variable without its prefix, in lower case: how the code names the setting."""
        name = self.variable.removeprefix("BUZZ_")
        return name.removeprefix("ACP_").removeprefix("GATEWAY_").lower()

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def description(self) -> str:
        text = self.help
        if isinstance(self.parse, parsers.Choice):
            text += f" One of {', '.join(f'`{word}`' for word in self.parse.words)}."
        return f"{text} Per channel." if self.per_channel else text

    @property
    def file_form(self) -> "Setting":
        help = f"A file that holds `{self.variable}`."
        return Setting(f"{self.variable}_FILE", parsers.path, None, help, self.scope)


_DAY = 86_400
_SERVICE, _WORKER = Scope.SERVICE, Scope.WORKER
_PERMISSION_MODES = ("default", "auto", "accept-edits", "bypass-permissions", "dont-ask", "plan")
_duration = seconds()
_positive_duration = seconds(zero=None)
_words = ListOf(str)

# A table reads better than the formatter's one argument to a line.
# fmt: off
SECTIONS: dict[str, tuple[Setting, ...]] = {
    "Identity and relay": (
        Setting("BUZZ_PRIVATE_KEY", parsers.private_key, None, "The agent's key: 64 hex digits or an nsec.",
                default_means="required", aliases=("BUZZ_ACP_PRIVATE_KEY",), secret=True, has_file=True),
        Setting("BUZZ_AUTH_TAG", forgiving(parsers.string_array), None,
                "The owner's attestation of this key, as a JSON array. If it verifies, it names the owner.",
                secret=True, has_file=True),
        Setting("BUZZ_ACP_AGENT_OWNER", parsers.public_key, None,
                "The owner's public key, hex or npub. A valid attestation outranks it."),
        Setting("BUZZ_ACP_DISPLAY_NAME", prose, None, "The agent's name, in commands and as git author."),
        Setting("BUZZ_GATEWAY_AGENT_NAME", parsers.agent_name, "default",
                "A single agent's name in `status`, logs and metrics."),
        Setting("BUZZ_RELAY_URL", parsers.relay_url, "ws://localhost:3000", "The relay's public address."),
        Setting("BUZZ_GATEWAY_RELAY_DIAL", parsers.relay_url, None,
                "Where to connect, such as `ws://relay:3000`. `Host` and signed URLs stay public.",
                default_means="the relay URL"),
        Setting("BUZZ_GATEWAY_CA_FILE", path, None,
                "PEM certificates of private authorities to trust for the relay, besides the system's."),
        Setting("BUZZ_GATEWAY_RELAY_KIND", Choice(("auto", "buzz", "plain")), "auto",
                "Whether the relay is Buzz or a plain NIP-01 relay."),
        Setting("BUZZ_ACP_REPLAY_FLOOR", forgiving(whole(high=2**64 - 1)), None,
                "Unix time to catch up from, at most 900 s before the start. A future time is ignored."),
        Setting("BUZZ_GATEWAY_RECONCILE_INTERVAL", _positive_duration, "60",
                "Seconds between checks of the live stream against the relay's store."),
        Setting("BUZZ_ACP_EVENT_BUFFER", forgiving(whole()), "256", "Length of the inbound event buffer."),
    ),
    "Who is answered": (
        Setting("BUZZ_ACP_RESPOND_TO", Choice(RespondTo), "owner-only", "Whose messages start a turn.",
                per_channel=True),
        Setting("BUZZ_ACP_RESPOND_TO_ALLOWLIST", _words, None,
                "The public keys, hex or npub, that `allowlist` mode admits besides the owner's.",
                per_channel=True),
        Setting("BUZZ_GATEWAY_TEAM_CHANNEL", parsers.channel_uuid, None,
                "A private channel that the agent is in, by UUID. In `allowlist` mode its people count as listed.",
                per_channel=True),
        Setting("BUZZ_ACP_ALLOWED_RESPOND_TO", ListOf(Choice(RespondTo)), None,
                "The modes that may be chosen. Any other stops the start.", default_means="all"),
        Setting("BUZZ_GATEWAY_ALLOWLIST_DMS", boolean, "false", "Listed keys may use direct messages too.",
                per_channel=True),
        Setting("BUZZ_GATEWAY_DENYLIST", ListOf(parsers.public_key), None,
                "Public keys that are never admitted, in any mode. The owner's is ignored."),
        Setting("BUZZ_GATEWAY_SIBLING_HOLD", _duration, "900", "Seconds an unproven author's event is held."),
        Setting("BUZZ_GATEWAY_ADMINS", ListOf(parsers.public_key), None,
                "Public keys that count as listed, may approve, and have the owner's commands but `!shutdown`."),
        Setting("BUZZ_GATEWAY_TELL_REFUSED", boolean, "false",
                "Tell a refused member of the channel whom to ask: once a day, and at most 20 people a day."),
        Setting("BUZZ_ACP_NO_IGNORE_SELF", boolean, "false", "Put the agent's own events to the gate too."),
        Setting("BUZZ_GATEWAY_LOOP_LIMIT", whole(), "20",
                "Turns in a row, per channel, that only agents asked for. 0 is no limit."),
    ),
    "What is heard": (
        Setting("BUZZ_ACP_SUBSCRIBE", Choice(("mentions", "all", "config")), "mentions",
                "Hear mentions, everything, or what the rule file selects."),
        Setting("BUZZ_ACP_KINDS", ListOf(whole()), None, "Event kinds, in place of the mode's own."),
        Setting("BUZZ_ACP_CHANNELS", _words, None, "Hear only these channels, by UUID.",
                default_means="all the agent is in"),
        Setting("BUZZ_GATEWAY_CHANNELS_DIR", path, None,
                "A folder of env files, each with settings for the channels that it names."),
        Setting("BUZZ_ACP_NO_MENTION_FILTER", boolean, "false", "In `mentions` mode, need no mention."),
        Setting("BUZZ_ACP_CONFIG", path, "./buzz-acp.toml", "The rule file, read in `config` mode."),
        Setting("BUZZ_GATEWAY_FOLLOW_THREADS", boolean, "false",
                "A person's untagged reply wakes an agent that spoke in that thread.", per_channel=True),
    ),
    "Workers": (
        Setting("BUZZ_ACP_AGENT_COMMAND", str, "goose", "The ACP program. No shell is used.", _WORKER),
        Setting("BUZZ_ACP_AGENT_ARGS", _words, "acp", "Its arguments. An empty value means none.", _WORKER,
                keeps_empty=True),
        Setting("BUZZ_GATEWAY_FALLBACKS", ListOf(path), None,
                "Env files, tried in order, that each override the command, model or login."),
        Setting("BUZZ_ACP_LAUNCH_PREFIX", parsers.launch_prefix, None,
                "A JSON array put before the command. Its first item is an absolute path.", _WORKER),
        Setting("BUZZ_GATEWAY_WORKSPACE", path, None, "The workers' working directory.", _WORKER,
                default_means="the current folder", per_channel=True),
        Setting("BUZZ_GATEWAY_REPOSITORY", parsers.remote, None,
                "A git URL or folder. Each thread works in its own checkout of it. An empty value means none.",
                keeps_empty=True, per_channel=True),
        Setting("BUZZ_GATEWAY_PASS_ENV", _words, None,
                "More variables that workers inherit: names, or patterns such as `JIRA_*`.", _WORKER),
        Setting("BUZZ_GATEWAY_WORKER_USER", str, None, "Run workers as this user.", _WORKER),
        Setting("BUZZ_GATEWAY_SHARE_KEY", boolean, "false",
                "Hand workers and their MCP servers the key, for the `buzz` CLI and signed commits."),
        Setting("BUZZ_GIT_IDENTITY", Choice(("agent", "user")), "agent", "Whose name is on git commits."),
        Setting("BUZZ_ACP_AGENTS", whole(1, 32), "1", "Turns that this agent runs at once, from 1 to 32."),
        Setting("BUZZ_ACP_LAZY_POOL", boolean, "false",
                "Start workers at the first message. Always on with `--agents-dir`."),
        Setting("BUZZ_ACP_IDLE_POOL_SLEEP", _duration, None,
                "Stop a lazy pool after this many idle seconds. 0 is never.",
                default_means="0; 300 with `--agents-dir`"),
        Setting("BUZZ_ACP_EXIT_AFTER_INACTIVITY", _duration, "0",
                "Stop the agent after this many seconds without a message. 0 is never."),
    ),
    "Sandbox": (
        Setting("BUZZ_GATEWAY_SANDBOX", parsers.on_or_off, "off",
                "`on` confines each worker with bubblewrap or Landlock, and keeps API keys out of it."),
        Setting("BUZZ_GATEWAY_SANDBOX_READ", ListOf(path), None, "More paths that such a worker may read."),
        Setting("BUZZ_GATEWAY_SANDBOX_WRITE", ListOf(path), None, "More paths that it may read and write."),
        Setting("BUZZ_GATEWAY_EGRESS", Egress.parse, "public",
                "What it may reach: `public`, `any`, `none`, or a list of hosts such as `*.example.com`.",
                per_channel=True),
    ),
    "Tools": (
        Setting("BUZZ_ACP_MCP_COMMAND", str, None, "An MCP server: one executable, with no arguments.",
                per_channel=True),
        Setting("BUZZ_GATEWAY_MCP_CONFIG", path, None, "More MCP servers, as an `mcpServers` JSON file.",
                per_channel=True),
        Setting("BUZZ_ACP_PERMISSION_MODE", Choice(_PERMISSION_MODES), "bypass-permissions",
                "What the agent may do without asking.", per_channel=True),
        Setting("BUZZ_GATEWAY_APPROVERS", ListOf(parsers.public_key), None,
                "Public keys that may approve a tool call, besides the owner's."),
        Setting("BUZZ_GATEWAY_APPROVAL_TIMEOUT", _positive_duration, "600",
                "Seconds that a request for approval waits."),
        Setting("BUZZ_GATEWAY_MAX_ATTACHMENT_BYTES", whole(), "20971520", "The largest attachment."),
        Setting("BUZZ_GATEWAY_ADVERTISE", boolean, "false",
                "Offer the agent's tools to this user's other local agents."),
    ),
    "Sessions": (
        Setting("BUZZ_ACP_MODEL", str, None, "The model for each new session.", default_means="the agent's",
                per_channel=True),
        Setting("BUZZ_ACP_EFFORT_LEVEL", str, None, "The reasoning effort.", default_means="the agent's",
                per_channel=True),
        Setting("BUZZ_ACP_SESSION_TITLE", prose, None, "The name that session titles start with."),
        Setting("BUZZ_ACP_SESSION_POLICY", Choice(SessionPolicy), "channel", "What shares one session.",
                per_channel=True),
        Setting("BUZZ_ACP_MAX_TURNS_PER_SESSION", whole(), "0",
                "Start a new session after this many turns. 0 is never."),
        Setting("BUZZ_GATEWAY_MAX_SESSIONS", whole(1), "8",
                "Live sessions for each agent. Unless set, at least BUZZ_ACP_AGENTS; if lower, it limits them."),
        Setting("BUZZ_GATEWAY_SESSION_IDLE", _duration, "1800",
                "Close a session unused for this many seconds. 0 is never."),
    ),
    "Prompts": (
        Setting("BUZZ_ACP_SYSTEM_PROMPT", prose, None, "The agent's own instructions.", has_file=True),
        Setting("BUZZ_ACP_TEAM_INSTRUCTIONS", prose, None, "Instructions that its team shares.",
                per_channel=True),
        Setting("BUZZ_ACP_NO_BASE_PROMPT", boolean, "false", "Leave out the built-in base prompt."),
        Setting("BUZZ_ACP_BASE_PROMPT_FILE", parsers.file_text, None, "A file to replace the base prompt."),
        Setting("BUZZ_ACP_INITIAL_MESSAGE", prose, None, "An extra first prompt in each new session."),
        Setting("BUZZ_ACP_HEARTBEAT_INTERVAL", seconds(least=10, most=_DAY, clamp=True), "0",
                "Seconds between unprompted turns, from 10 to 86400. 0 is never."),
        Setting("BUZZ_ACP_HEARTBEAT_PROMPT", prose, None, "The prompt of those turns.",
                default_means="built in", has_file=True),
        Setting("BUZZ_ACP_CONTEXT_MESSAGE_LIMIT", whole(0, 100), "12",
                "Earlier messages shown to the agent, from 0 to 100."),
        Setting("BUZZ_ACP_MEMORY", boolean, "true", "Show the agent its core memory."),
        Setting("BUZZ_ACP_NO_MEMORY", boolean, "false", "Do not show the agent its core memory."),
    ),
    "Turns": (
        Setting("BUZZ_ACP_MULTIPLE_EVENT_HANDLING", Choice(Handling), "steer",
                "What a message does to a running turn."),
        Setting("BUZZ_ACP_DEDUP", Choice(Dedup), "queue",
                "Keep or drop messages that arrive during a turn. `drop` implies `queue` handling."),
        Setting("BUZZ_ACP_IDLE_TIMEOUT", seconds(zero=1), None,
                "Seconds of silence that end a turn. Must be below the turn cap.",
                default_means="1500, or 90% of a lower turn cap"),
        Setting("BUZZ_ACP_TURN_TIMEOUT", seconds(zero=1), None, "The old name of `BUZZ_ACP_IDLE_TIMEOUT`.",
                hidden=True),
        Setting("BUZZ_ACP_MAX_TURN_DURATION", seconds(zero=60, most=7 * _DAY), "7200",
                "The turn cap, in seconds, up to 604800."),
        Setting("BUZZ_GATEWAY_RETRY_LIMIT", whole(), "10", "Retries before a dead letter."),
        Setting("BUZZ_GATEWAY_RETRY_DELAY", _positive_duration, "5",
                "Seconds before the first retry. The wait doubles, up to 60 times this."),
        Setting("BUZZ_GATEWAY_MAX_AGE", _positive_duration, "86400",
                "Seconds a message may wait before it is a dead letter."),
        Setting("BUZZ_GATEWAY_DAILY_TURNS", whole(), None, "The agent's daily budget of turns.",
                per_channel=True),
        Setting("BUZZ_GATEWAY_DAILY_TOKENS", whole(high=2**63 - 1), None, "Its daily budget of tokens.",
                per_channel=True),
        Setting("BUZZ_GATEWAY_DAILY_USD", parsers.amount, None, "Its daily budget of US dollars.",
                per_channel=True),
        Setting("BUZZ_GATEWAY_MONTHLY_USD", parsers.amount, None,
                "Its budget of US dollars for a calendar month.", per_channel=True),
        Setting("BUZZ_GATEWAY_PERSON_DAILY_USD", parsers.amount, None,
                "The daily budget of US dollars of each person but the owner.", per_channel=True),
    ),
    "What people see": (
        Setting("BUZZ_ACP_NO_PRESENCE", boolean, "false", "Do not show the agent as online."),
        Setting("BUZZ_ACP_NO_TYPING", boolean, "false", "Do not show the agent as typing."),
        Setting("BUZZ_GATEWAY_PROGRESS_AFTER", _duration, "300",
                "Seconds before a long turn or wait gets a progress card. 0 is never."),
        Setting("BUZZ_GATEWAY_TIMEZONE", parsers.time_zone, None,
                "The zone of schedules and of the times in notices, such as `Europe/Berlin`. Budgets stay in UTC.",
                default_means="the system's"),
        Setting("BUZZ_ACP_RELAY_OBSERVER", boolean, "false", "Send the owner an encrypted live view."),
        Setting("BUZZ_ACP_TURN_LIVENESS_SECS", seconds(least=5, most=_DAY, clamp=True), "10",
                "Seconds between the live view's signs of life, from 5 to 86400. 0 is never."),
    ),
    "Service": (
        Setting("BUZZ_GATEWAY_DATA_DIR", path, None, "The folder of the SQLite store.", _SERVICE,
                default_means="`buzz-gateway` in the user's state folder"),
        Setting("BUZZ_GATEWAY_DATABASE_URL", parsers.database_url, None, "`postgresql://…`, for replicas.",
                _SERVICE, default_means="SQLite", secret=True, has_file=True),
        Setting("BUZZ_GATEWAY_AGENTS_DIR", path, None, "A folder with one `NAME.env` for each agent.",
                _SERVICE),
        Setting("BUZZ_GATEWAY_MAX_WORKERS", whole(1), "16",
                "Workers for all agents together. A single agent may always have BUZZ_ACP_AGENTS.", _SERVICE),
        Setting("BUZZ_GATEWAY_LISTEN", parsers.listen_address, "127.0.0.1:9464",
                "The address of `/metrics`, `/healthz` and `/readyz`, or `off`.", _SERVICE),
        Setting("BUZZ_GATEWAY_STOP_GRACE", _duration, "20", "Seconds that a stop waits for running turns.",
                _SERVICE),
        Setting("BUZZ_GATEWAY_LOG_LEVEL", Choice(("debug", "info", "warning", "error"), warn="warning"), None,
                "How much is logged.", _SERVICE, default_means="the level in `RUST_LOG`, else info"),
        Setting("BUZZ_GATEWAY_LOG_FORMAT", Choice(("auto", "json", "text")), "auto", "The form of log lines.",
                _SERVICE),
        Setting("BUZZ_GATEWAY_KEEP_FINISHED", _duration, "604800",
                "Seconds that finished messages are kept.", _SERVICE),
        Setting("BUZZ_GATEWAY_KEEP_DEAD", _duration, "2592000", "Seconds that dead letters are kept.",
                _SERVICE),
        Setting("BUZZ_GATEWAY_KEEP_TURNS", _duration, "34560000",
                "Seconds that turns are kept for `history` and `usage`.", _SERVICE),
        Setting("BUZZ_GATEWAY_CONSOLE_TOKEN", str, None, "The login of `buzz-gateway console`.", _SERVICE,
                default_means="random", secret=True, has_file=True),
    ),
    "Set by launchers": (
        Setting("BUZZ_MANAGED_AGENT_START_NONCE", str, None, "Echoed in the live view's lifecycle frames.",
                has_flag=False),
        Setting("RUST_LOG", str, None, "Read for its level only.", _SERVICE, has_flag=False),
        Setting("BUZZ_API_TOKEN", str, None, "Accepted and ignored.", aliases=("BUZZ_ACP_API_TOKEN",),
                secret=True, has_flag=False),
        Setting("BUZZ_ACP_SETUP_PAYLOAD", str, None,
                "The desktop app's setup mode, which is not offered. It stops the start.",
                secret=True, has_flag=False),
    ),
}
# fmt: on


def forms(setting: Setting) -> tuple[Setting, ...]:
    """The setting, and its `_FILE` form if it has one."""
    return (setting, setting.file_form) if setting.has_file else (setting,)


SETTINGS = {setting.key: setting for section in SECTIONS.values() for setting in section}
BY_VARIABLE = {
    name: form
    for setting in SETTINGS.values()
    for form in forms(setting)
    for name in (form.variable, *form.aliases)
}
