"""From the end of the agent's turn to its reply at the relay."""

import asyncio
from collections.abc import Sequence

from bench import traffic
from bench.plan import FLOOR, GATEWAY, Plan
from bench.results import Check, Figure, Row, percentile
from bench.stage import staged
from gateway.nostr import kinds
from gateway.nostr.event import Event

_CHANNELS = traffic.channel_ids(1)
_WARMING = 10
_PAUSE_SECONDS = 0.04


async def measure(plan: Plan) -> Row:
    events = traffic.mentions(_WARMING + plan.size(80, quick=40), _CHANNELS)
    medians = await plan.compare([GATEWAY, FLOOR], lambda name: _median_ms(plan, name, events))
    gateway, floor = (Figure(name, "ms", samples) for name, samples in medians.items())
    notes = [
        "The time runs from the agent's write of its answer to the arrival of the request at the double. The"
        " agent takes 20 ms over a turn, so that the work of the turn's start is over.",
        "The floor signs the reply, commits it and posts it in one signed request, on one thread.",
    ]
    check = Check.ratio("to the floor", gateway, floor, 2)
    return Row("The end of a turn to the reply at the relay, p50", [gateway, floor], [check], notes)


async def _median_ms(plan: Plan, name: str, events: Sequence[Event]) -> float:
    async with staged(plan, _CHANNELS) as stage:
        (stage.folder / "slow").touch()
        program = await (stage.start(FLOOR, "reply") if name == FLOOR else stage.start(name))
        for event in events:
            await stage.send(event)
            await asyncio.sleep(_PAUSE_SECONDS)
            await stage.until(program, lambda: stage.answered(GATEWAY, [event]), "answer", 10)  # noqa: B023
        await program.quiet()
        ends = stage.stamps.read().finished
        replies = [
            each.at
            for each in stage.relay.requests
            if each.path == "/events" and each.body["kind"] == kinds.MESSAGE
        ]
        delays = [at - ends[event.id] for event, at in zip(events, replies, strict=True)]
        return percentile(delays[_WARMING:], 50) * 1000
