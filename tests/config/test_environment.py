"""What workers inherit."""

import pytest

from gateway.config.load import load_worker
from tests.config.loading import agent, configuration, sources, write
from tests.support.people import AGENT, OWNER, SIBLING

DATABASE = "postgres://gateway:hunter2@db/buzz"


def test_workers_get_basics_providers_listed_names_and_the_env_files_own():
    loaded = configuration(
        write("a.env", "FROM_FILE=1\nIN_BOTH=file\nBUZZ_ACP_MODEL=m"),
        IN_BOTH="environment",
        LC_ALL="C",
        ANTHROPIC_API_KEY="k",
        JIRA_URL="u",
        BUZZ_GATEWAY_PASS_ENV="JIRA_*",
        SSH_AUTH_SOCK="s",
        BUZZ_AGENT_CONNECTION="c",
    )

    assert loaded.agents[0].worker_env == {
        "HOME": "/home/op",
        "FROM_FILE": "1",
        "IN_BOTH": "environment",
        "LC_ALL": "C",
        "ANTHROPIC_API_KEY": "k",
        "JIRA_URL": "u",
    }
    assert loaded.withheld == {"default": ("BUZZ_AGENT_CONNECTION", "SSH_AUTH_SOCK")}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("COPY", f"key={AGENT.secret.hex().upper()};"),
        ("ANTHROPIC_API_KEY", AGENT.nsec.upper()),
        ("SOMEBODY_ELSES", OWNER.nsec),
        ("NOSTR_PRIVATE_KEY", "anything"),
        ("BUZZ_RELAY_PRIVATE_KEY", OWNER.secret.hex()),
        ("DATABASE_URL", DATABASE.replace("postgres:", "postgresql:")),
    ],
)
def test_no_secret_gets_through_under_any_name_or_pattern(name, value):
    wide_open = {
        "BUZZ_GATEWAY_PASS_ENV": "*",
        "BUZZ_GATEWAY_SHARE_KEY": "1",
        "BUZZ_GATEWAY_DATABASE_URL": DATABASE,
    }
    file = write("a.env", f"{name}={value}")

    assert agent(file, **wide_open).worker_env == {"HOME": "/home/op"}
    assert load_worker(sources(**wide_open, **{name: value})).worker_env == {"HOME": "/home/op"}


def test_a_key_from_a_file_or_an_overridden_source_is_withheld_too():
    write("key", SIBLING.nsec)
    file = write("a.env", f"A={SIBLING.secret.hex()}\nB={AGENT.secret.hex()}\nC={OWNER.pubkey}")

    assert set(agent(file, flags={"BUZZ_PRIVATE_KEY_FILE": "key"}).worker_env) == {"HOME", "C"}


def test_the_operators_own_buzz_variables_are_passed_and_misspelt_secrets_are_not():
    own = {"BUZZ_API_KEY", "BUZZ_CHANNEL_ID", "BUZZ_CONFIG_DIR", "BUZZ_MODEL"}
    misspelt = {"BUZZ_PRIVATE_KY", "BUZZ_AUTHTAG", "BUZZ_DATABASE_URL", "BUZZ_GATEWAY_ANYTHING"}
    named = {"BUZZ_WORKSPACE": "w", "BUZZ_GATEWAY_URL": "u"}
    file = write("a.env", "".join(f"{name}=x\n" for name in own | misspelt))

    loaded = agent(file, BUZZ_GATEWAY_PASS_ENV=",".join([*named, "BUZZ_*", "BUZZ_PRIVATE_KEY"]), **named)

    assert set(loaded.worker_env) == {"HOME", *own, *named}
