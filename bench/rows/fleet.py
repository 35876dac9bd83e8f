"""A thousand agents in one process, some of them busy."""

import asyncio
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

from bench import traffic
from bench.plan import GATEWAY, Plan
from bench.program import Program
from bench.results import Check, Figure, Row, percentile, require
from bench.stage import Stage, staged
from gateway.nostr.keys import Keys
from tests.support.people import OWNER, keys_for

_BUSY = 50
# With its history and reactions, this is as often as a turn fits into one key's allowance of requests.
_GAP_SECONDS = 4
_DEFAULT_INTERVAL = 60


class _Trial(NamedTuple):
    ready_seconds: float
    idle_mib: float
    refusals: int
    p99_ms: float


async def measure(plan: Plan) -> Row:
    many, seconds = plan.size(1000, quick=400), plan.size(_DEFAULT_INTERVAL, quick=20)
    one, hundred = [await _trial(plan, count, busy_seconds=0) for count in (1, 100)]
    trials = await plan.compare([_BUSY, many], lambda count: _trial(plan, count, busy_seconds=seconds))
    alone, among = (
        Figure(f"p99, {_BUSY} busy of {count:,}", "ms", [each.p99_ms for each in found])
        for count, found in trials.items()
    )
    small, large = (
        Figure(
            f"memory for each of {count:,}",
            "MiB",
            [(each.idle_mib - one.idle_mib) / (count - 1) for each in found],
        )
        for count, found in ((100, [hundred]), (many, trials[many]))
    )
    figures = [
        *(small, large, alone, among),
        Figure("the whole process, idle", "MiB", [each.idle_mib for each in trials[many]]),
        Figure("until all are ready", "s", [each.ready_seconds for each in trials[many]]),
    ]
    checks = [
        Check.ratio("memory", large, small, 1.1),
        Check.ratio("p99", among, alone, 2),
        Check("rate-limit refusals", sum(each.refusals for each in trials[many]), 0, ""),
    ]
    notes = [
        f"Each busy agent is mentioned every {_GAP_SECONDS} s for {seconds} s, in which every agent reconciles once."
        " The p99 is of mention to prompt, with history. Memory is what idle agents add to a process of one."
        " The double has the real relay's rate limits."
    ]
    return Row(f"{many:,} agents in one process, {_BUSY} of them busy", figures, checks, notes)


async def _trial(plan: Plan, count: int, *, busy_seconds: int) -> _Trial:
    agents = {channel: keys_for(channel) for channel in traffic.channel_ids(count)}
    async with staged(plan, []) as stage:
        stage.relay.limits.enable()
        for channel, keys in agents.items():
            stage.relay.create_channel(id=channel, owner=OWNER, bots=[keys])
        began = time.monotonic()
        program = stage.launch_fleet(
            agents.values(),
            BUZZ_GATEWAY_MAX_WORKERS="100",
            BUZZ_GATEWAY_RECONCILE_INTERVAL=str(busy_seconds or _DEFAULT_INTERVAL),
        )
        await stage.ready(program, seconds=240)
        ready_seconds = time.monotonic() - began
        await asyncio.sleep(2)
        idle_mib, busy = program.rss_mib(), list(agents.items())[:_BUSY]
        waits = await _keep_busy(stage, program, busy, busy_seconds) if busy_seconds else []
        require((await program.get("/readyz")).startswith("ready"), "an agent stopped being ready")
        p99 = percentile(waits, 99) * 1000 if waits else 0
        return _Trial(ready_seconds, idle_mib, stage.relay.limits.refusals.total(), p99)


async def _keep_busy(
    stage: Stage, program: Program, busy: Sequence[tuple[str, Keys]], seconds: int
) -> list[float]:
    for channel, keys in busy:
        event = stage.relay.inject(traffic.mention(channel, to=keys))
        await stage.until(program, lambda: event.id in stage.stamps.read().finished, "answer")  # noqa: B023
    chance, timetable = random.Random(0), []
    for channel, keys in busy:
        first = chance.uniform(0, _GAP_SECONDS)
        timetable += [
            (first + at, traffic.mention(channel, to=keys), keys) for at in range(0, seconds, _GAP_SECONDS)
        ]
    began, sent = time.monotonic(), {}
    for offset, event, keys in sorted(timetable, key=lambda each: each[0]):
        await asyncio.sleep(began + offset - time.monotonic())
        sent[event.id] = await stage.send(event, to=keys)
    events = [event for _, event, _ in timetable]
    await stage.until(program, lambda: stage.answered(GATEWAY, events) == len(events), "answer every mention")
    return [stage.stamps.read().prompted[event_id] - at for event_id, at in sent.items()]
