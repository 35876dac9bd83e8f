import base64
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.nostr.attestation import attest
from gateway.outbox.live_view.redaction import Redactor, Stream
from gateway.outbox.live_view.sensitive import in_settings
from tests.support.agent import agent_settings
from tests.support.people import AGENT, OWNER, STRANGER

TAG = attest(OWNER, AGENT.pubkey)
HEX = AGENT.secret.hex()
ENVIRONMENT = {
    "ANTHROPIC_API_KEY": "sk-ant-0123456789",
    "DEPLOY_PASSWORD": 'two\n"lines" long',
    "HTTPS_PROXY": "http://me:proxy-password@proxy.example",
    "BUZZ_AGENT_CONNECTION": '{"url": "x", "headers": [{"name": "a", "value": "Bearer helper-token"}]}',
    "GIT_AUTHOR_NAME": "Scout the Agent",
    "PATH": "/usr/local/bin",
    "USE_AUTH": "true",
}
SETTINGS = replace(
    agent_settings(), auth_tag=tuple(TAG), worker_env=ENVIRONMENT, agent_args=("--api-key", "argument-key")
)
REDACTOR = Redactor(in_settings(SETTINGS))
SECRETS = [
    *(HEX, HEX.upper(), AGENT.nsec, TAG[3], "sk-ant-0123456789", "proxy-password", "helper-token"),
    *('two\n"lines" long', r"two\n\"lines\" long", "argument-key"),
]


def pieces_of(secret, size=8):
    return [secret[at : at + size] for at in range(len(secret) - size + 1)]


@pytest.mark.parametrize("secret", [*SECRETS, STRANGER.nsec])
def test_a_secret_is_masked_in_keys_and_values(secret):
    assert REDACTOR.value({secret: [f"a {secret} b", 1]}, 1000) == {"***": ["a *** b", 1]}


@pytest.mark.parametrize("before", [b"", b"k", b"k="])
@pytest.mark.parametrize(
    "data", [AGENT.secret, HEX.encode(), AGENT.nsec.encode()], ids=["raw", "hex", "nsec"]
)
def test_the_key_is_masked_in_base64(before, data):
    shown = REDACTOR.value(base64.b64encode(before + data).decode(), 1000)
    assert "***" in shown
    assert len(shown) <= 11


def test_ordinary_text_is_kept():
    text = f"Scout the Agent, true to {OWNER.pubkey}, looks in /usr/local/bin"
    assert REDACTOR.value(text, 1000) == text


def test_any_connection_is_masked_by_its_name():
    shown = REDACTOR.value({"BUZZ_AGENT_CONNECTION": "x", "out": "A=1\nBUZZ_AGENT_CONNECTION={y}\nB=2"}, 99)
    assert shown == {"BUZZ_AGENT_CONNECTION": "***", "out": "A=1\nBUZZ_AGENT_CONNECTION=***\nB=2"}


def test_a_cut_leaves_no_part_of_a_secret():
    for keep in range(1, 80):
        shown = REDACTOR.value(f"..{HEX}{'.' * 200}{HEX}..", keep)
        head, _, tail = shown.split("…")
        assert set(head + tail) <= set(".*")


@given(st.sampled_from(SECRETS), st.lists(st.integers(0, 140), max_size=12).map(sorted))
def test_a_secret_in_pieces_is_masked_and_the_rest_is_kept(secret, cuts):
    text, stream = f"< {secret} > and so on", Stream(REDACTOR)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    shown = "".join(map(stream.feed, pieces)) + stream.flush()

    assert shown.replace("*", "").replace("nsec1", "") == "<  > and so on"


def test_a_secret_is_masked_on_both_sides_of_an_interruption():
    for cut in range(len(HEX)):
        stream = Stream(REDACTOR)
        shown = stream.feed(HEX[:cut]) + stream.flush() + stream.feed(HEX[cut:]) + stream.flush()
        assert not any(piece in shown for piece in pieces_of(HEX))


@pytest.mark.parametrize("method", ["session/new", "session/load", "session/resume"])
def test_mcp_servers_lose_their_values_and_their_secrets_are_learnt(method):
    redactor = Redactor([])
    env = [{"name": "PLAIN", "value": "short"}, {"name": "GH_TOKEN", "value": "variable-secret"}]
    servers = [
        {"name": "local", "args": ["--token=flag-secret"], "env": env},
        {
            "url": "https://x.example/?k=query-secret",
            "headers": [{"name": "A", "value": "Bearer head-secret"}],
        },
    ]
    request = {"method": method, "params": {"mcpServers": servers}}
    shown = json.dumps(redactor.value(redactor.without_server_secrets(request), 1000))

    assert "PLAIN" in shown
    assert "short" not in shown
    assert "secret" not in shown
    assert redactor.value("variable-secret head-secret", 1000) == "*** ***"
    assert env[0]["value"] == "short"
