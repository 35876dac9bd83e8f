"""A store that has been in use for some days."""

import hashlib
import shutil
import time
from pathlib import Path
from typing import Any

from sqlalchemy import insert

from bench.plan import Plan
from bench.traffic import channel_ids
from gateway.model.message import Purpose
from gateway.model.reasons import Done
from gateway.model.states import State, Trust
from gateway.store import roster
from gateway.store.engine import SQLITE_FILE, open_engine
from gateway.store.schema import Delivery, inbox, outbox
from gateway.store.transitions import step
from tests.support.people import AGENT, OWNER

_CHANNELS = channel_ids(50)


def past_id(number: int, what: str = "message") -> str:
    return hashlib.sha256(f"{what} {number}".encode()).hexdigest()


def fill(plan: Plan, data_dir: Path, messages: int) -> None:
    """Give the folder a store of this many answered messages, each with its reply."""
    template = plan.scratch / f"history-{messages}"
    if not template.exists():
        engine, now = open_engine(template, None), time.time()
        with engine.begin() as connection:
            agent = roster.register(connection, AGENT.pubkey, "default", started_at=now)
            times = list(enumerate(now - 2 * (messages - number) - 3600 for number in range(messages)))
            connection.execute(insert(inbox), [_message(agent, *each) for each in times])
            connection.execute(insert(outbox), [_reply(agent, *each) for each in times])
        engine.dispose()
    shutil.copy(template / SQLITE_FILE, data_dir)


def _shared(agent: int, number: int, at: float) -> dict[str, Any]:
    return {"agent": agent, "turn": past_id(number, "turn")[:16], "state_at": at}


def _message(agent: int, number: int, at: float) -> dict[str, Any]:
    channel = _CHANNELS[number % len(_CHANNELS)]
    steps = [("seen", ""), (State.QUEUED, Trust.OWNER), (State.RUNNING, ""), (State.DONE, Done.ANSWERED)]
    return _shared(agent, number, at) | {
        "event_id": past_id(number),
        "author": OWNER.pubkey,
        "created_at": int(at),
        "channel": channel,
        "conversation": channel,
        "place": "",
        "state": State.DONE,
        "reason": Done.ANSWERED,
        "trust": Trust.OWNER,
        "from_agent": False,
        "prompt_tag": "@mention",
        "aged_from": at,
        "story": "".join(step(at, *each) for each in steps),
    }


def _reply(agent: int, number: int, at: float) -> dict[str, Any]:
    return _shared(agent, number, at) | {
        "post": past_id(number, "post")[:16],
        "purpose": Purpose.REPLY,
        "event_id": past_id(number, "reply"),
        "fallbacks": [],
        "state": Delivery.SENT,
        "added_at": at,
    }
