import pytest

from tests.tools.chat import running_chat


@pytest.fixture
async def chat(any_relay_url, tmp_path):
    async with running_chat(any_relay_url, tmp_path) as chat:
        yield chat


@pytest.fixture
async def faulty_chat(relay, tmp_path):
    """Always on the double, which the `relay` fixture controls."""
    async with running_chat(relay.url, tmp_path) as chat:
        yield chat
