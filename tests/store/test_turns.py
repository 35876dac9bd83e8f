"""Writing the record of turns."""

from gateway.model.states import Cause, Trust, TurnOutcome
from gateway.store import schema, turns
from gateway.store.transaction import Tx
from tests.store.bench import START
from tests.store.sample import everything

BATCH = {"askers": ["aa", "aa"], "event_ids": ["e1", "e2"], "trust": Trust.OWNER, "model": None}
RESULT = {"tool_calls": 0, "input_tokens": 2**40, "output_tokens": None, "usd": None}


def rows(store, table=schema.turns):
    return [tuple(row)[:15] for row in everything(store.engine)[table.name]]


def test_a_turn_is_closed_once_with_the_batch_that_steering_left(store):
    store(turns.open_turn, "t1", cause=Cause.MESSAGE, channel="c", **BATCH)
    assert rows(store) == [("t1", 1, "message", "c", "aa", "e1 e2", "owner", None, START, *[None] * 6)]

    store.now += 5
    longer = {"askers": ["aa", "bb"], "event_ids": ["e1", "e2", "e3"], "trust": Trust.LISTED}
    store(turns.close_turn, "t1", outcome=TurnOutcome.ANSWERED, model="big\ud800\n", **longer, **RESULT)
    store(turns.close_turn, "t1", outcome=TurnOutcome.DEAD, **BATCH, **RESULT)
    store(turns.close_abandoned)

    assert rows(store)[0][4:] == (
        *("aa bb", "e1 e2 e3", "listed", "big", START, START + 5),
        *("answered", 0, 2**40, None, None),
    )


def test_a_start_closes_only_its_own_agents_open_turns(store):
    nobody = {"cause": Cause.HEARTBEAT, "channel": None, **BATCH, "askers": [], "event_ids": []}
    store(turns.open_turn, "mine", **nobody)
    store.direct(lambda connection: turns.open_turn(Tx(connection, 2, START), "other", **nobody))

    store(turns.close_abandoned)

    assert [row[9:] for row in rows(store)] == [(START, "interrupted", *[None] * 4), (None,) * 6]


def test_the_newest_name_is_kept_and_an_empty_one_changes_nothing(store):
    store(turns.remember_names, {"aa": "old", "bb": "kept"})
    store(turns.remember_names, {"aa": "new\0\nname", "bb": ""})

    assert [row[1:3] for row in rows(store, schema.people)] == [("aa", "new name"), ("bb", "kept")]
