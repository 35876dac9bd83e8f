"""The end of a campaign: letting the backlog drain, and accounting for every message."""

import asyncio
import contextlib
import re
import time
from collections import Counter

from tests.chaos import witnesses
from tests.chaos.traffic import ADMITTED, UNPROVEN, Role
from tests.support.waiting import until

# Longer than any backoff that a fault can leave behind.
STALL_SECONDS = 75
SETTINGS = {
    "BUZZ_GATEWAY_LOOP_LIMIT": 0,
    "BUZZ_GATEWAY_RECONCILE_INTERVAL": 5,
    # Turns here take milliseconds, and would spend most of their time waiting for the budget for context.
    "BUZZ_ACP_CONTEXT_MESSAGE_LIMIT": 0,
    "BUZZ_ACP_NO_MEMORY": "true",
    "BUZZ_GATEWAY_MAX_SESSIONS": 64,
}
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
    """Returns when all is answered and the store has nothing to do, or when nothing has moved for long."""
    wanted, last, moved_at = traffic.ids(*ADMITTED), None, time.monotonic()
    while time.monotonic() - moved_at < STALL_SECONDS:
        left = len(wanted - witnesses.answer_counts(traffic).keys()) or await _unfinished(traffic, gateways)
        if not left:
            return
        if left != last:
            last, moved_at = left, time.monotonic()
        await asyncio.sleep(0.5)


async def _unfinished(traffic, gateways):
    counts = Counter()
    for gateway in gateways:
        for name, state, value in _BACKLOG.findall(await gateway.scrape()):
            counts[state or name] += float(value)
    unsent = counts.pop("outbox", 0)
    unseen = max(len(traffic.ids(*Role)) - counts.total(), 0)
    return unseen + counts["queued"] + counts["running"] + unsent


async def settle_accounts(accounts, traffic, folder, gateways):
    """Drains and stops the gateways that are still running, and then counts."""
    await drain(traffic, gateways)
    accounts.work["processes seen at the end"] = len(witnesses.processes_in(folder))
    await asyncio.gather(*(gateway.stop() for gateway in gateways))
    letters = await gateways[0].json("dead-letters", "list")
    with contextlib.suppress(AssertionError):
        await until(lambda: not witnesses.processes_in(folder), interval=0.2)

    prompts = list(witnesses.prompts(folder))
    accounts.work["turns"] = len(prompts)
    accounts.work["turns run again after a kill"] = sum("by a restart" in prompt for prompt in prompts)
    accounts.work.update({f"messages: {role.value}": len(events) for role, events in traffic.sent.items()})
    accounts.must_have_done(*accounts.work)
    count_messages(
        accounts,
        traffic,
        answered=witnesses.answer_counts(traffic),
        forwarded={event_id for prompt in prompts for event_id in witnesses.ids_put_to(prompt)},
        dead={event_id for letter in letters for event_id in letter["event_ids"]},
    )
    accounts.must_be_none("processes left", witnesses.processes_in(folder))
    logs = folder.glob("*/gateway-*.log")
    accounts.must_be_none("logs with a traceback", [log for log in logs if "Traceback" in log.read_text()])


def count_messages(accounts, traffic, *, answered, forwarded, dead):
    admitted, poison = traffic.ids(*ADMITTED), traffic.ids(Role.POISON)
    accounts.figures["answered"] = len(admitted & answered.keys())
    accounts.must_be_none("admitted but not answered", admitted - answered.keys())
    accounts.must_be_none("answered twice", [event_id for event_id, count in answered.items() if count > 1])
    accounts.must_be_none("answered but not admitted", answered.keys() - admitted)
    accounts.must_be_none("answered but in no worker's record", answered.keys() - forwarded)
    accounts.must_be_none("from unproven authors, forwarded", forwarded & traffic.ids(*UNPROVEN))
    accounts.must_be_none("poison that is no dead letter", poison - dead)
    accounts.must_be_none("dead letters that are not poison", dead - poison)
