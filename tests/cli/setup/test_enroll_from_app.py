"""`buzz-gateway enroll` with the ownership proof that the Buzz app issues, and without the owner's key."""

import json
import re
import sys
from pathlib import Path

import pytest

from gateway.cli import enroll as enroll_module
from gateway.config.load import load
from gateway.config.sources import Sources
from gateway.nostr import kinds
from gateway.nostr.attestation import attest, attested_owner
from gateway.nostr.keys import Keys, npub
from tests.support.gateway import SCRIPTED_AGENT
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER
from tests.support.person import Person
from tests.support.sandbox import other_warnings

FILE = Path("scout.env")


def proof(agent=AGENT.pubkey, owner=OWNER, conditions=""):
    return json.dumps(attest(owner, agent, conditions))


@pytest.fixture
def enroll(command, relay):
    return lambda *arguments, url=relay.url: command(
        "enroll", "Scout", "--relay-url", url, "--agent-command", SCRIPTED_AGENT, *arguments
    )


@pytest.fixture
def has_key(command):
    FILE.write_text(f"BUZZ_PRIVATE_KEY={AGENT.nsec}\n")


async def test_the_agent_does_the_rest_itself(enroll, command, relay, any_relay_url):
    owner = Person(Keys.generate(), any_relay_url)
    relay.admit(owner.keys)
    channel = await owner.create_channel()
    agent = re.search(r"In hex: (\w+)", (await command("keygen", "-o", FILE))[1])[1]
    Path("proof.json").write_text(f"{proof(agent, owner.keys)}\r\n")

    for arguments in (("--auth-tag-file", "proof.json"), ()):
        code, out, err = await enroll("--channel", channel, *arguments, url=any_relay_url)
        assert (code, other_warnings(out + err), "as a bot" in out) == (0, [], True), out

    assert attested_owner(*await owner.query({"kinds": [0], "authors": [agent]})) == owner.pubkey
    (greeting,) = await owner.query({"kinds": [9], "authors": [agent]})
    assert greeting.channel == await owner.open_dm(load(Sources(env_files=(FILE,))).agents[0].keys)
    code, out, _ = await command("doctor", "--env-file", FILE)
    assert (code, re.findall(r"warning  (?!sandbox)(\w+)", out)) == (0, ["listing"]), out


async def test_at_a_terminal_it_saves_the_key_shows_it_and_asks_for_the_proof(enroll, relay, monkeypatch):
    def paste(_question):
        shown.append(load(Sources(environ={}, env_files=(FILE,))).agents[0].keys.pubkey)
        return f" {proof(shown[0])}\n"

    shown = []
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(enroll_module.getpass, "getpass", lambda _question: "")
    monkeypatch.setattr(enroll_module.typer, "prompt", paste)

    code, out, _ = await enroll()

    assert (code, f"  {shown[0]}\n" in out, relay.owners) == (0, True, {shown[0]: OWNER.pubkey})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ("--auth-tag", proof(SIBLING.pubkey)),
            f"not an ownership proof for the agent's key, {npub(AGENT.pubkey)}",
        ),
        (("--auth-tag", proof()[:-9]), "copy the whole proof"),
        (("--auth-tag", OWNER.nsec), "copy the whole proof"),
        (("--auth-tag", proof(), "--output", "other.env"), "a key that was not given"),
        (("--auth-tag", proof(), "--channel", "plans"), "A member must add the agent"),
        (("--auth-tag", proof(conditions="created_at<1000")), "created_at<1000, do not hold"),
        (("--auth-tag", proof(conditions="kind=9")), "kind=9, do not hold"),
    ],
    ids=range(7),
)
async def test_a_mistake_changes_nothing(enroll, relay, has_key, arguments, words):
    relay.create_channel(owner=OWNER, name="plans", private=True)
    before = FILE.read_text()

    code, out, err = await enroll(*arguments)

    assert (code, words in err, OWNER.nsec in out + err) == (2, True, False), err
    assert ([*Path().iterdir()], FILE.read_text(), relay.offered) == ([FILE], before, [])


async def test_a_key_from_keygen_gets_the_bundled_assistant(command, relay, has_key):
    tag = proof(conditions="created_at<4000000000")
    code, out, _ = await command("enroll", "Scout", "--relay-url", relay.url, "--auth-tag", tag)
    assert (code, "COMMAND=buzz-gateway-assistant\n" in FILE.read_text()) == (0, True), out


async def test_another_owners_proof_does_not_replace_the_first(enroll, has_key):
    await enroll("--auth-tag", proof())
    code, _, err = await enroll("--auth-tag", proof(owner=STRANGER))
    assert (code, "never changes an agent's owner" in err) == (2, True)


async def test_a_channel_that_refuses_the_bot_role_is_joined_and_a_guest_is_told(enroll, relay, has_key):
    relay.make_guests_read_only()
    relay.create_channel(owner=OWNER, name="general")
    relay.add_member(relay.create_channel(owner=OWNER, name="news"), AGENT, "guest")
    relay.faults.refuse_events("invalid: policy:nobody", lambda event: event.kind == kinds.ADD_MEMBER)

    code, out, _ = await enroll("--auth-tag", proof(), "--channel", "general", "--channel", "news")

    assert (code, "#general, as a member" in out, "#news: the agent is a guest" in out) == (1, True, True)
