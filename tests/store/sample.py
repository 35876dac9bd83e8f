"""A store with rows in every table and messages in every state.

`python -m tests.store.sample` freezes it as the dump of the newest format. Run that before a release that
adds a format, and never after: the dump stands for the stores that operators have.
"""

import contextlib
import sqlite3
import tempfile
from pathlib import Path

from gateway.model.channel import Channel, ChannelType
from gateway.model.reasons import Refusal
from gateway.model.states import Cause, State, Trust, TurnOutcome
from gateway.store import amendments, channels, conversations, leases, outbox, roster, schema, spending, turns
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
    store(outbox.first_time, "mark")
    store(conversations.save_session, "main", conversations.SavedSession("session", "setup", 3))
    store(conversations.follow_thread, "root")
    store(conversations.open_approval, "post", event("approve?"))
    store(spending.add, spending.Spent(4, 1000, 0.25))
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


def everything(engine):
    with engine.connect() as connection:
        return {
            table.name: connection.execute(table.select().order_by(*table.primary_key)).all()
            for table in schema.metadata.sorted_tables
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        populate(open_engine(Path(folder), None)).engine.dispose()
        with contextlib.closing(sqlite3.connect(Path(folder, SQLITE_FILE))) as database:
            (DUMPS / f"{REVISIONS[-1]}.sql").write_text("\n".join(database.iterdump()) + "\n", "utf-8")
