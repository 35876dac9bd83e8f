"""Whole turns in the sandbox, in both tiers. tests/workers/test_confinement.py tries more paths and ports."""

import json
import socket

from tests.support.people import AGENT, OWNER, STRANGER

KEY = "sk-ant-the-real-key-0123456789"


async def test_a_sandboxed_worker_has_its_tools_and_no_key(chat, sandbox, tmp_path):
    ops = chat.relay.create_channel(owner=OWNER, bots=[AGENT])
    (tmp_path / "channels").mkdir()
    (tmp_path / "channels/ops.env").write_text(
        f"BUZZ_ACP_CHANNELS={ops}\nBUZZ_GATEWAY_WORKSPACE={tmp_path}/ops"
    )
    (env_file := tmp_path / "agent.env").write_text(f"ANTHROPIC_API_KEY={KEY}")
    gateway = await chat.start(
        *("--env-file", env_file),
        process=True,
        BUZZ_GATEWAY_CHANNELS_DIR=tmp_path / "channels",
        BUZZ_ACP_RESPOND_TO="anyone",
        SCRIPTED_LOG=None,
        **sandbox,
    )
    workspace = gateway.folder / "workspace"

    async def output(text, author=OWNER, **options):
        return (await chat.answer(chat.say(text, author, **options), timeout=30)).content

    private = f"{env_file} {gateway.folder}/data/gateway.db /proc/{gateway.process.pid}/environ"
    await output(f"[[sh cat {private} /proc/*/environ >seen; touch {tmp_path}/outside; echo team >notes]]")
    seen = (workspace / "seen").read_text()
    assert "ANTHROPIC_API_KEY=sandboxed-" in seen
    assert not any(secret in seen for secret in (KEY, AGENT.nsec, "SQLite"))
    assert not (tmp_path / "outside").exists()

    assert ops in await output("[[tool list_channels {}]]")
    assert ops in await output("[[sh buzz-agent-command list_channels]]")
    for where in ({"author": STRANGER}, {"channel": ops}):
        assert (
            await output(f"[[sh cat {workspace}/notes 2>/dev/null; echo own >notes; cat notes]]", **where)
            == "own"
        )

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        fetch = (
            f"no_proxy= NO_PROXY= python3 -I -S -c 'import urllib.request as r; r.urlopen({json.dumps(url)})'"
        )
        assert "403" in await output(f"[[sh {fetch}]]")
    assert await gateway.metric("egress_refusals_total") == 1
    await gateway.stop()
