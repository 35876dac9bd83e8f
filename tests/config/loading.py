"""Shorthands for loading settings from a known environment."""

import json
from pathlib import Path

import pytest

from gateway.config.load import ConfigError, Sources, load
from gateway.nostr.attestation import attest
from tests.support.people import AGENT, OWNER

NOW = 1_800_000_000
TAG = attest(OWNER, AGENT.pubkey)
TAG_JSON = json.dumps(TAG, separators=(",", ":"))
BASE = {"HOME": "/home/op", "BUZZ_PRIVATE_KEY": AGENT.nsec, "BUZZ_ACP_AGENT_OWNER": OWNER.pubkey}


def write(name, text):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def sources(*env_files, flags=None, **environ):
    return Sources(flags=flags or {}, environ=BASE | environ, env_files=env_files, started_at=NOW)


def configuration(*env_files, **given):
    return load(sources(*env_files, **given))


def agent(*env_files, **given):
    (only,) = configuration(*env_files, **given).agents
    return only


def problems(*env_files, **given):
    with pytest.raises(ConfigError) as caught:
        configuration(*env_files, **given)
    return caught.value.problems
