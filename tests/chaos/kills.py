"""One process on SQLite, killed again and again while the relay and the workers misbehave."""

import asyncio
import contextlib
import math
import random
import time
from functools import partial

import psutil

from tests.chaos import witnesses
from tests.chaos.accounts import SETTINGS, STALL_SECONDS, Accounts, settle_accounts
from tests.chaos.traffic import Traffic
from tests.support.gateway import SCRIPTED_AGENT, Gateways
from tests.support.people import AGENT
from tests.support.relay import RelayDouble
from tests.support.waiting import until

_LONGEST_LIFE = 1.6
_BURSTS_IN_A_LIFE = 5
_KILLED_STARTING = 5
"""One life in this many ends before the agent has started."""


class KillCampaign:
    def __init__(self, folder, seed, *, messages, kills):
        self._folder = folder
        self._seed = seed
        self._chance = random.Random(seed)
        self._messages = messages
        self._kills = kills
        self._accounts = Accounts()
        self._lost_acks, self._rate_limits, self._mischief = [], [], []

    async def run(self):
        async with RelayDouble() as self._relay, Gateways(self._folder) as self._gateways:
            self._traffic = Traffic(
                self._relay, [AGENT], self._folder, random.Random(self._seed), messages=self._messages
            )
            await self._first_life()
            for lives_left in range(self._kills, 1, -1):
                await self._life(math.ceil(self._traffic.left / lives_left), lives_left)
            await self._last_life()
        return self._accounts

    async def _start(self):
        self._gateway = await self._gateways.start(
            self._relay.url,
            process=True,
            ready=False,
            BUZZ_ACP_AGENTS=3,
            **SETTINGS,
        )

    async def _agent_started(self):
        await until(lambda: self._gateway.logs("agent_started"), STALL_SECONDS, interval=0.02)

    async def _kill(self):
        assert self._gateway.process.returncode is None, self._gateway.log_file.read_text()
        await self._gateway.kill()
        self._accounts.work["SIGKILLs"] += 1
        self._accounts.work["SIGKILLs during start-up"] += not self._gateway.logs("relay_connected")
        self._relay.limits.disable()

    async def _first_life(self):
        """Sets the agent's floor, and meets by design the faults that a short campaign could miss by chance."""
        began = time.monotonic()
        await self._start()
        await self._agent_started()
        self._start_up_seconds = time.monotonic() - began
        await self._gateway.ready(STALL_SECONDS)
        self._lose_acks()
        self._limit_replies()
        self._traffic.ask(AGENT)
        await self._lost_acks[0].reached(timeout=STALL_SECONDS)
        for end_the_turn in (self._crash_worker, self._kill):
            question, let_go = self._traffic.ask_and_hold(AGENT)
            await self._gateway.prompted(question, STALL_SECONDS)
            await end_the_turn()
            let_go()

    async def _life(self, messages, lives_left):
        await self._start()
        send = partial(self._traffic.send, math.ceil(messages / _BURSTS_IN_A_LIFE))
        send()
        steps = [send] * (_BURSTS_IN_A_LIFE - 1)
        if lives_left % _KILLED_STARTING == 2:
            # The last comes early, so that a campaign has one however the machine's speed varies.
            length = self._chance.uniform(0, 1 if lives_left > 2 else 0.2) * self._start_up_seconds
        else:
            await self._agent_started()
            length = self._chance.uniform(0.1, _LONGEST_LIFE)
            steps += [self._next_mischief(), self._next_mischief()]
        self._chance.shuffle(steps)
        began = time.monotonic()
        for moment, step in zip(sorted(self._chance.uniform(0, length) for _ in steps), steps, strict=True):
            await asyncio.sleep(began + moment - time.monotonic())
            if waiting := step():
                await waiting
        await asyncio.sleep(began + length - time.monotonic())
        await self._kill()

    async def _last_life(self):
        """No restart comes to the rescue of what these last faults hide."""
        await self._start()
        await self._agent_started()
        await self._relay.subscribed(AGENT, timeout=STALL_SECONDS)
        await self._restart_relay()
        await self._gateway.ready(STALL_SECONDS)
        await self._relay.subscribed(AGENT, timeout=STALL_SECONDS)
        self._deafen()
        self._traffic.send(self._traffic.left)
        self._relay.faults.clear()
        self._traffic.spoil_answers()

        work = self._accounts.work
        work["acknowledgements lost"] = sum(fault.hits for fault in self._lost_acks)
        work["replies rate-limited"] = sum(fault.hits for fault in self._rate_limits)
        self._accounts.figures["other requests rate-limited"] = self._relay.limits.refusals.total()
        await settle_accounts(self._accounts, self._traffic, self._folder, [self._gateway])

    def _next_mischief(self):
        if not self._mischief:
            self._mischief = [self._restart_relay, self._lose_acks, self._limit_replies, self._limit_all]
            self._mischief += [self._deafen, self._crash_worker, self._fail_queries]
            self._chance.shuffle(self._mischief)
        return self._mischief.pop()

    async def _restart_relay(self):
        await self._relay.restart()
        self._accounts.work["relay restarts"] += 1

    def _lose_acks(self):
        self._lost_acks.append(self._relay.faults.lose_acks(self._chance.randint(1, 3), witnesses.is_answer))

    def _limit_replies(self):
        refusal = "rate-limited: quota exceeded; retry in 1s"
        self._rate_limits.append(self._relay.faults.refuse_events(refusal, witnesses.is_answer, times=1))

    def _limit_all(self):
        self._relay.limits.enable(
            burst=30, messages=5, http=10, window=1, ok_false=self._chance.random() < 0.5
        )

    def _fail_queries(self):
        self._relay.faults.on_query(status=self._chance.choice([500, 503]), times=2)

    def _deafen(self):
        self._accounts.work["subscriptions deafened"] += len(self._relay.subscriptions(AGENT))
        self._relay.faults.deafen()

    async def _crash_worker(self):
        self._accounts.work["workers killed"] += 0
        for process in psutil.Process(self._gateway.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if str(SCRIPTED_AGENT) in process.cmdline():
                    process.kill()
                    self._accounts.work["workers killed"] += 1
