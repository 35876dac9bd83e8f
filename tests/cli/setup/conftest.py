import pytest

from tests.support.command import command
from tests.support.gateway import SCRIPTED_AGENT
from tests.support.people import OWNER
from tests.support.relay import RelayDouble

__all__ = ["command"]


@pytest.fixture
async def relay():
    """For members only, as in production. OWNER is one."""
    async with RelayDouble(closed=True) as double:
        double.admit(OWNER)
        yield double


@pytest.fixture
def general(relay):
    return relay.create_channel(owner=OWNER, name="general")


@pytest.fixture
def enroll(command, relay, tmp_path):
    async def run(*arguments, name="Scout", owner=OWNER):
        (tmp_path / "owner.key").write_text(f"{owner.nsec}\n")
        usual = ("--relay-url", relay.url, "--agent-command", SCRIPTED_AGENT)
        return await command("enroll", name, "--owner-key-file", tmp_path / "owner.key", *usual, *arguments)

    return run
