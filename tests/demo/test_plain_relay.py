"""The gateway on a second implementation of Nostr: nostr-sdk's relay, with NIP-42 required."""

import json

import nostr_sdk
from websockets.asyncio.client import connect

from gateway.demo.harness import Harness, embedded_relay
from gateway.nostr.event import encode_json
from gateway.nostr.threads import thread_of
from tests.support.gateway import agent_variables
from tests.support.people import OWNER, message

# Implementations can differ in how they serialise these for an event's id.
ODD_TEXT = "Grüße \u2028 \x7f \x01 \\ end"


async def test_the_embedded_relay_is_on_loopback_and_serves_nobody_without_a_login():
    async with embedded_relay() as url, connect(url, proxy=None) as socket:
        assert url.startswith("ws://127.0.0.1:")
        await socket.send(encode_json(["EVENT", message(OWNER)]), text=True)
        await socket.send(encode_json(["REQ", "s", {"kinds": [9]}]), text=True)
        refusals = {}
        while len(refusals) < 2:
            if (frame := json.loads(await socket.recv()))[0] != "AUTH":
                refusals[frame[0]] = frame[-1].partition(":")[0]
    assert refusals == {"OK": "auth-required", "CLOSED": "auth-required"}


async def test_mentions_are_answered_live_and_after_a_restart(gateways, tmp_path):
    async with embedded_relay() as url, (harness := Harness(url, tmp_path)).joined():
        keys = harness.agent.identity.keys
        variables = agent_variables(keys, harness.owner.identity.keys)
        gateway = await gateways.start(url, keys=keys, SCRIPTED_REPLY=ODD_TEXT, **variables)
        assert not gateway.runner.relay.is_buzz

        question = await harness.say(harness.owner, "live")
        answer = await harness.reply(question)
        assert (answer.content, thread_of(answer).root) == (ODD_TEXT, question.id)
        assert nostr_sdk.Event.from_json(encode_json(answer).decode()).verify()
        await gateway.stop()

        missed = await harness.say(harness.sibling, "while it was away")
        await gateways.start(url, keys=keys, **variables)
        assert (await harness.reply(missed)).content == f"answered {missed.id}"
        assert len(harness.posts) == 2
