"""Keeping the running agents in step with the settings, the store and the other replicas."""

import asyncio
import time
from collections.abc import Collection

import structlog
from sqlalchemy import Connection

from gateway.backoff import pause
from gateway.config.load import Configuration, load
from gateway.config.report import ConfigError
from gateway.config.settings import AgentSettings
from gateway.config.sources import Sources
from gateway.fleet.member import Member
from gateway.fleet.placement import plan_moves
from gateway.fleet.reloading import folder_stamps
from gateway.isolation import vetted
from gateway.nostr.ids import Pubkey
from gateway.runner import Commons
from gateway.store import leases, roster
from gateway.store.database import Database
from gateway.store.errors import StoreError

log = structlog.get_logger()

_TICK_SECONDS = 1.0
# While the database was away every lease ran out, so the other replicas get a moment to renew theirs.
_SETTLE_SECONDS = 3.0


class Fleet:
    def __init__(
        self, sources: Sources, configuration: Configuration, commons: Commons, database: Database
    ) -> None:
        self.members: dict[Pubkey, Member] = {}
        self.has_started = False
        self.is_stopping = False
        self._sources = sources
        self._configuration = configuration
        self.commons = commons
        self.database = database
        self._folder = commons.service.agents_dir
        self._stamps = folder_stamps(self._folder)
        self._wanted: dict[Pubkey, AgentSettings] = {}
        self._stopped: frozenset[int] = frozenset()
        self._wake = asyncio.Event()
        self._reload_asked = False
        self._recorded_broken: dict[str, str] | None = None
        self._take_after = 0.0

    @property
    def broken(self) -> dict[str, str]:
        faults = {member.settings.name: member.fault for member in self.members.values() if member.fault}
        return {**self._configuration.broken, **faults}

    def stop(self) -> None:
        self.is_stopping = True
        for member in self.members.values():
            if member.task:
                member.stop()
        self._wake.set()

    def reload(self) -> None:
        self._reload_asked = True
        self._wake.set()

    async def run(self) -> None:
        """Until stopped, or until a process's only agent is. Raises StoreError if another process has them all."""
        await self._adopt(self._configuration, started_at=self._sources.started_at)
        if self._folder is None:
            # Starting a process for one agent is as good as reloading it.
            await self._revive(self.members.values())
        async with asyncio.TaskGroup() as group:
            await self._tick(group)
            self.has_started = True
            is_shut_out = bool(self.members) and all(member.fault for member in self.members.values())
            while not is_shut_out and not (self.is_stopping and not self._active()):
                await pause(self._wake, _TICK_SECONDS)
                await self._reload_if_asked()
                await self._tick(group)
        if is_shut_out:
            name, problem = next((m.settings.name, m.fault) for m in self.members.values())
            raise StoreError(f"The agent {name} cannot start: {problem}. Stop that process first.")
        await self.database.run(leases.retire, self.database.replica)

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
        census, nudged, limits = await self.database.run(self._look, list(startable), list(active))
        if time.monotonic() - began > leases.LEASE_SECONDS / 2:
            self._take_after = time.monotonic() + _SETTLE_SECONDS
        self._stopped = census.stopped
        for member in active.values():
            self._pass_news(member, census, is_nudged=member.id in nudged, limits=limits)
        if self._folder is None and self._stopped & startable.keys():
            self.stop()

        take = [agent for agent in startable if agent not in active and agent not in self._stopped]
        if self.database.is_shared:
            take = self._rebalance(census, active, take)
        await asyncio.gather(*(self._start(group, startable[agent]) for agent in take))
        await self._report()

    def _look(
        self, connection: Connection, serves: list[int], held: list[int]
    ) -> tuple[leases.Census, list[int], dict[str, float]]:
        database = self.database
        if database.is_shared:
            census = leases.renew(connection, database.replica, serves)
        else:
            # With nobody to share with, an idle process writes nothing.
            census = leases.Census({}, {}, {}, roster.stopped(connection))
        return census, *roster.news(connection, held)

    def _pass_news(
        self, member: Member, census: leases.Census, *, is_nudged: bool, limits: dict[str, float]
    ) -> None:
        if (
            member.lease
            and member.task
            and census.epochs.get(member.id, member.lease.epoch) != member.lease.epoch
        ):
            if member.runner and not member.task.cancelling():
                log.warning("lease_lost", agent=member.settings.name)
                member.task.cancel()
        elif runner := member.runner:
            throttle = runner.shop.throttle
            if throttle.follow_login(limits.get(throttle.login), now=time.time()) or is_nudged:
                runner.agent.store_changed()

    def _rebalance(self, census: leases.Census, active: dict[int, Member], startable: list[int]) -> list[int]:
        if time.monotonic() < self._take_after:
            return []
        staying = [member for member in active.values() if not member.is_leaving]
        idle_first = sorted(
            staying, key=lambda member: bool(member.runner and not member.runner.turns.is_idle)
        )
        leaving = [agent for agent, member in active.items() if member.is_leaving]
        moves = plan_moves(
            census, self.database.replica, held=[member.id for member in idle_first], leaving=leaving
        )
        for agent in moves.give:
            log.info("agent_handed_over", agent=active[agent].settings.name)
            active[agent].stop()
        return [agent for agent in moves.take if agent in startable]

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
            if member.task is None and pubkey not in self._wanted:
                del self.members[pubkey]
            elif member.task is None:
                member.settings = self._wanted[pubkey]

    async def _report(self) -> None:
        writes = [write for member in self.members.values() if (write := member.write_report())]
        # A write fails only if the lease has gone, which the next tick sees.
        await asyncio.gather(*writes, return_exceptions=True)
        if self._folder is not None and self.broken != self._recorded_broken:
            self._recorded_broken = self.broken
            await self.database.run(roster.set_broken, self._recorded_broken)

    async def _reload_if_asked(self) -> None:
        stamps = folder_stamps(self._folder)
        if self.is_stopping or not (self._reload_asked or stamps != self._stamps):
            return
        touched = {name for name in stamps if self._reload_asked or stamps[name] != self._stamps.get(name)}
        self._stamps, self._reload_asked = stamps, False
        try:
            configuration = await asyncio.to_thread(lambda: vetted(load(self._sources)))
        except ConfigError as error:
            log.error("reload_failed", problems=list(error.problems), effect="the settings in use are kept")
            return
        if configuration.service != self.commons.service:
            log.warning("restart_needed", reason="a setting of the whole process has changed")
        await self._adopt(configuration, started_at=time.time())
        await self._revive([member for member in self.members.values() if member.settings.name in touched])
        log.info("reloaded", agents=len(self._wanted), broken=len(configuration.broken))

    async def _adopt(self, configuration: Configuration, *, started_at: float) -> None:
        for warning in configuration.warnings:
            log.warning("setting_warning", warning=warning)
        for name, problem in configuration.broken.items():
            log.error("agent_broken", agent=name, problem=problem)
        # A slip in the file of a working agent does not take it down: it goes on with what it had.
        kept = {
            key: settings for key, settings in self._wanted.items() if settings.name in configuration.broken
        }
        wanted = kept | {settings.keys.pubkey: settings for settings in configuration.agents}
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
                    settings, agent_id, self.commons, started_at=started_at
                )
        for pubkey, member in self.members.items():
            if member.task and member.settings != wanted.get(pubkey):
                member.stop()
        self._configuration, self._wanted = configuration, wanted

    async def _revive(self, members: Collection[Member]) -> None:
        for member in members:
            if member.id in self._stopped:
                member.started_at = time.time()
        await self.database.run(roster.restart_stopped, [member.id for member in members])
