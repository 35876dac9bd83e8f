"""The relay double's faults and shortcuts do what other tests take them to do."""

import asyncio
import json
import time

import aiohttp
import msgspec
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from gateway.nostr.attestation import attest
from gateway.nostr.event import encode_json
from tests.support.people import AGENT, CHANNEL, OWNER, STRANGER, message
from tests.support.person import Person, RelayRefusal, Socket
from tests.support.relay import RelayDouble
from tests.support.waiting import until

CHAT = {"kinds": [9], "#h": [CHANNEL]}
PROFILES = {"kinds": [0]}


@pytest.fixture
def agent(relay):
    relay.create_channel(id=CHANNEL, owner=OWNER, bots=[AGENT])
    return Person(AGENT, relay.url)


async def pushed(socket):
    """The text of all that was pushed so far. The double answers in order, so a CLOSED marks the end."""
    await socket.send("CLOSE", "marker")
    await socket.frame("CLOSED", "marker")
    return [event.content for event in socket.received]


async def test_deafening_silences_existing_subscriptions_only(relay, agent):
    async with agent.listen(CHAT) as socket:
        relay.faults.deafen()
        relay.inject(message(OWNER, "missed"))
        assert relay.subscriptions(AGENT) == []
        fresh = await socket.subscribe(CHAT | {"limit": 0})
        relay.inject(message(OWNER, "heard"))

        assert await pushed(socket) == ["heard"]
        assert (await relay.subscribed(AGENT, CHANNEL)).id == fresh


async def test_a_deaf_relay_acknowledges_and_stores_but_pushes_nothing(relay, agent):
    relay.faults.deaf = True
    async with agent.listen(CHAT) as socket:
        event = relay.inject(message(OWNER))
        assert await pushed(socket) == []
    assert await agent.query(CHAT) == [event]


async def test_history_can_come_without_eose(relay, agent):
    relay.inject(message(OWNER, "old"))
    relay.faults.no_eose = True
    async with agent.listen() as socket:
        await socket.send("REQ", "chat", CHAT)
        assert (await pushed(socket), socket.unread) == (["old"], [])


async def test_a_half_open_socket_gets_no_frames_and_no_pongs(relay, agent):
    async with agent.listen(CHAT) as dead:
        await (await dead.wire.ping())
        relay.faults.half_open()
        pong = await dead.wire.ping()
        await dead.send("EVENT", message(AGENT, "lost"))
        relay.inject(message(OWNER, "hello"))
        async with agent.listen(CHAT) as fresh:
            assert await pushed(fresh) == ["hello"]
        assert not pong.done()

        relay.faults.disconnect()
        with pytest.raises(ConnectionClosed):
            await dead.events()


async def test_refusing_one_channel_leaves_the_others(relay, agent):
    fault = relay.faults.refuse_channel(CHANNEL, "error: database error")
    async with agent.listen(CHAT | {"#h": [relay.create_channel(AGENT)]}) as socket:
        with pytest.raises(RelayRefusal, match="error: database error"):
            await socket.subscribe(CHAT)
        fault.release()
        await socket.subscribe(CHAT)


async def test_a_hanging_query_holds_only_the_chosen_filters(relay, agent):
    fault = relay.faults.on_query(lambda wanted: wanted == PROFILES, hang=True)
    lookup = asyncio.create_task(agent.query(PROFILES))
    await fault.reached()

    assert await agent.query(CHAT) == []
    assert [(each.body, each.status) for each in relay.requests] == [([PROFILES], None), ([CHAT], 200)]
    fault.release()
    assert await lookup == []


async def test_queries_fail_in_the_order_and_number_asked_for(relay, agent):
    relay.faults.on_query(status=500, times=1)
    relay.faults.on_query(body="<html>", times=1)

    with pytest.raises(RelayRefusal, match="500: internal server error"):
        await agent.query(CHAT)
    with pytest.raises(json.JSONDecodeError):
        await agent.query(CHAT)
    assert await agent.query(CHAT) == []


async def test_a_route_can_answer_429_or_503_until_faults_are_cleared(relay, agent):
    relay.faults.fail_http(429, path="/events")
    relay.faults.fail_http(503, path="/")

    assert await agent.query(CHAT) == []
    with pytest.raises(RelayRefusal, match="429: rate-limited: quota exceeded"):
        await agent.say(CHANNEL, "hi")
    with pytest.raises(InvalidStatus, match="503"):
        await connect(relay.url, proxy=None)
    relay.faults.clear()
    await agent.say(CHANNEL, "hi")


async def test_a_lost_acknowledgement_leaves_the_event_stored(relay, agent):
    over_http, over_socket = message(AGENT), message(AGENT)
    relay.faults.lose_acks(2)

    with pytest.raises(aiohttp.ClientConnectionError):
        await agent.publish(over_http)
    async with agent.listen() as socket:
        with pytest.raises(ConnectionClosed):
            await socket.publish(over_socket)

    assert (await agent.publish(over_http))["message"] == "duplicate:"
    assert relay.published == relay.events(kind=9) == [over_http, over_socket]
    assert relay.offered == [over_http, over_socket, over_http]


async def test_the_same_seed_loses_the_same_acknowledgements(relay, agent):
    async def outcomes():
        fault = relay.faults.lose_acks(share=0.5, seed=1)
        calls = [await asyncio.gather(agent.say(CHANNEL, "hi"), return_exceptions=True) for _ in range(8)]
        fault.release()
        return [isinstance(result, Exception) for (result,) in calls]

    first = await outcomes()

    assert first == await outcomes()
    assert set(first) == {True, False}


async def test_chosen_events_are_refused_and_not_stored(relay, agent):
    relay.faults.refuse_events("blocked: you are banned", lambda event: event.content == "bad")

    with pytest.raises(RelayRefusal, match="403: blocked: you are banned"):
        await agent.say(CHANNEL, "bad")
    assert [await agent.say(CHANNEL, "good")] == relay.events(kind=9, author=AGENT)


async def test_a_slow_consumer_loses_frames_silently_then_its_socket(relay, agent):
    async with agent.listen(CHAT) as socket:
        relay.faults.send_buffer = 2
        for number in range(16):
            relay.inject(message(OWNER, str(number)))
        assert await pushed(socket) == ["0", "1"]

        for _ in range(17):
            relay.inject(message(OWNER))
        with pytest.raises(ConnectionClosed) as closed:
            await socket.frame("EOSE")
    assert closed.value.rcvd.code == 1005


async def test_single_pushes_can_be_dropped(relay, agent):
    async with agent.listen(CHAT) as socket:
        relay.faults.drop_events = 1
        relay.inject(message(OWNER, "dropped"))
        relay.inject(message(OWNER, "pushed"))
        assert await pushed(socket) == ["pushed"]


async def test_a_restart_closes_with_1012_and_keeps_port_and_store(relay, agent):
    async with agent.listen(CHAT) as socket:
        await relay.stop()
        with pytest.raises(ConnectionClosed) as closed:
            await socket.events()
    with pytest.raises(aiohttp.ClientConnectorError):
        await agent.query(CHAT)
    meanwhile = relay.inject(message(OWNER))
    await relay.start()
    await relay.restart()

    assert closed.value.rcvd.code == 1012
    assert await agent.query(CHAT) == [meanwhile]


@pytest.mark.parametrize("ok_false", [False, True])
async def test_an_event_over_budget_is_dropped_in_either_form(relay, agent, ok_false):
    relay.limits.enable(messages=1, ok_false=ok_false)
    within, over = message(AGENT), message(AGENT)
    async with agent.listen() as socket:
        await socket.publish(within)
        await socket.send("EVENT", over)
        await pushed(socket)

    ((*start, reason),) = socket.unread
    assert start == (["OK", over.id, False] if ok_false else ["NOTICE"])
    assert reason.startswith("rate-limited: quota exceeded; retry in ")
    assert relay.published == [within]


async def test_an_attested_agent_has_twice_the_message_budget(relay, agent):
    relay.limits.enable(messages=1, ok_false=True)
    async with Person(AGENT, relay.url, attest(OWNER, AGENT.pubkey)).listen() as socket:
        assert [(await socket.publish(message(AGENT)))[0] for _ in range(3)] == [True, True, False]


async def test_budgets_are_separate_for_each_key_and_transport(relay, agent):
    relay.limits.enable(burst=1, http=1, window=60)
    async with agent.listen(CHAT) as socket:
        with pytest.raises(RelayRefusal, match="rate-limited"):
            await socket.subscribe(CHAT)
    await agent.query(CHAT)
    await Person(OWNER, relay.url).query(CHAT)
    with pytest.raises(RelayRefusal, match="429"):
        await agent.query(CHAT)

    assert relay.limits.refusals == {"burst": 1, "http": 1}


async def test_a_spent_budget_returns_with_the_next_window(relay, agent):
    relay.limits.enable(http=1, window=0.05)

    async def two_were_answered():
        await asyncio.gather(agent.query(CHAT), return_exceptions=True)
        return sum(request.status == 200 for request in relay.requests) == 2

    assert await until(two_were_answered)


async def test_the_clock_offset_ages_a_stored_event_out_of_the_window(relay, agent):
    event = await agent.say(CHANNEL, "old", at=time.time() - 600)
    relay.clock_offset = 600

    with pytest.raises(RelayRefusal, match="too far from server time"):
        await agent.publish(event)
    await agent.say(CHANNEL, "signed again")


async def test_forged_old_and_malformed_things_can_be_planted(relay, agent):
    forged = msgspec.structs.replace(message(OWNER), content="forged")
    async with agent.listen(CHAT) as socket:
        old = relay.inject(message(OWNER, at=1), live=False)
        relay.inject(forged)
        relay.push_raw(["NOTICE", 7])
        assert (await pushed(socket), socket.unread) == (["forged"], [["NOTICE", 7]])

    assert await agent.query(CHAT) == [forged, old]
    assert relay.published == []


async def test_a_planted_deletion_works_only_for_somebody_entitled_to_it(relay, agent):
    target = relay.inject(message(OWNER))

    relay.inject(message(STRANGER, kind=5, tags=[["e", target.id]]))
    assert relay.events(kind=9) == [target]
    relay.inject(message(OWNER, kind=5, tags=[["e", target.id]]))
    assert relay.events(kind=9) == []


async def test_history_is_cut_at_the_newest_thousand(relay, agent):
    template = message(OWNER)
    for second in range(1001):
        relay.inject(msgspec.structs.replace(template, id=f"{second:064x}", created_at=second))

    assert [event.created_at for event in await agent.query(CHAT | {"limit": 5000})] == [*range(1000, 0, -1)]


async def test_every_direct_membership_change_is_announced_even_within_a_second(relay, agent):
    async with agent.listen({"kinds": [44100, 44101], "#p": [AGENT.pubkey], "limit": 0}) as socket:
        for _ in range(2):
            relay.remove_member(CHANNEL, AGENT)
            relay.add_member(CHANNEL, AGENT)
        assert [event.kind for event in await socket.events(4)] == [44101, 44100, 44101, 44100]


async def test_waits_return_their_matches_or_say_what_came_instead(relay, agent):
    waiting = asyncio.create_task(relay.wait_for(lambda event: event.kind == 9, count=2))
    said = [await agent.say(CHANNEL, text) for text in ("one", "two")]

    assert await waiting == said
    assert {event.id for event in await agent.wait_for(CHAT, count=2)} == {event.id for event in said}
    with pytest.raises(AssertionError, match=r"0 of 1 events matched among 2 published.*'two'"):
        await relay.wait_for(lambda event: event.kind == 7, timeout=0)
    with pytest.raises(AssertionError, match=f"is not subscribed to {CHANNEL}"):
        await relay.subscribed(OWNER, CHANNEL, timeout=0)


async def test_a_closed_relay_registers_an_owner_only_when_the_tag_admits_the_agent():
    async with RelayDouble(closed=True) as relay:
        agent, member = (Person(keys, relay.url, attest(OWNER, keys.pubkey)) for keys in (AGENT, STRANGER))
        with pytest.raises(RelayRefusal, match="403: relay_membership_required"):
            await agent.query(PROFILES)
        with pytest.raises(RelayRefusal, match="restricted: not a relay member"):
            await agent.wait_for(PROFILES)

        relay.admit(OWNER, STRANGER)
        async with agent.listen(), member.listen():
            assert relay.owners == {AGENT.pubkey: OWNER.pubkey}


async def test_a_public_url_binds_the_host_header_and_the_signed_urls():
    async with RelayDouble(public_url="wss://buzz.example.com") as relay:
        agent, body = Person(AGENT, relay.url), encode_json([PROFILES])

        def ask(signed):
            headers = {"Host": "Buzz.example.com:443", "Authorization": agent.http_token(signed, body)}
            return agent.request("POST", "/query", body, headers)

        async def log_in(signed):
            async with connect(
                "ws://buzz.example.com", host="127.0.0.1", port=relay.port, proxy=None
            ) as wire:
                socket = Socket(wire)
                tags = [["relay", signed], ["challenge", (await socket.frame("AUTH"))[1]]]
                return await socket.publish(agent.sign(22242, tags=tags), verb="AUTH")

        with pytest.raises(RelayRefusal, match="404: relay: no community"):
            await agent.query(PROFILES)
        with pytest.raises(RelayRefusal, match="URL mismatch"):
            await ask("http://buzz.example.com/query")
        assert await ask("https://buzz.example.com/query") == b"[]"
        assert await log_in(relay.url) == (False, "auth-required: verification failed")
        assert await log_in("wss://buzz.example.com") == (True, "")
