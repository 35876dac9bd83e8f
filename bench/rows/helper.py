"""What an agent waits for each time it runs `buzz-agent-command`."""

import asyncio

from bench import helper_startup
from bench.plan import Plan
from bench.results import Check, Figure, Row


async def measure(plan: Plan) -> Row:
    times = await asyncio.to_thread(helper_startup.measure, plan.rounds * 8)
    base, *figures = [Figure(label, "ms", samples) for label, samples in times.items()]
    return Row(
        "`buzz-agent-command`, from start to exit",
        [*figures, base],
        [Check.ratio(figure.label, figure, base, 2) for figure in figures],
        [f'Against `python -c "{base.label}"`.'],
    )
