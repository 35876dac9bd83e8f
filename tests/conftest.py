import os

import pytest
from hypothesis import settings

from tests.support.relay import RelayDouble

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
async def relay():
    async with RelayDouble() as double:
        yield double


@pytest.fixture
def any_relay_url(request):
    """The double, or the real relay at BUZZ_TEST_RELAY_URL. Use fresh keys and channels with it."""
    return os.environ.get("BUZZ_TEST_RELAY_URL") or request.getfixturevalue("relay").url
