import asyncio
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gateway.model.outcome import Failure, FailureKind, TurnResult
from gateway.nostr.keys import Keys
from gateway.nostr.nip44 import MAX_PLAINTEXT_BYTES
from gateway.outbox import signals
from gateway.outbox.activity import Activity
from gateway.outbox.live_view import observer
from gateway.outbox.live_view.backlog import MAX_BACKLOG_BYTES, Backlog
from gateway.outbox.live_view.controls import CancelTurn, SwitchModel
from tests.outbox.scene import FakeSession, scene_on
from tests.support.person import Person

ON = {"BUZZ_ACP_RELAY_OBSERVER": True, "BUZZ_ACP_LAZY_POOL": True}


@pytest.fixture
async def scene(any_relay_url, tmp_path):
    unconnected = scene_on(any_relay_url, tmp_path, connected=False, **ON)
    async with unconnected as made, made.watch() as made.socket, made.connect() as made.connection:
        made.activity.connected()
        yield made


def chunk(text):
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    return {"jsonrpc": "2.0", "method": "session/update", "params": {"sessionId": "s", "update": update}}


def texts(events):
    updates = (event["payload"].get("params", {}).get("update") for event in events)
    return [update["content"]["text"] for update in updates if update]


async def test_the_owner_sees_a_turn_from_start_to_end(scene):
    activity, message = scene.activity, await scene.ask("held")
    activity.lifecycle("waking")
    activity.worker_started(2, SimpleNamespace(name="scripted", version="1"))
    activity.turn_started(turn := scene.turn(message, worker=2))
    servers = [{"name": "tools", "env": [{"name": "A", "value": "b"}]}]
    activity.tap(2)("sent", {"method": "session/new", "params": {"mcpServers": servers}})
    activity.session_ready(turn, FakeSession(), is_new=True)
    for text in ("Hel", "lo ", scene.agent.settings.keys.secret.hex()[:3]):
        activity.tap(2)("received", chunk(text))
    activity.turn_ended(turn, TurnResult(Failure(FailureKind.WORKER_EXIT, "gone")), None, harness="x")
    events = sorted(await scene.view(scene.socket, "turn_error"), key=lambda event: event["seq"])

    assert [event["seq"] for event in events] == list(range(1, 11))
    assert [event["kind"] for event in events] == [
        *("harness_started", "managed_agent_runtime_lifecycle", "agent_initialized", "turn_started"),
        *("acp_write", "session_resolved", "session_config_captured", "acp_read", "turn_completed"),
        "turn_error",
    ]
    assert {(e["agentIndex"], e["channelId"], e["turnId"]) for e in events[3:]} == {
        (2, scene.channel, "turn-1")
    }
    assert events[3]["payload"] == {"source": "channel", "triggeringEventIds": [message.id]}
    assert events[4]["payload"]["params"]["mcpServers"][0]["env"] == [{"name": "A", "value": "***"}]
    assert texts(events) == ["Hello " + scene.agent.settings.keys.secret.hex()[:3]]
    assert events[-1]["payload"] == {"outcome": "exited", "error": "gone"}
    assert events[-1]["sessionId"] == "session-1"


async def test_a_key_split_between_two_frames_is_masked(scene):
    key, tap = scene.agent.settings.keys.secret.hex(), scene.activity.tap(0)
    tap("received", chunk(f"It is {key[:40]}"))
    await scene.view(scene.socket, "acp_read")
    tap("received", chunk(f"{key[40:]}."))

    assert texts(await scene.view(scene.socket, "acp_read", 2)) == ["It is ", "***."]


async def test_huge_and_odd_traffic_is_made_to_fit(scene):
    tap, deep = scene.activity.tap(0), []
    for _ in range(2000):
        deep = [deep]
    tap("received", chunk(text := "\x01語" * 9000 + "."))
    for result in ("語" * 500_000, "\ud800", float("nan"), deep, ["x" * 400] * 200):
        tap("received", {"id": 1, "result": result})
    scene.activity.lifecycle("ready")
    events = await scene.view(scene.socket, "managed_agent_runtime_lifecycle")

    assert "".join(texts(events)) == text
    cut, surrogate, *others = (event["payload"] for event in events[-6:-1])
    assert cut["result"] == "語" * 3000 + "…[494000 characters left out]…" + "語" * 3000
    assert surrogate["result"] == "?"
    assert all("elided" in payload for payload in others)


async def test_a_quiet_turn_gives_signs_of_life(scene):
    settings = replace(scene.agent.settings, turn_liveness_secs=0.01)
    await scene.crash()
    scene.agent = replace(scene.agent, settings=settings)
    scene.start()
    scene.activity.turn_started(scene.turn())

    assert (await scene.view(scene.socket, "turn_liveness", 2))[-1]["turnId"] == "turn-1"


async def test_frames_are_a_second_apart(relay, tmp_path, monkeypatch):
    waits = asyncio.Queue()
    monkeypatch.setattr(observer, "shares_of", signals.shares_of)
    monkeypatch.setattr(observer, "asyncio", SimpleNamespace(sleep=waits.put))
    monkeypatch.setattr(observer, "time", SimpleNamespace(time=time.time, monotonic=lambda: 0))
    async with scene_on(relay.url, tmp_path, **ON) as scene:
        await relay.wait_for(lambda event: event.kind == 24200)
        scene.activity.lifecycle("ready")

        assert [await waits.get(), await waits.get()] == [0, 1]


def test_the_backlog_drops_its_oldest_and_serves_channels_in_rotation():
    backlog, frames = Backlog(), []
    for seq in range(300):
        backlog.add({"seq": seq, "channelId": "busy" if seq < 299 else "quiet", "payload": "x" * 9900})
    assert backlog.size <= MAX_BACKLOG_BYTES
    while backlog.size:
        frames.append(backlog.take_frame())

    assert max(map(len, frames)) <= MAX_PLAINTEXT_BYTES
    assert json.loads(frames[0])["payload"]["events"][0]["seq"] > 150
    assert json.loads(frames[1])["channelId"] == "quiet"
    assert json.loads(frames[-1])["seq"] == 298


async def test_controls_arrive_act_once_and_get_results(scene):
    await scene.connection.subscribe(scene.activity.global_filters)
    place, read = {"channelId": scene.channel}, []
    for body in (
        {"type": "cancel_turn", **place},
        {"type": "switch_model", "modelId": "large", "requestId": "r1", **place},
        {"type": "publish_project_owner_announcements", "requestId": "r2"},
    ):
        assert (await scene.socket.publish(scene.control(body)))[0]
        read.append(scene.activity.read_control(event := await scene.received.get()))
        assert scene.activity.read_control(event) is None
    assert read == [CancelTurn(scene.channel), SwitchModel(scene.channel, "large", "r1"), None]
    scene.activity.control_result(read[1], "switched")

    _, unsupported, switched = await scene.view(scene.socket, "control_result", 2)
    assert (unsupported["payload"]["status"], unsupported["payload"]["requestId"]) == ("unsupported", "r2")
    assert switched["channelId"] == scene.channel
    assert switched["payload"] == {
        "type": "switch_model",
        "status": "switched",
        "modelId": "large",
        "requestId": "r1",
    }


async def test_only_the_owners_fresh_controls_count(relay, tmp_path):
    async with scene_on(relay.url, tmp_path, **ON) as scene:
        body, now = {"type": "cancel_turn", "channelId": scene.channel}, time.time()
        good = scene.control(body)
        ignored = [
            scene.control(body, author=Person(Keys.generate(), relay.url)),
            scene.control(body, at=now - 100),
            scene.control(body, at=now + 400),
            scene.control(body, frame="telemetry"),
            scene.control([body]),
            scene.control(body | {"channelId": 7}),
            scene.owner.sign(24200, "not encrypted", good.tags),
            type(good)(good.id, good.pubkey, good.created_at, good.kind, good.tags, good.content, "0" * 128),
        ]
        assert [scene.activity.read_control(event) for event in ignored] == [None] * len(ignored)
        assert scene.activity.read_control(good) == CancelTurn(scene.channel)

        agent = scene.agent
        off = Activity(
            replace(agent.settings, relay_observer=False), agent.relay, agent.store, agent.community
        )
        assert (off.tap(0), off.global_filters, off.read_control(good)) == (None, [], None)


async def test_a_fault_in_the_live_view_does_not_reach_the_turn(scene, logs):
    scene.activity.session_ready(scene.turn(), None, is_new=True)

    assert logs.pop()["error"] == "AttributeError"
