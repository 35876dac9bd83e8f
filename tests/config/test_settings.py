"""Each setting's default, value and bounds, and the rules between settings."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.catalogue import BY_VARIABLE, SECTIONS
from gateway.config.load import ConfigError, Sources, load, load_service, load_worker
from gateway.config.reference import with_fresh_tables
from gateway.gate.rules import EVERYTHING, MENTIONS, Rule, Rules
from gateway.nostr.keys import npub
from tests.config.loading import NOW, TAG, TAG_JSON, agent, configuration, problems, sources, write
from tests.support.people import AGENT, CHANNEL, OWNER, SIBLING, STRANGER

MENTIONS_ONLY = Rules((MENTIONS,))
NO_KEY = {"BUZZ_PRIVATE_KEY": ""}
CONFIG_MODE = {"BUZZ_ACP_SUBSCRIBE": "config"}
FILES = {
    "key": SIBLING.nsec + "\n",
    "tag": TAG_JSON,
    "text": "Be brief.\n",
    "url": "postgres://db/buzz\n",
    "rules": '[[rules]]\nname = "all"\nchannels = "all"',
    "mcp": '{"mcpServers": {"a": {"command": "b"}}}',
}


def mentions(**changes):
    return Rules((Rule(**vars(MENTIONS) | changes),))


# fmt: off
# Variable, field, default, text, value, and whatever else must be set for it to count.
TABLE = [
    ("BUZZ_PRIVATE_KEY", "keys", AGENT, SIBLING.secret.hex().upper(), SIBLING),
    ("BUZZ_ACP_PRIVATE_KEY", "keys", AGENT, SIBLING.nsec, SIBLING, NO_KEY),
    ("BUZZ_PRIVATE_KEY_FILE", "keys", AGENT, "key", SIBLING, NO_KEY),
    ("BUZZ_AUTH_TAG", "auth_tag", None, TAG_JSON, tuple(TAG)),
    ("BUZZ_AUTH_TAG_FILE", "auth_tag", None, "tag", tuple(TAG)),
    ("BUZZ_RELAY_URL", "relay_url", "ws://localhost:3000", "HTTPS://Buzz.Example/", "wss://buzz.example"),
    ("BUZZ_ACP_AGENT_OWNER", "owner", OWNER.pubkey, npub(STRANGER.pubkey), STRANGER.pubkey),
    ("BUZZ_ACP_AGENT_COMMAND", "agent_command", "goose", "codex-acp", "codex-acp"),
    ("BUZZ_ACP_AGENT_ARGS", "agent_args", ("acp",), " -c, ,x ", ("-c", "x")),
    ("BUZZ_ACP_AGENT_ARGS", "agent_args", ("acp",), "", ()),
    ("BUZZ_ACP_LAUNCH_PREFIX", "launch_prefix", (), '["/bin/nice","-n"]', ("/bin/nice", "-n")),
    ("BUZZ_ACP_MCP_COMMAND", "mcp_command", None, "buzz-dev-mcp", "buzz-dev-mcp"),
    ("BUZZ_ACP_AGENTS", "agents", 1, "32", 32),
    ("BUZZ_ACP_IDLE_TIMEOUT", "idle_timeout", 1500, "620", 620),
    ("BUZZ_ACP_TURN_TIMEOUT", "idle_timeout", 1500, "30", 30),
    ("BUZZ_ACP_TURN_TIMEOUT", "idle_timeout", 1500, "30", 40, {"BUZZ_ACP_IDLE_TIMEOUT": "40"}),
    ("BUZZ_ACP_MAX_TURN_DURATION", "max_turn_duration", 7200, "604800", 604800),
    ("BUZZ_ACP_MAX_TURN_DURATION", "idle_timeout", 1500, "600", 540),
    ("BUZZ_ACP_SYSTEM_PROMPT", "system_prompt", None, "Be kind.", "Be kind."),
    ("BUZZ_ACP_SYSTEM_PROMPT_FILE", "system_prompt", None, "text", "Be brief."),
    ("BUZZ_ACP_TEAM_INSTRUCTIONS", "team_instructions", None, " Share. ", "Share."),
    ("BUZZ_ACP_NO_BASE_PROMPT", "no_base_prompt", False, "true", True),
    ("BUZZ_ACP_BASE_PROMPT_FILE", "base_prompt", None, "text", "Be brief.", {"BUZZ_ACP_NO_BASE_PROMPT": "0"}),
    ("BUZZ_ACP_INITIAL_MESSAGE", "initial_message", None, "Hello", "Hello"),
    ("BUZZ_ACP_HEARTBEAT_INTERVAL", "heartbeat_interval", 0, "10", 10),
    ("BUZZ_ACP_HEARTBEAT_PROMPT", "heartbeat_prompt", None, "Look.", "Look."),
    ("BUZZ_ACP_HEARTBEAT_PROMPT_FILE", "heartbeat_prompt", None, "text", "Be brief."),
    ("BUZZ_ACP_TURN_LIVENESS_SECS", "turn_liveness_secs", 10, "0", 0),
    ("BUZZ_ACP_SUBSCRIBE", "rules", MENTIONS_ONLY, "all", Rules((EVERYTHING,))),
    ("BUZZ_ACP_KINDS", "rules", MENTIONS_ONLY, "9, 1", mentions(kinds={1, 9})),
    ("BUZZ_ACP_CHANNELS", "channels", None, CHANNEL.upper(), {CHANNEL}),
    ("BUZZ_ACP_CHANNELS", "rules", MENTIONS_ONLY, CHANNEL, mentions(channels={CHANNEL})),
    ("BUZZ_ACP_CHANNELS", "channels", None, "General", {"general"}, {"BUZZ_GATEWAY_RELAY_KIND": "plain"}),
    ("BUZZ_ACP_NO_MENTION_FILTER", "rules", MENTIONS_ONLY, "1", mentions(require_mention=False)),
    ("BUZZ_ACP_CONFIG", "rules", MENTIONS_ONLY, "rules", Rules((EVERYTHING,)), CONFIG_MODE),
    ("BUZZ_ACP_DEDUP", "dedup", "queue", "drop", "drop"),
    ("BUZZ_ACP_DEDUP", "multiple_event_handling", "steer", "drop", "queue"),
    ("BUZZ_ACP_MULTIPLE_EVENT_HANDLING", "multiple_event_handling", "steer", "OWNER_INTERRUPT",
     "owner-interrupt"),
    ("BUZZ_ACP_SESSION_POLICY", "session_policy", "channel", "thread", "thread"),
    ("BUZZ_ACP_NO_IGNORE_SELF", "no_ignore_self", False, "yes", True),
    ("BUZZ_ACP_CONTEXT_MESSAGE_LIMIT", "context_message_limit", 12, "0", 0),
    ("BUZZ_ACP_MAX_TURNS_PER_SESSION", "max_turns_per_session", 0, "5", 5),
    ("BUZZ_ACP_NO_PRESENCE", "presence", True, "TRUE", False),
    ("BUZZ_ACP_NO_TYPING", "typing", True, "true", False),
    ("BUZZ_ACP_MEMORY", "memory", True, "false", False),
    ("BUZZ_ACP_NO_MEMORY", "memory", True, "true", False),
    ("BUZZ_ACP_NO_MEMORY", "memory", True, "false", True, {"BUZZ_ACP_MEMORY": "true"}),
    ("BUZZ_ACP_MODEL", "model", None, "opus", "opus"),
    ("BUZZ_ACP_EFFORT_LEVEL", "effort_level", None, "high", "high"),
    ("BUZZ_ACP_SESSION_TITLE", "session_title", None, "Desk", "Desk"),
    ("BUZZ_ACP_DISPLAY_NAME", "display_name", None, "Desk", "Desk"),
    ("BUZZ_ACP_PERMISSION_MODE", "permission_mode", "bypassPermissions", "accept-edits", "acceptEdits"),
    ("BUZZ_ACP_PERMISSION_MODE", "permission_mode", "bypassPermissions", "dontAsk", "dontAsk"),
    ("BUZZ_ACP_RESPOND_TO", "respond_to", "owner-only", "anyone", "anyone"),
    ("BUZZ_ACP_RESPOND_TO_ALLOWLIST", "respond_to_allowlist", set(),
     f"{npub(SIBLING.pubkey)}, {STRANGER.pubkey.upper()}", {SIBLING.pubkey, STRANGER.pubkey},
     {"BUZZ_ACP_RESPOND_TO": "allowlist"}),
    ("BUZZ_ACP_ALLOWED_RESPOND_TO", "respond_to", "owner-only", "nobody,owner-only", "owner-only"),
    ("BUZZ_ACP_RELAY_OBSERVER", "relay_observer", False, "true", True),
    ("BUZZ_ACP_EXIT_AFTER_INACTIVITY", "exit_after_inactivity", 0, "90", 90),
    ("BUZZ_ACP_LAZY_POOL", "lazy_pool", False, "true", True),
    ("BUZZ_ACP_IDLE_POOL_SLEEP", "idle_pool_sleep", 0, "900", 900),
    ("BUZZ_ACP_EVENT_BUFFER", "event_buffer", 256, "0", 1),
    ("BUZZ_ACP_REPLAY_FLOOR", "replay_floor", None, str(NOW - 900), NOW - 900),
    ("BUZZ_MANAGED_AGENT_START_NONCE", "start_nonce", None, "n1", "n1"),
    ("BUZZ_GIT_IDENTITY", "git_identity", "agent", "user", "user"),
    ("RUST_LOG", "log_level", "info", "buzz_acp=trace,warn", "debug"),
    ("RUST_LOG", "log_level", "info", "hyper=debug,warn", "warning"),
    ("BUZZ_GATEWAY_LOG_LEVEL", "log_level", "info", "WARN", "warning", {"RUST_LOG": "debug"}),
    ("BUZZ_GATEWAY_LOG_FORMAT", "log_format", "auto", "json", "json"),
    ("BUZZ_GATEWAY_DATA_DIR", "data_dir", Path("/home/op/.local/state/buzz-gateway"), "/data", Path("/data")),
    ("BUZZ_GATEWAY_DATABASE_URL", "database_url", None, "postgresql://u:p@db/x", "postgresql://u:p@db/x"),
    ("BUZZ_GATEWAY_DATABASE_URL_FILE", "database_url", None, "url", "postgresql://db/buzz"),
    ("BUZZ_GATEWAY_LISTEN", "listen", ("127.0.0.1", 9464), "off", None),
    ("BUZZ_GATEWAY_LISTEN", "listen", ("127.0.0.1", 9464), "[::1]:80", ("::1", 80)),
    ("BUZZ_GATEWAY_LISTEN", "listen", ("127.0.0.1", 9464), ":80", ("0.0.0.0", 80)),
    ("BUZZ_GATEWAY_LISTEN", "listen_chosen", False, "127.0.0.1:9464", True),
    ("BUZZ_GATEWAY_STOP_GRACE", "stop_grace", 20, "0.5", 0.5),
    ("BUZZ_GATEWAY_MAX_WORKERS", "max_workers", 16, "3", 3),
    ("BUZZ_GATEWAY_KEEP_FINISHED", "keep_finished", 7 * 86400, "60", 60),
    ("BUZZ_GATEWAY_KEEP_DEAD", "keep_dead", 30 * 86400, "60", 60),
    ("BUZZ_GATEWAY_KEEP_TURNS", "keep_turns", 400 * 86400, "60", 60),
    ("BUZZ_GATEWAY_AGENT_NAME", "name", "default", "desk", "desk"),
    ("BUZZ_GATEWAY_RELAY_DIAL", "relay_dial", None, "ws://relay:3000/", "ws://relay:3000"),
    ("BUZZ_GATEWAY_RELAY_KIND", "relay_kind", "auto", "buzz", "buzz"),
    ("BUZZ_GATEWAY_RECONCILE_INTERVAL", "reconcile_interval", 60, ".2", 0.2),
    ("BUZZ_GATEWAY_SIBLING_HOLD", "sibling_hold", 900, "0", 0),
    ("BUZZ_GATEWAY_ALLOWLIST_DMS", "allowlist_dms", False, "on", True),
    ("BUZZ_GATEWAY_LOOP_LIMIT", "loop_limit", 20, "0", 0),
    ("BUZZ_GATEWAY_FOLLOW_THREADS", "follow_threads", False, "true", True),
    ("BUZZ_GATEWAY_WORKER_USER", "worker_user", None, "worker", "worker"),
    ("BUZZ_GATEWAY_SHARE_KEY", "share_key", False, "true", True),
    ("BUZZ_GATEWAY_MCP_CONFIG", "mcp_servers", (), "mcp",
     ({"name": "a", "command": "b", "args": [], "env": []},)),
    ("BUZZ_GATEWAY_DENYLIST", "denylist", set(), npub(SIBLING.pubkey), {SIBLING.pubkey}),
    ("BUZZ_GATEWAY_ADMINS", "admins", set(), npub(SIBLING.pubkey), {SIBLING.pubkey}),
    ("BUZZ_GATEWAY_TEAM_CHANNEL", "team_channel", None, CHANNEL.upper(), CHANNEL, {"BUZZ_ACP_RESPOND_TO": "allowlist"}),
    ("BUZZ_GATEWAY_TELL_REFUSED", "tell_refused", False, "yes", True),
    ("BUZZ_GATEWAY_APPROVERS", "approvers", set(), npub(SIBLING.pubkey), {SIBLING.pubkey}),
    ("BUZZ_GATEWAY_APPROVAL_TIMEOUT", "approval_timeout", 600, "1.5", 1.5),
    ("BUZZ_GATEWAY_MAX_ATTACHMENT_BYTES", "max_attachment_bytes", 20 * 2**20, "9", 9),
    ("BUZZ_GATEWAY_ADVERTISE", "advertise", False, "true", True),
    ("BUZZ_GATEWAY_MAX_SESSIONS", "max_sessions", 8, "2", 2),
    ("BUZZ_GATEWAY_SESSION_IDLE", "session_idle", 1800, "5", 5),
    ("BUZZ_GATEWAY_RETRY_LIMIT", "retry_limit", 10, "0", 0),
    ("BUZZ_GATEWAY_RETRY_DELAY", "retry_delay", 5, "0.01", 0.01),
    ("BUZZ_GATEWAY_MAX_AGE", "max_age", 86400, "7", 7),
    ("BUZZ_GATEWAY_DAILY_TURNS", "daily_turns", None, "3", 3),
    ("BUZZ_GATEWAY_DAILY_TOKENS", "daily_tokens", None, "5000000000", 5_000_000_000),
    ("BUZZ_GATEWAY_DAILY_USD", "daily_usd", None, "2.50", 2.5),
    ("BUZZ_GATEWAY_MONTHLY_USD", "monthly_usd", None, "250", 250),
    ("BUZZ_GATEWAY_PERSON_DAILY_USD", "person_daily_usd", None, "0.5", 0.5),
    ("BUZZ_GATEWAY_CONSOLE_TOKEN", "console_token", None, "hunter2", "hunter2"),
    ("BUZZ_GATEWAY_CONSOLE_TOKEN_FILE", "console_token", None, "url", "postgres://db/buzz"),
    ("BUZZ_GATEWAY_PROGRESS_AFTER", "progress_after", 300, "0", 0),
]
# fmt: on


def field_of(loaded, name):
    return getattr(loaded.service if hasattr(loaded.service, name) else loaded.agents[0], name)


@pytest.mark.parametrize("row", TABLE, ids=lambda row: f"{row[0]}-{row[1]}")
def test_setting_has_its_default_and_takes_its_value(row):
    variable, field, default, text, value, *others = row
    for name, content in FILES.items():
        write(name, content)

    assert field_of(configuration(), field) == default
    assert field_of(configuration(**{variable: text}, **dict(*others)), field) == value


def test_the_table_leaves_no_setting_out():
    tested_apart = {"BUZZ_API_TOKEN", "BUZZ_ACP_API_TOKEN", "BUZZ_ACP_SETUP_PAYLOAD"}
    tested_apart |= {"BUZZ_GATEWAY_AGENTS_DIR", "BUZZ_GATEWAY_WORKSPACE", "BUZZ_GATEWAY_PASS_ENV"}
    tested_apart |= {"BUZZ_GATEWAY_FALLBACKS", "BUZZ_GATEWAY_CHANNELS_DIR", "BUZZ_GATEWAY_CA_FILE"}
    tested_apart |= {setting.variable for setting in SECTIONS["Sandbox"]}
    tested_apart |= {"BUZZ_GATEWAY_TIMEZONE", "BUZZ_GATEWAY_REPOSITORY"}

    assert {row[0] for row in TABLE} | tested_apart == set(BY_VARIABLE)


def test_no_two_settings_share_a_flag():
    flags = [setting.flag for section in SECTIONS.values() for setting in section]

    assert len(set(flags)) == len(flags)


def test_an_empty_value_means_unset():
    kept = {"BUZZ_PRIVATE_KEY", "BUZZ_ACP_AGENT_OWNER", "BUZZ_ACP_AGENT_ARGS"}

    assert configuration(**dict.fromkeys(BY_VARIABLE.keys() - kept, " ")) == configuration()


@pytest.mark.parametrize(
    ("variable", "text", "cause"),
    [
        ("BUZZ_PRIVATE_KEY", "", "is not set"),
        ("BUZZ_PRIVATE_KEY", npub(AGENT.pubkey), "a public key"),
        ("BUZZ_PRIVATE_KEY", "0" * 64, "outside the range"),
        ("BUZZ_RELAY_URL", "buzz.example.com", "wss://"),
        ("BUZZ_RELAY_URL", "ws://host:port", "wss://"),
        ("BUZZ_ACP_AGENT_OWNER", "alice", "64 hex"),
        ("BUZZ_ACP_AGENTS", "33", "1 to 32"),
        ("BUZZ_ACP_AGENTS", "0", "1 to 32"),
        ("BUZZ_ACP_IDLE_TIMEOUT", "7200", "not below"),
        ("BUZZ_ACP_IDLE_TIMEOUT", "5m", "no unit"),
        ("BUZZ_ACP_MAX_TURN_DURATION", "604801", "too long"),
        ("BUZZ_ACP_HEARTBEAT_INTERVAL", "9", "too short"),
        ("BUZZ_ACP_TURN_LIVENESS_SECS", "4", "too short"),
        ("BUZZ_ACP_CONTEXT_MESSAGE_LIMIT", "101", "0 to 100"),
        ("BUZZ_ACP_KINDS", "9,x", "item 2"),
        ("BUZZ_ACP_SUBSCRIBE", "mention", "Did you mean mentions?"),
        ("BUZZ_ACP_NO_TYPING", "maybe", "true nor false"),
        ("BUZZ_ACP_RESPOND_TO", "allowlist", "needs public keys"),
        ("BUZZ_ACP_ALLOWED_RESPOND_TO", "anyone", "not allowed"),
        ("BUZZ_ACP_ALLOWED_RESPOND_TO", "owner-only,all", "item 2"),
        ("BUZZ_ACP_SYSTEM_PROMPT_FILE", "absent", "cannot be read"),
        ("BUZZ_ACP_LAUNCH_PREFIX", '["nice"]', "absolute"),
        ("BUZZ_ACP_SETUP_PAYLOAD", "{}", "not offered"),
        ("BUZZ_GIT_IDENTITY", "me", "agent, user"),
        ("BUZZ_GATEWAY_LISTEN", "host:70000", "HOST:PORT"),
        ("BUZZ_GATEWAY_DATABASE_URL", "mysql://db", "postgresql://"),
        ("BUZZ_GATEWAY_MAX_AGE", "nan", "not a number"),
        ("BUZZ_GATEWAY_RETRY_DELAY", "0", "more than 0"),
    ],
)
def test_bad_value_is_one_problem_that_names_the_setting_and_the_cause(variable, text, cause):
    (problem,) = problems(**{variable: text})

    assert variable in problem
    assert cause in problem


@pytest.mark.parametrize(
    ("variable", "text", "field", "value"),
    [
        ("BUZZ_ACP_IDLE_TIMEOUT", "0", "idle_timeout", 1),
        ("BUZZ_ACP_MAX_TURN_DURATION", "0", "max_turn_duration", 60),
        ("BUZZ_ACP_HEARTBEAT_INTERVAL", "99999", "heartbeat_interval", 86400),
        ("BUZZ_ACP_TURN_LIVENESS_SECS", "99999", "turn_liveness_secs", 86400),
        ("BUZZ_ACP_EVENT_BUFFER", "lots", "event_buffer", 256),
        ("BUZZ_ACP_REPLAY_FLOOR", str(NOW - 901), "replay_floor", NOW - 900),
        ("BUZZ_ACP_REPLAY_FLOOR", str(NOW + 1), "replay_floor", None),
        ("BUZZ_ACP_REPLAY_FLOOR", "soon", "replay_floor", None),
        ("BUZZ_ACP_CHANNELS", f"general,{CHANNEL}", "channels", {CHANNEL}),
        ("BUZZ_ACP_CHANNELS", "general", "channels", set()),
        ("BUZZ_ACP_RESPOND_TO_ALLOWLIST", "junk", "respond_to_allowlist", set()),
        ("BUZZ_AUTH_TAG", "junk", "auth_tag", None),
        ("BUZZ_AUTH_TAG", TAG_JSON.replace(OWNER.pubkey, STRANGER.pubkey), "owner", OWNER.pubkey),
    ],
)
def test_unusable_value_is_replaced_with_a_warning(variable, text, field, value):
    loaded = configuration(**{variable: text})

    assert field_of(loaded, field) == value
    assert [warning.partition(":")[0] for warning in loaded.warnings] == [variable]


@pytest.mark.parametrize(
    "pair",
    [
        {"BUZZ_ACP_SYSTEM_PROMPT": "a", "BUZZ_ACP_SYSTEM_PROMPT_FILE": "text"},
        {"BUZZ_ACP_NO_BASE_PROMPT": "true", "BUZZ_ACP_BASE_PROMPT_FILE": "text"},
        {"BUZZ_ACP_DEDUP": "drop", "BUZZ_ACP_MULTIPLE_EVENT_HANDLING": "steer"},
    ],
)
def test_clashing_pair_fails_in_one_source_and_yields_to_a_flag(pair):
    write("text", "b")
    first, second = pair

    (problem,) = problems(**pair)
    assert first in problem
    assert second in problem
    assert agent(flags={first: pair[first]}, **{second: pair[second]}) == agent(**{first: pair[first]})


def test_a_valid_attestation_outranks_the_named_owner():
    assert agent(BUZZ_AUTH_TAG=TAG_JSON, BUZZ_ACP_AGENT_OWNER=STRANGER.pubkey).owner == OWNER.pubkey


def test_the_live_view_stays_off_without_an_owner():
    assert not agent(BUZZ_ACP_AGENT_OWNER="", BUZZ_ACP_RELAY_OBSERVER="true").relay_observer


def test_flag_beats_environment_beats_later_file_beats_earlier_file():
    files = write("1.env", "BUZZ_ACP_MODEL=early"), write("2.env", "BUZZ_ACP_MODEL=late")

    assert agent(*files).model == "late"
    assert agent(*files, BUZZ_ACP_MODEL="").model == "late"
    assert agent(*files, BUZZ_ACP_MODEL="env").model == "env"
    assert agent(*files, BUZZ_ACP_MODEL="env", flags={"BUZZ_ACP_MODEL": "flag"}).model == "flag"


@pytest.mark.parametrize("secret", [AGENT.nsec, AGENT.secret.hex(), "postgresql://u:hunter2@db/x"])
def test_a_secret_in_the_wrong_setting_is_never_echoed(secret):
    said = []
    for variable in BY_VARIABLE:
        try:
            said += configuration(**{variable: secret + "!"}).warnings
        except ConfigError as error:
            said.append(str(error))

    assert len(said) > 50
    assert secret[10:24] not in "\n".join(said)


def test_secrets_stay_out_of_repr():
    given = sources(BUZZ_GATEWAY_DATABASE_URL="postgresql://u:hunter2@db", ANTHROPIC_API_KEY="hunter2")

    shown = repr((given, load(given)))

    assert not any(secret in shown for secret in ("hunter2", AGENT.nsec, AGENT.secret.hex()))


@given(st.dictionaries(st.sampled_from(sorted(BY_VARIABLE)), st.text("019-.,:[]\"'~ax\0é\udc80", max_size=9)))
def test_any_text_loads_or_is_reported(environ):
    try:
        assert configuration(**environ).service.data_dir.is_absolute()
    except ConfigError as error:
        assert error.problems  # noqa: PT017


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("BUZZ_PRIVAT_KEY", "BUZZ_PRIVATE_KEY"),
        ("BUZZ_ACP_RELAY_URL", "BUZZ_RELAY_URL"),
        ("BUZZ_GATEWAY_MODEL", "BUZZ_ACP_MODEL"),
        ("buzz_acp_agents", "BUZZ_ACP_AGENTS"),
    ],
)
def test_misspelt_name_gets_a_suggestion_and_its_value_goes_nowhere(name, meant):
    loaded = configuration(write("a.env", f"{name}=hunter2"))

    assert loaded.warnings == (f"{name} is not a setting, and is ignored. Did you mean {meant}?",)
    assert name not in loaded.agents[0].worker_env


def test_kinds_that_never_start_a_turn_get_a_warning():
    rules = write("rules.toml", '[[rules]]\nname = "a"\nchannels = "all"\nkinds = [9, 7, 20002]')
    for environ in ({"BUZZ_ACP_KINDS": "9,7,20002"}, {"BUZZ_ACP_CONFIG": str(rules), **CONFIG_MODE}):
        (warning,) = configuration(**environ).warnings
        assert warning.endswith("never start a turn. Remove 7, 20002.")


def test_the_desktop_apps_environment_loads_without_a_warning():
    loaded = configuration(
        RUST_LOG="buzz_acp=info",
        BUZZ_RELAY_URL="wss://buzz.example",
        BUZZ_AUTH_TAG=TAG_JSON,
        BUZZ_API_TOKEN="unused",
        BUZZ_ACP_AGENT_COMMAND="/apps/buzz-agent",
        BUZZ_ACP_AGENT_ARGS="",
        BUZZ_ACP_MCP_COMMAND="",
        BUZZ_ACP_AGENTS="10",
        BUZZ_ACP_MULTIPLE_EVENT_HANDLING="steer",
        BUZZ_ACP_DEDUP="queue",
        BUZZ_ACP_RELAY_OBSERVER="true",
        BUZZ_ACP_LAZY_POOL="true",
        BUZZ_ACP_IDLE_POOL_SLEEP="900",
        BUZZ_ACP_RESPOND_TO="owner-only",
        BUZZ_ACP_SYSTEM_PROMPT='"Desk" answers\nin #help, and says "hi"',
        BUZZ_ACP_SESSION_TITLE="Desk",
        BUZZ_ACP_DISPLAY_NAME="Desk",
        BUZZ_MANAGED_AGENT="instance",
        BUZZ_MANAGED_AGENT_START_NONCE="n1",
        BUZZ_AGENT_PROVIDER="anthropic",
        NOSTR_PRIVATE_KEY=AGENT.nsec,
        GOOSE_MODE="auto",
        MCP_HOOK_SERVERS="*",
    )

    (desk,) = loaded.agents
    assert loaded.warnings == ()
    assert (desk.agents, desk.agent_args, desk.mcp_command, desk.relay_observer) == (10, (), None, True)
    assert desk.system_prompt == '"Desk" answers\nin #help, and says "hi"'
    assert set(desk.worker_env) == {"HOME", "BUZZ_AGENT_PROVIDER", "GOOSE_MODE", "MCP_HOOK_SERVERS"}


def test_service_and_worker_settings_need_no_key_and_ignore_the_agents_mistakes():
    given = Sources(
        environ={"XDG_STATE_HOME": "/state", "BUZZ_ACP_AGENTS": "x", "BUZZ_ACP_AGENT_COMMAND": "a"}
    )

    assert load_service(given).data_dir == Path("/state/buzz-gateway")
    assert (load_worker(given).agent_command, load_worker(given).workspace) == ("a", Path.cwd())


@pytest.mark.parametrize(
    ("lazy", "sleep", "interval", "is_skipped"),
    [
        ("1", "300", "3600", True),
        ("1", "300", "60", False),
        ("1", "0", "3600", False),
        ("0", "300", "3600", False),
    ],
)
def test_a_heartbeat_that_a_sleeping_pool_would_skip_is_warned_of(lazy, sleep, interval, is_skipped):
    found = configuration(
        BUZZ_ACP_LAZY_POOL=lazy, BUZZ_ACP_IDLE_POOL_SLEEP=sleep, BUZZ_ACP_HEARTBEAT_INTERVAL=interval
    )

    assert any("HEARTBEAT_INTERVAL" in each and "schedule" in each for each in found.warnings) is is_skipped


@pytest.mark.parametrize(("system", "used"), [("Asia/Tokyo", "Asia/Tokyo"), (None, "UTC"), ("Mars", "UTC")])
def test_the_time_zone_is_the_systems_unless_it_is_set(monkeypatch, system, used):
    monkeypatch.setattr("tzlocal.get_localzone_name", lambda: system)

    assert agent().timezone.key == used
    assert agent(BUZZ_GATEWAY_TIMEZONE="europe/berlin").timezone.key == "Europe/Berlin"
    assert "'Berlin' is not a time zone" in problems(BUZZ_GATEWAY_TIMEZONE="Berlin")[0]


def test_the_reference_page_is_fresh():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")

    assert page == with_fresh_tables(page), "Run: python -m gateway.config.reference docs/configuration.md"
