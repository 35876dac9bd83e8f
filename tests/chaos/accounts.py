"""The end of a campaign: letting the backlog drain, and accounting for every message."""

import asyncio
import contextlib
import re
import time
from collections import Counter

import psycopg

from tests.chaos import witnesses
from tests.chaos.traffic import ADMITTED, SIBLINGS, UNPROVEN, Role
from tests.support.waiting import until

# Longer than any backoff that a fault can leave behind.
STALL_SECONDS = 75
# All else is at its default, but for the tests' short first retry. Both only make a wait shorter.
SETTINGS = {"BUZZ_GATEWAY_RECONCILE_INTERVAL": 5}
_BACKLOG = re.compile(r'^buzz_gateway_(inbox|outbox)_events{agent="\w+"(?:,state="(\w+)")?} (\S+)', re.M)


class Accounts:
    def __init__(self):
        self.work = Counter()
        """What the campaign did. One that did none of something proves nothing about it."""
        self.figures = {}
        self.failures = []

    def must_be_none(self, what, found):
        self.figures[what] = len(found)
        if found:
            self.failures.append(f"{what}: {', '.join(sorted(map(str, found))[:5])}")

    def must_have_done(self, *kinds):
        self.failures += [f"the campaign had no {kind}" for kind in kinds if not self.work[kind]]

    def __str__(self):
        lines = [f"{value:>8}  {name}" for name, value in {**self.work, **self.figures}.items()]
        return "\n".join([*lines, *(f"Broken: {failure}" for failure in self.failures)])


async def drain(traffic, gateways):
    """Returns when the store has nothing to do and no further post is owed, or when nothing has moved for long."""
    last, moved_at = None, time.monotonic()
    while time.monotonic() - moved_at < STALL_SECONDS:
        left = await _unfinished(traffic, gateways) or len(
            _late_results_owed(traffic) | _one_offs_owed(traffic)
        )
        if not left:
            return
        if left != last:
            last, moved_at = left, time.monotonic()
        await asyncio.sleep(0.5)


def _late_results_owed(traffic):
    promised = traffic.ids(Role.LATE) & witnesses.answer_counts(traffic).keys()
    missing = promised - witnesses.answer_counts(traffic, "finished").keys()
    return missing - witnesses.told(traffic, "its result will not come", missing)


def _one_offs_owed(traffic):
    missing = traffic.ids(Role.ONE_OFF) - witnesses.firing_counts(traffic).keys()
    return missing - witnesses.told(traffic, "have stopped trying", missing)


async def _unfinished(traffic, gateways):
    counts = Counter()
    for gateway in gateways:
        for name, state, value in _BACKLOG.findall(await gateway.scrape()):
            counts[state or name] += float(value)
    unsent = max(counts.pop("outbox", 0) - len(traffic.ids(Role.STUCK)), 0)
    unseen = max(len(traffic.ids(*Role)) + len(_firings(gateways[0])) - counts.total(), 0)
    return unseen + counts["queued"] + counts["running"] + unsent + _held_siblings(traffic, gateways[0])


def _held_siblings(traffic, gateway):
    return len(_recorded(gateway, "state = 'held'").keys() & traffic.ids(*SIBLINGS))


def _firings(gateway):
    return _recorded(gateway, "prompt_tag = 'unpublished:schedule'")


def _recorded(gateway, condition):
    """Each such message's channel, by its id."""
    sql = f"SELECT event_id, channel FROM inbox WHERE {condition}"
    if url := gateway.environ.get("BUZZ_GATEWAY_DATABASE_URL"):
        with psycopg.connect(url) as connection:
            return dict(connection.execute(sql).fetchall())
    return {row["event_id"]: row["channel"] for row in gateway.rows(sql)}


async def settle_accounts(accounts, traffic, folder, gateways):
    """Drains and stops the gateways that are still running, and then counts."""
    await drain(traffic, gateways)
    accounts.work["processes seen at the end"] = len(witnesses.processes_in(folder))
    owed = _late_results_owed(traffic)
    await asyncio.gather(*(gateway.stop() for gateway in gateways))
    letters = await gateways[0].json("dead-letters", "list")
    shown = (await gateways[0].json("status"))["agents"]
    with contextlib.suppress(AssertionError):
        await until(lambda: not witnesses.processes_in(folder), interval=0.2)

    prompts = list(witnesses.prompts(folder))
    accounts.work["turns"] = len(prompts)
    accounts.work["turns run again after a kill"] = sum("by a restart" in prompt for prompt in prompts)
    accounts.work.update({f"messages: {role.value}": len(events) for role, events in traffic.sent.items()})
    accounts.must_have_done(*accounts.work)
    looping, warned = (
        _recorded(gateways[0], "reason = 'loop_limit'"),
        witnesses.channels_told(traffic, "a loop"),
    )
    dead = {event_id: letter["reason"] for letter in letters for event_id in letter["event_ids"]}
    # `count_firings` accounts for these.
    out_of_retries = {each for each in _firings(gateways[0]) if dead.get(each) == "exhausted"}
    count_messages(
        accounts,
        traffic,
        answered=witnesses.answer_counts(traffic),
        forwarded={event_id for prompt in prompts for event_id in witnesses.ids_put_to(prompt)},
        dead={event_id: dead[event_id] for event_id in dead.keys() - out_of_retries},
        looping={event_id for event_id, channel in looping.items() if channel in warned},
    )
    count_firings(accounts, traffic, prompts)
    late = witnesses.answer_counts(traffic, "finished")
    accounts.figures["late results posted"] = len(late)
    accounts.must_be_none("late results lost untold", owed)
    accounts.must_be_none("late results posted twice", [each for each, count in late.items() if count > 1])
    accounts.figures["unsent, and shown in status"] = unsent = sum(agent["unsent"] for agent in shown)
    if unsent != len(traffic.ids(Role.STUCK) - {each for letter in letters for each in letter["event_ids"]}):
        accounts.failures.append("what is unsent is not just what the relay fails on")
    accounts.must_be_none("processes left", witnesses.processes_in(folder))
    logs = folder.glob("*/gateway-*.log")
    accounts.must_be_none("logs with a traceback", [log for log in logs if "Traceback" in log.read_text()])


def count_firings(accounts, traffic, prompts):
    answers = witnesses.firing_counts(traffic)
    put = {firing for prompt in prompts for firing in witnesses.firings_put_to(prompt)}
    events = Counter(firing for firing, _ in put)
    accounts.figures["repeats' firings answered"] = of_repeats = answers.pop(None, 0)
    accounts.work["one-offs answered"] = len(answers)
    accounts.must_have_done("one-offs answered")
    accounts.must_be_none("one-offs lost untold", _one_offs_owed(traffic))
    accounts.must_be_none("one-offs answered twice", [each for each, count in answers.items() if count > 1])
    accounts.must_be_none("due once but fired twice", [each for each, count in events.items() if count > 1])
    if of_repeats + len(answers) > len(events):
        accounts.failures.append("firings have more answers than workers were given firings")


def count_messages(accounts, traffic, *, answered, forwarded, dead, looping):
    """`dead` has each dead message's reason. `looping` is what the loop guard refused, on record and with a notice."""
    admitted, poison, banned = traffic.ids(*ADMITTED), traffic.ids(Role.POISON), traffic.ids(Role.BANNED)
    # Each kill costs the running messages an attempt, and a long campaign has unlucky streaks of them.
    exhausted = {event_id for event_id, reason in dead.items() if reason == "exhausted"} - poison
    given_up = witnesses.told(traffic, "have stopped trying", exhausted)
    looping &= traffic.ids(*SIBLINGS)
    accounts.figures["answered"] = len(admitted & answered.keys())
    accounts.figures["out of retries, kept and told"] = len(given_up)
    accounts.figures["refused by the loop guard, and told"] = len(looping)
    accounts.must_be_none("admitted but lost untold", admitted - answered.keys() - given_up - looping)
    accounts.must_be_none("answered twice", [event_id for event_id, count in answered.items() if count > 1])
    accounts.must_be_none("answered but not admitted", answered.keys() - admitted)
    accounts.must_be_none("answered but in no worker's record", answered.keys() - forwarded)
    accounts.must_be_none("from unproven authors, forwarded", forwarded & traffic.ids(*UNPROVEN))
    accounts.must_be_none("poison or refused, but no dead letter", (poison | banned) - dead.keys())
    accounts.must_be_none("dead letters with no cause", dead.keys() - poison - banned - given_up)
