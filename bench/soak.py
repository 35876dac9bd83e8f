"""Steady traffic with faults, to see whether the gateway stays flat and answers everything once.

Exits with 1 unless every target is met. A run under seven minutes is too short to judge flatness.
"""

import argparse
import asyncio
import itertools
import json
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from bench import flatness, report, traffic
from bench.plan import GATEWAY, Plan
from bench.program import Program
from bench.results import Check, Figure, NoWork, Row, require
from bench.running import run_in
from bench.stage import Stage, staged
from gateway.nostr import kinds
from gateway.nostr.event import Event, Tag
from gateway.nostr.markers import is_notice
from gateway.nostr.threads import thread_of
from gateway.outbox.notices import LATE_FAILED
from gateway.store.engine import SQLITE_FILE
from gateway.store.retention import MAX_REFUSALS
from gateway.store.schema import metadata
from gateway.workspaces.workspaces import MAX_CHECKOUTS
from tests.support.git import Origin

*_CHANNELS, _POISONED, _SCHEDULING, _LATE, _CODING = _ALL_CHANNELS = traffic.channel_ids(8)
# An id is kept until its event is 1,020 s old, so one that is this old on arrival goes after about three
# minutes. The replay floor lets catching up reach that far behind the first start.
_BACKDATE_SECONDS = 880
_PLATEAU_SECONDS = 300
_SAMPLE_SECONDS = 5
# A firing is not backdated, so its row stays for 1,020 s. More of them would look like growth.
_FOLLOW_UP_SECONDS = 30
# A thread's row outlives its checkout by 400 days, so ever new threads would look like growth.
_CODING_THREADS = MAX_CHECKOUTS + 10
# A checkout is made before the oldest is removed.
_MOST_CHECKOUTS = MAX_CHECKOUTS + 3
_SETTINGS = {
    "BUZZ_GATEWAY_KEEP_FINISHED": "20",
    "BUZZ_GATEWAY_KEEP_DEAD": "20",
    "BUZZ_GATEWAY_KEEP_TURNS": "20",
    "BUZZ_GATEWAY_SIBLING_HOLD": "30",
    "BUZZ_GATEWAY_RECONCILE_INTERVAL": "20",
    "BUZZ_GATEWAY_RETRY_DELAY": "0.5",
    "BUZZ_GATEWAY_RETRY_LIMIT": "3",
}
# Counters that rise only if the faults were felt.
_EVIDENCE = ("relay_rate_limits", "missed_events", "worker_failures", "dead_letters")


def _backdated() -> float:
    return time.time() - _BACKDATE_SECONDS


class Soak:
    def __init__(self, stage: Stage, program: Program, seconds: float, log: Path) -> None:
        self._stage = stage
        self._relay = stage.relay
        self._program = program
        self._seconds = seconds
        self._log = log
        self._chance = random.Random(0)
        self._asked: list[Event] = []
        self._promised: dict[str, list[Event]] = {_SCHEDULING: [], _LATE: []}
        self._samples: list[flatness.Sample] = []
        self._faults: Counter[str] = Counter()
        self._plateau: float | None = None
        """When growth should have ended. None until every coding thread has begun."""

    async def run(self) -> Row:
        before = self._program.cpu_seconds()
        async with asyncio.TaskGroup() as group:
            steady = (self._owner, self._coding, self._strangers, self._sample)
            parts = [group.create_task(part()) for part in steady]
            parts.append(group.create_task(self._ask_for_more(_SCHEDULING, "[[schedule]] ")))
            parts.append(group.create_task(self._ask_for_more(_LATE, "[[late]] ")))
            await self._misbehave()
            for part in parts:
                part.cancel()
        cpu = 100 * (self._program.cpu_seconds() - before) / self._samples[-1]["seconds"]
        await self._stage.within(
            self._program, lambda: self._stage.answered(GATEWAY, self._asked) == len(self._asked), 90
        )
        await self._stage.within(
            self._program, lambda: all(all(self._follow_ups(each)) for each in self._promised), 30
        )
        # The last message that always crashes the worker may still have retries left.
        unfinished = "SELECT count(*) FROM inbox WHERE state IN ('queued', 'running')"
        await self._stage.within(self._program, lambda: not self._stage.ask(self._program, unfinished), 30)
        return self._row(await self._metrics(), cpu)

    async def _owner(self) -> None:
        """Half start a new thread, and half go on in a recent one."""
        roots: list[Event] = []
        while True:
            root = self._chance.choice(roots[-10:]) if roots and self._chance.random() < 0.5 else None
            channel = str(root.channel) if root else self._chance.choice(_CHANNELS)
            event = traffic.mention(channel, at=_backdated(), tags=traffic.reply_tags(root) if root else ())
            self._asked.append(self._relay.inject(event))
            roots += [] if root else [event]
            await asyncio.sleep(self._chance.uniform(0.5, 2.5))

    async def _coding(self) -> None:
        """Start more threads than keep a checkout. Then go on in each in turn, so each turn replaces one."""
        began = time.monotonic()
        roots = [await self._ask_and_wait(_CODING) for _ in range(_CODING_THREADS)]
        self._plateau = max(_PLATEAU_SECONDS, time.monotonic() - began)
        for root in itertools.cycle(roots):
            await self._ask_and_wait(_CODING, traffic.reply_tags(root))
            await asyncio.sleep(5)

    async def _ask_and_wait(self, channel: str, tags: Sequence[Tag] = ()) -> Event:
        event = self._relay.inject(traffic.mention(channel, at=_backdated(), tags=tags))
        self._asked.append(event)
        while not self._stage.answered(GATEWAY, [event]):
            await asyncio.sleep(0.25)
        return event

    async def _ask_for_more(self, channel: str, text: str) -> None:
        """Messages that are owed a second post: a one-off's answer, or a late result."""
        while True:
            event = self._relay.inject(traffic.mention(channel, at=_backdated(), text=text))
            self._asked.append(event)
            self._promised[channel].append(event)
            await asyncio.sleep(_FOLLOW_UP_SECONDS)
            # Two in one batch would be owed one post between them.
            while not self._stage.answered(GATEWAY, [event]):
                await asyncio.sleep(1)

    def _follow_ups(self, channel: str) -> list[int]:
        """For each such message, the posts under it besides its answer. A notice that work was lost is one."""
        parents = Counter(
            thread.parent
            for event in self._relay.events(kind=kinds.MESSAGE, channel=channel)
            if (thread := thread_of(event))
            and event.content != f"answered {thread.parent}"
            and (not is_notice(event) or event.content == LATE_FAILED)
        )
        return [parents[event.id] for event in self._promised[channel]]

    async def _strangers(self) -> None:
        """First enough to fill the store's allowance of refusals, and then two a second."""
        opening = [250] * min(MAX_REFUSALS // 250 + 2, int(self._seconds / 10))
        for count in itertools.chain(opening, itertools.repeat(1)):
            for event in traffic.from_strangers(count, self._chance.choice(_CHANNELS), at=_backdated()):
                self._relay.inject(event)
            await asyncio.sleep(0.5)

    async def _misbehave(self) -> None:
        # Deafness is noticed only at the next reconciling, so nothing that cuts the socket follows it closely.
        faults = (
            self._restart,
            self._lose_acks,
            self._limit,
            self._deafen,
            self._hang,
            self._crash,
            self._poison,
        )
        gap, end = min(20, self._seconds / (len(faults) + 1)), time.monotonic() + self._seconds
        for number, fault in enumerate(itertools.cycle(faults)):
            due = end - self._seconds + (number + 0.5) * gap
            await asyncio.sleep(min(due, end) - time.monotonic())
            if due >= end:
                return
            await fault()

    async def _restart(self) -> None:
        await self._relay.stop()
        await asyncio.sleep(2)
        await self._relay.start()
        self._faults["relay restarts"] += 1

    async def _lose_acks(self) -> None:
        await self._relay.faults.lose_acks(1, lambda event: event.kind == kinds.MESSAGE).reached(timeout=90)
        self._faults["lost acknowledgements"] += 1

    async def _limit(self) -> None:
        self._relay.limits.enable(http=1, window=3)
        await asyncio.sleep(5)
        self._relay.limits.disable()
        self._faults["spells of rate limits"] += 1

    async def _deafen(self) -> None:
        self._relay.faults.deafen()
        self._faults["spells of deafness"] += 1

    async def _hang(self) -> None:
        fault = self._relay.faults.on_query(traffic.is_profile_lookup, hang=True)
        await asyncio.sleep(5)
        fault.release()
        self._faults["hanging lookups"] += fault.hits

    async def _crash(self) -> None:
        (self._stage.folder / "crash").touch()
        self._faults["worker crashes"] += 1

    async def _poison(self) -> None:
        self._relay.inject(traffic.mention(_POISONED, at=_backdated(), text="[[crash]] "))
        self._faults["messages that always crash the worker"] += 1

    async def _metrics(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(await self._program.get("/metrics")):
            totals[family.name.removeprefix("buzz_gateway_")] = int(
                sum(each.value for each in family.samples)
            )
        return totals

    async def _sample(self) -> None:
        stage, program, began = self._stage, self._program, time.monotonic()
        while True:
            metrics = await self._metrics()
            require(metrics["tasks"] and metrics["process_open_fds"], "the metrics lack tasks or descriptors")
            rows = {table: stage.ask(program, f"SELECT count(*) FROM {table}") for table in metadata.tables}
            refusals = stage.ask(program, "SELECT count(*) FROM inbox WHERE state = 'refused'")
            sample = {
                "seconds": round(time.monotonic() - began, 1),
                "memory": program.rss_mib(),
                "descriptors": metrics["process_open_fds"],
                "tasks": metrics["tasks"],
                "refusals": refusals,
                "other rows": sum(rows.values()) - refusals,
                "store and its log": sum(f.stat().st_size for f in stage.data.glob(f"{SQLITE_FILE}*"))
                / 2**20,
                "checkouts": len(list(stage.data.glob("repositories/*/*/checkouts/*"))),
                "cpu seconds": round(program.cpu_seconds(), 2),
                **{f"table {table}": count for table, count in rows.items()},
            }
            self._samples.append(sample)
            with self._log.open("a") as log:
                print(json.dumps(sample), file=log)
            self._relay.requests.clear()
            self._relay.frames.clear()
            await asyncio.sleep(_SAMPLE_SECONDS)

    def _row(self, metrics: Counter[str], cpu: float) -> Row:
        for name in _EVIDENCE:
            require(metrics[name], f"a fault was never felt: the count of {name} is 0")
        log = self._program.log.read_text()
        require("Traceback" not in log, "the gateway logged a traceback")
        made = log.count("checkout_made")
        require(made, "no checkout was made")
        replies = self._stage.replies()
        answers = [replies[event.id] for event in self._asked]
        plateau = self._plateau or _PLATEAU_SECONDS
        figures, checks = flatness.judge(self._samples, plateau=plateau)
        require(not checks or self._plateau, f"{made} checkouts were made, too few to pass their limit")
        notes = [
            f"{len(answers):,} mentions by the owner. Faults: {_listed(self._faults)}. The gateway counted:"
            f" {_listed({name: metrics[name] for name in ('relay_connections', *_EVIDENCE)})}.",
            f"Events are dated {_BACKDATE_SECONDS} s back, so that retention passes within the run. Growth is"
            f" judged from {plateau:.0f} s on.",
        ]
        title = f"A {self._seconds / 60:g}-minute soak with faults{'' if checks else ', too short to judge growth'}"
        checks += [
            Check("never answered", answers.count(0), 0, ""),
            Check("answered twice", sum(count > 1 for count in answers), 0, ""),
            Check("most checkouts", max(each["checkouts"] for each in self._samples), _MOST_CHECKOUTS, ""),
        ]
        figures.append(Figure("checkouts made", "", [made]))
        for what, channel in (("one-offs", _SCHEDULING), ("late results", _LATE)):
            posts = self._follow_ups(channel)
            figures.append(Figure(what, "", [len(posts)]))
            checks.append(Check(f"{what} lost", posts.count(0), 0, ""))
            checks.append(Check(f"{what} posted twice", sum(count > 1 for count in posts), 0, ""))
        return Row(title, [*figures, Figure("CPU", "%", [cpu])], checks, notes)


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())


async def _soak(plan: Plan, seconds: float, out: Path) -> Row:
    (samples := out / "soak-samples.jsonl").write_text("")
    async with staged(plan, _ALL_CHANNELS) as stage:
        origin = Origin(stage.folder / "app.git")
        (files := stage.folder / "channels").mkdir()
        (files / "coding.env").write_text(
            f"BUZZ_ACP_CHANNELS={_CODING}\nBUZZ_GATEWAY_REPOSITORY={origin.path}\n"
        )
        floor = str(int(_backdated()) - 5)
        program = await stage.start(
            GATEWAY, BUZZ_ACP_REPLAY_FLOOR=floor, BUZZ_GATEWAY_CHANNELS_DIR=str(files), **_SETTINGS
        )
        try:
            row = await Soak(stage, program, seconds, samples).run()
        except* (NoWork, AssertionError) as errors:
            row = Row("The soak", failure="; ".join(map(str, errors.exceptions)))
        finally:
            await program.end(signal.SIGTERM)
            program.log.replace(out / "soak-gateway.log")
    return row


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=report.FOLDER, help="default: %(default)s")
    arguments = parser.parse_args()
    if not arguments.minutes >= 1:
        parser.error("--minutes must be at least 1, to leave time for each fault")
    out = arguments.out
    row = run_in(out, lambda scratch: _soak(Plan(scratch), arguments.minutes * 60, out))
    report.write(out, "soak", {"soak": row}, f"{report.machine()}.")
    print(report.as_text(row), *row.notes, f"The samples, the report and the log are in {out}", sep="\n")
    return int(row.verdict != "met")


if __name__ == "__main__":
    sys.exit(main())
