"""A whole turn. Every kind of turn goes through `take_turn`."""

import random

import structlog

from gateway.model.clock import Clock
from gateway.model.handover import signer_for
from gateway.model.outcome import Failure
from gateway.model.plan import TurnPlan, TurnReport
from gateway.model.states import TurnOutcome
from gateway.nostr.identity import Identity
from gateway.store.database import AgentStore
from gateway.telemetry.metrics import AgentMetrics
from gateway.turns.fate import decide_fate
from gateway.turns.run import Run
from gateway.turns.settle import settle, spent_by
from gateway.workers.pool import Pool

log = structlog.get_logger()


async def take_turn(
    run: Run, *, pool: Pool, store: AgentStore, identity: Identity, metrics: AgentMetrics, clock: Clock
) -> None:
    async with pool.worker_for(run.plan) as slot:
        report = await run.on(slot)
        plan = run.plan  # Steering may have given it a longer batch.
        fate = decide_fate(plan, report, now=clock.now(), chance=random.random())
        outcome = await store.run(settle, plan, report, fate, signer_for(identity, plan.trust))
        run.is_settled.set()
        _observe(plan, report, outcome, metrics, seconds=clock.now() - plan.started_at)
    await run.tidy()


def _observe(
    plan: TurnPlan, report: TurnReport, outcome: TurnOutcome, metrics: AgentMetrics, *, seconds: float
) -> None:
    spent = spent_by(report)
    metrics.tokens.inc(amount=spent.tokens)
    metrics.cost.inc(amount=spent.usd)
    if plan.batch:
        metrics.turns.inc(outcome)
        metrics.turn_duration.observe(seconds)
        metrics.batch_size.observe(len(plan.batch))
        metrics.queue_wait.observe(max(plan.started_at - min(each.due_at for each in plan.batch), 0))
    fields = {"turn": plan.id, "cause": plan.cause, "outcome": outcome, "seconds": round(seconds, 3)}
    if isinstance(report.outcome, Failure):
        log.warning("turn_failed", **fields, kind=report.outcome.kind, error=report.outcome.detail)
    else:
        log.info("turn_ended", **fields)
