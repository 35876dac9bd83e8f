"""An agent's settings, store and relay client, with no stage running."""

import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from gateway.config.load import Sources, load
from gateway.config.settings import AgentSettings
from gateway.gate.gate import Gate, Policy
from gateway.gate.modes import Audience, RespondTo
from gateway.gate.rules import Rules
from gateway.model.clock import Clock
from gateway.nostr.identity import Identity
from gateway.relay.address import RelayAddress
from gateway.relay.bridge import open_http_session
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.relay.directory import discover
from gateway.store import leases, roster
from gateway.store.database import AgentStore, Database
from gateway.store.engine import open_engine
from gateway.telemetry.metrics import AgentMetrics, Metrics
from tests.support.people import AGENT, OWNER


@dataclass
class Agent:
    settings: AgentSettings
    relay: Relay
    store: AgentStore
    community: Community
    metrics: AgentMetrics

    @property
    def identity(self):
        return self.relay.identity


def agent_settings(**env):
    """AGENT's settings, with OWNER as its owner. `env` holds variables by name; None unsets one."""
    environ = {
        "BUZZ_PRIVATE_KEY": AGENT.nsec,
        "BUZZ_ACP_AGENT_OWNER": OWNER.pubkey,
        "BUZZ_RELAY_URL": "ws://127.0.0.1:9",
        **env,
    }
    sources = Sources(environ={name: str(value) for name, value in environ.items() if value is not None})
    return load(sources).agents[0]


@asynccontextmanager
async def running_agent(relay_url, tmp_path, **env):
    """The store is in tmp_path/data and the workspace is tmp_path/workspace. No socket is open."""
    workspace = tmp_path / "workspace"
    workspace.mkdir(parents=True, exist_ok=True)
    settings = agent_settings(**{"BUZZ_RELAY_URL": relay_url, "BUZZ_GATEWAY_WORKSPACE": workspace, **env})
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_http_session())
        address = RelayAddress(settings.relay_url, settings.relay_dial)
        relay = Relay(session, address, Identity(settings.keys, settings.auth_tag), kind=settings.relay_kind)
        # What connecting would learn, such as the relay's own key.
        await relay._read_info()

        database = Database(open_engine(tmp_path / "data", None))
        stack.push_async_callback(database.close)
        number = await database.run(
            roster.register, settings.keys.pubkey, settings.name, started_at=time.time()
        )
        lease = await database.run(leases.acquire, database.replica, number, by_force=True)

        community = Community(relay, settings.display_name)
        stack.push_async_callback(community.profiles.close)
        community.channels.update(await discover(relay, {}, settings.channels or ()))
        store, metrics = AgentStore(database, lease, Clock()), AgentMetrics(Metrics(), settings.name)
        yield Agent(settings, relay, store, community, metrics)


def passes(me, owner):
    """`Gate.passes` of an agent that answers only its owner."""
    policy = Policy(Audience(RespondTo.OWNER_ONLY, owner), Rules())
    return Gate(me, lambda _: policy, lambda *_: False).passes
