"""Reading the relay's store to the end."""

import time

import pytest

from gateway.nostr.identity import Identity
from gateway.relay import bridge, budget, history
from gateway.relay.address import RelayAddress
from gateway.relay.client import Relay
from tests.support.people import AGENT, OWNER, STRANGER, message
from tests.support.relay import filters, queries


@pytest.fixture
async def read(chat, monkeypatch):
    """Gives the ids in the channel, in the order in which each is first yielded."""
    monkeypatch.setitem(budget._SHARES, budget.Lane.CATCH_UP, (1000, 2000))

    async def read():
        client = Relay(session, RelayAddress(chat.relay.url), Identity(AGENT, None))
        await client.confirm_kind()
        lists = history.read_history(
            client, [{"kinds": [9], "#h": [chat.channel]}], first_author=OWNER.pubkey
        )
        return list(dict.fromkeys([event.id async for events in lists for event in events]))

    async with bridge.open_http_session() as session:
        yield read


async def test_more_than_a_page_in_one_second_is_all_read_with_the_owner_first(chat, read):
    now = time.time()
    oldest = chat.say(author=STRANGER, at=now - 1)
    flood = [chat.say(author=STRANGER, at=now) for _ in range(1100)]
    owners = [chat.say(at=now - 5), chat.say(at=now + 5)]

    ids = await read()
    assert ids[:3] == [event.id for event in (*owners, oldest)]
    assert set(ids[3:]) == {event.id for event in flood}


async def test_a_page_that_is_too_large_is_asked_for_in_smaller_ones(chat, read, monkeypatch):
    monkeypatch.setattr(bridge, "MAX_BODY_BYTES", 50_000)
    events = [chat.say("x" * 2000, STRANGER, at=time.time() - 40 + n) for n in range(40)]

    assert await read() == [event.id for event in events]
    assert sum(request.path == "/query" for request in chat.relay.requests) > 4


async def test_an_old_event_that_was_not_asked_for_makes_no_page_be_skipped(chat, read, monkeypatch):
    monkeypatch.setattr(history, "_PAGE", 5)
    events = [chat.say(author=STRANGER, at=time.time() - 40 + n) for n in range(12)]
    extra, query = message(STRANGER, at=100), queries.query
    monkeypatch.setattr(queries, "query", lambda *arguments: [extra, *query(*arguments)])

    assert await read() == [event.id for event in (extra, *events)]


async def test_a_relay_that_states_a_smaller_page_is_read_to_the_end(chat, read, monkeypatch):
    monkeypatch.setattr(filters, "MAX_LIMIT", 5)
    monkeypatch.setattr(filters.Filter, "page_size", lambda wanted: min(wanted.limit, 5))
    events = [chat.say(author=STRANGER, at=time.time() - 40 + n) for n in range(12)]

    assert await read() == [event.id for event in events]
