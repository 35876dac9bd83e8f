"""Mentions that are answered in spite of downtime, and of a kill in mid-turn."""

import asyncio
import signal
import time
from collections.abc import Sequence

from bench import traffic
from bench.plan import GATEWAY, Plan
from bench.results import Check, Figure, Row
from bench.stage import Stage, staged
from gateway.nostr.event import Event

_CHANNELS = traffic.channel_ids(5)
_MENTIONS = 20
_TURN_SECONDS = 10
_PATIENCE_SECONDS = 15


async def measure(plan: Plan) -> Row:
    seconds = plan.size(60, quick=15)
    async with asyncio.TaskGroup() as group:
        trials = {
            (name, what): group.create_task(trial)
            for name in plan.programs
            for what, trial in (("downtime", _downtime(plan, name, seconds)), ("kill", _kill(plan, name)))
        }
    shares = {key: trial.result() for key, trial in trials.items()}
    return Row(
        f"Mentions answered after {seconds} s of downtime, and after a kill in mid-turn",
        [Figure(f"{name}, {what}", "%", [share]) for (name, what), share in shares.items()],
        [Check(f"lost to {what}", 100 - shares[GATEWAY, what], 0, "%") for what in ("downtime", "kill")],
        [
            f"One trial each. {_MENTIONS} mentions are spread evenly over the downtime. The kill comes"
            f" {_TURN_SECONDS} s into a turn, with {len(_CHANNELS) - 1} more mentions waiting, and the program"
            " starts again at once. For the gateway, answered means that the reply is on the relay; for"
            " buzz-acp, that its agent got the prompt and ended the turn."
        ],
    )


def _now(channel: str) -> Event:
    """Truly dated, because how far back a program reads is what is measured."""
    return traffic.mention(channel, at=time.time())


async def _downtime(plan: Plan, name: str, seconds: float) -> float:
    async with staged(plan, _CHANNELS) as stage:
        program = await stage.start(name)
        await stage.warm_up(program, [_now(_CHANNELS[0])])
        await program.end(signal.SIGTERM)
        events = []
        for number in range(_MENTIONS):
            await asyncio.sleep(seconds / _MENTIONS / 2)
            events.append(stage.relay.inject(_now(_CHANNELS[number % len(_CHANNELS)])))
            await asyncio.sleep(seconds / _MENTIONS / 2)
        return await _share_after_restart(stage, name, events)


async def _kill(plan: Plan, name: str) -> float:
    async with staged(plan, _CHANNELS) as stage:
        program = await stage.start(name)
        (hold := stage.folder / "hold-turn").touch()
        events = [stage.relay.inject(_now(channel)) for channel in _CHANNELS]
        await stage.until(program, lambda: stage.stamps.read().turns, "start a turn")
        await asyncio.sleep(_TURN_SECONDS)
        await program.end(signal.SIGKILL)
        hold.unlink()
        return await _share_after_restart(stage, name, events)


async def _share_after_restart(stage: Stage, name: str, events: Sequence[Event]) -> float:
    program = await stage.start(name)
    await stage.within(program, lambda: stage.answered(name, events) == len(events), _PATIENCE_SECONDS)
    # A share of nothing must mean that the mentions were lost, and not that the program is broken.
    await stage.warm_up(program, [_now(_CHANNELS[0])])
    return 100 * stage.answered(name, events) / len(events)
