import asyncio
import subprocess
import sys

import pytest

from gateway.model.message import Destination
from gateway.nostr.identity import Identity
from gateway.outbox import signals
from gateway.outbox.signals import shares
from gateway.relay.client import Relay
from tests.outbox.scene import scene_on
from tests.support.people import AGENT
from tests.support.waiting import until


def chores():
    return sorted(task.get_name() for task in asyncio.all_tasks() if "." in task.get_name())


async def test_typing_repeats_where_the_answer_will_go(any_relay_url, tmp_path):
    async with scene_on(any_relay_url, tmp_path) as scene:
        first = await scene.ask("held")
        steered = await scene.ask("held", reply_to=first)
        async with scene.owner.listen({"kinds": [20002], "#h": [scene.channel]}) as socket:
            scene.activity.turn_started(turn := scene.turn(first))
            assert (await socket.events())[0].tags == [["h", scene.channel], ["e", first.id, "", "reply"]]
            turn.destination = Destination.under(scene.channel, [steered])
            await socket.events(where=lambda event: event.values("e") == [first.id, steered.id])
        scene.activity.turn_ended(turn, None, None, harness="test")

        await until(lambda: chores() == [])


@pytest.mark.parametrize("why", ["forum", "heartbeat", "off"])
async def test_no_typing(relay, tmp_path, why):
    async with scene_on(relay.url, tmp_path, BUZZ_ACP_NO_TYPING=why == "off") as scene:
        message = await scene.ask("held", kind=45001 if why == "forum" else 9)
        scene.activity.turn_started(scene.turn(None if why == "heartbeat" else message))

        assert chores() == []


async def test_presence_is_online_after_a_login_and_offline_at_the_end(any_relay_url, tmp_path):
    async with scene_on(any_relay_url, tmp_path) as scene:
        async with scene.owner.listen({"kinds": [20001], "authors": [scene.agent.identity.pubkey]}) as socket:
            scene.activity.connected()
            await socket.events(where=lambda event: event.content == "online")
            assert chores() == ["Presence._keep_up"]
            await scene.activity.go_offline()
            await socket.events(where=lambda event: event.content == "offline")
        await scene.crash()
        assert chores() == []


async def test_presence_is_renewed_after_each_login_and_on_a_timer(relay, tmp_path, monkeypatch):
    def said(count):
        return relay.until(lambda: sum(event.kind == 20001 for event in relay.offered) >= count)

    async with scene_on(relay.url, tmp_path, connected=False) as scene:
        async with scene.connect():
            scene.activity.connected()
            await said(1)
        monkeypatch.setattr(signals, "PRESENCE_SECONDS", 0.01)
        async with scene.connect():
            scene.activity.connected()
            await said(3)


async def test_presence_can_be_switched_off(relay, tmp_path):
    async with scene_on(relay.url, tmp_path, BUZZ_ACP_NO_PRESENCE=True) as scene:
        scene.activity.connected()
        await scene.activity.go_offline()
        await scene.connection.subscribe([{"kinds": [20001]}])

        assert [event for event in relay.offered if event.kind == 20001] == []


@pytest.mark.parametrize("attested", [True, False])
def test_frames_typing_and_presence_fit_the_sockets_allowance(attested):
    allowance = Relay(None, None, Identity(AGENT, ["auth"] if attested else None))._signals
    frames, typing = shares(attested=attested, observed=True)

    assert frames <= 60
    assert typing >= 20
    assert frames + typing + 1 <= allowance.per_minute - allowance.burst


def test_the_service_loads_without_the_cipher():
    script = "import sys, gateway.service.process; sys.exit('cryptography' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
