"""Fallback files, and what each inherits from the agent's own settings."""

import json

import pytest

from gateway.config.summary import summarise
from tests.config.loading import agent, configuration, problems, write
from tests.support.people import AGENT, OWNER, SIBLING

KEYS = {"ANTHROPIC_API_KEY": "first-key", "MOONSHOT_API_KEY": "other-key"}
PROVIDER = {"ANTHROPIC_BASE_URL": "https://proxy.example", "ANTHROPIC_MODEL": "opus"}
NEUTRAL = {"HOME": "/home/op", "JIRA_TOKEN": "j", "DISABLE_TELEMETRY": "1", "MAX_THINKING_TOKENS": "9"}
OWN = {
    "BUZZ_ACP_AGENT_COMMAND": "claude-agent-acp",
    "BUZZ_ACP_AGENT_ARGS": "--debug",
    "BUZZ_ACP_MODEL": "opus",
    "BUZZ_ACP_EFFORT_LEVEL": "high",
    "BUZZ_GATEWAY_PASS_ENV": "JIRA_*,MOONSHOT_*",
    "BUZZ_GATEWAY_FALLBACKS": "spare.env",
    **KEYS,
    **PROVIDER,
    **NEUTRAL,
}


def fallback(text, **environ):
    write("spare.env", text)
    return agent(**OWN | environ).programs[1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("BUZZ_ACP_MODEL=haiku", ("claude-agent-acp", ("--debug",), "haiku", "high")),
        ("BUZZ_ACP_AGENT_ARGS=", ("claude-agent-acp", (), "opus", "high")),
        (
            "BUZZ_ACP_AGENT_COMMAND=/old/claude-code-acp",
            ("/old/claude-code-acp", ("--debug",), "opus", "high"),
        ),
        ("BUZZ_ACP_AGENT_COMMAND=codex-acp", ("codex-acp", ("acp",), None, None)),
        (
            "BUZZ_ACP_AGENT_COMMAND=x\nBUZZ_ACP_AGENT_ARGS=a,b\nBUZZ_ACP_EFFORT_LEVEL=low",
            ("x", ("a", "b"), None, "low"),
        ),
    ],
)
def test_arguments_model_and_effort_are_inherited_only_by_the_same_agent(text, expected):
    program = fallback(text)

    assert (program.command, program.args, program.model, program.effort) == expected


@pytest.mark.parametrize(
    ("text", "env"),
    [
        ("BUZZ_ACP_MODEL=haiku", KEYS | PROVIDER),
        ("ANTHROPIC_API_KEY=second", PROVIDER | {"ANTHROPIC_API_KEY": "second"}),
        ("CLAUDE_CODE_OAUTH_TOKEN=t", PROVIDER | {"CLAUDE_CODE_OAUTH_TOKEN": "t"}),
        ("CLAUDE_CONFIG_DIR=/spare", PROVIDER | {"CLAUDE_CONFIG_DIR": "/spare"}),
        ("HOME=/spare", PROVIDER | {"HOME": "/spare"}),
        ("ANTHROPIC_BASE_URL=https://b.example", PROVIDER | {"ANTHROPIC_BASE_URL": "https://b.example"}),
        ("ANTHROPIC_API_KEY=", PROVIDER | {"MOONSHOT_API_KEY": "other-key"}),
        ("BUZZ_ACP_AGENT_COMMAND=codex-acp\nOPENAI_API_KEY=o", {"OPENAI_API_KEY": "o"}),
        ("BUZZ_ACP_AGENT_COMMAND=opencode", {}),
    ],
)
def test_another_login_or_program_gets_none_of_the_first_ones_credentials(text, env):
    assert fallback(text).env == NEUTRAL | env


def test_other_arguments_for_a_launcher_are_another_program():
    program = fallback("BUZZ_ACP_AGENT_ARGS=codex-acp", BUZZ_ACP_AGENT_COMMAND="npx")

    assert (program.model, program.env) == (None, NEUTRAL)


def test_fallbacks_keep_their_order_beat_flags_and_share_no_secret():
    files = (write("b.env", "\ufeffexport OPENAI_API_KEY='b'\r\n"), write("a.env", "BUZZ_ACP_MODEL=a"))
    given = {"flags": {"BUZZ_ACP_MODEL": "flag"}, "BUZZ_GATEWAY_FALLBACKS": "b.env, a.env"}

    loaded = agent(**given)

    assert [(each.name, each.model, each.env.get("OPENAI_API_KEY")) for each in loaded.programs] == [
        ("goose", "flag", None),
        ("b", "flag", "b"),
        ("a", "a", None),
    ]
    assert len({*loaded.programs, *agent(**given).programs}) == 3
    assert set(loaded.secret_files) == set(files)
    write("b.env", "OPENAI_API_KEY=renewed")
    assert agent(**given) != loaded


@pytest.mark.parametrize(
    "line",
    [
        "BUZZ_ACP_RESPOND_TO=anyone",
        "BUZZ_GATEWAY_FALLBACKS=spare.env",
        "BUZZ_ACP_MODLE=haiku",
        f"BUZZ_PRIVATE_KEY={SIBLING.secret.hex()}",
        f"COPY={AGENT.secret.hex()}",
        f"OTHER={OWNER.nsec}",
        "no equals sign",
    ],
)
def test_anything_else_in_a_fallback_is_an_error_with_its_file_and_line(line):
    write("spare.env", f"BUZZ_ACP_MODEL=haiku\n{line}\n")

    (problem,) = problems(**OWN)

    assert "spare.env, line 2" in problem


def test_a_missing_fallback_is_named():
    assert "spare.env cannot be read" in problems(**OWN)[0]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("# nothing", "changes nothing"),
        ("ANTHROPIC_BASE_URL=https://b.example", "not inherit ANTHROPIC_API_KEY"),
    ],
)
def test_a_fallback_that_is_unlikely_to_help_gets_a_warning(text, said):
    write("spare.env", text)

    (warning,) = configuration(**OWN).warnings

    assert said in warning


def test_check_shows_a_fallback_without_its_secrets():
    write("spare.env", "BUZZ_ACP_AGENT_ARGS=--api-key,hunter2\nCLAUDE_CODE_OAUTH_TOKEN=hunter2")
    loaded = configuration(**OWN)

    (shown,) = summarise(loaded)["agents"][0]["fallbacks"]

    assert (shown["name"], shown["own_env"]) == ("spare", ["CLAUDE_CODE_OAUTH_TOKEN"])
    assert shown["withheld_env"] == sorted(KEYS)
    assert "hunter2" not in json.dumps(summarise(loaded)) + repr(loaded.agents[0].fallbacks)


def test_a_fallback_in_the_agents_folder_is_not_an_agent():
    write("agents/spare.env", "BUZZ_ACP_MODEL=haiku")
    write("agents/a.env", f"BUZZ_PRIVATE_KEY={SIBLING.nsec}\nBUZZ_GATEWAY_FALLBACKS=agents/spare.env")

    loaded = configuration(BUZZ_GATEWAY_AGENTS_DIR="agents")

    assert ([each.name for each in loaded.agents], loaded.broken) == (["a"], {})
    assert loaded.agents[0].programs[1].model == "haiku"
