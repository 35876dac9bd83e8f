"""The settings as the rest of the gateway sees them: checked, resolved, and with every file already read.

Two loads of unchanged sources compare equal, which is how a reload knows which agents have changed.
Durations are in seconds.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from gateway.model.program import Program

if TYPE_CHECKING:
    from collections.abc import Mapping
    from zoneinfo import ZoneInfo

    from gateway.gate.modes import RespondTo
    from gateway.gate.rules import Rules
    from gateway.model.egress import Egress
    from gateway.model.repository import Repository
    from gateway.nostr.ids import ChannelId, Pubkey
    from gateway.nostr.keys import Keys


class Dedup(StrEnum):
    QUEUE = "queue"
    DROP = "drop"


class Handling(StrEnum):
    QUEUE = "queue"
    STEER = "steer"
    INTERRUPT = "interrupt"
    OWNER_INTERRUPT = "owner-interrupt"


class SessionPolicy(StrEnum):
    CHANNEL = "channel"
    THREAD = "thread"


@dataclass(frozen=True)
class ChannelFile:
    name: str
    """The file's name without its extension."""
    channels: frozenset[ChannelId]
    keys: frozenset[str]
    """The settings that it sets, by the catalogue's keys."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where the gateway's own files lie, as far as one agent's workers must be kept from them."""

    data_dir: Path
    launches: Path
    """The folder of its workers' own homes."""
    repositories: Path
    """The folder of its mirrors and checkouts."""
    secrets: tuple[Path, ...]
    """What a sandboxed worker must not read, besides the data folder and the agent's `secret_files`."""
    sources: tuple[Path, ...]
    """The other files that settings are read from, which it must not change."""
    workspaces: tuple[Path, ...] = ()
    """Workspaces, its own or other agents', that lie among the paths that it is granted."""


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    """What belongs to the process, and not to one of its agents."""

    data_dir: Path
    database_url: str | None = field(repr=False)
    listen: tuple[str, int] | None
    listen_chosen: bool
    """Whether the operator named the address, so that failing to bind it is an error."""
    agents_dir: Path | None
    stop_grace: float
    max_workers: int
    log_level: str
    """debug, info, warning or error."""
    log_format: Literal["auto", "json", "text"]
    keep_finished: float
    keep_dead: float
    keep_turns: float
    console_token: str | None = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """Enough to start a worker, with no key and no relay."""

    agent_command: str
    agent_args: tuple[str, ...]
    launch_prefix: tuple[str, ...]
    worker_env: Mapping[str, str] = field(repr=False)
    """A worker's whole environment. It never holds a signing key."""
    workspace: Path
    worker_user: str | None


@dataclass(frozen=True, kw_only=True)
class AgentSettings(WorkerSettings):
    """One identity and how it behaves. A duration or limit of 0 switches its feature off."""

    name: str
    keys: Keys
    owner: Pubkey | None
    auth_tag: tuple[str, ...] | None = field(repr=False)
    """Present only if it verifies for `keys`."""
    warnings: tuple[str, ...] = ()
    """Faults in these settings that the agent runs in spite of. `status` shows them, and `check` fails."""

    relay_url: str
    """ws:// or wss://, with no trailing slash."""
    relay_dial: str | None
    relay_proxy: str | None = field(repr=False)
    """The URL of the HTTP proxy that applies to this relay. It may hold a password."""
    relay_authorities: str = field(repr=False)
    """PEM certificates to trust besides the system's."""
    relay_kind: Literal["auto", "buzz", "plain"]
    event_buffer: int
    replay_floor: int | None
    reconcile_interval: float

    respond_to: RespondTo
    respond_to_allowlist: frozenset[Pubkey]
    allowlist_dms: bool
    denylist: frozenset[Pubkey]
    sibling_hold: float
    admins: frozenset[Pubkey]
    team_channel: ChannelId | None
    """None in a mode that has no list."""
    tell_refused: bool
    rules: Rules
    channels: frozenset[ChannelId] | None
    no_ignore_self: bool
    follow_threads: bool
    loop_limit: int

    dedup: Dedup
    multiple_event_handling: Handling
    session_policy: SessionPolicy
    idle_timeout: float
    max_turn_duration: float
    retry_limit: int
    retry_delay: float
    """The first retry's wait. Later ones double, up to 60 times this."""
    max_age: float
    daily_turns: int | None
    daily_tokens: int | None
    daily_usd: float | None
    monthly_usd: float | None
    person_daily_usd: float | None

    agents: int
    lazy_pool: bool
    idle_pool_sleep: float
    exit_after_inactivity: float
    share_key: bool
    git_identity: Literal["agent", "user"]
    secret_files: tuple[Path, ...]
    """The env, fallback, channel and key files behind these settings, which a worker must not read."""
    layout: Layout
    sandbox: bool
    sandbox_read: tuple[Path, ...]
    sandbox_write: tuple[Path, ...]
    egress: Egress
    repository: Repository | None

    mcp_command: str | None
    mcp_servers: tuple[dict[str, Any], ...] = field(repr=False)
    """In the shapes that ACP's `session/new` takes, with `${NAME}` expanded."""
    mcp_servers_as_written: tuple[dict[str, Any], ...] = field(default=(), repr=False)
    """The same without the expansion, for showing."""
    mcp_variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The variables that were expanded. Any of them may be a secret."""
    advertise: bool
    permission_mode: str
    """As ACP spells it, such as `bypassPermissions`."""
    approvers: frozenset[Pubkey]
    approval_timeout: float
    max_attachment_bytes: int

    model: str | None
    effort_level: str | None
    fallbacks: tuple[Program, ...] = ()
    session_title: str | None
    max_turns_per_session: int
    max_sessions: int
    session_idle: float

    system_prompt: str | None
    team_instructions: str | None
    no_base_prompt: bool
    base_prompt: str | None
    """None stands for the built-in one, as it does in `heartbeat_prompt`."""
    initial_message: str | None
    heartbeat_interval: float
    heartbeat_prompt: str | None
    context_message_limit: int
    memory: bool

    display_name: str | None
    presence: bool
    typing: bool
    progress_after: float
    timezone: ZoneInfo
    relay_observer: bool
    turn_liveness_secs: float
    start_nonce: str | None

    channels_dir: Path | None
    by_channel: Mapping[ChannelId, AgentSettings] = field(default_factory=dict, repr=False)
    """The settings of each channel that has a file. Read them with `for_channel`."""
    channel_file: ChannelFile | None = None
    """The file that these settings obey. None in the agent's own."""

    def for_channel(self, channel: ChannelId | None) -> AgentSettings:
        """What is in force in a channel. None stands for no channel, as in a heartbeat."""
        return self.by_channel.get(channel, self) if channel else self

    @cached_property
    def of_channel_files(self) -> list[AgentSettings]:
        """The settings under each channel file, once for each file."""
        return list({id(settings): settings for settings in self.by_channel.values()}.values())

    @property
    def team_channels(self) -> set[ChannelId]:
        """The agent's own, and those of its channel files."""
        return {each.team_channel for each in (self, *self.of_channel_files) if each.team_channel}

    @property
    def has_dollar_budget(self) -> bool:
        every = (self, *self.of_channel_files)
        return any(each.daily_usd or each.monthly_usd or each.person_daily_usd for each in every)

    @property
    def deciders(self) -> list[Pubkey]:
        """Who may approve a request, with the owner first."""
        others = sorted((self.approvers | self.admins) - self.denylist)
        return list(dict.fromkeys([self.owner, *others] if self.owner else others))

    @cached_property
    def programs(self) -> tuple[Program, ...]:
        """What the agent's workers may run, in order of preference: its own program, then the fallbacks."""
        own = Program(
            name=Path(self.agent_command).name,
            command=self.agent_command,
            args=self.agent_args,
            model=self.model,
            effort=self.effort_level,
            env=self.worker_env,
        )
        return (own, *self.fallbacks)
