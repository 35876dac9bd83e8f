"""A channel's file takes effect in that channel, and in no other."""

import json

from tests.support.people import AGENT, OWNER, STRANGER, profile


def chosen(gateway):
    return [(each["configId"], each["value"]) for each in gateway.received("session/set_config_option")]


async def test_every_setting_of_a_channel_reaches_its_turns_and_follows_a_reload(chat, tmp_path):
    chat.relay.inject(profile(STRANGER))
    ops = chat.relay.create_channel(STRANGER, owner=OWNER, bots=[AGENT])
    (folder := tmp_path / "channels").mkdir()
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"pager": {"command": "/bin/true"}}}))
    lines = [
        f"BUZZ_ACP_CHANNELS={ops}",
        *("BUZZ_ACP_RESPOND_TO=allowlist", f"BUZZ_ACP_RESPOND_TO_ALLOWLIST={STRANGER.pubkey}"),
        *("BUZZ_ACP_MODEL=large", "BUZZ_ACP_EFFORT_LEVEL=high", "BUZZ_ACP_PERMISSION_MODE=dont-ask"),
        *("BUZZ_ACP_SESSION_POLICY=thread", "BUZZ_GATEWAY_FOLLOW_THREADS=true"),
        *("BUZZ_ACP_TEAM_INSTRUCTIONS=Page first.", f"BUZZ_GATEWAY_WORKSPACE={tmp_path}/ops"),
        f"BUZZ_GATEWAY_MCP_CONFIG={tmp_path}/mcp.json",
    ]
    (folder / "ops.env").write_text("\n".join(lines))
    gateway = await chat.start(BUZZ_GATEWAY_CHANNELS_DIR=folder)

    there = chat.say("[[ask deploy]]", STRANGER, channel=ops)
    assert (await chat.answer(there)).content == "denied"
    await gateway.reaches(chat.say("untagged", STRANGER, channel=ops, reply_to=there, to=None), "done")
    await gateway.reaches(chat.say("hello", STRANGER), "refused")
    here = chat.say("[[ask deploy]]")
    assert (await chat.answer(here)).content == "allowed"

    assert [gateway.record(each)["conversation"] for each in (there, here)] == [
        f"{ops}/{there.id}",
        chat.channel,
    ]
    assert chosen(gateway) == [
        *(("model", "large"), ("thought_level", "high"), ("mode", "dontAsk")),
        ("mode", "bypassPermissions"),
    ]
    assert [
        (each["cwd"], [server["name"] for server in each["mcpServers"]], "Page first." in str(each))
        for each in gateway.received("session/new")
    ] == [(f"{tmp_path}/ops", ["buzz", "pager"], True), (str(gateway.folder / "workspace"), ["buzz"], False)]

    (folder / "ops.env").write_text(lines[0])
    await gateway.reload()
    await gateway.reaches(chat.say("and now?", STRANGER, channel=ops), "refused")
    assert len(gateway.received("initialize")) == 1


async def test_a_messages_own_model_and_effort_last_for_its_turn_in_the_same_session(chat):
    gateway = await chat.start()
    for tags in ([["model", AGENT.pubkey, "large"], ["effort", AGENT.pubkey, "high"]], []):
        await chat.answer(chat.say(tags=tags))

    assert [value for name, value in chosen(gateway) if name != "mode"] == ["large", "high", "small", "low"]
    assert len(gateway.received("session/new")) == 1


async def test_a_resumed_session_goes_back_to_the_model_that_it_had_before_a_message_chose_one(chat):
    for tags in ([["model", AGENT.pubkey, "large"]], []):
        gateway = await chat.start(SCRIPTED_RESUME=1)
        await chat.answer(chat.say(tags=tags))
        await gateway.stop()

    assert [value for name, value in chosen(gateway) if name != "mode"] == ["large", "small"]
