"""`buzz-gateway retire`."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gateway.config.load import load
from gateway.config.sources import Sources
from gateway.nostr import kinds
from gateway.nostr.keys import Keys
from tests.support.gateway import agent_variables
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER
from tests.support.person import Person
from tests.support.waiting import until

FILE = Path("scout.env")


@pytest.fixture
def retire(command, tmp_path):
    return lambda *arguments: command("retire", "--owner-key-file", tmp_path / "owner.key", *arguments)


async def test_it_undoes_an_enrolment_and_enroll_brings_the_agent_back(
    enroll, retire, relay, any_relay_url, monkeypatch
):
    # Within one second, a command that is given twice could be the same event twice.
    now = time.time()
    monkeypatch.setattr("gateway.nostr.identity.time", SimpleNamespace(time=lambda: now))
    owner = Person(Keys.generate(), any_relay_url)
    relay.admit(owner.keys)
    channels = [await owner.create_channel(f"c{private}", private=private) for private in (False, True)]
    arguments = ["--relay-url", any_relay_url, "--channel", channels[0], "--channel", channels[1]]
    assert (await enroll(*arguments, owner=owner.keys))[0] == 0
    agent, text = load(Sources(environ={}, env_files=(FILE,))).agents[0].keys.pubkey, FILE.read_text()

    async def records():
        members = await owner.query({"kinds": [kinds.CHANNEL_MEMBERS], "#p": [agent]})
        return len(members), len(await owner.query({"kinds": [kinds.MANAGED_AGENT], "#d": [agent]}))

    assert await records() == (2, 1)
    for unchanged in (0, 2):
        code, out, err = await retire("--env-file", FILE)
        assert (code, err, out.count("(unchanged)")) == (0, "", unchanged), out
        assert await records() == (0, 0)
    assert FILE.read_text() == text

    assert (await enroll(*arguments, "--agents", "2", owner=owner.keys))[0] == 0
    assert await records() == (2, 1)
    assert (await retire("--env-file", FILE))[0] == 0
    assert (await records())[0] == 0


async def test_without_the_owners_key_it_leaves_the_channels_and_names_what_is_left(
    enroll, command, relay, general
):
    await enroll("--channel", "general")
    code, out, err = await command("retire", "--env-file", FILE)

    assert (code, "out of #general" in out, "--owner-key-file" in out) == (1, True, True)
    assert "not fully retired" in err
    assert relay.events(kinds.MANAGED_AGENT)


async def test_a_mistake_changes_nothing(enroll, retire, relay, general, tmp_path):
    await enroll("--channel", "general", "--agents-dir", Path.cwd())
    before = list(relay.offered)

    for arguments in ([], ["--agent", "nobody"]):
        code, _, err = await retire("--agents-dir", Path.cwd(), *arguments)
        assert (code, "These settings have: scout." in err) == (2, True), err
    (tmp_path / "owner.key").write_text(STRANGER.nsec)
    code, _, err = await retire("--agents-dir", Path.cwd(), "--agent", "Scout")
    assert (code, "not this agent's owner" in err, STRANGER.nsec in err) == (2, True, False)
    assert relay.offered == before


async def test_a_running_agent_stops_and_leaves_status_while_the_others_go_on(
    command, enroll, relay, gateways, general
):
    folder, owner = Path.cwd(), Person(OWNER, relay.url)
    for name, keys in (("scout", AGENT), ("helper", SIBLING)):
        lines = (f"{key}='{value}'\n" for key, value in agent_variables(keys).items())
        Path(f"{name}.env").write_text("".join(lines))
        Path(f"{name}.env").chmod(0o600)
        await owner.add_member(general, keys)
    gateway = await gateways.start(relay.url, keys=None, BUZZ_GATEWAY_AGENTS_DIR=folder)
    store = ("--data-dir", gateway.environ["BUZZ_GATEWAY_DATA_DIR"])
    dm = await owner.open_dm(AGENT)
    question = await owner.say(dm, "[[hang]]")
    await gateway.reaches(question, "running")

    code, out, err = await command(
        "retire", "--agents-dir", folder, "--agent", "scout", "--relay-url", relay.url, *store
    )

    assert (code, "1 message cancelled" in out) == (0, True), out + err
    assert [
        each["name"] for each in json.loads((await command("status", "--json", *store))[1])["agents"]
    ] == ["helper"]
    await until(lambda: gateway.rows("SELECT 1 FROM agents WHERE name = 'scout' AND replica IS NULL"))
    assert gateway.record(question)["state"] == "cancelled"
    await gateway.reaches(await owner.say(general, "hello", to=SIBLING), "done")

    await gateway.stop()
    assert (await enroll("--agents-dir", folder, *store))[0] == 0
    assert gateway.rows("SELECT 1 FROM agents WHERE stopped IS NOT NULL") == []
