"""On SQLite, the statements that run for every message cost the same whatever the backlog."""

import contextlib
import itertools
import re
from unittest import mock

import pytest
from sqlalchemy import event as hooks

from gateway.admin import record, why
from gateway.model.reasons import Held
from gateway.model.states import State
from gateway.store import (
    admission,
    amendments,
    backlog,
    dead_letters,
    history,
    outbox,
    prepared,
    reports,
    retention,
)
from gateway.store import held as holding
from gateway.store.engine import open_engine
from tests.store.bench import START, Bench, entry, event, held, hex_of, post
from tests.support.people import CHANNEL


@contextlib.contextmanager
def plans(engine):
    """Collects each step of each statement's plan that reads the inbox, the outbox or the turns, or sorts."""
    steps = []

    def explain(_connection, cursor, statement, parameters, _context, many):
        if not many:
            rows = cursor.connection.execute(f"EXPLAIN QUERY PLAN {statement}", parameters)
            steps.extend(row[3] for row in rows if re.search("(in|out)box|turns|ORDER BY", row[3]))

    def explain_and_send(connection, statement, parameters, *, many=False, send=prepared.send):
        explain(connection, connection.connection.cursor(), statement, parameters, None, many)
        return send(connection, statement, parameters, many=many)

    hooks.listen(engine, "before_cursor_execute", explain)
    with mock.patch.object(prepared, "send", explain_and_send):
        yield steps
    hooks.remove(engine, "before_cursor_execute", explain)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Bench(open_engine(tmp_path_factory.mktemp("plans"), None))
    yield store
    store.engine.dispose()


def deliver(store):
    store(outbox.add, post(parts=2))
    store(outbox.postpone, store.due()[0], seconds=0, error="slow")
    store(outbox.mark_sent, store.due()[0])
    store(outbox.refuse, store.due()[0], "blocked")


ID = hex_of("some event")
KEEP = retention.Retention(1, 1, 1)
CASES = {
    "admit": (
        lambda store: store.add(entry(), entry(author="guest"), held()),
        {"inbox_by_event", "inbox_waiting", "inbox_guests", "inbox_held", "inbox_by_state"},
    ),
    "known": (lambda store: store(admission.known_ids, [ID, hex_of(1)]), {"inbox_by_event"}),
    "start": (lambda store: store.start(), {"inbox_by_state", "inbox_waiting", "PRIMARY"}),
    "pass over": (lambda store: store(backlog.next_batch, busy=["main"], pinned=["b"]), {"inbox_by_state"}),
    "next due": (lambda store: store(backlog.next_due), {"inbox_by_state"}),
    "running": (lambda store: store(backlog.still_running, [1, 2]), {"PRIMARY"}),
    "expire": (lambda store: store(backlog.expire, 10**6), {"inbox_ages"}),
    "edit": (lambda store: store(amendments.apply_edit, ID, event()), {"inbox_by_event"}),
    "delete": (lambda store: store(amendments.cancel_deleted, ID), {"inbox_by_event"}),
    "guest": (lambda store: store(backlog.postpone_guest, ID, until=START), {"inbox_guests"}),
    "deliver": (deliver, {"outbox_pending", "outbox_by_post", "PRIMARY"}),
    "idle outbox": (lambda store: store(outbox.pending, range(10**6)), {"outbox_pending"}),
    "refuse": (
        lambda store: (store.answer(), store(outbox.refuse, store.due()[0], "blocked")),
        {
            "inbox_by_state",
            "inbox_waiting",
            "PRIMARY",
            "outbox_pending",
            "outbox_by_post",
            "inbox_in_transit",
        },
    ),
    "why": (lambda store: store.direct(history.received, ID, [1]), {"inbox_by_event"}),
}


@pytest.mark.parametrize("case", CASES)
def test_hot_statements_use_their_indexes_and_sort_nothing(store, case):
    work, expected = CASES[case]
    store.add(entry())
    store.ceilings.clear()

    with plans(store.engine) as steps:
        work(store)

    assert {
        re.sub(r"SEARCH \w+ USING .*?(?:INDEX|INTEGER) (\w+).*", r"\1", step) for step in steps
    } == expected


def test_a_scrape_and_the_count_of_unfinished_rows_read_no_message(store):
    store.ceilings.clear()
    with plans(store.engine) as steps:
        store.direct(reports.backlogs)
        store.add(entry(author="guest"))

    by_state = [step for step in steps if "inbox_by_state" in step]
    assert len(by_state) > len(State)
    assert all("COVERING" in step for step in by_state)
    assert any("inbox_ages" in step for step in steps)


def test_background_work_and_commands_scan_no_whole_table(store):
    with plans(store.engine) as steps:
        store(retention.prune, KEEP)
        store(holding.expire, list(Held), after=1)
        store(backlog.oldest_age_origin)
        store.direct(dead_letters.find, agent_ids=[1])
        store.direct(history.ids_starting, store.add(entry()).event.id[:8], [1])

    assert [step for step in steps if step.startswith("SCAN")] == []


def test_history_usage_and_why_read_no_turn_outside_the_period(store):
    id = store.add(entry()).event.id
    with plans(store.engine) as steps, store.engine.connect() as connection:
        why.accounts(connection, id, agent=None)
        for agent, channel, person in itertools.product([None, "ada"], [None, CHANNEL], [None, ID]):
            list(record.history(connection, agent=agent, channel=channel, person=person, since=START))
        for by in ("agent", "channel", "person", "model", "day"):
            record.usage(connection, by, since=START)

    assert {step for step in steps if "turns" in step} == {
        "SEARCH turns USING INDEX turns_by_start (started_at>?)",
        "SEARCH turns USING INDEX sqlite_autoindex_turns_1 (id=?)",
    }
