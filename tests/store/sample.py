"""A store with rows in every table and messages in every state.

`make freeze-format` writes it as the dump of the newest format. Run that in the commit that adds a format, and
never after: the dump stands for the stores that operators have.
"""

import contextlib
import sqlite3
import tempfile
from pathlib import Path
from zoneinfo import ZoneInfo

from sqlalchemy import MetaData

from gateway.model.channel import Channel, ChannelType
from gateway.model.message import Destination, Post, Purpose
from gateway.model.plan import Owed
from gateway.model.question import QuestionKind
from gateway.model.reasons import Refusal
from gateway.model.schedule import Schedule
from gateway.model.states import Cause, State, Trust, TurnOutcome
from gateway.store import (
    amendments,
    cards,
    channels,
    charges,
    checkouts,
    conversations,
    faults,
    leases,
    marks,
    moving,
    questions,
    roster,
    schedules,
    schema,
    spending,
    turns,
)
from gateway.store.engine import REVISIONS, SQLITE_FILE, open_engine
from tests.store.bench import START, Bench, entry, event, held, hex_of
from tests.support.people import CHANNEL

DUMPS = Path(__file__).parents[1] / "fixtures" / "store"


def populate(engine):
    store = Bench(engine)
    for turn in ("sent", "unsent"):
        store.send_all()
        store.add(entry(turn))
        store.answer(turn)
    store.add(entry("dead"))
    store.fail("failed")
    store.add(entry("running"))
    store.start("running")
    edited, deleted = store.add(entry("draft")), store.add(entry("deleted"))
    store(amendments.apply_edit, edited.event.id, event("queued \0 é"))
    store(amendments.cancel_deleted, deleted.event.id)
    store.add(held(), entry(author="stranger", state=State.REFUSED, reason=Refusal.NOT_SIBLING))

    store(channels.save, [Channel(CHANNEL, ChannelType.STREAM, "general\0")], {CHANNEL: START})
    store(cards.save, cards.StoredCard(hex_of("running"), CHANNEL, hex_of("card")))
    store(marks.first_time, "mark")
    store(conversations.save_session, "main", conversations.SavedSession("session", "setup", 3))
    store(conversations.follow_thread, "root")
    store(conversations.choose_model, "main", "large")
    request = Post("post", Purpose.NOTICE, (event("approve?"),))
    store(questions.add, request, QuestionKind.PERMISSION, "running")
    store(conversations.save_background, "main", [Owed(("build",), Destination(CHANNEL), (hex_of("owner"),))])
    store(faults.record, "login", faults.Fault("auth", "401", START, START + 900))
    where = ("main", CHANNEL)
    store(checkouts.save, checkouts.StoredCheckout("app", "1", *where, "buzz/ada/1", "here", True, START))
    request = checkouts.PullRequest(
        hex_of("request"), "30617:owner:app", *where, None, "0" * 40, START, START
    )
    store(checkouts.save_request, request)
    add_schedule(store, "0" * 12)
    store(spending.add, spending.Spent(4, 1000, 0.25))
    store(charges.add, spending.Spent(4, 1000, 0.25), CHANNEL, [hex_of("owner")], is_cost_known=True)
    store(spending.limit_login, "login", until=START + 60)
    reaction = dict.fromkeys(schema.reactions.c.keys(), "👀") | {"agent": store.agent}
    store(lambda tx: tx.connection.execute(schema.reactions.insert(), reaction))
    for turn_id in ("0" * 16, "1" * 16):
        turns_of = {"askers": [hex_of("owner")], "event_ids": [hex_of(turn_id)], "trust": Trust.OWNER}
        store(turns.open_turn, turn_id, cause=Cause.MESSAGE, channel=CHANNEL, model=None, **turns_of)
    used = {"tool_calls": 2, "input_tokens": 900, "output_tokens": 100, "usd": 0.25}
    store(turns.close_turn, turn_id, outcome=TurnOutcome.ANSWERED, model="small", **turns_of, **used)
    store(turns.remember_names, {hex_of("owner"): "owner é"})
    store(roster.change, switched_at=START)
    store.direct(roster.set_broken, "replica", {"bob": "BUZZ_PRIVATE_KEY is missing"})
    store.direct(leases.count_commit, "replica", 1)
    return store


def add_schedule(store, id, **values):
    """A repeat of the owner's, unless `values` say otherwise."""
    who = {"creator": hex_of("owner"), "trust": Trust.OWNER, "from_agent": False, "sibling_of": None}
    when = {
        "cron": "0 9 * * 1-5",
        "zone": ZoneInfo("Europe/Berlin"),
        "due_at": START + 60,
        "created_at": START,
    }
    where = {"to": Destination(CHANNEL), "session": id, "origin": hex_of(id), "link": 0}
    store(schedules.add, Schedule(**{"id": id, "text": "Sum up é", **who, **when, **where, **values}))


def add_turn(store, id, *, at=START, askers=(), **values):
    """A turn that was answered, unless `values` say otherwise."""
    row = {"id": id, "agent": store.agent, "cause": Cause.MESSAGE, "channel": CHANNEL, "trust": Trust.OWNER}
    row |= {"askers": " ".join(askers), "event_ids": hex_of(id), "started_at": at, "ended_at": at + 5}
    row |= {"outcome": TurnOutcome.ANSWERED, **values}
    store.direct(lambda connection: connection.execute(schema.turns.insert(), row))


def tables_of(engine):
    """As the database has them, whatever its format."""
    found = MetaData()
    found.reflect(engine)
    return {name: table for name, table in found.tables.items() if name != "alembic_version"}


def everything(engine, tables=schema.metadata.tables):
    with engine.connect() as connection:
        return {
            name: connection.execute(table.select().order_by(*table.primary_key)).all()
            for name, table in tables.items()
        }


def restore(revision, data_dir, database_url=None):
    """Makes the store that the frozen dump of this format describes, still in that format."""
    with tempfile.TemporaryDirectory() as elsewhere:
        folder = Path(elsewhere) if database_url else data_dir
        with contextlib.closing(sqlite3.connect(folder / SQLITE_FILE)) as old:
            old.executescript((DUMPS / f"{revision}.sql").read_text("utf-8"))
            old.execute("PRAGMA journal_mode = WAL")
        if database_url:
            moving.move_store(folder, database_url)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        engine = populate(open_engine(Path(folder), None)).engine
        if empty := [name for name, rows in everything(engine).items() if not rows]:
            raise SystemExit(f"Give {', '.join(empty)} a row in `populate` of {__file__}.")
        engine.dispose()
        with contextlib.closing(sqlite3.connect(Path(folder, SQLITE_FILE))) as database:
            (DUMPS / f"{REVISIONS[-1]}.sql").write_text("\n".join(database.iterdump()) + "\n", "utf-8")
