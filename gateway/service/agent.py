"""One agent's whole pipeline, wired and run: feed ─► intake ─► turns ─► publisher."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
import structlog

from gateway.commands.controls import Controls
from gateway.commands.table import OwnerCommands
from gateway.config.settings import AgentSettings, ServiceSettings, SessionPolicy
from gateway.gate.gate import Gate
from gateway.gate.loops import LoopGuard
from gateway.gate.modes import Audience
from gateway.gate.siblings import SiblingLookups
from gateway.intake.holding import Holding
from gateway.intake.intake import Intake
from gateway.intake.interests import approvers
from gateway.intake.membership import Membership
from gateway.intake.profiles import RelayProfiles
from gateway.intake.recorder import Recorder
from gateway.nostr.identity import Identity
from gateway.outbox.activity import Activity
from gateway.outbox.agent import Agent
from gateway.outbox.sender import Publisher
from gateway.prompts.prompter import Prompter
from gateway.relay.address import RelayAddress
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import RateLimited, RelayError
from gateway.relay.feed import OVERLAP_SECONDS, Feed, FeedPlan
from gateway.relay.profiles import Profiles
from gateway.store import channels, retention, roster, spending
from gateway.store.database import AgentStore
from gateway.store.errors import LeaseLost
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import Metrics
from gateway.tools.server import advertised
from gateway.turns.limits import Throttle, login_of
from gateway.turns.questions import Approvals
from gateway.turns.scheduler import Dispatcher
from gateway.turns.sitting import Workshop
from gateway.workers.capacity import WorkerCap
from gateway.workers.pool import Pool
from gateway.workers.slot import Equipment

log = structlog.get_logger()

_PRUNE_SECONDS = 600
# After the grace for running turns: for them to unwind, and then for the last replies to go out.
_UNWIND_SECONDS = 8
_FLUSH_SECONDS = 3


@dataclass(frozen=True, slots=True)
class Commons:
    """What all the agents of a process share."""

    service: ServiceSettings
    http: aiohttp.ClientSession
    metrics: Metrics
    cap: WorkerCap


@dataclass(frozen=True, slots=True)
class Saved:
    """What the store remembers of an agent."""

    record: roster.AgentRecord
    channels: list[channels.StoredChannel]
    spent: spending.Spent
    limited_until: float | None
    at: float

    @classmethod
    def load(cls, tx: Tx, settings: AgentSettings) -> "Saved":
        limited_until = spending.limited_until(tx, login_of(settings))
        return cls(roster.load(tx), channels.load(tx), spending.today(tx), limited_until, tx.now)


class Runner:
    def __init__(
        self, settings: AgentSettings, commons: Commons, store: AgentStore, saved: Saved, *, started_at: float
    ) -> None:
        self.stopping = asyncio.Event()
        self.lease_lost = asyncio.Event()
        self._service = commons.service
        relay = Relay(
            commons.http,
            RelayAddress(settings.relay_url, settings.relay_dial),
            Identity(settings.keys, settings.auth_tag),
            kind=settings.relay_kind,
            on_request=self._count_request,
        )
        self.agent = agent = Agent(settings, relay, store, commons.metrics, Profiles(relay))
        self._activity = activity = Activity(agent)
        self._publisher = Publisher(agent)

        self._lookups = SiblingLookups(
            settings.owner, RelayProfiles(relay), lambda findings: self._holding.on_findings(findings)
        )
        self._gate = gate = Gate(
            settings.keys.pubkey,
            Audience(
                settings.respond_to, settings.owner, settings.respond_to_allowlist, settings.allowlist_dms
            ),
            settings.rules,
            self._lookups.is_sibling,
            relay_key=lambda: relay.own_key,
            session_per_thread=settings.session_policy is SessionPolicy.THREAD,
        )
        loops = LoopGuard(
            settings.loop_limit, (each.channel.id for each in saved.channels if each.agent_turns)
        )

        self._prompter = Prompter(agent, gate.passes)
        equipment = Equipment(
            agent, activity, self._prompter, self._publisher, gate.passes, commons.service.data_dir
        )
        throttle = Throttle(settings, paused=saved.record.paused, limited_until=saved.limited_until)
        throttle.note_spent(saved.spent, now=saved.at)
        self.shop = Workshop(equipment, Pool(equipment, commons.cap), throttle)
        self.turns = turns = Dispatcher(self.shop, loops, Approvals(agent, approvers(settings)))

        self._recorder = Recorder(agent, self._lookups, turns)
        self._holding: Holding = Holding(agent, gate, self._lookups, self._recorder)
        commands = OwnerCommands(agent, gate, turns, started_at=started_at, shut_down=self.stopping.set)
        controls = Controls(agent, gate, turns, activity, commands)
        self._intake = Intake(agent, gate, loops, self._recorder, controls, self._holding)
        membership = Membership(
            agent, turns, saved.channels, saved.record.channels_at, self._holding.channels_changed
        )

        floor = min(saved.record.floor, settings.replay_floor or saved.record.floor)
        plan = FeedPlan(
            floor,
            settings.reconcile_interval,
            settings.owner,
            settings.channels or (),
            activity.global_filters,
        )
        self._feed = Feed(relay, self._intake, membership, self, plan)
        loops.on_watch = self._feed.refresh

    @property
    def problem(self) -> str | None:
        """Why a new message would not be seen or not be run."""
        return "stopping" if self.stopping.is_set() else self._feed.problem or self.shop.pool.problem

    def report(self) -> dict[str, Any]:
        """What `status` shows."""
        agent, settings, pool = self.agent, self.agent.settings, self.shop.pool
        warnings = [
            f"The relay refuses the subscription {name}: {why}" for name, why in self._feed.refused.items()
        ]
        if not agent.channels and not self._feed.problem:
            warnings.append("The agent is in no channel. Add it to one, or open a DM with it.")
        return {
            "connected": agent.relay.is_connected,
            "ready": self.problem is None,
            "problem": self.problem,
            "warnings": [*warnings, *self.shop.session_warnings],
            "channels": len(agent.channels),
            "workers": pool.worker_count,
            "sessions": pool.session_count,
            "model": self.shop.model or settings.model,
            "budgets": {
                "turns": settings.daily_turns,
                "tokens": settings.daily_tokens,
                "usd": settings.daily_usd,
            },
        }

    async def run(self) -> None:
        """Until `stopping` is set. A part that fails cancels the rest, and its error propagates."""
        await self.turns.recover()
        parts: list[Callable[[], Any]] = [
            *(
                self._feed.run,
                self._intake.run,
                self._holding.run,
                self._holding.resolve_edits,
                self._lookups.run,
            ),
            *(self.turns.run, self.shop.pool.run, self._publisher.run, self._activity.run, self._keep_house),
        ]
        parts.append(self._fail_without_lease)
        if self.agent.settings.advertise:
            parts.append(lambda: advertised(self.agent, self._publisher, self._gate.passes))
        if self.agent.settings.exit_after_inactivity:
            parts.append(self._stop_when_inactive)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(part(), name=part.__qualname__) for part in parts]
                await self.stopping.wait()
                await self._wind_down()
                for task in tasks:
                    task.cancel()
        finally:
            await self.shop.pool.close()
            await self.agent.profiles.close()
            self._recorder.refusals.summarise()

    async def connected(self) -> None:
        self.agent.count(self.agent.metrics.connections)
        self._holding.relay_known.set()
        self.agent.wake_publisher.set()
        # A command can follow the agent's name, so that must be known before any message is read.
        await self.agent.profiles.load([self.agent.identity.pubkey], timeout=2)

    def subscribed(self) -> None:
        self._activity.connected()
        if not self.shop.pool.worker_count:
            self._activity.lifecycle("listening")

    def went_deaf(self, missed: int) -> None:
        self.agent.count(self.agent.metrics.missed, amount=missed)

    async def _wind_down(self) -> None:
        """Whatever does not finish here is in the store, and the next start takes it up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._service.stop_grace + _UNWIND_SECONDS):
                await self.turns.drain(self._service.stop_grace)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self._publisher.flush()
        await self._activity.go_offline()

    async def _fail_without_lease(self) -> None:
        """Cancelling `run` instead could cut short the closing of its workers, after a write that was refused."""
        await self.lease_lost.wait()
        raise LeaseLost

    async def _keep_house(self) -> None:
        keep = retention.Retention(self._service.keep_finished, self._service.keep_dead, OVERLAP_SECONDS)
        while True:
            await asyncio.sleep(max(min(_PRUNE_SECONDS, keep.finished, keep.dead), 1))
            while await self.agent.store.run(retention.prune, keep):
                await asyncio.sleep(0.05)
            await self._prompter.sweep()

    async def _stop_when_inactive(self) -> None:
        limit = self.agent.settings.exit_after_inactivity
        while (left := self.turns.last_active + limit - time.monotonic()) > 0 or not self.turns.is_idle:
            await asyncio.sleep(max(left, 0.5))
        log.info("agent_inactive", seconds=limit)
        await self.agent.store.run(roster.change, stopped="inactivity")
        self.stopping.set()

    def _count_request(self, lane: Lane, error: RelayError | None) -> None:
        agent = self.agent
        agent.count(agent.metrics.requests, lane)
        if error:
            agent.count(agent.metrics.request_failures, lane)
        if isinstance(error, RateLimited):
            agent.count(agent.metrics.rate_limits)
