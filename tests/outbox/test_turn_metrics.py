from gateway.model.outcome import Cancelled, Completed, StopReason, TurnResult, Usage
from tests.outbox.scene import FakeSession, scene_on

USAGE = Usage(input_tokens=10, output_tokens=2, cache_read_tokens=0, cumulative_cost_usd=0.5)
UNKNOWN = dict.fromkeys(("inputTokens", "outputTokens", "totalTokens", "costUsd"))


def is_metric(event):
    return event.kind == 44200


async def test_the_owner_reads_each_turns_usage_in_order(any_relay_url, tmp_path):
    async with scene_on(any_relay_url, tmp_path) as scene:
        message, session = await scene.ask("held"), FakeSession()
        turns = {
            "a": (TurnResult(Completed("hi"), USAGE), session),
            "no usage": (TurnResult(Completed("hi")), session),
            "no figures": (TurnResult(Completed("hi"), Usage()), session),
            "b": (TurnResult(Cancelled(), USAGE), session),
            "c": (TurnResult(Completed("hi", StopReason.TOKEN_LIMIT), USAGE), FakeSession(resumed=True)),
            "d": (TurnResult(Completed("hi"), USAGE), FakeSession("another")),
        }
        for name, ending in turns.items():
            scene.activity.turn_ended(scene.turn(message, name), *ending, harness="claude")
        await scene.activity.go_offline()
        events = await scene.owner.query({"kinds": [44200], "#p": [scene.owner.pubkey]})
        a, b, c, d = sorted(map(scene.decrypt, events), key=lambda metric: metric["turnId"])

    assert a.pop("timestamp").endswith("Z")
    assert a == {
        "harness": "claude",
        "model": "small",
        "channelId": scene.channel,
        "sessionId": "session-1",
        "turnId": "a",
        "turnSeq": 1,
        "turn": UNKNOWN | {"inputTokens": 10, "outputTokens": 2, "cacheReadTokens": 0},
        "cumulative": UNKNOWN | {"costUsd": 0.5},
        "deltaReliable": True,
        "stopReason": "end_turn",
    }
    assert (b["stopReason"], c["stopReason"]) == ("cancelled", "max_tokens")
    assert d["turnSeq"] == 1 < b["turnSeq"] < c["turnSeq"]


async def test_a_metric_is_retried_after_a_failure_and_not_after_a_refusal(relay, tmp_path):
    async with scene_on(relay.url, tmp_path) as scene:
        relay.faults.refuse_events("restricted: not the owner", is_metric, times=1)
        relay.faults.refuse_events("error: internal server error", is_metric, times=1)
        for name in ("refused", "delayed"):
            result = TurnResult(Cancelled(), USAGE)
            scene.activity.turn_ended(scene.turn(name=name), result, None, harness="claude")
        await relay.wait_for(is_metric)

        offered = [scene.decrypt(event)["turnId"] for event in relay.offered if is_metric(event)]
        assert offered == ["refused", "delayed", "delayed"]
