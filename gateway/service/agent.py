"""One agent's whole pipeline, wired and run: feed ─► intake ─► turns ─► sender."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp
import structlog

from gateway.commands.controls import Controls
from gateway.commands.requests import follow_requests
from gateway.commands.table import Commands
from gateway.config.live import LiveSettings
from gateway.config.settings import AgentSettings, ServiceSettings
from gateway.gate.gate import Gate
from gateway.gate.loops import LoopWatch
from gateway.gate.recheck import Recheck
from gateway.gate.siblings import SiblingLookups
from gateway.intake.answered import finish_answered
from gateway.intake.holding import Holding
from gateway.intake.intake import Intake
from gateway.intake.interests import gate_policy
from gateway.intake.membership import Membership
from gateway.intake.other_gateway import OtherGateway
from gateway.intake.profiles import RelayProfiles
from gateway.intake.recorder import Recorder
from gateway.intake.refused import whom_to_ask
from gateway.intake.reviews import Reviews
from gateway.intake.schedules import Schedules
from gateway.intake.team import Teams
from gateway.model.changes import (
    AdmissionChanged,
    Buried,
    FaultsChanged,
    LookupWanted,
    LoopCounted,
    QuestionsChanged,
    Refused,
    SettingsChanged,
    Stopped,
)
from gateway.model.clock import Clock
from gateway.model.text import moment
from gateway.nostr.identity import Identity
from gateway.outbox.activity import Activity
from gateway.outbox.cards import Cards
from gateway.outbox.sender import Sender
from gateway.prompts.prompter import Prompter
from gateway.relay.address import RelayAddress
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.relay.errors import RateLimited, RelayError
from gateway.relay.feed import Feed, FeedPlan
from gateway.service.reloading import OF_THE_CONNECTION, needing_restart
from gateway.store import channels, roster
from gateway.store.database import AgentStore, Database
from gateway.store.errors import LeaseLost
from gateway.store.leases import Lease
from gateway.telemetry.inbox_log import InboxLog
from gateway.telemetry.metrics import AgentMetrics
from gateway.tools.server import ToolServer, advertised
from gateway.turns.fate import UNTIL_FIXED
from gateway.turns.late import LateTurns
from gateway.turns.limits import Limits, attend_waiting
from gateway.turns.plan import Planner
from gateway.turns.questions import Questions
from gateway.turns.run import Run
from gateway.turns.scheduler import Scheduler
from gateway.turns.settle import recover
from gateway.turns.tagging import Tagging
from gateway.turns.turn import take_turn
from gateway.workers.capacity import WorkerCap
from gateway.workers.launching import Launcher
from gateway.workers.pool import Pool
from gateway.workspaces.workspaces import Workspaces

log = structlog.get_logger()

# After the grace for running turns: for them to unwind, and then for the last replies to go out.
_UNWIND_SECONDS = 8
_FLUSH_SECONDS = 3
_IDLE_LOOK_SECONDS = 0.5


OpenRunner = Callable[[AgentSettings, Lease, AgentMetrics, float], Awaitable["Runner"]]


async def open_runner(
    settings: AgentSettings,
    lease: Lease,
    metrics: AgentMetrics,
    started_at: float,
    *,
    service: ServiceSettings,
    database: Database,
    http: aiohttp.ClientSession,
    cap: WorkerCap,
    clock: Clock,
) -> "Runner":
    store = AgentStore(database, lease, clock)
    record, stored = await store.run(lambda tx: (roster.load(tx), channels.load(tx)))
    return Runner(settings, service, store, metrics, http, cap, clock, record, stored, started_at)


class Runner:
    def __init__(
        self,
        settings: AgentSettings,
        service: ServiceSettings,
        store: AgentStore,
        metrics: AgentMetrics,
        http: aiohttp.ClientSession,
        cap: WorkerCap,
        clock: Clock,
        record: roster.AgentRecord,
        stored: Sequence[channels.StoredChannel],
        started_at: float,
    ) -> None:
        self._live = live = LiveSettings(settings)
        self.store, self._started_with, self._restart_due = store, settings, asyncio.Event()
        self._metrics, self._clock, self._stop_grace = metrics, clock, service.stop_grace
        self._fault_warnings: list[str] = []
        self.stopping, self.lease_lost = asyncio.Event(), asyncio.Event()
        identity = Identity(settings.keys, settings.auth_tag)
        address = RelayAddress(
            settings.relay_url,
            settings.relay_dial,
            proxy=settings.relay_proxy,
            authorities=settings.relay_authorities,
        )
        self.relay = relay = Relay(
            http, address, identity, kind=settings.relay_kind, on_request=self._count_request
        )
        self.community = community = Community(relay, settings.display_name)

        # The gate.
        self._lookups = lookups = SiblingLookups(
            settings.owner, RelayProfiles(relay), lambda findings: self._holding.on_findings(findings)
        )
        self._teams = Teams(live, community, lambda channel: self._feed.is_current(channel))
        gate = Gate(
            settings.keys.pubkey,
            gate_policy(live, self._teams.has_person),
            lookups.is_sibling,
            relay_key=lambda: relay.own_key,
            own_names=lambda: community.own_names,
        )

        # What goes to chat.
        self._sender = Sender(
            relay, store, metrics, follows_threads=lambda channel: live.for_channel(channel).follow_threads
        )
        self._activity = activity = Activity(settings, relay, store, community)
        self._cards = Cards(live, relay, store, metrics, clock)
        self.workspaces = workspaces = Workspaces(live, store, address, identity, metrics, clock)
        self._open_tools = partial(
            ToolServer.open, live, relay, community, store, self._sender, gate.passes, workspaces
        )

        # Turns.
        launcher = Launcher(live, self._open_tools, metrics)
        self.pool = pool = Pool(live, cap, launcher, activity, metrics, max_workers=service.max_workers)
        self.limits = limits = Limits(live, identity)
        self._planner = planner = Planner(live, limits, identity, community, Recheck(gate, lookups))
        self._questions = questions = Questions(store, identity, pool, metrics, clock, live)
        new_run = partial(
            Run,
            store=store,
            planner=planner,
            prompter=Prompter(live, relay, community, gate.passes),
            tagging=Tagging(relay, community, gate.is_admitted_person),
            questions=questions,
            activity=activity,
            cards=self._cards,
            relay=relay,
            community=community,
            workspaces=workspaces,
            clock=clock,
        )
        take = partial(take_turn, pool=pool, store=store, identity=identity, metrics=metrics, clock=clock)
        self._late = LateTurns(store, identity, limits, pool, metrics, clock, new_run=new_run, take_turn=take)
        self.scheduler = Scheduler(
            store,
            planner,
            pool,
            clock,
            new_run=new_run,
            take_turn=take,
            heartbeat_interval=settings.heartbeat_interval,
        )

        # Intake, from the feed to the inbox.
        commands = Commands(
            live,
            store,
            gate,
            limits,
            planner,
            pool,
            community.profiles,
            identity,
            metrics,
            started_at=started_at,
        )
        recorder = Recorder(live, store, identity, community, metrics, lookups)
        controls = Controls(live, gate, community, commands, questions, self.scheduler, activity, recorder)
        self._holding: Holding = Holding(
            relay, store, community, metrics, gate, lookups, recorder, controls, live
        )
        loops = LoopWatch(
            (each.channel.id for each in stored if each.agent_turns), lambda: self._feed.refresh()
        )
        self._other_gateway = other = OtherGateway(store, metrics)
        self._intake = Intake(
            live, store, community, metrics, gate, loops, recorder, controls, self._holding, relay, other
        )
        self._schedules = Schedules(
            store,
            identity,
            metrics,
            clock,
            has_thread_sessions=lambda key: gate.has_thread_sessions(community.channel(key)),
        )
        self._reviews = Reviews(live, relay, store, community, gate, recorder, self._intake.note_heard, clock)
        membership = Membership(store, community, stored, record.channels_at, self._holding.look_again)
        floor = min(record.floor, settings.replay_floor or record.floor)
        plan = FeedPlan(
            floor,
            settings.reconcile_interval,
            settings.owner,
            settings.channels or (),
            [*activity.global_filters, *self._reviews.filters],
            settings.team_channels,
        )
        self._feed: Feed = Feed(relay, self._intake, membership, self, plan)

        self._inbox_log = InboxLog(metrics)
        store.listen(Refused, self._inbox_log.refused)
        store.listen(Buried, self._inbox_log.buried)
        store.listen(LookupWanted, lambda wanted: lookups.want_once(wanted.author))
        store.listen(AdmissionChanged, lambda _: self._intake.note_heard.set())
        store.listen(LoopCounted, loops.update)
        store.listen(QuestionsChanged, lambda _: self._feed.refresh())
        store.listen(Stopped, lambda _: self.stopping.set())

    @property
    def settings(self) -> AgentSettings:
        return self._live.now

    def reload(self, settings: AgentSettings) -> None:
        """Access follows at once, and all else from the next plan on. No running turn is touched."""
        if settings.model != self.settings.model:
            self._planner.switched = None
        self._live.now = settings
        # These parts keep a value of their own.
        self._lookups.set_owner(settings.owner)
        self.community.display_name = settings.display_name
        self.scheduler.set_heartbeat(settings.heartbeat_interval)
        self._activity.use_settings(settings)
        self.pool.follow_settings()
        self._feed.plan = replace(
            self._feed.plan,
            reconcile_interval=settings.reconcile_interval,
            configured_channels=settings.channels or (),
            watched=settings.team_channels,
            global_filters=[*self._activity.global_filters, *self._reviews.filters],
        )
        self._feed.refresh()
        self._holding.look_again()
        if names := needing_restart(self._started_with, settings):
            log.info("restart_pending", settings=sorted(names))
            self._restart_due.set()
            if names & OF_THE_CONNECTION:
                self.scheduler.start_no_more()
        self.store.announce(SettingsChanged())

    @property
    def problem(self) -> str | None:
        """Why a new message would not be seen or not be run."""
        return "stopping" if self.stopping.is_set() else self._feed.problem or self.pool.problem

    @property
    def activity_mark(self) -> object:
        """Quick to read, and changes whenever the agent has work or its connection changes."""
        return self.store.changes_announced, self._feed.problem

    def report(self) -> dict[str, Any]:
        """What `status` shows."""
        settings, pool = self.settings, self.pool
        warnings = [
            *settings.warnings,
            *self._feed.warnings,
            *self._sender.warnings,
            *self._other_gateway.warnings,
            *(self._teams.warnings if self._feed.problem is None else ()),
            *self._fault_warnings,
            *pool.session_warnings,
        ]
        if self._restart_due.is_set():
            warnings.append("A changed setting needs a restart, which waits for the work in hand to end.")
        return {
            "connected": self.relay.is_connected,
            "ready": self.problem is None,
            "problem": self.problem,
            "warnings": warnings,
            "channels": len(self.community.channels),
            "excess_channels": len(self._feed.excess),
            "unreadable_channels": len(self._feed.unreadable),
            "stuck_posts": self._sender.stuck_posts,
            "workers": pool.worker_count,
            "sessions": pool.session_count,
            "awaited_approvals": self._questions.awaited_approvals,
            "model": self.pool.model or settings.model,
            "budgets": {
                "turns": settings.daily_turns,
                "tokens": settings.daily_tokens,
                "usd": settings.daily_usd,
            },
            "monthly_usd": settings.monthly_usd,
            "has_dollar_budget": settings.has_dollar_budget,
        }

    async def run(self) -> None:
        """Until `stopping` is set. A part that fails cancels the rest, and its error propagates."""
        await finish_answered(self.relay, self.store)
        await self.store.run(recover, self.relay.identity, retry_limit=self.settings.retry_limit)
        # What expired while the agent was stopped is buried before the scheduler can start on it.
        await self.store.run(self.limits.attend)
        parts = [
            # Intake.
            self._feed.run(),
            self._intake.run(),
            self._holding.run(),
            self._holding.resolve_edits(),
            self._lookups.run(),
            self._schedules.run(),
            self._reviews.run(),
            self._other_gateway.run(),
            # Turns.
            self.scheduler.run(),
            attend_waiting(self.limits, self.store, self._clock),
            self._late.run(),
            follow_requests(self.store, self.limits, self.scheduler),
            self.pool.run(),
            self.workspaces.run(),
            # What goes to chat.
            self._sender.run(),
            self._cards.run(),
            self._activity.run(),
            # The agent as a whole.
            self._watch_faults(),
            self._restart_when_idle(),
            self._fail_without_lease(),
        ]
        if self.settings.advertise:
            parts.append(advertised(self._open_tools))
        if self.settings.exit_after_inactivity:
            parts.append(self._stop_when_inactive())
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(part, name=getattr(part, "__qualname__", None)) for part in parts]
                await self.stopping.wait()
                await self._wind_down()
                for task in tasks:
                    task.cancel()
        finally:
            await self.pool.close()
            await self.community.profiles.close()
            self._inbox_log.summarise()

    async def connected(self) -> None:
        self._metrics.connections.inc()
        self._holding.relay_known.set()
        # A command can follow the agent's name, so that must be known before any message is read.
        await self.community.profiles.load([self.relay.identity.pubkey, *whom_to_ask(self._live)], timeout=2)

    def subscribed(self) -> None:
        self._activity.connected()
        if not self.pool.worker_count:
            self._activity.lifecycle("listening")

    def watched_read(self) -> None:
        self._holding.look_again()

    def went_deaf(self, missed: int) -> None:
        self._metrics.missed.inc(amount=missed)

    async def _wind_down(self) -> None:
        """Whatever does not finish here is in the store, and the next start takes it up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._stop_grace + _UNWIND_SECONDS):
                until = self._clock.now() + self._stop_grace
                await self.scheduler.drain(self._stop_grace)
                await self._late.drain(until=until)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self._sender.flush()
        await self._cards.leave()
        await self._activity.go_offline()

    async def _watch_faults(self) -> None:
        changed = self.store.signal(FaultsChanged)
        while True:
            failing = await self.store.run(self.limits.failing)
            for reason in UNTIL_FIXED:
                self._metrics.failing.set(any(fault.kind == reason for _, fault in failing), reason)
            self._fault_warnings = [
                f"{program.name} has failed its last turn ({fault.kind}, {moment(fault.at)}): {fault.error}"
                for program, fault in failing
            ]
            await self._clock.wait(changed)

    async def _fail_without_lease(self) -> None:
        """Cancelling `run` instead could cut short the closing of its workers, after a write that was refused."""
        await self.lease_lost.wait()
        raise LeaseLost

    async def _restart_when_idle(self) -> None:
        """The fleet starts an agent again that has stopped without being told to."""
        await self._restart_due.wait()
        # Background work can last for hours, so it is waited for only while new turns are not held.
        while self.pool.has_turn or (self.pool.has_work and not self.scheduler.is_draining):
            await self._clock.sleep(_IDLE_LOOK_SECONDS)
        self.stopping.set()

    async def _stop_when_inactive(self) -> None:
        limit = self.settings.exit_after_inactivity
        while (
            left := self.scheduler.last_active + limit - self._clock.now()
        ) > 0 or not self.scheduler.is_idle:
            await self._clock.sleep(max(left, 0.5))
        log.info("agent_inactive", seconds=limit)
        await self.store.run(roster.stop, "inactivity")

    def _count_request(self, lane: Lane, error: RelayError | None) -> None:
        self._metrics.requests.inc(lane)
        if error:
            self._metrics.request_failures.inc(lane)
        if isinstance(error, RateLimited):
            self._metrics.rate_limits.inc()
