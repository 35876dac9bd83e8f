"""A made-up month of a team's agents, for the console's tests and the README's picture of it."""

import contextlib
import random
import time
import uuid
from pathlib import Path

from gateway.model.budget import DAY_SECONDS, day_of
from gateway.model.channel import Channel, ChannelType
from gateway.model.reasons import Dead, Refusal, Wait
from gateway.model.states import State
from gateway.store import backlog, channels, roster, schema, spending, turns
from gateway.store.locks import AgentLock
from gateway.store.spending import Spent
from tests.store.bench import Bench, entry, hex_of
from tests.store.sample import add_schedule
from tests.support.people import CHANNEL

MODELS = {"scout": "sonnet", "reviewer": "opus", "oncall": "sonnet", "docs": "qwen3", "triage": "haiku"}
PEOPLE = ("owner", "frontend-dev", "backend-dev", "designer", "support-desk")
CHANNELS = {CHANNEL: "general"} | {
    str(uuid.uuid5(uuid.NAMESPACE_DNS, name)): name for name in ("releases", "incidents", "design")
}
ERROR = "API Error: 401 the login has expired"


@contextlib.contextmanager
def team(engine, turns_a_day=12):
    """Yields the agents by name. On SQLite they look served."""
    now, dice = time.time(), random.Random(1)
    agents = {name: Bench(engine, name) for name in MODELS}
    for agent, model in zip(agents.values(), MODELS.values(), strict=True):
        agent.now = now
        described = [Channel(id, ChannelType.STREAM, name) for id, name in CHANNELS.items()]
        agent(channels.save, described, dict.fromkeys(CHANNELS, 0))
        agent(turns.remember_names, {hex_of(name): name for name in PEOPLE})
        budgets = {"usd": None if model == "qwen3" else 20}
        agent(
            roster.change,
            report={"ready": True, "model": model, "workers": 2, "sessions": 3, "budgets": budgets},
        )
        rows = [_turn(agent, model, dice, now) for _ in range(30 * turns_a_day)]
        agent.direct(lambda connection, rows=rows: connection.execute(schema.turns.insert(), rows))
        today = [row for row in rows if day_of(row["started_at"]) == day_of(now)]
        tokens, usd = (sum(row[field] or 0 for row in today) for field in ("input_tokens", "usd"))
        agent(spending.add, Spent(len(today), tokens, usd))
        agent.now = now - 300

    for number in range(3):
        agents["reviewer"].add(entry("Please review the release branch.", at=now - 300))
        agents["reviewer"].fail(f"{number:016x}", Dead.AUTH, ERROR)
    agents["triage"].add(entry(at=now - 300), entry(at=now - 290))
    agents["triage"].now = now - 40
    agents["triage"](backlog.set_wait, Wait.USAGE_LIMIT, now + 5400)
    scout = agents["scout"]
    scout.add(entry(author="stranger", at=now - 300, state=State.REFUSED, reason=Refusal.NOT_SIBLING))
    asked = scout.add(entry(at=now - 300)).event
    add_schedule(scout, "5c" * 6, text="Sum up the alerts of the night.", due_at=now + 3600)
    scout.start("feedfacefeedface")
    batch = {"askers": [asked.pubkey], "event_ids": [asked.id], "trust": "owner", "model": "sonnet"}
    scout(turns.open_turn, "feedfacefeedface", cause="message", channel=CHANNEL, **batch)
    with contextlib.ExitStack() as stack:
        for agent in agents.values() if engine.dialect.name == "sqlite" else ():
            lock = AgentLock(Path(engine.url.database).parent, agent.pubkey)
            lock.acquire()
            stack.callback(lock.release)
        yield agents


def _turn(agent, model, dice, now):
    at, tokens = now - dice.triangular(0, 29, 0) * DAY_SECONDS, dice.randrange(4000, 90_000)
    price = {"haiku": 1e-6, "sonnet": 3e-6, "opus": 5e-6}.get(model)
    return {
        "id": f"{dice.getrandbits(64):016x}",
        "agent": agent.agent,
        "cause": "message",
        "channel": dice.choices(list(CHANNELS), [8, 5, 3, 1])[0],
        "askers": hex_of(dice.choices(PEOPLE, [6, 5, 4, 2, 1])[0]),
        "event_ids": hex_of(at),
        "trust": "listed",
        "model": model,
        "started_at": at,
        "ended_at": at + dice.uniform(3, 200),
        "outcome": dice.choices(["answered", "no_reply", "retry"], [20, 1, 1])[0],
        "tool_calls": dice.randrange(12),
        "input_tokens": tokens,
        "output_tokens": tokens // 40,
        "usd": price and tokens * price,
    }
