"""From a mention on the socket to its prompt at the agent, with nothing else going on."""

import asyncio
from collections.abc import Sequence

from bench import traffic
from bench.plan import BUZZ_ACP, FLOOR, GATEWAY, Plan
from bench.results import Check, Figure, Row, percentile
from bench.stage import staged
from gateway.nostr.event import Event

_CHANNELS = traffic.channel_ids(1)
_PAUSE_SECONDS = 0.04


async def measure(plan: Plan) -> Row:
    warming, events = traffic.mentions(10, _CHANNELS), traffic.mentions(plan.size(80, quick=40), _CHANNELS)
    medians = await plan.compare(
        [*plan.programs, FLOOR], lambda name: _median_ms(plan, name, warming, events)
    )
    figures = {name: Figure(name, "ms", samples) for name, samples in medians.items()}
    notes = [
        f"{len(events)} mentions a round with default settings, each once the last is answered. The time runs"
        " from the double's write on the socket to the agent's read of the prompt.",
        "The floor verifies, commits twice and writes to the same agent's pipe.",
    ]
    if plan.buzz_acp:
        ratio = figures[GATEWAY].median / figures[BUZZ_ACP].median
        notes.append(
            f"The gateway takes {ratio:.2f}× the time of buzz-acp, which neither verifies nor stores."
        )
    check = Check.ratio("to the floor", figures[GATEWAY], figures[FLOOR], 1.5)
    return Row("Mention to prompt, quiet, warm session, p50", list(figures.values()), [check], notes)


async def _median_ms(plan: Plan, name: str, warming: Sequence[Event], events: Sequence[Event]) -> float:
    async with staged(plan, _CHANNELS) as stage:
        program = await (
            stage.start(FLOOR, "prompt")
            if name == FLOOR
            else stage.start(name, BUZZ_ACP_CONTEXT_MESSAGE_LIMIT="0")
        )
        await stage.warm_up(program, warming)
        delays = []
        for event in events:
            sent_at = await stage.send(event)
            await asyncio.sleep(_PAUSE_SECONDS)
            await stage.until(program, lambda: stage.answered(name, [event]), "answer", 10)  # noqa: B023
            delays.append(stage.stamps.read().prompted[event.id] - sent_at)
        return percentile(delays, 50) * 1000
