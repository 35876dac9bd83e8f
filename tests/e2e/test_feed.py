"""Whatever the relay does, each message for the agent is seen once, and readiness tells the truth."""

import asyncio
import json
import sqlite3
import time
from collections import Counter
from contextlib import closing

import msgspec
import pytest

from gateway.nostr.event import encode_json
from gateway.relay import bridge, budget, connection, feed, history
from gateway.relay.errors import RelayError
from gateway.relay.feed import Feed
from gateway.service import health
from gateway.store import roster
from gateway.store.engine import SQLITE_FILE
from tests.support.chat import Chat
from tests.support.network import private_certificate, proxy, tls_front
from tests.support.people import AGENT, OWNER, STRANGER, message, profile
from tests.support.relay import RelayDouble, filters, queries
from tests.support.waiting import until

OFTEN = {"BUZZ_GATEWAY_RECONCILE_INTERVAL": 0.1}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setitem(budget._SHARES, budget.Lane.CATCH_UP, (10_000, 20_000))
    monkeypatch.setattr(feed, "_IN_FLIGHT_SECONDS", 0.05)


def problems(gateway):
    return " ".join(health.readiness(gateway.fleet)[1])


def times_answered(chat):
    """The scripted agent's answer names the events of its turn."""
    return Counter(word for answer in chat.answers() for word in answer.content.split()[1:])


async def rounds(relay, count=2):
    """Returns once the gateway has begun to compare with the relay's store this many more times."""

    def begun():
        return sum(request.path == "/query" and "39002" in str(request.body) for request in relay.requests)

    wanted = begun() + count
    await relay.until(lambda: begun() >= wanted)


def age_store(gateway, seconds):
    """As if the agent had first started this long ago."""
    with closing(sqlite3.connect(gateway.folder / "data" / SQLITE_FILE)) as store, store:
        store.execute("UPDATE agents SET floor = floor - ?", [seconds])


async def test_a_closed_relay_lets_in_an_attested_agent_and_says_why_not_another(gateways):
    async with RelayDouble(closed=True) as relay:
        chat = Chat(relay, gateways)
        gateway = await chat.start(ready=False)
        await until(lambda: "not a relay member" in problems(gateway))

        relay.admit(OWNER)
        await gateway.ready()
        await chat.answer(chat.say())
        assert relay.owners == {AGENT.pubkey: OWNER.pubkey}
        await gateway.stop()


async def test_an_inner_address_is_dialled_under_the_public_name(gateways):
    async with RelayDouble(public_url="wss://buzz.invalid") as relay:
        chat = Chat(relay, gateways)
        gateway = await gateways.start(relay.public_url, BUZZ_GATEWAY_RELAY_DIAL=relay.url)

        await chat.answer(chat.say())
        assert {request.headers["Host"] for request in relay.requests} == {"buzz.invalid"}
        await gateway.stop()


async def test_a_relay_behind_a_proxy_and_a_private_authority_is_answered_on(gateways, tmp_path):
    authority, context = private_certificate(tmp_path, "buzz.invalid")
    async with (
        RelayDouble(public_url="wss://buzz.invalid") as relay,
        tls_front(relay.port, context) as port,
        proxy(port) as (at, _),
    ):
        chat = Chat(relay, gateways)
        gateway = await gateways.start(
            relay.public_url, HTTPS_PROXY=f"127.0.0.1:{at}", BUZZ_GATEWAY_CA_FILE=authority
        )

        await chat.answer(chat.say())
        await gateway.stop()


async def test_status_and_metrics_name_the_excess_and_the_unreadable(chat, relay, monkeypatch):
    monkeypatch.setattr(feed, "MAX_CHANNELS", 1)
    gateway = await chat.start(**OFTEN)
    running = chat.say("[[hang]]")
    await gateway.reaches(running, "running")

    relay.faults.on_query(lambda query: extra in query.get("#h", ()), status=500)
    extra = relay.create_channel(owner=OWNER, bots=[AGENT])
    await until(lambda: [extra in each for each in gateway.runner.report()["warnings"]] == [True, True])

    assert [await gateway.metric(f"{name}_channels") for name in ("excess", "unreadable")] == [1, 1]
    assert (gateway.record(running)["state"], await gateway.is_ready()) == ("running", True)


async def test_a_floor_that_a_fast_clock_set_is_put_right_in_the_store(chat, monkeypatch):
    register = roster.register
    monkeypatch.setattr(
        roster, "register", lambda *given, started_at: register(*given, started_at=started_at + 7200)
    )
    first = await chat.start()
    await first.stop()
    monkeypatch.setattr(roster, "register", register)
    # Without a stored correction, the next start would take its own time for the floor.
    (stored,) = first.rows("SELECT floor FROM agents")
    missed = chat.say()

    await chat.start()
    await chat.answer(missed)
    assert stored["floor"] <= missed.created_at


async def test_channels_come_and_go_while_it_runs(chat, relay, monkeypatch):
    monkeypatch.setattr(feed, "ABSENCE_SECONDS", 0.3)
    gateway = await chat.start(**OFTEN)
    channels = left, archived, deleted = [relay.create_channel(owner=OWNER) for _ in range(3)]
    for channel in channels:
        relay.add_member(channel, AGENT)
        await chat.answer(chat.say(channel=channel))

    relay.remove_member(left, AGENT)
    relay.archive(archived)
    relay.delete_channel(deleted)
    await relay.until(lambda: len(relay.subscriptions(AGENT)) == 2)
    unheard = chat.say(channel=left)
    await rounds(relay)
    assert (gateway.record(unheard), await gateway.metric("channels")) == (None, 1)

    relay.add_member(left, AGENT)
    relay.edit_channel(archived, archived="false")
    # Joining reads a little way back. Unless that is over, the next message could share its batch.
    await chat.answer(unheard)
    for channel in (left, archived):
        await chat.answer(chat.say(channel=channel))


async def test_what_is_sent_during_an_outage_is_answered_once_and_is_not_deafness(chat, relay):
    gateway = await chat.start(**OFTEN)
    before = chat.say()
    await chat.answer(before)
    await relay.stop()
    await until(lambda: problems(gateway))
    assert await gateway.metric("relay_connected") == 0

    missed = chat.say()
    relay.faults.on_query(lambda query: "since" in query and "#h" in query, status=500, times=2)
    await relay.start()
    await chat.answer(missed)
    await gateway.ready()
    await rounds(relay)
    assert times_answered(chat) == {before.id: 1, missed.id: 1}
    assert await gateway.metric("missed_events_total") == 0


async def test_a_backlog_is_read_in_pages_with_the_owner_first(chat, relay, monkeypatch):
    monkeypatch.setattr(history, "_PAGE", 10)
    relay.inject(profile(STRANGER))
    await (await chat.start()).stop()
    now = time.time()
    flood = [chat.say(author=STRANGER, at=now) for _ in range(25)]
    questions = [chat.say(at=now + 1) for _ in range(12)]

    gateway = await chat.start()
    await until(lambda: len(times_answered(chat)) == len(questions))
    stored = [row["event_id"] for row in gateway.rows("SELECT event_id FROM inbox ORDER BY seq")]
    assert times_answered(chat) == {question.id: 1 for question in questions}
    assert [set(stored[:12]), set(stored[12:])] == [{e.id for e in group} for group in (questions, flood)]


async def test_a_backdated_message_is_found_after_a_restart(chat):
    gateway = await chat.start()
    await gateway.stop()
    age_store(gateway, 3600)
    backdated = chat.say(at=time.time() - 900)

    await chat.start()
    await chat.answer(backdated)


@pytest.mark.parametrize(("replay", "expected"), [(None, [False, False]), (200, [False, True])])
async def test_nothing_from_before_the_first_start_is_run_unless_asked_for(chat, replay, expected):
    now = int(time.time())
    earlier = [chat.say(at=now - 300), chat.say(at=now - 100)]
    for _ in range(2):
        gateway = await chat.start(BUZZ_ACP_REPLAY_FLOOR=replay and now - replay)
        assert [gateway.record(event) is not None for event in earlier] == expected
        await gateway.stop()


async def test_a_live_message_from_a_slow_clock_is_new(chat):
    await chat.start()
    await chat.answer(chat.say(at=time.time() - 300))


@pytest.mark.parametrize("live", [True, False])
async def test_a_forged_event_is_dropped_and_does_not_shadow_the_real_one(chat, relay, live):
    gateway = await chat.start(**OFTEN)
    real = message(OWNER, "[[say real]]", channel=chat.channel)
    unsigned = msgspec.structs.replace(message(OWNER, channel=chat.channel), sig=real.sig)
    for forged in (msgspec.structs.replace(real, content="[[say forged]]"), unsigned):
        relay.inject(forged, live=live)
    await rounds(relay)
    assert await gateway.metric("events_total", outcome="invalid") >= 2
    assert gateway.rows("SELECT * FROM inbox") == []

    assert (await chat.answer(relay.inject(real, live=live))).content == "real"


async def test_messages_are_stored_while_the_worker_is_still_starting(chat, relay, tmp_path):
    gateway = await chat.start(ready=False, SCRIPTED_START_GATE=tmp_path / "go")
    await relay.subscribed(AGENT, chat.channel)
    question = chat.say()
    await until(lambda: gateway.record(question))
    assert gateway.prompts() == []

    (tmp_path / "go").touch()
    await chat.answer(question)


async def test_a_deaf_subscription_is_renewed_and_what_it_missed_is_taken_and_counted(chat, relay):
    gateway = await chat.start(**OFTEN)
    for count in (1, 2):
        relay.faults.deafen(chat.channel)
        await chat.answer(chat.say())
        await relay.subscribed(AGENT, chat.channel)
        await rounds(relay)
        await chat.answer(chat.say())
        assert await gateway.metric("missed_events_total") == count
    assert await gateway.metric("relay_connections_total") == 1


async def test_a_deaf_membership_subscription_is_renewed_too(chat, relay):
    gateway = await chat.start(**OFTEN)
    relay.faults.deafen()
    await chat.answer(chat.say(channel=relay.open_dm(OWNER, AGENT)))

    await relay.subscribed(AGENT)
    assert await gateway.metric("missed_events_total") == 1


async def test_a_socket_that_stays_deaf_is_replaced_however_rare_its_messages(chat, relay):
    gateway = await chat.start(**OFTEN)
    relay.faults.deaf = True
    for _ in range(2):
        await chat.answer(chat.say())
        await rounds(relay, 3)

    assert await gateway.metric("relay_connections_total") == 2


async def test_a_busy_healthy_channel_is_never_taken_for_deaf(chat, relay, monkeypatch):
    monkeypatch.setattr(feed, "_IN_FLIGHT_SECONDS", 1)
    relay.inject(profile(STRANGER))
    gateway = await chat.start(**OFTEN)
    comparing = asyncio.create_task(rounds(relay, 4))
    while not comparing.done():
        chat.say(author=STRANGER)
        await asyncio.sleep(0.005)
    await comparing
    await chat.answer(chat.say(channel=relay.create_channel(owner=OWNER, bots=[AGENT])))
    await rounds(relay)

    assert await gateway.metric("missed_events_total") == 0


async def test_a_missing_eose_forces_a_reconnect(chat, relay, monkeypatch):
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.5)
    relay.faults.no_eose = True
    gateway = await chat.start(ready=False)
    await until(lambda: "no answer to REQ" in problems(gateway))

    relay.faults.clear()
    await chat.answer(chat.say())


async def test_a_half_open_socket_forces_a_reconnect(chat, relay, monkeypatch):
    monkeypatch.setattr(connection, "PING_SECONDS", 0.1)
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.5)
    gateway = await chat.start()
    relay.faults.half_open()

    await chat.answer(chat.say())
    assert await gateway.metric("relay_connections_total") >= 2


async def test_a_socket_lost_while_a_catch_up_is_being_stored_strands_nothing(chat, relay):
    gateway = await chat.start(**OFTEN)
    store = gateway.runner.store
    run = store.run

    async def lose_the_socket_in_mid_write(work, *args, **kwargs):
        result = await run(work, *args, **kwargs)
        if not lost and gateway.record(question):
            lost.append(True)
            relay.faults.disconnect()
            await until(lambda: not gateway.runner.relay.is_connected)
        return result

    lost, question = [], chat.say("!pause", live=False)
    store.run = lose_the_socket_in_mid_write
    await until(lambda: lost)

    await until(lambda: gateway.rows("SELECT 1 FROM agents WHERE paused"))
    await chat.notice(question)


async def test_a_refused_channel_affects_no_other_and_is_read_from_the_store(chat, relay):
    refused = relay.create_channel(owner=OWNER, bots=[AGENT])
    fault = relay.faults.refuse_channel(refused)
    gateway = await chat.start(**OFTEN)

    await chat.answer(chat.say())
    await chat.answer(chat.say(channel=refused))
    assert [refused in warning for warning in gateway.runner.report()["warnings"]] == [True]
    fault.release()
    await relay.subscribed(AGENT, refused)
    assert await gateway.metric("relay_connections_total") == 1


async def test_a_rate_limited_subscription_is_opened_after_the_stated_wait(chat, relay):
    limit = "rate-limited: quota exceeded; retry in 0s"
    fault = relay.faults.refuse_channel(chat.channel, limit, times=1)
    starting = asyncio.create_task(chat.start())
    await fault.reached()
    refused_at = time.monotonic()

    await relay.subscribed(AGENT, chat.channel)
    assert time.monotonic() - refused_at > 0.5
    assert (await starting).runner.report()["warnings"] == []


async def test_with_http_down_known_channels_are_still_heard_and_it_is_not_ready(chat, relay):
    await (await chat.start()).stop()
    outage = [relay.faults.fail_http(502, path=path) for path in ("/query", "/events")]
    gateway = await chat.start(ready=False, **OFTEN)
    await until(lambda: "cannot read the relay's store" in problems(gateway))
    question = chat.say()
    await gateway.reaches(question, "done")
    assert (await gateway.is_ready(), chat.answers()) == (False, [])

    for fault in outage:
        fault.release()
    await chat.answer(question)
    await gateway.ready()


async def test_buzz_that_did_not_describe_itself_keeps_its_dms_private_and_is_asked_again(chat, relay):
    dm = relay.open_dm(STRANGER, AGENT)
    relay.inject(profile(STRANGER))
    # The socket, which is the second request for this path, opens all the same.
    outage = relay.faults.fail_http(502, path="/")
    strikes, opens = outage.strikes, iter([False, True])
    outage.strikes = lambda paths: not (paths == ("/",) and next(opens, False)) and strikes(paths)
    gateway = await chat.start(BUZZ_ACP_RESPOND_TO="anyone", **OFTEN)
    assert not gateway.runner.relay.is_buzz
    await gateway.reaches(chat.say(author=STRANGER, channel=dm), "refused")

    outage.release()
    await until(lambda: gateway.runner.relay.is_buzz)
    await chat.answer(chat.say())


async def test_bad_frames_are_skipped_and_an_oversized_one_costs_only_a_reconnect(chat, relay):
    gateway = await chat.start()
    name = (await relay.subscribed(AGENT, chat.channel)).id
    good = json.loads(encode_json(message(OWNER, channel=chat.channel)))
    odd = [None, -1, 2**70, "", "\0", "zz" * 32, [], [[]], [["h"]], [[1]], {}]
    for frame in (b"", b"\xff", b"[" * 100_000, b'["EVENT","s0",' + b"[" * 50_000 + b"]" * 50_001, b"{}"):
        relay.push_raw(frame)
    for value in odd:
        for verb in ("EVENT", "OK", "EOSE", "CLOSED", "NOTICE", "AUTH"):
            relay.push_raw([verb, value, value, value])
        for field in good:
            relay.push_raw(["EVENT", name, good | {field: value}])
    await chat.answer(chat.say())
    assert (await gateway.metric("relay_connections_total"), len(gateway.rows("SELECT * FROM inbox"))) == (
        1,
        1,
    )

    relay.push_raw(b" " * (connection.MAX_FRAME_BYTES + 1))
    await chat.answer(chat.say())
    assert await gateway.metric("relay_connections_total") == 2


@pytest.mark.parametrize(
    "body", [b"<html>", b"[" * 50_000, b"[]" + b" " * 100_000], ids=["html", "deep", "oversized"]
)
async def test_a_bad_answer_to_a_query_loses_no_channel_and_no_message(chat, relay, monkeypatch, body):
    monkeypatch.setattr(bridge, "MAX_BODY_BYTES", 100_000)
    gateway = await chat.start(**OFTEN)
    fault = relay.faults.on_query(body=body)
    await until(lambda: problems(gateway))
    question = chat.say(live=False)

    fault.release()
    await chat.answer(question)


@pytest.mark.parametrize("ignored", ["limit", "since"])
async def test_history_that_was_not_asked_for_is_not_run_again(chat, monkeypatch, ignored):
    gateway = await chat.start()
    await gateway.stop()
    age_store(gateway, 7200)
    # As if it had been answered then, and its record pruned.
    forgotten = chat.say(at=time.time() - 3600)
    missed = [chat.say(at=time.time() - 3 + n) for n in range(3)]
    if ignored == "limit":
        monkeypatch.setattr(filters.Filter, "page_size", lambda wanted: wanted.limit or 100)
    else:
        query = queries.query
        monkeypatch.setattr(queries, "query", lambda *arguments: [*query(*arguments), forgotten, missed[0]])

    gateway = await chat.start()
    await chat.answer(missed[-1])
    stored = [row["event_id"] for row in gateway.rows("SELECT event_id FROM inbox ORDER BY seq")]
    assert stored == [event.id for event in missed]


async def test_one_answer_without_its_channel_cancels_no_message(chat, relay):
    gateway = await chat.start(**OFTEN)
    question = chat.say("[[hang]]")
    await gateway.reaches(question, "running")

    await relay.faults.on_query(lambda query: 39002 in query["kinds"], body=[], times=1).reached()
    await rounds(relay)
    assert gateway.record(question)["state"] == "running"


async def test_a_stop_that_comes_together_with_a_lost_connection_is_not_forgotten(chat, monkeypatch):
    follow = Feed._follow

    async def lost_at_the_stop(feed, connection):
        try:
            await follow(feed, connection)
        except asyncio.CancelledError:
            monkeypatch.undo()
            raise RelayError("the connection was lost") from None

    monkeypatch.setattr(Feed, "_follow", lost_at_the_stop)
    gateway = await chat.start()

    await asyncio.wait_for(gateway.stop(), 10)
    assert gateway.task.done()
