"""Replicas on PostgreSQL. Real signals and database restarts are in the chaos campaign."""

import asyncio

import psycopg
import pytest

from gateway.store import leases
from tests.support.fleet import running, serves, ticks
from tests.support.postgres import on_postgres, postgres, postgres_url  # noqa: F401
from tests.support.waiting import until

pytestmark = on_postgres


class Replicas:
    def __init__(self, team, url):
        self._team = team
        self._url = url
        self._thaws = []
        self.started = []

    async def start(self, **options):
        home = f"replica{len(self.started)}"
        self.started.append(await self._team.start(home=home, BUZZ_GATEWAY_DATABASE_URL=self._url, **options))
        return self.started[-1]

    async def spread(self, *loads):
        await until(lambda: sorted(len(running(each)) for each in self.started) == sorted(loads), 30)

    async def freeze(self, gateway):
        """Its fleet sees nothing more until the returned function is called. Its agents go on, unaware."""
        thaw, frozen, look = asyncio.Event(), asyncio.Event(), gateway.fleet._reloader.look

        async def look_late(in_use):
            frozen.set()
            await thaw.wait()
            return await look(in_use)

        gateway.fleet._reloader.look = look_late
        self._thaws.append(thaw)
        await frozen.wait()
        return thaw.set

    async def end(self):
        for thaw in self._thaws:
            thaw.set()
        await asyncio.gather(*(each.end() for each in self.started))

    def sql(self, statement):
        with psycopg.connect(self._url) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()


@pytest.fixture
async def replicas(postgres_url, team, monkeypatch):  # noqa: F811
    # No lease runs out by itself, so whatever moves was handed over, however slow the machine is.
    monkeypatch.setattr(leases, "LEASE_SECONDS", 3600)
    replicas = Replicas(team, postgres_url)
    yield replicas
    await replicas.end()


async def test_agents_spread_evenly_and_a_stop_hands_them_over_with_their_work(team, replicas, tmp_path):
    agents = {name: team.add(name) for name in "abcd"}
    first, second = await replicas.start(), await replicas.start()
    await replicas.spread(2, 2)
    name = next(iter(running(first)))
    assert f'agent_ready{{agent="{name}"}}' not in await second.scrape()
    question = team.chat.say(f"[[wait {tmp_path}/go]]", to=agents[name])
    await first.prompted(question)

    await first.stop()
    await serves(second, *agents)
    (tmp_path / "go").touch()

    await team.chat.answer(question, agents[name])
    assert replicas.sql("SELECT attempts FROM inbox") == [(0,)]


async def test_shutdown_holds_on_every_replica_until_one_is_reloaded(team, replicas):
    ann = team.add("ann")
    first, second = await replicas.start(), await replicas.start()
    await team.chat.notice(team.chat.say("!shutdown", to=ann), ann)
    await serves(first)
    await ticks(second)
    assert replicas.sql("SELECT replica, stopped FROM agents") == [(None, "shutdown")]

    second.fleet.reload()
    await team.ask(ann)


@pytest.mark.parametrize("turn_ends", [True, False], ids=["with an answer in hand", "in mid-turn"])
async def test_a_replica_that_wakes_changes_no_state(team, replicas, turn_ends):
    ann = team.add("ann")
    sleeper = await replicas.start(BUZZ_GATEWAY_MAX_WORKERS=1)
    question = team.chat.say("[[wait go]]", to=ann)
    await sleeper.prompted(question)
    thaw = await replicas.freeze(sleeper)
    replicas.sql("UPDATE replicas SET alive_until = 1")

    heir = await replicas.start()
    await heir.prompted(question)
    heir_thaw = await replicas.freeze(heir)
    replicas.sql("UPDATE agents SET nudged = true")
    state = "SELECT state, turn, nudged, replica, epoch FROM inbox, agents"
    before = replicas.sql(state)
    if turn_ends:
        (sleeper.folder / "workspace/ann/go").touch()
        await until(lambda: not running(sleeper))
    thaw()
    await serves(sleeper)
    await ticks(sleeper)
    assert replicas.sql(state) == before
    assert team.chat.answers(author=ann) == []

    heir_thaw()
    (heir.folder / "workspace/ann/go").touch()
    await team.chat.answer(question, ann)
    await heir.stop()
    await team.ask(ann)  # Its only place for a worker has come free.


async def test_an_agent_that_failed_here_and_runs_elsewhere_is_no_longer_broken(team, replicas, monkeypatch):
    monkeypatch.setattr("gateway.service.member.doubling", lambda *_, **__: 3600)
    ann = team.add("ann")
    first = await replicas.start()
    monkeypatch.setattr(first.runner.pool, "reserving", lambda: 1 / 0)
    question = team.chat.say(to=ann)
    await until(lambda: replicas.sql("SELECT name FROM broken_agents"))

    await replicas.start()
    await team.chat.answer(question, ann)
    await until(lambda: not replicas.sql("SELECT name FROM broken_agents"))
    assert await first.is_ready()


async def test_a_spare_replica_is_ready_despite_a_broken_file(team, replicas):
    team.add("ann")
    team.folder.file("typo").touch()
    first, spare = await replicas.start(), await replicas.start()
    assert running(spare) == {}

    await first.stop()
    await until(
        lambda: replicas.sql("SELECT replica FROM broken_agents") == [(spare.fleet.database.replica,)]
    )


async def test_after_an_outage_a_replica_waits_before_it_takes_agents_whose_lease_ran_out(
    team, replicas, monkeypatch
):
    monkeypatch.setattr("gateway.service.fleet._SETTLE_SECONDS", 3600)
    team.add("ann")
    holder, quicker = await replicas.start(), await replicas.start()
    holder_thaw, thaw = await replicas.freeze(holder), await replicas.freeze(quicker)
    replicas.sql("UPDATE replicas SET alive_until = 1")
    quicker.fleet._counted_at -= leases.LEASE_SECONDS

    thaw()
    await ticks(quicker)
    holder_thaw()
    assert replicas.sql("SELECT replica FROM agents") == [(holder.fleet.database.replica,)]

    await holder.stop()
    await serves(quicker, "ann")
