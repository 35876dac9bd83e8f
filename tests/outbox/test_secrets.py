import base64
import hashlib
import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.secrets import in_configuration
from gateway.model.message import Destination, Purpose
from gateway.model.outcome import Failure, FailureKind
from gateway.model.screen import SCREEN, Stream
from gateway.nostr.attestation import attest
from gateway.nostr.identity import Identity
from gateway.outbox.compose import compose
from gateway.outbox.live_view.redaction import Redactor
from gateway.outbox.split import MAX_PART_BYTES
from tests.support.agent import agent_settings
from tests.support.people import AGENT, CHANNEL, OWNER, STRANGER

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
    "FORGE": "ghp_0123456789abcdefgh",
}
HARMLESS = {
    "MAX_THINKING_TOKENS": "100000000",
    "KEYBOARD_LAYOUT": "us-international",
    "JIRA_PROJECT_KEY": "PLATFORM",
    "OWNER_PUBKEY": OWNER.pubkey,
    "AUTH_METHOD": "oauth-personal",
    "SERVICE_KEY": __file__,
    "ANALYTICS": "postgresql://app:postgres@db/app?sslmode=verify-full",
}
SETTINGS = replace(
    agent_settings(),
    auth_tag=tuple(TAG),
    worker_env=ENVIRONMENT | HARMLESS,
    agent_args=("--api-key", "argument-key"),
)
SERVICE = SimpleNamespace(database_url="postgresql://me:db%2Fpassword@db/x", console_token="console-token")
REDACTOR = Redactor()
SECRETS = [
    *(HEX, HEX.upper(), AGENT.nsec, TAG[3], "sk-ant-0123456789", "proxy-password", "helper-token"),
    *('two\n"lines" long', r"two\n\"lines\" long", "argument-key"),
    *("ghp_0123456789abcdefgh", "db/password", "console-token"),
]


@pytest.fixture(autouse=True)
def _known():
    SCREEN.add(in_configuration(SERVICE, [SETTINGS]))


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
    text += f" for {hashlib.sha256().hexdigest()} on postgres, with sslmode=verify-full and "
    text += " ".join(value for value in HARMLESS.values() if "://" not in value)
    assert SCREEN.mask(text) == text
    assert not SCREEN.finds_secret_in(text.encode())


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_found_wherever_it_starts(secret):
    for start in range(17):
        assert SCREEN.mask(f"{'.' * start}{secret}") == f"{'.' * start}***"


@pytest.mark.parametrize(
    "before",
    [
        *("- name: BUZZ_PRIVATE_KEY\n          value: ", "buzz-acp --private-key ", "NOSTR_PRIVKEY="),
        *("BUZZ_PRIVATE_KEY=0x", "buzz_private_key          = "),
    ],
)
def test_another_agents_hex_key_is_known_by_what_stands_before_it(before):
    text = before + STRANGER.secret.hex()

    assert (SCREEN.mask(text), SCREEN.finds_secret_in(text.encode())) == (f"{before}***", True)


def test_neither_a_split_post_nor_a_cut_error_keeps_a_part_of_a_secret():
    text = "." * (MAX_PART_BYTES - 60) + HEX + "." * 100
    post = compose(Identity(AGENT), Purpose.REPLY, text, Destination(CHANNEL))

    assert "".join(part.content for part in post.parts).strip(".") == "***"
    assert Failure(FailureKind.ERROR, "." * 470 + HEX).detail.strip(".") == "***"
    assert Identity(AGENT).sign(40003, f"An edit: {HEX}").content == "An edit: ***"


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-32-be"),
        lambda text: b"data: " + base64.encodebytes(text.encode()),
        lambda text: b"x" + base64.urlsafe_b64encode(text.encode("utf-16")),
    ],
    ids=["utf-8", "utf-16", "utf-32", "base64", "both"],
)
def test_a_secret_is_found_in_a_file_however_it_is_encoded(encode):
    others = [f"BUZZ_PRIVATE_KEY={STRANGER.nsec}", f'BUZZ_ACP_PRIVATE_KEY="{STRANGER.secret.hex()}"']
    for secret in (*SECRETS, *others):
        assert SCREEN.finds_secret_in(encode(f"Some notes.\n{secret}"))
    assert not SCREEN.finds_secret_in(encode(f"sha256: {STRANGER.secret.hex()}"))
    assert SCREEN.finds_secret_in(b"raw " + AGENT.secret)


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
    text, stream = f"< {secret} > and so on", Stream(SCREEN)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    shown = "".join(map(stream.feed, pieces)) + stream.flush()

    assert shown.replace("*", "").replace("nsec1", "") == "<  > and so on"


def test_a_secret_is_masked_on_both_sides_of_an_interruption():
    for cut in range(len(HEX)):
        stream = Stream(SCREEN)
        shown = stream.feed(HEX[:cut]) + stream.flush() + stream.feed(HEX[cut:]) + stream.flush()
        assert not any(piece in shown for piece in pieces_of(HEX))


@pytest.mark.parametrize("method", ["session/new", "session/load", "session/resume"])
def test_mcp_servers_lose_their_values_and_their_secrets_are_learnt(method):
    redactor = Redactor()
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


def test_no_field_of_a_log_line_shows_a_secret():
    script = """
import logging, structlog
from gateway.model.screen import SCREEN
from gateway.telemetry.logs import configure_logs
SCREEN.add(["a-known-secret"])
configure_logs("info", "json")
error = ValueError("a-known-secret")
structlog.get_logger().error("own", text="a-known-secret", nested=[{"error": error}], exc_info=error)
logging.getLogger("library").error("said %s", "a-known-secret")
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    own, library = map(json.loads, lines.splitlines())

    assert (own["text"], own["nested"], own["exception"]) == ("***", [{"error": "***"}], "ValueError: ***")
    assert library["event"] == "said ***"
