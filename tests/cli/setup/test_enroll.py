"""`buzz-gateway enroll`, on a relay that is for members only."""

import json
import subprocess
import time
from pathlib import Path

import pytest

from gateway.cli.setup.agent_file import with_variables
from gateway.config.envfile import read_env_file
from gateway.config.load import load
from gateway.config.report import Report
from gateway.config.sources import Sources
from gateway.nostr import kinds
from gateway.nostr.attestation import attested_owner
from gateway.nostr.event import sign_event
from gateway.workers.sandbox import entry
from tests.support.gateway import GatewayProcess
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, profile
from tests.support.person import Person
from tests.support.sandbox import other_warnings, without_bubblewrap

FILE = Path("scout.env")


def settings():
    return load(Sources(environ={}, env_files=(FILE,))).agents[0]


def content(relay, kind, author):
    (event,) = relay.events(kind, author)
    return json.loads(event.content)


async def test_from_an_empty_folder_to_an_answer(enroll, command, relay, general, gateways, tmp_path):
    code, out, _ = await enroll("--channel", "general")
    assert code == 0
    assert "buzz-gateway doctor --env-file scout.env\n  buzz-gateway run --env-file scout.env" in out
    agent = settings().keys
    assert [path.name for path in Path().iterdir()] == ["scout.env"]
    assert FILE.stat().st_mode & 0o777 == 0o600
    for secret in (OWNER.nsec, OWNER.secret.hex()):
        assert secret not in out + FILE.read_text()
    assert agent.nsec not in out
    assert relay.owners == {agent.pubkey: OWNER.pubkey}
    assert attested_owner(*relay.events(kinds.PROFILE, agent)) == OWNER.pubkey
    assert relay.events(kinds.MANAGED_AGENT, OWNER)[0].value("d") == agent.pubkey
    assert relay.events(kinds.CHANNEL_MEMBERS)[-1].tags.count(["p", agent.pubkey, "", "bot"]) == 1

    environ = gateways.environment(relay.url, tmp_path / "home", None)
    environ = {name: str(environ[name]) for name in ("PATH", "BUZZ_GATEWAY_LISTEN", "BUZZ_GATEWAY_DATA_DIR")}
    gateway = GatewayProcess(Path.cwd(), environ, ("run", "--env-file", FILE))
    await gateway.start()
    try:
        await gateway.ready()
        code, out, _ = await command("doctor", "--env-file", FILE, "--data-dir", tmp_path / "home/data")
        assert (code, other_warnings(out)) == (0, []), out
        await Person(OWNER, relay.url).say(general, "[[tool list_channels {}]]", to=agent)
        (answer,) = await relay.wait_for(
            lambda event: event.kind == 9 and event.pubkey == agent.pubkey, 1, 30
        )
        assert general in answer.content
    finally:
        await gateway.end()


async def test_a_team_channel_must_be_private_and_gives_settings_fit_for_a_team(
    enroll, command, relay, general
):
    relay.admit(STRANGER)
    crew = relay.create_channel(STRANGER, owner=OWNER, name="crew", private=True)
    for name, problem in (("general", "it is open"), ("cru", "no such channel")):
        code, _, err = await enroll("--team-channel", name)
        assert (code, problem in err, FILE.exists(), relay.offered) == (2, True, False, [])

    code, out, _ = await enroll("--team-channel", "#Crew", "--respond-to", "allowlist", "--agents", "2")

    agent = settings()
    assert (code, "Any member of it can add a person" in out) == (0, True)
    assert (agent.respond_to, agent.team_channel, agent.session_policy) == ("allowlist", crew, "thread")
    assert (agent.agents, agent.follow_threads, agent.tell_refused, agent.progress_after) == (
        2,
        True,
        True,
        30,
    )
    assert content(relay, kinds.MANAGED_AGENT, OWNER)["respond_to"] == "anyone"
    assert ["p", agent.keys.pubkey, "", "bot"] in relay.events(kinds.CHANNEL_MEMBERS)[-1].tags
    before = FILE.read_text(), list(relay.offered)
    assert (await enroll("--team-channel", crew))[0] == 0
    assert (FILE.read_text(), relay.offered) == before

    for visibility, expected in (
        ("private", "ok       team        #crew admits its 2"),
        ("open", "FAILED   team"),
    ):
        relay.edit_channel(crew, visibility=visibility)
        assert expected in (await command("doctor", "--env-file", FILE))[1]


async def test_the_listing_offers_the_agent_to_its_admins(enroll, relay):
    await enroll("--admins", STRANGER.pubkey)

    listing = content(relay, kinds.MANAGED_AGENT, OWNER)
    assert (listing["respond_to"], listing["respond_to_allowlist"]) == ("allowlist", [STRANGER.pubkey])


async def test_a_second_run_changes_nothing(enroll, relay, general):
    await enroll("--channel", "general")
    before = FILE.read_text(), list(relay.offered)
    assert (await enroll("--channel", general.upper(), "--channel", "#General"))[0] == 0
    assert (FILE.read_text(), relay.offered) == before


async def test_the_key_other_lines_and_other_fields_are_kept(enroll, relay):
    original = f"# mine\nexport BUZZ_ACP_PRIVATE_KEY='{AGENT.secret.hex()}'\n\nAPI_KEY=\"a $b\""
    FILE.write_text(original)
    soon = time.time() + 30
    relay.inject(profile(AGENT, content='{"about": "Finds things", "name": "old"}', at=soon))
    listing = '{"name": "Old", "model": "large", "respond_to": "anyone"}'
    relay.inject(sign_event(OWNER, kinds.MANAGED_AGENT, listing, [["d", AGENT.pubkey]], created_at=soon))

    assert (await enroll("--respond-to", "allowlist", "--respond-to-allowlist", SIBLING.pubkey))[0] == 0

    assert FILE.read_text().startswith(f"{original}\n")
    assert FILE.stat().st_mode & 0o777 == 0o600
    assert (settings().keys, settings().owner) == (AGENT, OWNER.pubkey)
    assert content(relay, 0, AGENT) == {"about": "Finds things", "name": "old", "display_name": "Scout"}
    assert content(relay, kinds.MANAGED_AGENT, OWNER) == {
        "name": "Scout",
        "model": "large",
        "parallelism": 1,
        "respond_to": "allowlist",
        "respond_to_allowlist": [SIBLING.pubkey],
    }


async def test_nobody_is_listed_as_a_mode_that_the_desktop_app_can_read(enroll, relay):
    await enroll("--respond-to", "nobody")
    assert content(relay, kinds.MANAGED_AGENT, OWNER)["respond_to"] == "owner-only"


async def test_the_owners_channels_are_listed_for_a_wrong_name_or_none(enroll, relay, general):
    twins = [relay.create_channel(owner=OWNER, name="ops") for _ in range(2)]
    direct = relay.open_dm(OWNER, STRANGER)

    code, _, err = await enroll("--channel", "genral")
    assert (code, f"{general}  general" in err, direct in err) == (2, True, False)
    code, _, err = await enroll("--channel", "ops")
    assert (code, all(twin in err for twin in twins), general in err) == (2, True, False)
    assert (FILE.exists(), relay.offered) == (False, [])

    code, out, _ = await enroll()
    assert (code, f"{general}  general" in out) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("--private-key", SIBLING.nsec), {}, "never replaced"),
        (("--private-key", OWNER.nsec), {}, "the owner's key"),
        (("--model", OWNER.secret.hex()), {}, "the owner's secret key"),
        (("--owner-key-file", OWNER.nsec), {}, "cannot be read"),
        (("--system-prompt", "two\nlines"), {}, "cannot go in an env file"),
        (("--output", "."), {}, "not a file"),
        ((), {"owner": STRANGER}, "never changes an agent's owner"),
        ((), {"name": OWNER.nsec}, "not a key"),
    ],
    ids=range(8),
)
async def test_a_mistake_changes_nothing_and_shows_no_secret(enroll, relay, arguments, options, words):
    await enroll()
    before = FILE.read_text(), list(relay.offered)
    code, out, err = await enroll(*arguments, **options)
    assert (code, words in err) == (2, True), err
    assert OWNER.nsec not in out + err
    assert (FILE.read_text(), relay.offered) == before


async def test_a_damaged_key_is_not_replaced(enroll):
    FILE.write_text(damaged := f"BUZZ_PRIVATE_KEY={AGENT.nsec[:-1]}\n")
    assert (await enroll())[0] == 2
    assert FILE.read_text() == damaged


async def test_an_owner_who_is_no_member_is_told_before_a_key_is_made(enroll):
    code, out, _ = await enroll(owner=STRANGER)
    assert (code, "is not a member of this relay" in out, FILE.exists()) == (1, True, False)


async def test_nothing_is_published_for_a_key_that_could_not_be_saved(enroll, relay, tmp_path):
    code, out, _ = await enroll("--output", tmp_path / "owner.key/scout.env")
    assert (code, "FAILED   file" in out, relay.offered) == (1, True, [])


async def test_a_refused_channel_fails_the_run_but_not_the_others(enroll, relay, general):
    relay.create_channel(OWNER, AGENT, owner=STRANGER, name="theirs")
    code, out, _ = await enroll("--private-key", AGENT.nsec, "--channel", "theirs", "--channel", "general")
    assert code == 1
    assert "FAILED   channel     #theirs" in out
    assert "ok       channel     #general" in out
    assert settings().keys == AGENT


async def test_an_agent_that_is_a_relay_member_gets_a_warning(enroll, relay):
    relay.admit(AGENT)
    code, out, _ = await enroll("--private-key", AGENT.nsec)
    assert (code, "ignores its attestation" in out) == (0, True)


async def test_a_shell_variable_is_kept_in_the_file_or_warned_of(enroll, monkeypatch):
    monkeypatch.setenv("BUZZ_ACP_RESPOND_TO", "anyone")
    monkeypatch.setenv("BUZZ_RELAY_URL", "ws://127.0.0.1:1")
    code, _, err = await enroll()
    assert (code, settings().respond_to) == (0, "anyone")
    assert [line.split()[1] for line in other_warnings(err)] == ["BUZZ_RELAY_URL"]


async def test_the_owners_key_needs_a_terminal_or_a_file(command):
    code, _, err = await command("enroll", "Scout")
    assert (code, "--owner-key-file" in err) == (2, True)


def test_a_setting_replaces_every_form_of_itself_in_place():
    text = "A=1\n\nBUZZ_AUTH_TAG_FILE=/tag\n# note\nBUZZ_AUTH_TAG=old\nB=2"
    changed = with_variables(text, {"BUZZ_AUTH_TAG": "new", "BUZZ_ACP_MODEL": "m"})
    assert changed == "A=1\n\nBUZZ_AUTH_TAG=new\n# note\nB=2\nBUZZ_ACP_MODEL=m\n"


def test_a_file_that_a_shell_reads_still_exports_every_setting(tmp_path):
    changes = {"BUZZ_ACP_MODEL": "m[1m]", "BUZZ_ACP_DISPLAY_NAME": "Ann O'Lee", "BUZZ_AUTH_TAG": '["a",""]'}
    file = tmp_path / "shell.env"
    file.write_text(with_variables("export BUZZ_ACP_MODEL=old\n", changes))

    shown = subprocess.check_output(["sh", "-c", '. "$1"; shift; printenv "$@"', "sh", file, *changes])
    assert shown.decode().splitlines() == list(changes.values())
    assert {name: entry.value for name, entry in read_env_file(file, Report()).items()} == changes


async def test_the_owners_key_file_may_have_a_comment_and_quotes(enroll, tmp_path):
    (tmp_path / "noted.key").write_text(f'# My key\n"{OWNER.nsec}"\n')
    code, _, err = await enroll("--owner-key-file", tmp_path / "noted.key")
    assert code == 0, err


async def test_a_new_file_has_the_sandbox_on_and_lies_outside_the_workspace(
    enroll, general, sandbox, monkeypatch
):
    monkeypatch.setenv("PATH", sandbox["PATH"])
    assert (await enroll("--channel", "general"))[0] == 0
    assert settings().sandbox
    assert not FILE.resolve().is_relative_to(settings().workspace)


async def test_where_no_sandbox_works_it_is_left_off_and_the_key_still_lies_outside(
    enroll, monkeypatch, tmp_path
):
    monkeypatch.setenv("PATH", without_bubblewrap(tmp_path / "bin"))
    monkeypatch.setattr(entry, "landlock_abi", lambda: 0)
    code, _, err = await enroll()
    assert (code, "the sandbox is left off" in err, settings().sandbox) == (0, True, False)
    assert not FILE.resolve().is_relative_to(settings().workspace)


async def test_an_earlier_file_keeps_its_set_up_and_is_warned_of(enroll, relay):
    FILE.write_text(f"BUZZ_PRIVATE_KEY={AGENT.nsec}\nBUZZ_RELAY_URL={relay.url}\n")
    code, _, err = await enroll()
    assert (code, "lies in the workspace" in err) == (0, True)
    assert (settings().sandbox, settings().workspace) == (False, Path.cwd())
