"""The planner, limits, scheduler, fates and store of one agent on a fake clock. The test plays the worker."""

import asyncio
import contextlib
import json
from functools import partial
from types import SimpleNamespace

from sqlalchemy import text

from gateway.config.live import LiveSettings
from gateway.model.changes import ChangedElsewhere
from gateway.model.channel import Channel, ChannelType
from gateway.model.message import Entry, Message
from gateway.model.outcome import Cancelled, Completed, Failure, FailureKind
from gateway.model.plan import TurnReport
from gateway.model.states import State, Trust
from gateway.nostr.identity import Identity
from gateway.store import admission, dead_letters, leases, roster
from gateway.store.database import AgentStore, Database
from gateway.store.engine import SQLITE_FILE, open_engine
from gateway.telemetry.metrics import AgentMetrics, Metrics
from gateway.turns.limits import Clearance, Limits, attend_waiting
from gateway.turns.plan import Planner, make_plan
from gateway.turns.scheduler import Scheduler
from gateway.turns.settle import recover
from gateway.turns.turn import take_turn
from gateway.workers.capacity import WorkerCap
from gateway.workers.pool import Pool
from tests.support.agent import agent_settings
from tests.support.clock import FakeClock
from tests.support.gateway import empty_store
from tests.support.people import CHANNEL, OWNER, message


def asked(seq=1, trust=Trust.OWNER, **fields):
    return Message(seq, message(OWNER), CHANNEL, CHANNEL, "", trust, **fields)


def plan_for(settings, batch):
    clearance = Clearance(settings.programs[0], "login")
    return make_plan(settings, batch, clearance, turn_id="turn", now=1000, channel=Channel(CHANNEL))


class PlayedRun:
    """Stands in for `Run`. It lasts until the test ends it, or the scheduler interrupts it."""

    def __init__(self, started, plan):
        self.plan, self.is_settled = plan, asyncio.Event()
        self._report = asyncio.get_running_loop().create_future()
        started.append(self)

    async def on(self, slot):
        return await self._report

    async def tidy(self):
        pass

    def arrived(self, entry):
        pass

    def interrupt(self, why):
        self.end(Cancelled(), stopped_for=why)

    def end(self, outcome, **fields):
        if not self._report.done():
            self._report.set_result(TurnReport(outcome=outcome, **fields))


class Rig:
    def __init__(self, settings, store, clock, recheck_for):
        self.settings, self.store, self.clock, self.runs = settings, store, clock, []
        self.registry = (process := Metrics()).registry
        identity, metrics = Identity(settings.keys, None), AgentMetrics(process, settings.name)
        self.live = live = LiveSettings(settings)
        pool = Pool(live, WorkerCap(100), None, None, metrics, max_workers=100)
        self.limits = Limits(live, identity)
        self.identity, self.metrics = identity, metrics
        self.community = SimpleNamespace(channel=lambda key: Channel(key, ChannelType.STREAM), own_names=[])
        self.planner = Planner(live, self.limits, identity, self.community, recheck_for(live))
        self.scheduler = Scheduler(
            store,
            self.planner,
            pool,
            clock,
            new_run=partial(PlayedRun, self.runs),
            take_turn=partial(
                take_turn, pool=pool, store=store, identity=identity, metrics=metrics, clock=clock
            ),
            heartbeat_interval=0,
        )
        self._commits = 0
        run = store.run

        def counting(*arguments, **options):
            self._commits += 1
            return run(*arguments, **options)

        store.run = counting

    async def settle(self):
        """Returns once no part has anything left to do at this time."""
        while True:
            before = self._commits
            await self.store.database.run(lambda connection: None)
            for _ in range(20):
                await asyncio.sleep(0)
            if self._commits == before:
                return

    async def advance(self, seconds):
        self.clock.advance(seconds)
        await self.settle()

    async def do(self, work, *arguments, **options):
        result = await self.store.run(work, *arguments, **options)
        await self.settle()
        return result

    async def ask(
        self, words="hello", *, author=OWNER, trust=Trust.OWNER, channel=CHANNEL, place="", tags=(), **fields
    ):
        event = message(author, words, channel=channel, tags=tags)
        entry = Entry(
            event, channel, fields.pop("conversation", channel), place, State.QUEUED, trust=trust, **fields
        )
        await self.do(admission.record, [entry])
        return event

    async def end(self, outcome=None, run=-1, **fields):
        self.runs[run].end(outcome or Completed("Yes."), **fields)
        await self.settle()

    async def fail(self, kind="error", *, reset_at=None, **fields):
        await self.end(Failure(FailureKind(kind), "it failed", reset_at), **fields)

    async def replay(self):
        """As `dead-letters replay --all` does, from another process."""

        def replay(connection):
            for letter in dead_letters.find(connection):
                dead_letters.replay(connection, letter, now=self.clock.now())

        await self.store.database.run(replay)
        self.store.announce(ChangedElsewhere())
        await self.settle()

    async def rows(self, sql):
        return await self.store.database.run(
            lambda connection: [tuple(row) for row in connection.execute(text(sql))]
        )

    async def state(self, event):
        (row,) = await self.rows(f"SELECT state, reason FROM inbox WHERE event_id = '{event.id}'")
        return row

    async def posts(self, purpose):
        rows = await self.rows(f"SELECT event FROM outbox WHERE purpose = '{purpose}' ORDER BY seq")
        return [json.loads(event)["content"] for (event,) in rows]


def stored_verdicts_stand(_live):
    return SimpleNamespace(verdict=lambda message, *_, **__: message.trust)


@contextlib.asynccontextmanager
async def running_rig(folder, recheck_for=stored_verdicts_stand, **env):
    """A second rig on the same folder is a restart after a crash."""
    if not (folder / SQLITE_FILE).exists():
        (folder / SQLITE_FILE).write_bytes(empty_store())
    settings, clock = agent_settings(**{"BUZZ_ACP_LAZY_POOL": True, **env}), FakeClock()
    database = Database(open_engine(folder, None))
    number = await database.run(roster.register, settings.keys.pubkey, settings.name, started_at=clock.now())
    lease = await database.run(leases.acquire, database.replica, number, by_force=True)
    rig = Rig(settings, AgentStore(database, lease, clock), clock, recheck_for)
    try:
        await rig.store.run(recover, rig.identity, retry_limit=settings.retry_limit)
        async with asyncio.TaskGroup() as group:
            parts = (rig.scheduler.run(), attend_waiting(rig.limits, rig.store, clock))
            tasks = [group.create_task(part) for part in parts]
            await rig.settle()
            yield rig
            for task in tasks:
                task.cancel()
    finally:
        await database.close()
