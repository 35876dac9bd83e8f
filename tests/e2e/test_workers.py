"""Starting and ending workers, what they are given, and the owner's controls over them."""

import base64
import json
import os
import signal
from pathlib import Path

import pytest

from gateway.model.reasons import Dead
from gateway.nostr import kinds
from gateway.nostr.identity import Identity
from gateway.outbox.owner import OwnerLine
from tests.support.gateway import SCRIPTED_AGENT
from tests.support.people import AGENT, OWNER
from tests.support.person import Person
from tests.support.turns import Hold, busy, is_alive, sessions_prompted
from tests.support.waiting import until

LIVE_VIEW = {"BUZZ_ACP_RELAY_OBSERVER": "true"}


async def test_a_missing_command_fails_readiness_and_messages_until_it_is_installed(chat, tmp_path):
    command = tmp_path / "agent"
    gateway = await chat.start(ready=False, BUZZ_ACP_AGENT_COMMAND=command, BUZZ_GATEWAY_RETRY_LIMIT=1)
    await chat.relay.subscribed(AGENT, chat.channel)
    question = chat.say()

    assert (await chat.notice(question)).content == Dead.EXHAUSTED.notice
    assert "Cannot find the command" in gateway.record(question)["error"]
    await until(lambda: "Cannot find the command" in gateway.runner.problem)
    assert not await gateway.is_ready()

    command.symlink_to(SCRIPTED_AGENT)
    await gateway.ready()
    chat.say("!retry")
    await chat.answer(question)


async def test_a_lazy_pool_starts_for_a_message_and_sleeps_when_idle(chat):
    gateway = await chat.start(BUZZ_ACP_LAZY_POOL=True, BUZZ_ACP_IDLE_POOL_SLEEP=0.02, BUZZ_ACP_AGENTS=4)
    await chat.settle()
    assert gateway.received("initialize") == []

    for count in (1, 2):
        await chat.answer(chat.say())
        await until(lambda: not is_alive(gateway.received("initialize")[-1]["pid"]))
        assert len(gateway.received("initialize")) == count
    assert await gateway.is_ready()


async def test_a_worker_that_dies_while_idle_is_replaced_at_no_cost_to_a_message(chat):
    gateway = await chat.start()
    await chat.answer(chat.say())

    os.kill(gateway.received("initialize")[0]["pid"], signal.SIGKILL)

    await until(lambda: len(gateway.received("initialize")) == 2)
    assert (await gateway.reaches(chat.say(), "done"))["attempts"] == 0


def encodings_of(keys):
    secret = keys.secret
    # Base64 depends on where in a longer text the key begins.
    shifted = [
        encode(b"\0" * shift + form)[4:-4].decode()
        for form in (secret, secret.hex().encode(), keys.nsec.encode())
        for encode in (base64.b64encode, base64.urlsafe_b64encode)
        for shift in range(3)
    ]
    return [keys.nsec, secret.hex(), str(int.from_bytes(secret)), str(list(secret))[1:-1], *shifted]


@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_worker_is_given_the_key_only_if_the_operator_asks(chat, is_shared):
    copies = {"NOSTR_PRIVATE_KEY": AGENT.nsec, "SCRIPTED_COPY": AGENT.secret.hex().upper()}
    await chat.start(**copies, BUZZ_ACP_MCP_COMMAND="buzz-dev-mcp", BUZZ_GATEWAY_SHARE_KEY=is_shared)

    dump = Path((await chat.answer(chat.say("[[dump]]"))).content).read_text()

    assert "session/prompt" in dump
    assert any(form.lower() in dump.lower() for form in encodings_of(AGENT)) == is_shared


async def test_the_desktop_apps_environment_answers_and_nothing_outlives_a_kill(chat):
    gateway = await chat.start(
        process=True,
        **LIVE_VIEW,
        BUZZ_ACP_AGENT_ARGS="",
        BUZZ_ACP_MCP_COMMAND="",
        BUZZ_ACP_AGENTS=10,
        BUZZ_ACP_MULTIPLE_EVENT_HANDLING="steer",
        BUZZ_ACP_DEDUP="queue",
        BUZZ_ACP_LAZY_POOL="true",
        BUZZ_ACP_IDLE_POOL_SLEEP=900,
        BUZZ_ACP_RESPOND_TO="owner-only",
        BUZZ_ACP_SYSTEM_PROMPT="You are Ada.",
        BUZZ_ACP_MODEL="large",
        BUZZ_ACP_SESSION_TITLE="Ada",
        BUZZ_ACP_DISPLAY_NAME="Ada",
        BUZZ_MANAGED_AGENT="xyz.block.buzz.app",
        BUZZ_MANAGED_AGENT_START_NONCE="n1",
        NOSTR_PRIVATE_KEY=AGENT.nsec,
        GIT_CONFIG_COUNT=1,
        GIT_CONFIG_KEY_0=f"credential.{chat.relay.url}/git.helper",
        GIT_CONFIG_VALUE_0="git-credential-nostr",
        GOOSE_MODE="auto",
        MCP_HOOK_SERVERS="*",
    )
    grandchild = int((await chat.answer(chat.say("[[spawn]]"))).content.split()[1])
    await busy(chat, gateway, "[[deaf]]")
    (worker,) = (each["pid"] for each in gateway.received("initialize"))
    keeper = int(Path(f"/proc/{worker}/stat").read_text().rpartition(") ")[2].split()[1])
    assert all(map(is_alive, (keeper, worker, grandchild)))

    await gateway.kill()

    await until(lambda: not any(map(is_alive, (keeper, worker, grandchild))))


async def control(chat, kind, **fields):
    """Sends one of the live view's controls, and returns the status of its result."""
    line, owner = OwnerLine(Identity(OWNER, None), AGENT.pubkey), Person(OWNER, chat.relay.url)
    request = os.urandom(4).hex()
    body = json.dumps({"type": kind, "channelId": chat.channel, "requestId": request, **fields})
    tags = [["p", AGENT.pubkey], ["agent", AGENT.pubkey], ["frame", "control"]]
    async with owner.listen() as socket:
        await socket.publish(owner.sign(kinds.OBSERVER_FRAME, line.seal(0, body.encode()).content, tags))

    def status():
        sent = (
            e for e in chat.relay.published if e.kind == kinds.OBSERVER_FRAME and e.pubkey == AGENT.pubkey
        )
        for frame in map(line.open, sent):
            for event in frame["payload"]["events"] if frame["kind"] == "batch" else [frame]:
                if event["kind"] == "control_result" and event["payload"]["requestId"] == request:
                    return event["payload"]["status"]
        return None

    return await until(status, interval=0.1)


async def test_the_live_view_cancels_a_turn_and_its_session(chat):
    gateway = await chat.start(**LIVE_VIEW, SCRIPTED_RESUME=1)
    question = await busy(chat, gateway, "[[hang]]")

    assert await control(chat, "cancel_turn") == "sent"

    await chat.answer(chat.say())
    assert (gateway.record(question)["state"], len(set(sessions_prompted(gateway)))) == ("cancelled", 2)


async def test_the_live_view_switches_the_model_and_the_turn_starts_again(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start(**LIVE_VIEW)
    question = await busy(chat, gateway, f"{hold}")

    assert await control(chat, "switch_model", modelId="huge") == "unsupported_model"
    assert await control(chat, "switch_model", modelId="large") == "sent"

    await until(lambda: len(gateway.prompts()) == 2)
    hold.release()
    await chat.answer(question)
    assert gateway.received("session/set_config_option")[-1]["value"] == "large"
    assert (gateway.record(question)["attempts"], len(chat.answers())) == (0, 1)
