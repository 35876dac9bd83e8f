"""Channel files, and the settings that are in force under them."""

import json

import pytest

from gateway.config.catalogue import SETTINGS
from gateway.config.summary import summarise
from tests.config.loading import agent, configuration, problems, write
from tests.support.people import AGENT, SIBLING, STRANGER

OPS, DEV, OTHER = (f"{digit * 8}-0000-4000-8000-00000000000a" for digit in "123")
FOLDER = {"BUZZ_GATEWAY_CHANNELS_DIR": "channels"}


def channel_file(name, channels, *lines):
    return write(f"channels/{name}.env", "\n".join([f"BUZZ_ACP_CHANNELS={channels}", *lines]))


def test_a_file_beats_even_a_flag_in_its_channels_and_in_no_other():
    path = channel_file(
        "ops",
        f"{OPS.upper()}, {DEV}",
        "BUZZ_ACP_MODEL=small",
        "BUZZ_ACP_EFFORT_LEVEL=",
        "BUZZ_GATEWAY_WORKSPACE=w",
    )

    loaded = agent(flags={"BUZZ_ACP_MODEL": "big"}, BUZZ_ACP_EFFORT_LEVEL="high", **FOLDER)

    assert [loaded.for_channel(id).model for id in (OPS, DEV, OTHER, None)] == [
        "small",
        "small",
        "big",
        "big",
    ]
    own = loaded.for_channel(OPS)
    assert (own.effort_level, own.workspace, own.channels) == ("high", path.parent.parent / "w", None)
    assert (own.channel_file.keys, own.rules) == ({"model", "workspace"}, loaded.rules)
    assert own.secret_files == loaded.secret_files == (path,)


@pytest.mark.parametrize("name", ["dev.env.txt", "DEV.ENV"])
def test_a_file_that_an_editor_has_misnamed_is_not_passed_over_in_silence(name):
    channel_file("ops", OPS)
    for each in (name, "old.env.bak"):
        write(f"channels/{each}", f"BUZZ_ACP_CHANNELS={DEV}")

    assert [name in text for text in configuration(**FOLDER).warnings if "is ignored" in text] == [True]


def test_a_repository_that_cannot_be_looked_at_is_a_warning():
    channel_file("ops", OPS, f"BUZZ_GATEWAY_REPOSITORY={'x' * 300}")

    assert any("File name too long" in text for text in configuration(**FOLDER).warnings)


def test_two_loads_are_equal_until_a_channel_file_changes():
    channel_file("ops", OPS, "BUZZ_ACP_MODEL=a")
    first = agent(**FOLDER)

    assert agent(**FOLDER) == first
    channel_file("ops", OPS, "BUZZ_ACP_MODEL=b")
    assert agent(**FOLDER) != first


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("BUZZ_ACP_AGENT_COMMAND=codex-acp", "cannot differ between channels"),
        (f"BUZZ_PRIVATE_KEY={SIBLING.nsec}", "cannot differ between channels"),
        ("BUZZ_ACP_SYSTEM_PROMPT_FILE=missing", "cannot differ between channels"),
        ("BUZZ_ACP_ALLOWED_RESPOND_TO=anyone", "cannot differ between channels"),
        ("BUZZ_ACP_RESPOND_TO=anyone", "not allowed by BUZZ_ACP_ALLOWED_RESPOND_TO"),
        ("BUZZ_ACP_RESPOND_TO=allowlist", "needs public keys"),
        ("BUZZ_GATEWAY_DAILY_TURNS=ten", "not a whole number"),
        ("BUZZ_GATEWAY_MCP_CONFIG=missing.json", "cannot be read"),
        ("BUZZ_ACP_CHANNELS=general", "not a channel's UUID"),
        ("model: small", "not NAME=value"),
    ],
)
def test_a_mistake_is_an_error_with_its_file_and_line(line, said):
    channel_file("ops", OPS, line)

    (problem,) = problems(BUZZ_ACP_ALLOWED_RESPOND_TO="owner-only,allowlist", **FOLDER)

    assert ("ops.env, line 2" in problem, said in problem, SIBLING.nsec in problem) == (True, True, False)


def test_a_channel_in_two_files_is_an_error_that_names_both():
    channel_file("a", f"{OPS},{OPS}")
    write("channels/b.env", f"# Both.\nBUZZ_ACP_CHANNELS={DEV},{OPS.replace('-', '')}")

    (problem,) = problems(**FOLDER)

    assert ("a.env, line 1" in problem, "b.env, line 2" in problem, OPS in problem) == (True, True, True)


def test_a_file_with_no_channel_or_a_missing_folder_is_an_error():
    assert "channels cannot be read" in problems(**FOLDER)[0]
    write("channels/all.env", "BUZZ_ACP_RESPOND_TO=anyone")
    assert "all.env, line 1: it names no channel" in problems(**FOLDER)[0]


def test_too_many_files_are_refused_unread():
    for number in range(1001):
        write(f"channels/{number}.env", "")

    (problem,) = problems(**FOLDER)

    assert "the most is 1,000" in problem


def test_only_what_a_file_itself_gets_wrong_draws_a_warning():
    channel_file("quiet", OPS, "BUZZ_ACP_RESPOND_TO=owner-only")
    channel_file("odd", DEV, "BUZZ_ACP_MODLE=small", "ANTHROPIC_API_KEY=k")
    listed = {"BUZZ_ACP_RESPOND_TO": "allowlist", "BUZZ_ACP_RESPOND_TO_ALLOWLIST": STRANGER.pubkey}

    warnings = configuration(BUZZ_ACP_CHANNELS=OPS, BUZZ_ACP_TURN_TIMEOUT="9", **listed, **FOLDER).warnings

    assert [text.split(": ")[0] for text in warnings] == [
        "BUZZ_ACP_TURN_TIMEOUT",
        *["The channel file odd"] * 3,
    ]
    assert all(word in str(warnings) for word in ("mean BUZZ_ACP_MODEL", "ANTHROPIC_API_KEY is ignored", DEV))


def test_check_shows_every_per_channel_setting_and_no_secret():
    write("mcp.json", json.dumps({"mcpServers": {"t": {"command": "t", "args": ["${TOKEN}", "${COPY}"]}}}))
    channel_file(
        "ops", OPS, "BUZZ_GATEWAY_MCP_CONFIG=mcp.json", "TOKEN=hunter2", f"COPY={AGENT.secret.hex()}"
    )
    loaded = configuration(BUZZ_ACP_MODEL="big", **FOLDER)

    (shown,) = summarise(loaded)["agents"][0]["channel_settings"]

    assert (shown["name"], shown["channels"], shown["overrides"]) == ("ops", [OPS], ["mcp_config"])
    assert (shown["model"], len(shown) - 3) == ("big", sum(each.per_channel for each in SETTINGS.values()))
    own = loaded.agents[0].for_channel(OPS)
    assert own.mcp_servers[0]["args"] == ["hunter2", "${COPY}"]
    assert "hunter2" not in json.dumps([summarise(loaded), own.worker_env]) + repr(loaded)


def test_a_bad_channel_file_breaks_only_the_agent_that_uses_it():
    channel_file("ops", "general")
    write("agents/a.env", f"BUZZ_PRIVATE_KEY={SIBLING.nsec}\nBUZZ_GATEWAY_CHANNELS_DIR=channels")
    write("agents/b.env", f"BUZZ_PRIVATE_KEY={STRANGER.nsec}")

    loaded = configuration(BUZZ_GATEWAY_AGENTS_DIR="agents")

    assert ([each.name for each in loaded.agents], list(loaded.broken)) == (["b"], ["a"])
