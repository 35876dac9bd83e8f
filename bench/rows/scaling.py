"""Whether an event costs more when there is ten times as much of something."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench import history, traffic
from bench.plan import GATEWAY, Plan
from bench.program import Program
from bench.results import Check, Figure, Row, require
from bench.stage import Stage, staged
from gateway.nostr.event import Event
from tests.support.people import OWNER, message

_BURST = 2000
# Turns at the start and at the end of the drain that are not timed.
_MARGIN = 15


@dataclass(frozen=True)
class Size:
    backlog: int
    channels: int
    store: int


@dataclass(frozen=True)
class Load:
    size: Size
    channels: list[str]
    backlog: list[Event]
    burst: list[Event]

    @classmethod
    def of(cls, size: Size) -> "Load":
        """The first channel is left for the turns that are timed."""
        channels = traffic.channel_ids(size.channels + 1)
        return cls(
            size, channels, *(traffic.mentions(count, channels[1:]) for count in (size.backlog, _BURST))
        )


async def measure(plan: Plan) -> Row:
    base = Size(plan.size(2000, quick=500), plan.size(50, quick=20), plan.size(10_000, quick=5000))
    larger = {f"10× {what}": replace(base, **{what: 10 * amount}) for what, amount in vars(base).items()}
    loads = {label: Load.of(size) for label, size in ({"base": base} | larger).items()}
    (channel,) = traffic.channel_ids(1)
    roots = [message(OWNER, to=None, channel=channel) for _ in range(plan.size(130, quick=90))]
    # Messages in different threads are never batched, so every turn holds one whatever the backlog.
    turns = [traffic.mention(channel, tags=traffic.reply_tags(root)) for root in roots]

    costs = await plan.compare(list(loads), lambda label: _trial(plan, loads[label], roots, turns))
    figures, checks = list[Figure](), list[Check]()
    for index, (what, unit) in enumerate([("intake", "µs"), ("turn", "ms")]):
        by_size = {
            label: Figure(f"{GATEWAY}, {what}, {label}", unit, [pair[index] for pair in pairs])
            for label, pairs in costs.items()
        }
        figures += by_size.values()
        checks += [Check.ratio(f"{what}, {label}", by_size[label], by_size["base"], 1.3) for label in larger]
    note = (
        f"The base is {base.backlog:,} queued messages in {base.channels} channels, and {base.store:,} finished"
        f" ones in the store. Intake is CPU for each of {_BURST:,} more. A turn is CPU from claim to posted"
        " reply, for one message in a warm session with no history, while the backlog waits behind it."
    )
    return Row(
        "CPU for each event with a backlog, a channel count or a store 10× as large", figures, checks, [note]
    )


async def _trial(
    plan: Plan, load: Load, roots: Sequence[Event], turns: Sequence[Event]
) -> tuple[float, float]:
    async with staged(plan, load.channels) as stage:
        history.fill(plan, stage.data, load.size.store)
        for root in roots:
            stage.relay.inject(root)
        (hold := stage.folder / "hold-start").touch()
        # Fetching history would make each turn wait for its share of the relay's request budget.
        program = await stage.start(GATEWAY, BUZZ_ACP_CONTEXT_MESSAGE_LIMIT="0")
        await stage.take_in(program, turns)
        await stage.take_in(program, load.backlog)
        await program.quiet()
        intake = await stage.take_in(program, load.burst) / len(load.burst)
        hold.unlink()
        return intake * 1e6, await _drain(stage, program, turns) * 1000


async def _drain(stage: Stage, program: Program, events: Sequence[Event]) -> float:
    async def reach(turns: int) -> tuple[int, float]:
        await stage.until(program, lambda: stage.stamps.read().turns >= turns, f"run {turns} turns")
        return stage.stamps.turns, program.cpu_seconds()

    (first, before), (last, after) = await reach(_MARGIN), await reach(len(events) - _MARGIN)
    prompted = stage.stamps.prompted.keys()
    is_as_planned = first < last == len(prompted) and prompted <= {event.id for event in events}
    require(is_as_planned, "the timed turns did not each hold one of the oldest messages")
    require(stage.answered(GATEWAY, events) > first, "the replies did not reach the relay")
    return (after - before) / (last - first)
