"""What agents cost while nobody talks to them."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from bench import traffic
from bench.plan import BUZZ_ACP, GATEWAY, Plan
from bench.program import Program
from bench.results import Check, Figure, Row, require
from bench.stage import Stage, staged
from gateway.nostr.keys import Keys
from tests.support.people import OWNER, keys_for

_AGENTS = 100
_DEFAULT_INTERVAL = 60
_SETTLE_SECONDS = 4


async def measure(plan: Plan) -> Row:
    seconds = plan.size(_DEFAULT_INTERVAL, quick=20)
    async with asyncio.TaskGroup() as group:
        trials = [group.create_task(_idle(plan, name, seconds)) for name in plan.programs]
    figures = [figure for trial in trials for figure in trial.result()]
    cpu, rss, *_ = figures
    notes = [
        f"One trial. Each agent is in one channel, with a lazy pool. CPU is over {seconds} s after start-up, in"
        " which every agent of the gateway reconciles once; memory is read at the end."
    ]
    if plan.quick:
        notes.append(f"Reconciling every {seconds} s instead of {_DEFAULT_INTERVAL} overstates the CPU.")
    checks = [Check("RSS", rss.median, 120, "MiB"), Check("of a core", cpu.median, 1, "%")]
    if plan.buzz_acp:
        checks.append(Check.ratio("CPU to buzz-acp's", cpu, trials[1].result()[0], 1))
    return Row(f"{_AGENTS} idle agents: one gateway, or a buzz-acp process for each", figures, checks, notes)


async def _idle(plan: Plan, name: str, seconds: int) -> list[Figure]:
    agents = {channel: keys_for(channel) for channel in traffic.channel_ids(_AGENTS)}
    async with staged(plan, []) as stage:
        for channel, keys in agents.items():
            stage.relay.create_channel(id=channel, owner=OWNER, bots=[keys])
        programs = await _launch(stage, name, list(agents.values()), seconds)

        def all_listen() -> bool:
            return all(stage.hears(keys, [channel]) for channel, keys in agents.items())

        await stage.until(programs[-1], all_listen, "subscribe every agent")
        await asyncio.sleep(_SETTLE_SECONDS)
        stage.relay.requests.clear()
        began, before = time.monotonic(), sum(program.cpu_seconds() for program in programs)
        await asyncio.sleep(seconds)
        used = sum(program.cpu_seconds() for program in programs) - before
        figures = [Figure(f"{name}, CPU", "%", [100 * used / (time.monotonic() - began)])]

        require(all_listen(), f"an agent of {name} stopped listening")
        if name == GATEWAY:
            active = {request.pubkey for request in stage.relay.requests if request.path == "/query"}
            require(len(active) == _AGENTS, f"only {len(active)} agents reconciled")
            figures.append(Figure(f"{name}, RSS", "MiB", [programs[0].rss_mib()]))
        with contextlib.suppress(PermissionError):
            figures.append(Figure(f"{name}, PSS", "MiB", [sum(program.pss_mib() for program in programs)]))
        return figures


async def _launch(stage: Stage, name: str, agents: Sequence[Keys], interval: int) -> list[Program]:
    if name == BUZZ_ACP:
        for keys in agents:
            stage.launch(name, keys=keys, BUZZ_ACP_LAZY_POOL="true")
            await asyncio.sleep(0.02)
        return stage.programs
    return [stage.launch_fleet(agents, BUZZ_GATEWAY_RECONCILE_INTERVAL=str(interval))]
