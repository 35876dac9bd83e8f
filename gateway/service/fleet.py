"""Keeping the running agents in step with the settings, the store and the other replicas."""

import asyncio
import itertools
import time
from collections.abc import Sequence

import structlog
from sqlalchemy import Connection

from gateway.config.load import Configuration
from gateway.config.settings import AgentSettings
from gateway.config.sources import Sources
from gateway.model.backoff import pause
from gateway.model.changes import ChangedElsewhere
from gateway.model.text import one_line
from gateway.nostr.ids import Pubkey
from gateway.prompts import files
from gateway.relay.feed import OVERLAP_SECONDS
from gateway.service.agent import OpenRunner
from gateway.service.broken import BrokenRecord
from gateway.service.member import Member
from gateway.service.placement import plan_moves
from gateway.service.reloading import Reloader
from gateway.store import leases, probe, retention, roster
from gateway.store.database import Database
from gateway.store.errors import StoreError
from gateway.telemetry.metrics import Metrics
from gateway.workers.homes import workspaces_of

log = structlog.get_logger()

_TICK_SECONDS = 1.0
_PRUNE_SECONDS = 600
_IDLE_REPORTS_PER_TICK = 4
# While the database was away every lease ran out, so the other replicas get a moment to renew theirs.
_SETTLE_SECONDS = 3.0


class Fleet:
    def __init__(
        self,
        sources: Sources,
        configuration: Configuration,
        database: Database,
        metrics: Metrics,
        open_runner: OpenRunner,
    ) -> None:
        self.members: dict[Pubkey, Member] = {}
        self.has_started = False
        self.is_stopping = False
        self.store_damage: str | None = None
        """Set if the store is corrupt or gone. Agents answer for as long as they can write to it."""
        self.metrics = metrics
        self.database = database
        self._service = service = configuration.service
        self._open_runner = open_runner
        self._login_limits: dict[str, float] = {}
        self._started_at = sources.started_at
        self._configuration = configuration
        self._is_single = service.agents_dir is None
        self._reloader = Reloader(sources, service)
        self._broken_record = BrokenRecord(database, service.data_dir)
        self._wanted: dict[Pubkey, AgentSettings] = {}
        self._census = leases.Census({}, {}, {}, frozenset())
        self._counted_at = time.monotonic()
        self._wake = asyncio.Event()
        self._take_after = 0.0
        self._ticks = itertools.count()

    @property
    def broken(self) -> dict[str, str]:
        # A file's name can be any bytes, and metrics take only text.
        files = {one_line(name, 100): problem for name, problem in self._configuration.broken.items()}
        return files | {
            member.settings.name: member.fault for member in self.members.values() if member.fault
        }

    def due_here(self) -> list[Member]:
        """The agents that this process serves, and those that should be running and are not running anywhere."""
        return [member for member in self.members.values() if member.task or not self._is_excused(member)]

    def stop(self) -> None:
        self.is_stopping = True
        for member in self.members.values():
            if member.task:
                member.stop()
        self._wake.set()

    def reload(self) -> None:
        self._reloader.is_asked = True
        self._wake.set()

    async def run(self) -> None:
        """Until stopped, or until a process's only agent is. Raises StoreError if another process has them all."""
        _log_problems(self._configuration, known=None)
        await self._adopt(self._configuration.agents, started_at=self._started_at)
        if self._is_single:
            # Starting a process for one agent is as good as reloading it.
            await self.database.run(roster.restart_stopped, [member.id for member in self.members.values()])
        try:
            async with asyncio.TaskGroup() as group:
                await self._tick(group)
                if not self._is_shut_out():
                    await self._keep_ticking(group)
        finally:
            self._broken_record.close()
        if not self.has_started:
            member = next(iter(self.members.values()))
            raise StoreError(f"The agent {member.settings.name} cannot start: {member.fault}")
        await self.database.run(leases.retire, self.database.replica)

    def _is_shut_out(self) -> bool:
        return bool(self.members) and all(member.is_locked_out for member in self.members.values())

    def _is_excused(self, member: Member) -> bool:
        holder = self._census.holders.get(member.id, self.database.replica)
        return holder != self.database.replica or member.id in self._census.stopped

    async def _keep_ticking(self, group: asyncio.TaskGroup) -> None:
        self.has_started = True
        pruning = group.create_task(self._prune(), name="pruning")
        watching = group.create_task(probe.watch(self.database.engine, self._note_damage), name="watching")
        while not self.is_stopping or self._active():
            await pause(self._wake, _TICK_SECONDS)
            if not self.is_stopping:
                await self._reload_if_due()
            await self._tick(group)
        pruning.cancel()
        watching.cancel()

    def _note_damage(self, damage: str) -> None:
        self.store_damage = damage
        log.error("store_damaged", error=damage)

    async def _prune(self) -> None:
        service = self._service
        keep = retention.Retention(
            service.keep_finished, service.keep_dead, OVERLAP_SECONDS, service.keep_turns
        )
        while True:
            await retention.prune_all(self.database, keep, configured=list(self._wanted), now=time.time())
            for settings in list(self._wanted.values()):
                for workspace in workspaces_of(settings):
                    await asyncio.to_thread(files.sweep, workspace, now=time.time())
                for checkout in settings.layout.repositories.glob("*/checkouts/*"):
                    await asyncio.to_thread(files.sweep, checkout, now=time.time(), is_checkout=True)
            await asyncio.sleep(max(min(_PRUNE_SECONDS, keep.finished, keep.dead), 1))

    def _active(self) -> list[Member]:
        return [member for member in self.members.values() if member.task]

    async def _tick(self, group: asyncio.TaskGroup) -> None:
        self._forget_ended()
        active, began = {member.id: member for member in self._active()}, time.monotonic()
        startable = {
            member.id: member
            for pubkey, member in self.members.items()
            if not self.is_stopping and pubkey in self._wanted and member.retry_at <= began
        }
        held = [member.lease for member in active.values() if member.lease]
        census, nudged, limits = await self.database.run(self._look, list(startable), held)
        self._note_census(census)
        for agent, member in active.items():
            if member.runner and census.has_outlived(member.runner.store.lease):
                member.runner.lease_lost.set()
            elif agent in census.stopped:
                member.stop()
            elif member.runner and (agent in nudged or limits != self._login_limits):
                member.runner.store.announce(ChangedElsewhere())
        self._login_limits = limits
        if self._is_single and census.stopped & startable.keys():
            self.stop()

        take = [agent for agent in startable if agent not in active and agent not in census.stopped]
        if self.database.is_shared:
            take = self._rebalance(census, active, take)
        # An agent whose name has passed to another key keeps the workspace and the metrics until it has stopped.
        names = {member.settings.name for member in active.values()} if take else set()
        starting = [startable[agent] for agent in take if startable[agent].settings.name not in names]
        await asyncio.gather(*(self._start(group, member) for member in starting))
        await self._report()

    def _note_census(self, census: leases.Census) -> None:
        now, revived = time.monotonic(), self._census.stopped - census.stopped
        if now - self._counted_at > leases.LEASE_SECONDS / 2:
            self._take_after = now + _SETTLE_SECONDS
            self._broken_record.doubt()
        self._census, self._counted_at = census, now
        for member in self.members.values():
            if member.id in revived:
                # Whichever replica was reloaded, a !shutdown from before then is stale on this one too.
                member.started_at = time.time()
            if member.fault and not member.task and self._is_excused(member):
                member.forget_fault()

    def _look(
        self, connection: Connection, serves: list[int], held: list[leases.Lease]
    ) -> tuple[leases.Census, list[int], dict[str, float]]:
        database = self.database
        if database.is_shared:
            census = leases.renew(connection, database.replica, serves)
        else:
            # With nobody to share with, an idle process writes nothing.
            census = leases.Census({}, {}, {}, roster.stopped(connection))
        # News for an agent that has moved is for its new replica to collect.
        mine = {lease.agent for lease in held if not census.has_outlived(lease)}
        return census, *roster.news(connection, mine)

    def _rebalance(self, census: leases.Census, active: dict[int, Member], startable: list[int]) -> list[int]:
        staying = [member for member in active.values() if not member.is_leaving]
        idle_first = sorted(
            staying, key=lambda member: bool(member.runner and not member.runner.scheduler.is_idle)
        )
        leaving = [agent for agent, member in active.items() if member.is_leaving]
        moves = plan_moves(
            census, self.database.replica, held=[member.id for member in idle_first], leaving=leaving
        )
        is_settling = time.monotonic() < self._take_after
        for agent in () if is_settling else moves.give:
            log.info("agent_handed_over", agent=active[agent].settings.name)
            active[agent].stop()
        return [
            agent
            for agent in moves.take
            if agent in startable and not (is_settling and agent in census.lapsed)
        ]

    async def _start(self, group: asyncio.TaskGroup, member: Member) -> None:
        if not self.is_stopping and await member.acquire(self.database) and member.lease:
            member.is_leaving = self.is_stopping
            member.task = group.create_task(
                member.serve(self.database, member.lease), name=member.settings.name
            )
            member.task.add_done_callback(lambda _: self._wake.set())

    def _forget_ended(self) -> None:
        for pubkey, member in list(self.members.items()):
            if member.task and member.task.done():
                member.note_ended()
            if member.task is None and (wanted := self._wanted.get(pubkey)) is not member.settings:
                if wanted != member.settings:
                    member.forget_fault()
                if wanted:
                    member.settings = wanted
                else:
                    del self.members[pubkey]

    async def _report(self) -> None:
        members = list(self.members.values())
        # Asking a hundred idle agents how they are, every second, would be a third of all that they cost.
        stride = len(members) // _IDLE_REPORTS_PER_TICK + 1
        due = {*members[next(self._ticks) % stride :: stride], *(each for each in members if each.was_active)}
        await asyncio.gather(
            *(each.write_report(report) for each in due if (report := each.changed_report()))
        )
        # A process that is refused leaves no complaint about the agents of the one that is running.
        if self.has_started or not self._is_shut_out():
            await self._broken_record.update(self.broken, self._census.serves)

    async def _reload_if_due(self) -> None:
        if (reload := await self._reloader.look(self._wanted.values())) is None:
            return
        configuration, kept, touched = reload
        await self._adopt([*kept, *(configuration.agents if configuration else ())], started_at=time.time())
        if configuration is None or (not touched and configuration == self._configuration):
            return
        _log_problems(configuration, known=self._configuration)
        self._configuration = configuration
        ids = [self.members[key].id for key, settings in self._wanted.items() if settings.name in touched]
        await self.database.run(roster.restart_stopped, ids)
        log.info("reloaded", agents=len(self._wanted), broken=len(configuration.broken))

    async def _adopt(self, agents: Sequence[AgentSettings], *, started_at: float) -> None:
        wanted = {settings.keys.pubkey: settings for settings in agents}
        changed = [settings for key, settings in wanted.items() if settings != self._wanted.get(key)]
        ids = await asyncio.gather(
            *(
                self.database.run(roster.register, each.keys.pubkey, each.name, started_at=started_at)
                for each in changed
            )
        )
        for settings, agent_id in zip(changed, ids, strict=True):
            if settings.keys.pubkey not in self.members:
                self.members[settings.keys.pubkey] = Member(
                    settings,
                    agent_id,
                    self._open_runner,
                    self.metrics,
                    self._service.data_dir,
                    started_at=started_at,
                )
        for pubkey, member in self.members.items():
            if member.task and member.settings != wanted.get(pubkey):
                member.reload(wanted.get(pubkey))
        self._wanted = wanted


def _log_problems(configuration: Configuration, *, known: Configuration | None) -> None:
    for warning in configuration.warnings:
        if not known or warning not in known.warnings:
            log.warning("setting_warning", warning=warning)
    for name, problem in configuration.broken.items():
        log.error("agent_broken", agent=name, problem=problem)
