"""Env, key, rule and MCP files, as people save them."""

import json
import os
import stat
from pathlib import Path

import pytest

from gateway.config.envfile import write_env_file
from gateway.config.summary import summarise
from tests.config.loading import TAG, TAG_JSON, agent, configuration, problems, write
from tests.support.people import AGENT, CHANNEL, OWNER, SIBLING, STRANGER, message

VALUES = {"BUZZ_AUTH_TAG": TAG_JSON, "BUZZ_ACP_DISPLAY_NAME": "Café desk", "JIRA_TOKEN": "a#b"}
RULE = '[[rules]]\nname = "a"\nchannels = "all"\n'


def lines(form):
    return "".join(form.format(*pair) + "\n" for pair in VALUES.items())


CLEAN = lines("{}={}")
SPELLINGS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "export": "#!/bin/sh\nset -a\n" + lines("export {}='{}'") + "export JIRA_TOKEN\nset +a",
    "double quotes": "".join(f"{k}={json.dumps(v, ensure_ascii=False)}\n" for k, v in VALUES.items()),
    "comments": "; it's for systemd\n\n" + lines("# about\n{}={} # why"),
    "spaces": lines("  {} = {}  "),
    "tag stripped by a shell": CLEAN.replace('"', ""),
    "nul": CLEAN.replace("desk", "de\0sk"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_an_env_file_means_the_same(spelling):
    clean = configuration(write("clean.env", CLEAN))
    other = configuration(write("other.env", SPELLINGS[spelling]))

    assert summarise(other) == summarise(clean)
    (loaded,) = other.agents
    assert (loaded.auth_tag, loaded.display_name) == (tuple(TAG), "Café desk")
    assert loaded.worker_env["JIRA_TOKEN"] == "a#b"


@pytest.mark.parametrize("tag", [f"'{TAG_JSON}'", json.dumps(TAG_JSON)])
def test_quotes_that_docker_leaves_on_are_removed(tag):
    loaded = agent(BUZZ_AUTH_TAG=tag, BUZZ_ACP_AGENTS='"2"')

    assert (loaded.auth_tag, loaded.agents) == (tuple(TAG), 2)


@pytest.mark.parametrize(
    "bad",
    [
        b'A="hunter2',
        b'A="hunter2\nBUZZ_ACP_AGENTS=2\nB=x"',
        b"hunter2",
        b"BUZZ_ACP_MODEL: hunter2",
        b"A=hunter2 \\",
        b"A=hunter2\xe9",
        b"BUZZ_ACP_SYSTEM_PROMPT=Say hunter2 in #general",
        b"BUZZ_GATEWAY_DATABASE_URL=hunter2",
    ],
)
def test_a_bad_line_is_named_by_file_and_number_but_not_quoted(bad):
    (problem,) = problems(write("a.env", b"# title\r\n\r\n" + bad + b"\n"))

    assert "a.env, line 3" in problem
    assert "hunter2" not in problem


def test_a_reference_is_kept_as_written_with_a_warning():
    loaded = configuration(write("a.env", "TOKEN=${HOME}"))

    assert loaded.agents[0].worker_env["TOKEN"] == "${HOME}"
    assert "not expanded" in loaded.warnings[0]


def test_an_env_file_from_a_pipe_survives_a_reload():
    reader, writer = os.pipe()
    os.write(writer, b"BUZZ_ACP_MODEL=piped")
    os.close(writer)

    models = [agent(Path(f"/dev/fd/{reader}")).model for _ in range(2)]

    os.close(reader)
    assert models == ["piped", "piped"]


@pytest.mark.parametrize("form", ["{}\r\n", "\ufeff# ours\n'{}'", "# ours\nBUZZ_PRIVATE_KEY={}\n"])
def test_a_key_file_is_a_bare_key_or_an_env_file(form):
    path = write("key", form.format(SIBLING.nsec))

    loaded = agent(flags={"BUZZ_PRIVATE_KEY_FILE": "key"})

    assert (loaded.keys, loaded.secret_files) == (SIBLING, (path,))


def test_a_prompt_file_may_be_one_mebibyte_and_no_more():
    write("base", "x" * 2**20)
    assert len(agent(BUZZ_ACP_BASE_PROMPT_FILE="base").base_prompt) == 2**20

    write("base", "x" * (2**20 + 1))
    assert "larger than" in problems(BUZZ_ACP_BASE_PROMPT_FILE="base")[0]


def test_written_env_file_is_private_bare_and_never_replaces_another():
    path = Path("new.env")
    write_env_file(path, VALUES)

    with pytest.raises(FileExistsError):
        write_env_file(path, {})
    assert path.read_text(encoding="utf-8") == CLEAN
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(Path().iterdir()) == [path]


@pytest.mark.parametrize("value", ["a\nB=c", "$a", "a #b", '"a"', "a ", "a\\b"])
def test_a_value_that_tools_would_read_differently_is_not_written(value):
    with pytest.raises(ValueError, match="NAME cannot go"):
        write_env_file(Path("new.env"), {"NAME": value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_buzz_acps_rule_file_loads(encoding):
    text = f"""
[[rules]]
name = "pages"
channels = ["{CHANNEL.upper()}"]
kinds = [9]
filter = 'str_contains(content, "P1") || str_starts_with(str::to_lowercase(content), "sev1")'
prompt_tag = "incident"

[[rules]]
name = "mentions"
channels = "all"
require_mention = true
"""
    write("buzz-acp.toml", text.replace("\n", "\r\n").encode(encoding))

    rules = agent(BUZZ_ACP_SUBSCRIBE="config").rules

    assert rules.match(message(STRANGER, "SEV1 now"), CHANNEL, mentioned=False) == "incident"
    assert rules.match(message(STRANGER, "hi"), CHANNEL, mentioned=True) == "mentions"
    assert rules.match(message(STRANGER, "hi"), CHANNEL, mentioned=False) is None
    assert rules == agent(BUZZ_ACP_SUBSCRIBE="config").rules


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RULE + RULE, "line 4: an earlier rule"),
        (RULE.replace('"all"', '"ALL"'), "line 1: this rule's channels"),
        (RULE.replace('"a"', '" "'), "needs a name"),
        (RULE + "kinds = [true]", "kinds"),
        (RULE + 'require_mention = "false"', "true or false"),
        (RULE + "filter = 'knd == 9'", "Did you mean `kind`?"),
        (RULE + "filter =\xa0'true'", "no-break"),
        (RULE.replace("[[rules]]", "[rules]"), "double brackets"),
        (RULE * 101, "The most is 100"),
        (f"[channel.{CHANNEL}]\nkinds = [9]", "but no rule"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_bad_rule_file_is_explained(text, cause):
    write("buzz-acp.toml", text)

    (problem,) = problems(BUZZ_ACP_SUBSCRIBE="config")

    assert "buzz-acp.toml" in problem
    assert cause in problem


@pytest.mark.parametrize(
    ("text", "said"), [("", "no rules"), (RULE + "require_mentions = true", "Did you mean require_mention?")]
)
def test_a_doubtful_rule_file_loads_with_a_warning(text, said):
    write("buzz-acp.toml", text)

    (warning,) = configuration(BUZZ_ACP_SUBSCRIBE="config").warnings

    assert said in warning


def mcp_file(**servers):
    return str(write("mcp.json", json.dumps({"mcpServers": servers})))


def test_mcp_servers_take_acps_shapes():
    path = mcp_file(
        a={"command": "npx", "args": ["-p", 80], "env": {"K": "v"}},
        b={"url": "https://b.example", "headers": {"H": "v"}},
        c={"type": "sse", "url": "https://c.example"},
        d={"command": "x", "disabled": True},
    )

    assert agent(BUZZ_GATEWAY_MCP_CONFIG=path).mcp_servers == (
        {"name": "a", "command": "npx", "args": ["-p", "80"], "env": [{"name": "K", "value": "v"}]},
        {"type": "http", "name": "b", "url": "https://b.example", "headers": [{"name": "H", "value": "v"}]},
        {"type": "sse", "name": "c", "url": "https://c.example", "headers": []},
    )


def test_every_bad_mcp_server_is_named():
    found = problems(BUZZ_GATEWAY_MCP_CONFIG=mcp_file(a={}, b={"command": "x", "args": "y"}, c={"url": 1}))

    assert [problem.split('"')[1] for problem in found] == ["a", "b", "c"]


def test_an_mcp_server_gets_the_key_only_when_it_is_shared():
    path = mcp_file(a={"command": "x", "env": {"K": AGENT.secret.hex()}})

    assert "signing key" in problems(BUZZ_GATEWAY_MCP_CONFIG=path)[0]
    assert agent(BUZZ_GATEWAY_MCP_CONFIG=path, BUZZ_GATEWAY_SHARE_KEY="true").mcp_servers


def test_an_mcp_server_with_a_name_that_is_taken_is_renamed():
    path = mcp_file(**{name: {"command": "x"} for name in ("buzz", "buzz-2", "dev", "other")})

    loaded = configuration(BUZZ_GATEWAY_MCP_CONFIG=path, BUZZ_ACP_MCP_COMMAND="/bin/dev.sh")

    assert [server["name"] for server in loaded.agents[0].mcp_servers] == [
        "buzz-3",
        "buzz-2",
        "dev-2",
        "other",
    ]
    assert [warning.split('"')[1] for warning in loaded.warnings] == ["buzz", "dev"]


@pytest.mark.parametrize(
    ("written", "value", "warned_of"),
    [
        ("Bearer ${FROM_FILE}/${INHERITED}", "Bearer ${INHERITED}\\1/e", None),
        ("${INHERITED:-d} ${UNSET:-a:-b} ${UNSET:-}", "e a:-b ", None),
        ("${EMPTY:-d}", "", None),
        ("$INHERITED ${env:INHERITED} ${1}", "$INHERITED ${env:INHERITED} ${1}", None),
        ("${BUZZ_ACP_AGENT_OWNER}", OWNER.pubkey, None),
        ("${UNSET}", "${UNSET}", "UNSET"),
        ("${BUZZ_PRIVATE_KEY}", "${BUZZ_PRIVATE_KEY}", "BUZZ_PRIVATE_KEY"),
        ("${COPY}", "${COPY}", "COPY"),
    ],
)
def test_variables_in_the_mcp_file_are_expanded_once_and_never_to_the_key(written, value, warned_of):
    path = mcp_file(
        a={"command": f"/{written}/", "args": [written], "env": {"K": written}},
        b={"url": f"https://b.example/{written}", "headers": {"H": written}},
    )
    environ = {"INHERITED": "e", "EMPTY": "", "COPY": AGENT.secret.hex(), "BUZZ_GATEWAY_SHARE_KEY": "true"}

    loaded = configuration(
        write("a.env", "FROM_FILE=${INHERITED}\\1"), BUZZ_GATEWAY_MCP_CONFIG=path, **environ
    )

    a, b = loaded.agents[0].mcp_servers
    assert (a["command"], a["args"], a["env"][0]["value"]) == (f"/{value}/", [value], value)
    assert (b["url"], b["headers"][0]["value"]) == (f"https://b.example/{value}", value)
    named = [warning.split()[1] for warning in loaded.warnings if warning.startswith("BUZZ_GATEWAY_MCP")]
    assert named == ([warned_of] if warned_of else [])


def test_what_was_expanded_is_never_shown():
    path = mcp_file(a={"command": "${S}", "args": ["${S}"]}, b={"url": "${URL}"})

    loaded = configuration(BUZZ_GATEWAY_MCP_CONFIG=path, S="hunter2", URL="https://b.example/hunter2")

    assert loaded.agents[0].mcp_servers[1]["url"] == "https://b.example/hunter2"
    assert "hunter2" not in json.dumps(summarise(loaded)) + repr(loaded)
    (problem,) = problems(BUZZ_GATEWAY_MCP_CONFIG=path, URL="hunter2")
    assert ('server "b"' in problem, "hunter2" in problem) == (True, False)
