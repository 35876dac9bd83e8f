"""Replicas on PostgreSQL, which are killed, frozen and stopped, while the database restarts under them."""

import asyncio
import random
import signal
import time

from tests.chaos import witnesses
from tests.chaos.accounts import SETTINGS, STALL_SECONDS, Accounts, settle_accounts
from tests.chaos.traffic import Traffic
from tests.support.fleet import AgentsFolder
from tests.support.gateway import Gateways
from tests.support.postgres import Cluster
from tests.support.relay import RelayDouble
from tests.support.waiting import until

FAILOVER_SECONDS = 15
_SECONDS_IN_A_ROUND = 45


class ReplicaCampaign:
    def __init__(self, folder, seed, *, messages, replicas, agents, rounds, failover_limit=None):
        self._folder = folder
        self._seed = seed
        self._chance = random.Random(seed)
        self._messages = messages
        self._rounds = rounds
        self._failover_limit = failover_limit
        self._files = AgentsFolder(folder / "agents")
        self._agents = {name: self._files.add(name) for name in (f"agent{n}" for n in range(agents))}
        self._replicas = [None] * replicas
        self._accounts = Accounts()
        self._failovers = {}

    async def run(self):
        with Cluster() as self._cluster:
            async with RelayDouble() as self._relay, Gateways(self._folder) as self._gateways:
                agents, chance = list(self._agents.values()), random.Random(self._seed)
                self._traffic = Traffic(self._relay, agents, self._folder, chance, messages=self._messages)
                # Together, on an empty database.
                await asyncio.gather(*map(self._start, range(len(self._replicas))))
                await self._spread()
                await self._storm()
                await settle_accounts(self._accounts, self._traffic, self._folder, self._replicas)
        self._judge_failovers()
        return self._accounts

    async def _storm(self):
        chatter = asyncio.create_task(self._chatter())
        try:
            for _ in range(self._rounds):
                faults = [self._kill, self._freeze, self._stop, self._restart_database]
                self._chance.shuffle(faults)
                for fault in faults:
                    await asyncio.sleep(self._chance.random())
                    await fault(self._chance.randrange(len(self._replicas)))
                    await self._spread()
        finally:
            chatter.cancel()
        self._traffic.send(self._traffic.left)

    async def _chatter(self):
        while self._traffic.left:
            self._traffic.send(3)
            await asyncio.sleep(3 * self._rounds * _SECONDS_IN_A_ROUND / self._messages)

    async def _start(self, index):
        self._replicas[index] = await self._gateways.start(
            self._relay.url,
            process=True,
            ready=False,
            home=f"replica{index}",
            **self._files.settings,
            BUZZ_GATEWAY_DATABASE_URL=self._cluster.url,
            **SETTINGS,
        )

    async def _spread(self):
        """Waits until every agent is served by one replica, and the replicas' loads differ by one at most."""

        def is_even():
            for replica in self._replicas:
                assert replica.process.returncode is None, replica.log_file.read_text()
            served = [_served_by(replica) for replica in self._replicas]
            loads = [len(names) for names in served]
            is_whole = sorted(name for names in served for name in names) == sorted(self._agents)
            return is_whole and max(loads) - min(loads) <= 1

        await until(is_even, STALL_SECONDS, interval=0.25)

    async def _kill(self, index):
        await self._fail_over(index, signal.SIGKILL)
        await self._replicas[index].exit_code()
        await self._start(index)

    async def _freeze(self, index):
        await self._fail_over(index, signal.SIGSTOP)
        # It wakes with a finished turn in hand, which another replica has answered meanwhile.
        self._replicas[index].process.send_signal(signal.SIGCONT)

    async def _stop(self, index):
        await self._fail_over(index, signal.SIGTERM)
        assert await self._replicas[index].exit_code(STALL_SECONDS) == 0
        await self._start(index)

    async def _fail_over(self, index, number):
        """Signals a replica in mid-turn, and times how long it is until all its agents answer again."""
        replica = self._replicas[index]
        agents = [self._agents[name] for name in sorted(_served_by(replica))]
        question, let_go = self._traffic.ask_and_hold(self._chance.choice(agents))
        await until(
            lambda: any(question.id in text for text in witnesses.prompts(self._folder)), STALL_SECONDS, 0.2
        )
        replica.process.send_signal(number)
        began = time.monotonic()
        let_go()
        await self._time_answers(number.name, agents, began)

    async def _restart_database(self, _index):
        await asyncio.to_thread(self._cluster.stop, crash=self._chance.random() < 0.5)
        # Some outages are longer than a lease.
        await asyncio.sleep(self._chance.choice([0.5, 10]) if self._rounds > 1 else 0.5)
        await asyncio.to_thread(self._cluster.start)
        await self._time_answers("database restart", self._agents.values(), time.monotonic())

    async def _time_answers(self, fault, agents, began):
        asked = {self._traffic.ask(agent).id for agent in agents}
        await until(lambda: asked <= witnesses.answer_counts(self._traffic).keys(), STALL_SECONDS, 0.1)
        self._failovers.setdefault(fault, []).append(time.monotonic() - began)
        self._accounts.work[f"{fault}s"] += 1

    def _judge_failovers(self):
        for fault, seconds in self._failovers.items():
            self._accounts.figures[f"seconds at most from a {fault} to all answering"] = f"{max(seconds):.1f}"
        slowest = max(self._failovers.get("SIGKILL", [0]))
        if self._failover_limit and slowest > self._failover_limit:
            self._accounts.failures.append(f"a failover took more than {self._failover_limit} s")


def _served_by(replica):
    served = set()
    for entry in replica.logs():
        if entry["event"] == "agent_started":
            served.add(entry["agent"])
        elif entry["event"] in ("agent_stopped", "agent_failed", "lease_lost"):
            served.discard(entry["agent"])
    return served
