"""Every metric that the gateway exports. Each series exists from an agent's start, so its first increase shows."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from functools import partial
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.metrics import MetricWrapperBase

from gateway import __version__
from gateway.gate.verdicts import Verdict
from gateway.model.message import Purpose
from gateway.model.reasons import Dead, Wait
from gateway.model.schedule import STANDING, FiringResult, ScheduleLimit
from gateway.model.states import State, TurnOutcome
from gateway.relay.budget import Lane

PREFIX = "buzz_gateway"


class EventOutcome(StrEnum):
    ADMITTED = "admitted"
    HELD = "held"
    REFUSED = "refused"
    COMMAND = "command"
    DUPLICATE = "duplicate"
    IGNORED = "ignored"
    INVALID = "invalid"


class Metrics:
    """The registry, with the metrics of the process as a whole."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.families: dict[str, MetricWrapperBase] = {}
        ProcessCollector(registry=self.registry)
        self.broken = Gauge(
            "agent_broken", "1 for an agent that cannot run.", ["agent"], PREFIX, registry=self.registry
        )
        self.store_up = Gauge(
            "store_up", "1 while the store takes writes.", (), PREFIX, registry=self.registry
        )
        self.tasks = Gauge("tasks", "Tasks on the event loop.", (), PREFIX, registry=self.registry)
        build = Gauge(
            "build_info", "The release that is running.", ["version"], PREFIX, registry=self.registry
        )
        build.labels(__version__).set(1)


class Series:
    """One agent's series of one family."""

    def __init__(self, family: Any, agent: str, label_values: Iterable[Iterable[str]]) -> None:
        self._family = family
        self._series = {values: family.labels(agent, *values) for values in itertools.product(*label_values)}
        self._agent = agent

    def inc(self, *labels: str, amount: float = 1) -> None:
        self._series[labels].inc(amount)

    def set(self, value: float, *labels: str) -> None:
        self._series[labels].set(value)

    def observe(self, value: float) -> None:
        self._series[()].observe(value)

    def remove(self) -> None:
        for values in self._series:
            self._family.remove(self._agent, *values)


class AgentMetrics:
    def __init__(self, metrics: Metrics, agent: str) -> None:
        def declare(kind: Callable[..., Any], name: str, text: str, **labels: Iterable[str]) -> Series:
            if name not in metrics.families:
                metrics.families[name] = kind(
                    name, text, ["agent", *labels], PREFIX, registry=metrics.registry
                )
            return Series(metrics.families[name], agent, labels.values())

        def histogram(name: str, text: str, buckets: Sequence[float]) -> Series:
            return declare(partial(Histogram, buckets=buckets), name, text)

        counter, gauge = partial(declare, Counter), partial(declare, Gauge)

        self.events = counter(
            "events", "Events received, by what intake did with them.", outcome=EventOutcome
        )
        self.lookups = counter("sibling_lookups", "Authors looked up, by verdict.", verdict=Verdict)
        settled = [outcome for outcome in TurnOutcome if outcome is not TurnOutcome.INTERRUPTED]
        self.turns = counter("turns", "Turns ended, by the fate of their batch.", outcome=settled)
        self.dead_letters = counter("dead_letters", "Dead letters made, by reason.", reason=Dead)
        self.posts = counter("posts", "Events from the outbox that the relay has taken.", purpose=Purpose)
        self.other_gateway_posts = counter(
            "other_gateway_posts", "Posts that another gateway made with this agent's key."
        )
        self.requests = counter("relay_requests", "Queries and events sent to the relay.", lane=Lane)
        self.request_failures = counter("relay_request_failures", "Relay requests that failed.", lane=Lane)
        self.rate_limits = counter("relay_rate_limits", "Relay requests refused by a rate limit.")
        self.connections = counter("relay_connections", "Logins on the relay's socket.")
        self.missed = counter("missed_events", "Events that a live subscription failed to push.")
        self.worker_starts = counter("worker_starts", "Attempts to start a worker.")
        self.worker_failures = counter("worker_failures", "Workers that failed to start or ended unasked.")
        self.egress_refusals = counter("egress_refusals", "Connections refused to a sandboxed worker.")
        self.tokens = counter("tokens", "Tokens used, as the agent reports them.")
        self.cost = counter("cost_usd", "US dollars spent, as the agent reports them.")
        self.approvals = counter(
            "approvals",
            "Requests for approval, by result.",
            result=("approved", "denied", "expired", "withdrawn"),
        )
        self.questions = counter(
            "questions",
            "Questions that the agent put to an asker, by result.",
            result=("answered", "skipped", "expired", "withdrawn", "left"),
        )
        self.late_turn_limits = counter(
            "late_turn_limits", "Sessions closed for too many late turns in a row."
        )
        self.schedule_firings = counter(
            "schedule_firings", "Times that a schedule was due, by result.", result=FiringResult
        )
        self.schedule_refusals = counter(
            "schedule_refusals",
            "Schedules that were not set, by the limit that they met.",
            limit=ScheduleLimit,
        )
        self.schedules = gauge("schedules", "Schedules that stand, by state.", state=STANDING)
        self.pushes = counter(
            "pushes", "Pushes of a thread's branch, by result.", result=("pushed", "failed")
        )
        self.checkout_removals = counter(
            "checkout_removals",
            "Checkouts that were due for removal: removed, saved as a bundle first, or kept.",
            result=("removed", "saved", "kept"),
        )
        self.checkouts = gauge("checkouts", "Threads' checkouts on this host.")
        self.queue_wait = histogram(
            "queue_wait_seconds",
            "From a batch's oldest message being due to the start of its turn.",
            (0.01, 0.1, 1, 5, 30, 120, 600, 3600, 86400),
        )
        self.turn_duration = histogram(
            "turn_duration_seconds", "Length of a turn.", (1, 5, 15, 30, 60, 180, 600, 1800, 7200, 604800)
        )
        self.batch_size = histogram("batch_size_events", "Messages in a turn.", (1, 2, 5, 10, 25, 50))

        # Read at each scrape.
        self.connected = gauge("relay_connected", "1 while logged in on the relay's socket.")
        self.ready = gauge("agent_ready", "1 while the agent would see and run a new message.")
        self.channels = gauge("channels", "Channels that the agent is in.")
        self.excess_channels = gauge("excess_channels", "Channels past the limit of 1,000.")
        self.unreadable_channels = gauge("unreadable_channels", "Channels whose history cannot be read.")
        self.workers = gauge("workers", "Worker processes running.")
        self.sessions = gauge("sessions", "Live sessions.")
        self.waiting = gauge("agent_waiting", "1 while no turn may start, by reason.", reason=Wait)
        self.failing = gauge(
            "agent_failing",
            "1 from a fault that only a person can mend, in any of the agent's programs, until that one answers.",
            reason=(Dead.AUTH, Dead.MODEL, Dead.SETUP),
        )
        self.inbox = gauge("inbox_events", "Messages on record, by state.", state=State)
        self.oldest_queued = gauge(
            "oldest_queued_timestamp_seconds", "When the age of the oldest waiting message began; 0 if none."
        )
        self.outbox = gauge("outbox_events", "Signed events that the relay has yet to take.")
        self.stuck_posts = gauge("stuck_posts", "Posts that keep failing, each holding back its own thread.")
        self.oldest_unsent = gauge(
            "oldest_unsent_timestamp_seconds", "When the oldest was signed; 0 if none."
        )
        self.budget_used = gauge(
            "budget_used_ratio",
            "Share of today's budget that is used; 0 with none.",
            budget=("turns", "tokens", "usd"),
        )

    def remove(self) -> None:
        """Another replica may now report this agent."""
        for series in vars(self).values():
            series.remove()
