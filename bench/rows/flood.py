"""The owner's wait while strangers flood the channel and no profile can be looked up."""

import asyncio
import math
import random
import time
from collections import defaultdict
from collections.abc import Sequence

from bench import traffic
from bench.plan import GATEWAY, Plan
from bench.program import Program
from bench.results import Check, Figure, Row, percentile, require
from bench.stage import Stage, staged
from gateway.nostr.event import Event
from gateway.store.admission import MAX_HELD
from tests.support.people import OWNER

_CHANNELS = traffic.channel_ids(1)
_STRANGERS_PER_SECOND = 50
_GAP_SECONDS = 0.04
_PATIENCE_SECONDS = 10
# A flood cannot make the gateway this much faster. Only a disturbed quiet trial can.
_LEAST_CREDIBLE_RATIO = 0.67

Timetable = list[tuple[float, Event]]


async def measure(plan: Plan) -> Row:
    count = plan.size(300, quick=200)
    warming, quiet = traffic.mentions(10, _CHANNELS), _owner(count)
    backlog = traffic.from_strangers(MAX_HELD, _CHANNELS[0])
    flooded = sorted(quiet + _strangers(count), key=lambda each: each[0])
    delays: dict[tuple[str, int], list[float]] = defaultdict(list)
    shares: dict[str, list[float]] = {name: [] for name in plan.programs}
    # Each state gets a new process: one that has been busy drops its reactions, and would look faster.
    for name, state in plan.alternating([(GATEWAY, "quiet"), *((name, "flood") for name in plan.programs)]):
        async with staged(plan, _CHANNELS) as stage:
            program = await stage.start(name)
            await stage.warm_up(program, warming)
            if state == "quiet":
                sent = await _play(stage, program, quiet)
            else:
                sent = await _flood(stage, program, flooded, backlog)
                ended = [stage.stamps.finished.get(each, math.inf) - at for each, at in sent.items()]
                shares[name].append(100 * sum(wait <= _PATIENCE_SECONDS for wait in ended) / count)
            if name == GATEWAY:
                await _check_answered(stage, program, [event for _, event in quiet])
                waits = [stage.stamps.read().prompted[each] - at for each, at in sent.items()]
                for rank in (50, 99):
                    delays[state, rank].append(percentile(waits, rank) * 1000)
    return _row(delays, shares, count)


def _owner(count: int) -> Timetable:
    return [(0.5 + n * _GAP_SECONDS, event) for n, event in enumerate(traffic.mentions(count, _CHANNELS))]


def _strangers(mentions: int) -> Timetable:
    """At random moments, so that they fall at every distance from the owner's."""
    seconds, chance = 0.5 + mentions * _GAP_SECONDS, random.Random(0)
    events = traffic.from_strangers(round(seconds * _STRANGERS_PER_SECOND), _CHANNELS[0])
    return [(chance.uniform(0, seconds), event) for event in events]


async def _flood(
    stage: Stage, program: Program, timetable: Timetable, backlog: Sequence[Event]
) -> dict[str, float]:
    async def await_record(count: int) -> None:
        kept_out = "SELECT count(*) FROM inbox WHERE state IN ('held', 'refused')"
        await stage.until(program, lambda: stage.ask(program, kept_out) == count, "record every stranger")

    hanging = stage.relay.faults.on_query(traffic.is_profile_lookup, hang=True)
    if program.name == GATEWAY:
        for event in backlog:
            stage.relay.inject(event)
        await await_record(len(backlog))
    sent = await _play(stage, program, timetable)
    require(hanging.hits, f"{program.name} looked no stranger up")
    if program.name == GATEWAY:
        await await_record(len(backlog) + len(timetable) - len(sent))
    return sent


async def _play(stage: Stage, program: Program, timetable: Timetable) -> dict[str, float]:
    """Keeps to the timetable however far behind the program is. Returns when the owner's events were sent."""
    began, sent = time.monotonic(), dict[str, float]()
    for offset, event in timetable:
        await asyncio.sleep(began + offset - time.monotonic())
        sent_at = await stage.send(event)
        if event.pubkey == OWNER.pubkey:
            sent[event.id] = sent_at
    require(time.monotonic() - began < timetable[-1][0] * 1.05, "the load generator fell behind")
    await stage.within(program, lambda: sent.keys() <= stage.stamps.read().finished.keys(), _PATIENCE_SECONDS)
    return sent


async def _check_answered(stage: Stage, program: Program, events: Sequence[Event]) -> None:
    await stage.until(program, lambda: stage.answered(GATEWAY, events) == len(events), "answer the owner")


def _row(delays: dict[tuple[str, int], list[float]], shares: dict[str, list[float]], count: int) -> Row:
    waits = {key: Figure(f"{GATEWAY}, {key[0]}, p{key[1]}", "ms", each) for key, each in delays.items()}
    answered = [
        Figure(f"{name}, answered within {_PATIENCE_SECONDS} s", "%", shares[name]) for name in shares
    ]
    check = Check.ratio("p99 to the quiet p99", waits["flood", 99], waits["quiet", 99], 2)
    is_credible = check.value >= _LEAST_CREDIBLE_RATIO
    return Row(
        f"The owner's mention to prompt, while {_STRANGERS_PER_SECOND} new strangers a second write"
        " and profile lookups hang",
        [*waits.values(), *answered],
        [check] if is_credible else [],
        [
            f"{count} mentions a round in each state, one every {_GAP_SECONDS * 1000:.0f} ms whether or not the"
            f" last is answered. The gateway first gets {MAX_HELD:,} more strangers, so that its hold is full,"
            " as in a long flood. Answered means that the agent ended a turn that held the mention.",
            *([] if is_credible else ["The quiet trials were disturbed. Run this again on a quiet machine."]),
        ],
    )
