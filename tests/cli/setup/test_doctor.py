"""`buzz-gateway doctor` tells each fault from the others."""

import json
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gateway.cli.setup import checks, sandbox_check, worker_check
from gateway.nostr import identity, kinds
from gateway.store.engine import SQLITE_FILE
from gateway.workers.sandbox import tiers
from tests.support.agent import agent_settings
from tests.support.gateway import SCRIPTED_AGENT, Gateway, agent_variables
from tests.support.git import Origin
from tests.support.network import private_certificate, proxy, tls_front
from tests.support.people import AGENT, OWNER, STRANGER, profile
from tests.support.relay import RelayDouble


def warnings_in(out):
    """Their topics, apart from the sandbox's, which depend on the host."""
    return set(re.findall(r"^  warning  (\w+)", out, re.MULTILINE)) - {"sandbox"}


@pytest.fixture
def doctor(command):
    async def run(*arguments):
        """The topics that failed, and the whole output."""
        code, out, _ = await command("doctor", "--env-file", "scout.env", *arguments)
        failures = re.findall(r"^  FAILED   (.{12})", out, re.MULTILINE)
        assert code == (1 if failures else 0)
        return [topic.strip() for topic in failures], out

    return run


@pytest.fixture
async def enrolled(enroll, general):
    assert (await enroll("--channel", "general", "--private-key", AGENT.nsec))[0] == 0


@pytest.mark.usefixtures("enrolled")
class TestAnEnrolledAgent:
    async def test_passes_and_nothing_is_published_or_recorded(self, doctor, relay, gateways, tmp_path):
        gateways.environment(relay.url, tmp_path, None)
        offered = list(relay.offered)
        failures, out = await doctor("--data-dir", tmp_path / "data")
        assert (failures, "one short test prompt" in out, warnings_in(out)) == ([], True, set())
        assert relay.offered == offered
        assert Gateway(tmp_path, {}).rows("SELECT * FROM agents") == []

    async def test_has_its_repository_tried(self, doctor, tmp_path):
        assert (await doctor("--repository", tmp_path / "app.git"))[0] == ["repository"]
        Origin(tmp_path / "app.git", is_empty=True)
        assert (await doctor("--repository", tmp_path / "app.git"))[0] == []

    async def test_that_reports_no_cost_has_a_warning_on_its_dollar_budget(self, doctor, monkeypatch):
        assert warnings_in((await doctor("--monthly-usd", "5"))[1]) == {"budget"}
        monkeypatch.setattr("gateway.cli.setup.worker_check._PROMPT", "[[usage 100 0.25]]")
        assert warnings_in((await doctor("--monthly-usd", "5"))[1]) == set()

    async def test_has_its_channels_listed_by_uuid_with_their_files(self, doctor, general):
        absent = "0b6f3c1e-8a52-4c0e-9d57-3f1f6a7e2b10"
        Path("channels").mkdir()
        Path("channels/ops.env").write_text(f"BUZZ_ACP_CHANNELS={general},{absent}")
        failures, out = await doctor("--channels-dir", "channels")
        assert f"{general}  #general, with the settings of ops.env" in out
        assert (failures, f"ops.env names {absent}, and the agent is in no such" in out) == ([], True)

    @pytest.mark.parametrize(
        ("arguments", "topic", "words"),
        [
            ("--relay-url ws://buzz.test --relay-dial ws://{at}", "host name", "no community"),
            ("--relay-url wss://{at}", "scheme", "Write ws://"),
            ("--relay-url wss://{at} --relay-dial ws://{at}", "scheme", "Set BUZZ_RELAY_URL=ws://{at}"),
            ("--auth-tag []", "membership", "no attestation"),
            ("--channels 0b6f3c1e-8a52-4c0e-9d57-3f1f6a7e2b10", "channels", "BUZZ_ACP_CHANNELS"),
            ("--agent-command no-such-agent", "program", "Install it"),
            ("--model huge", "model", "one of: small, large"),
            ("--workspace scout.env/work", "workspace", "BUZZ_GATEWAY_WORKSPACE"),
            ("--data-dir scout.env/data", "store", "BUZZ_GATEWAY_DATA_DIR"),
        ],
    )
    async def test_with_a_wrong_setting(self, doctor, relay, arguments, topic, words):
        at = f"127.0.0.1:{relay.port}"
        failures, out = await doctor(*arguments.format(at=at).split())
        assert (failures, words.format(at=at) in out) == ([topic], True), out

    @pytest.mark.parametrize(("error", "topic"), [("auth", "login"), ("model", "model"), ("quota", "usage")])
    async def test_whose_provider_refuses(self, doctor, monkeypatch, error, topic):
        monkeypatch.setenv("SCRIPTED_FAIL", error)
        assert (await doctor("--pass-env", "SCRIPTED_*"))[0] == [topic]

    async def test_whose_provider_never_answers(self, doctor, monkeypatch):
        monkeypatch.setattr(worker_check, "_PROMPT", "[[deaf]]")
        monkeypatch.setattr(worker_check, "PROMPT_SECONDS", 0.05)
        assert (await doctor())[0] == ["prompt"]

    async def test_whose_relay_is_down(self, doctor, relay):
        await relay.stop()
        failures, out = await doctor()
        assert (failures, "unreachable" in out, "ok       login" in out) == (["relay"], True, True)

    async def test_whose_clock_is_wrong(self, doctor, monkeypatch):
        monkeypatch.setattr(identity, "time", SimpleNamespace(time=lambda: time.time() + 300))
        assert (await doctor())[0] == ["clock"]

    async def test_whose_owner_is_no_member(self, doctor):
        failures, out = await doctor("--auth-tag", agent_variables(owner=STRANGER)["BUZZ_AUTH_TAG"])
        assert (failures, "BUZZ_ALLOW_NIP_OA_AUTH" in out) == (["membership"], True)

    async def test_that_is_in_no_channel_or_is_no_bot(self, doctor, relay, general):
        relay.remove_member(general, AGENT)
        assert (await doctor())[0] == ["channels"]
        relay.add_member(general, AGENT)
        failures, out = await doctor()
        assert (failures, "warning  bot role" in out) == ([], True)

    async def test_that_is_a_read_only_guest(self, doctor, relay, general):
        relay.make_guests_read_only()
        relay.add_member(general, AGENT, "guest")
        assert (await doctor())[0] == ["guest role"]

    async def test_whose_clock_is_a_little_wrong(self, doctor, monkeypatch):
        monkeypatch.setattr(checks, "time", SimpleNamespace(time=lambda: time.time() + 20))
        failures, out = await doctor()
        assert (failures, "warning  clock" in out) == ([], True)

    async def test_whose_community_requires_federated_identity(self, doctor, relay):
        relay.require_federation()
        failures, out = await doctor()
        assert (failures, "(NIP-FI), which the gateway does not offer yet" in out) == (["identity"], True)

    async def test_whose_profile_lost_its_attestation(self, doctor, relay):
        relay.inject(profile(AGENT, at=time.time() + 5))
        assert (await doctor())[0] == ["attestation"]

    async def test_whose_listing_is_out_of_step(self, doctor, relay):
        assert json.loads(relay.events(kinds.MANAGED_AGENT)[0].content)["respond_to"] == "owner-only"
        failures, out = await doctor("--respond-to", "anyone")
        assert (failures, "warning  listing" in out) == ([], True)

    async def test_whose_store_is_damaged(self, doctor, tmp_path):
        (tmp_path / SQLITE_FILE).write_text("not a database" * 100)
        assert (await doctor("--data-dir", tmp_path))[0] == ["store"]


async def test_an_agent_that_was_never_enrolled_lacks_every_record(doctor, relay):
    relay.admit(AGENT)
    relay.create_channel(AGENT)
    Path("scout.env").write_text(f"BUZZ_PRIVATE_KEY={AGENT.nsec}\nBUZZ_ACP_AGENT_OWNER={OWNER.pubkey}")
    failures, out = await doctor("--relay-url", relay.url, "--agent-command", SCRIPTED_AGENT)
    assert failures == ["attestation", "profile"]
    assert re.findall(r"warning  (bot role|listing)", out) == ["bot role", "listing"]


async def test_the_proxy_and_the_authority_that_it_advises_work_from_the_env_file(doctor, tmp_path):
    authority, context = private_certificate(tmp_path, "buzz.invalid")
    async with (
        RelayDouble(public_url="wss://buzz.invalid") as relay,
        tls_front(relay.port, context) as port,
        proxy(port, login="me:hunter2") as (at, _),
    ):
        lines = [f"BUZZ_PRIVATE_KEY={AGENT.nsec}", f"HTTPS_PROXY=http://me:hunter2@127.0.0.1:{at}"]
        arguments = ("--relay-url", relay.public_url, "--agent-command", "no-such-agent")
        Path("scout.env").write_text("\n".join(lines))
        _, refused = await doctor(*arguments)
        advised = re.search(r"private authority in (\w+)", refused)[1]
        Path("scout.env").write_text("\n".join([*lines, f"{advised}={authority}"]))
        _, out = await doctor(*arguments)

    assert f"Logged in to wss://buzz.invalid through the proxy http://127.0.0.1:{at}." in out
    assert "hunter2" not in refused + out


async def test_every_agent_of_a_folder_is_examined(enroll, command, general, tmp_path):
    for name in ("Scout", "Code Reviewer"):
        code, out, _ = await enroll("--channel", "general", "--agents-dir", "agents", name=name)
        assert (code, "buzz-gateway run --agents-dir" in out) == (0, True)
    Path("agents/broken.env").write_text("BUZZ_PRIVATE_KEY=short")

    code, out, _ = await command("doctor", "--agents-dir", "agents")
    assert re.findall(r"^Agent ([\w-]+)", out, re.MULTILINE) == ["broken", "code-reviewer", "scout"]
    assert (code, out.count("FAILED"), out.count("ok       login"), warnings_in(out)) == (1, 1, 2, set()), out
    assert not (tmp_path / ".local").exists()


@pytest.mark.usefixtures("enrolled")
class TestTheSandbox:
    async def test_is_proven_from_inside_and_its_tier_is_named(self, doctor, sandbox, tier, monkeypatch):
        monkeypatch.setenv("PATH", sandbox["PATH"])
        failures, out = await doctor()
        assert (failures, f"ok       sandbox     {tier}. From inside, none of 2 private" in out) == (
            [],
            True,
        ), out
        assert ("get past BUZZ_GATEWAY_EGRESS" in out) == (tier == "Landlock")

    async def test_that_does_not_hold_is_a_failure(self, doctor, sandbox, monkeypatch):
        monkeypatch.setenv("PATH", sandbox["PATH"])
        for kind in (tiers.Bubblewrap, tiers.Landlock):
            monkeypatch.setattr(kind, "command", lambda *_: [])
        failures, out = await doctor()
        assert failures == ["sandbox"]
        assert re.search(r"could .*read \S+/scout.env.*write outside its folders", out)

    @pytest.mark.parametrize(("mode", "uid"), [("bypass-permissions", 1000), ("default", 0)])
    async def test_is_advised_for_root_and_for_bypassed_permissions(self, doctor, monkeypatch, mode, uid):
        monkeypatch.setattr(sandbox_check, "os", SimpleNamespace(geteuid=lambda: uid))
        _, out = await doctor("--sandbox=off", "--permission-mode", mode)
        assert ("run as root" in out, "bypass permissions" in out) == (uid == 0, uid != 0)


@pytest.mark.parametrize(("mode", "is_warned"), [("plan", True), ("dont-ask", True), ("default", False)])
async def test_claudes_own_allow_rules_are_named_where_the_mode_should_deny(tmp_path, mode, is_warned):
    (tmp_path / "settings.json").write_text('{"permissions": {"allow": ["Bash(npm:*)"]}}')
    claude = {"BUZZ_ACP_AGENT_COMMAND": "claude-agent-acp", "CLAUDE_CONFIG_DIR": tmp_path}
    found = []

    await sandbox_check.check_sandbox(agent_settings(BUZZ_ACP_PERMISSION_MODE=mode, **claude), found.append)

    assert (f"permissions.allow in {tmp_path}/settings.json" in str(found)) is is_warned
