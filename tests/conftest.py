import os

import pytest
from hypothesis import settings

from gateway.model.screen import SCREEN
from tests.support.chat import Chat
from tests.support.fleet import Team
from tests.support.gateway import Gateways
from tests.support.relay import RelayDouble
from tests.support.sandbox import sandbox, tier  # noqa: F401 (they are fixtures)

# Read at once, since the fixture that runs commands clears the environment.
_REAL_RELAY = os.environ.get("BUZZ_TEST_RELAY_URL")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _forget_secrets():
    yield
    SCREEN.clear()


@pytest.fixture
async def relay():
    async with RelayDouble() as double:
        yield double


@pytest.fixture
def any_relay_url(request):
    """The double, or the real relay at BUZZ_TEST_RELAY_URL. Use fresh keys and channels with it."""
    return _REAL_RELAY or request.getfixturevalue("relay").url


@pytest.fixture
async def gateways(tmp_path):
    """Starts gateways, in this process or as real ones, and ends them after the test."""
    async with Gateways(tmp_path) as started:
        yield started


@pytest.fixture
async def chat(relay, gateways):
    """A channel on the double with the owner, a sibling and a stranger in it, and AGENT ready to be started."""
    return Chat(relay, gateways)


@pytest.fixture
def team(chat, tmp_path, monkeypatch):
    """An empty agents folder for that channel, and fleets that tick quickly."""
    monkeypatch.setattr("gateway.service.fleet._TICK_SECONDS", 0.1)
    return Team(chat, tmp_path / "agents")
