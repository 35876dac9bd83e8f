import shutil
from contextlib import AsyncExitStack

import pytest

from gateway.config.live import LiveSettings
from gateway.nostr.keys import Keys
from gateway.prompts.prompter import Prompter
from gateway.store.engine import open_engine
from tests.prompts.rig import Rig
from tests.support.agent import passes, running_agent
from tests.support.person import Person


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    open_engine(folder, None).dispose()
    return folder


@pytest.fixture
async def start(tmp_path, empty_store):
    """Start an agent that admits only its owner. Keys are fresh, so any relay will do."""
    shutil.copytree(empty_store, tmp_path / "data")
    async with AsyncExitStack() as stack:

        async def start(url, *, dm=False, **env):
            owner, stranger, me = (Person(Keys.generate(), url) for _ in range(3))
            if dm:
                channel = await owner.open_dm(me.keys)
            else:
                channel = await owner.create_channel()
                await owner.add_member(channel, me.keys)
            env = {"BUZZ_PRIVATE_KEY": me.keys.nsec, "BUZZ_ACP_AGENT_OWNER": owner.pubkey, **env}
            agent = await stack.enter_async_context(running_agent(url, tmp_path, **env))
            prompter = Prompter(
                LiveSettings(agent.settings),
                agent.relay,
                agent.community,
                passes(me.pubkey, owner.pubkey),
            )
            return Rig(agent, prompter, channel, owner, stranger, me)

        yield start


@pytest.fixture
async def rig(relay, start):
    return await start(relay.url)


@pytest.fixture
async def any_rig(any_relay_url, start):
    return await start(any_relay_url)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("gateway.prompts.prompter.FETCH_SECONDS", 0.05)
