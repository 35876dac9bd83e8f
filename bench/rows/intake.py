"""CPU for each admitted event in a burst."""

from collections.abc import Sequence

from bench import traffic
from bench.plan import BUZZ_ACP, FLOOR, GATEWAY, Plan
from bench.results import Check, Figure, Row, require
from bench.stage import Stage, staged
from gateway.nostr import kinds
from gateway.nostr.event import Event

_CHANNELS = traffic.channel_ids(50)
# buzz-acp opens a connection for each event's reaction, and the double cannot take thousands at once.
_BUZZ_ACP_EVENTS, _BUZZ_ACP_GROUP = 2000, 100


async def measure(plan: Plan) -> Row:
    events = traffic.mentions(plan.size(20_000, quick=5000), _CHANNELS)
    costs = await plan.compare([*plan.programs, FLOOR], lambda name: _microseconds(plan, name, events))
    figures = {name: Figure(name, "µs", samples) for name, samples in costs.items()}
    notes = [
        f"Events of {traffic.EVENT_BYTES} bytes. CPU is that of all threads, from a quiet process to the last"
        " commit. The worker is kept from finishing its start, so no turn runs.",
        "The floor receives, verifies and group-commits to SQLite with `synchronous=FULL`, on one thread.",
    ]
    if plan.buzz_acp:
        notes.append(
            "buzz-acp neither verifies nor stores, but it posts a reaction to every event, which is how its"
            f" intake is seen. It gets the first {_BUZZ_ACP_EVENTS:,} events, {_BUZZ_ACP_GROUP} at a time."
        )
    title = f"CPU for each admitted event, in a burst of {len(events):,} over {len(_CHANNELS)} channels"
    check = Check.ratio("to the floor", figures[GATEWAY], figures[FLOOR], 1.6)
    return Row(title, list(figures.values()), [check], notes)


async def _microseconds(plan: Plan, name: str, events: Sequence[Event]) -> float:
    async with staged(plan, _CHANNELS) as stage:
        (stage.folder / "hold-start").touch()
        if name == BUZZ_ACP:
            return await _cost_to_buzz_acp(stage, events[:_BUZZ_ACP_EVENTS]) * 1e6
        program = await (stage.start(FLOOR, "store") if name == FLOOR else stage.start(name))
        used = await stage.take_in(program, events)
        require(not stage.stamps.read().turns, "a turn ran during the burst")
        return used / len(events) * 1e6


async def _cost_to_buzz_acp(stage: Stage, events: Sequence[Event]) -> float:
    # Only with a lazy pool does it listen before its agent has started.
    program = await stage.start(BUZZ_ACP, BUZZ_ACP_LAZY_POOL="true")
    before = program.cpu_seconds()

    def seen() -> set[str]:
        return {event.value("e") for event in stage.relay.offered if event.kind == kinds.REACTION}

    for start in range(0, len(events), _BUZZ_ACP_GROUP):
        ids = {stage.relay.inject(event).id for event in events[start : start + _BUZZ_ACP_GROUP]}
        await stage.until(program, lambda: ids <= seen(), "react to every event", 15)  # noqa: B023
    return (program.cpu_seconds() - before) / len(events)
