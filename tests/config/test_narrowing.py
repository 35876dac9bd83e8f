"""What is left of an agent's access after an edit that cannot be loaded."""

from dataclasses import replace
from pathlib import Path

import pytest

from gateway.config.load import load
from gateway.config.narrowing import narrowed
from gateway.nostr.keys import npub
from tests.config.loading import BASE, TAG_JSON, sources, write
from tests.config.test_channel_files import DEV, OPS, channel_file
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER

ANN, BOB, CY = SIBLING.pubkey, STRANGER.pubkey, "c" * 64
MODE, LIST = "BUZZ_ACP_RESPOND_TO", "BUZZ_ACP_RESPOND_TO_ALLOWLIST"
IDENTITY = f"BUZZ_PRIVATE_KEY={AGENT.nsec}\nBUZZ_ACP_AGENT_OWNER={OWNER.pubkey}\n"
TEAM = f"{IDENTITY}{MODE}=allowlist\n{LIST}={ANN},{BOB}\n"
BAD = "BUZZ_ACP_IDLE_TIMEOUT=10 minutes\nBUZZ_ACP_MODEL=other\nnot a setting\n"


@pytest.fixture(params=["env file", "agents folder"])
def edit(request):
    """Loads `before`, and returns the settings from before and after an edit."""
    path = write("agents/default.env", "")
    folder = path.parent if request.param == "agents folder" else None
    given = sources(BUZZ_GATEWAY_AGENTS_DIR=str(folder)) if folder else sources(path)
    given = replace(given, environ={name: text for name, text in given.environ.items() if name not in BASE})

    def edited(before, after, meanwhile=lambda: None):
        path.write_text(before)
        (old,) = load(replace(given, flags={"BUZZ_GATEWAY_DATA_DIR": "data"})).agents
        path.write_text(after)
        meanwhile()
        return old, narrowed(old, given, folder)

    return edited


@pytest.mark.parametrize(
    ("lines", "mode", "listed"),
    [
        (f"{MODE}=allowlist\n{LIST}={ANN},{CY}", "allowlist", {ANN}),
        (f"{MODE}=allowlist\n{LIST}={npub(ANN)} {BOB[:-1]}", "allowlist", {ANN}),
        (f'{MODE}=allowlist\n# {LIST}={BOB}\n{LIST}: "{ANN}', "allowlist", {ANN}),
        (f"{MODE}=allowlist\n{LIST}=", "allowlist", set()),
        (f"{MODE}=alowlist\n{LIST}={BOB}", "allowlist", {BOB}),
        (f"{MODE} allowlist\n{LIST}={ANN},{BOB}", "allowlist", {ANN, BOB}),
        (f"{MODE}=anyone", "allowlist", {ANN, BOB}),
        (f"{MODE}=nobody", "nobody", {ANN, BOB}),
        ("", "owner-only", {ANN, BOB}),
    ],
)
def test_access_is_taken_away_and_nothing_is_given_or_changed(edit, lines, mode, listed):
    old, new = edit(TEAM, IDENTITY + BAD + lines)

    assert new == replace(old, respond_to=mode, respond_to_allowlist=listed)


def test_a_list_replaces_anyone(edit):
    _, new = edit(f"{IDENTITY}{MODE}=anyone", TEAM + BAD)

    assert (new.respond_to, new.respond_to_allowlist) == ("allowlist", {ANN, BOB})


def test_approvers_direct_messages_and_channels_are_access_too(edit):
    before = f"{TEAM}BUZZ_GATEWAY_APPROVERS={ANN},{BOB}\nBUZZ_GATEWAY_ALLOWLIST_DMS=true"
    _, new = edit(before, f"{TEAM}{BAD}BUZZ_GATEWAY_APPROVERS={BOB},{CY}\nBUZZ_ACP_CHANNELS={OPS}")

    assert (new.approvers, new.allowlist_dms) == ({BOB}, False)
    assert [new.rules.interest(channel) is None for channel in (OPS, DEV)] == [False, True]


@pytest.mark.parametrize(
    ("lines", "team", "admins"),
    [
        (f"BUZZ_GATEWAY_TEAM_CHANNEL={OPS}\nBUZZ_GATEWAY_ADMINS={BOB},{CY}", OPS, {BOB}),
        (f"BUZZ_GATEWAY_TEAM_CHANNEL={DEV}", None, set()),
        (
            f"BUZZ_GATEWAY_TEAM_CHANNEL=typo\nBUZZ_GATEWAY_ADMINS={ANN},{BOB}\nBUZZ_GATEWAY_DENYLIST={BOB}",
            OPS,
            {ANN},
        ),
    ],
)
def test_the_team_channel_and_the_admins_are_access_too(edit, lines, team, admins):
    _, new = edit(
        f"{TEAM}BUZZ_GATEWAY_TEAM_CHANNEL={OPS}\nBUZZ_GATEWAY_ADMINS={ANN},{BOB}", TEAM + BAD + lines
    )

    assert (new.team_channel, new.admins) == (team, admins)


@pytest.mark.parametrize(
    ("line", "owner"),
    [
        (f"BUZZ_ACP_AGENT_OWNER={ANN}", None),
        ("BUZZ_ACP_AGENT_OWNER=", None),
        ("BUZZ_ACP_AGENT_OWNER=typo", OWNER.pubkey),
        (f"BUZZ_ACP_AGENT_OWNER={ANN}\nBUZZ_AUTH_TAG={TAG_JSON}", OWNER.pubkey),
    ],
)
def test_a_former_owner_is_no_longer_one_and_the_next_is_not_yet(edit, line, owner):
    _, new = edit(TEAM, f"BUZZ_PRIVATE_KEY={AGENT.nsec}\n{BAD}{line}")

    assert new.owner == owner


@pytest.mark.parametrize(
    "content", [b"", b"BUZZ_ACP_MODEL=half", b"BUZZ_PRIVATE_KEY=nsec1", b"\xe9" + TEAM.encode()]
)
def test_a_file_that_is_half_written_or_unreadable_takes_nothing_away(edit, content):
    old, new = edit(TEAM, "", lambda: write("agents/default.env", content))

    assert new == old


def test_an_agent_whose_file_has_left_the_folder_is_gone(edit, request):
    old, new = edit(TEAM, "", Path("agents/default.env").unlink)

    assert new == (None if "agents folder" in request.node.name else old)


@pytest.mark.parametrize(
    ("name", "channels", "line", "expected"),
    [
        ("ops", OPS, f"{MODE}=anyone", ["anyone", "allowlist"]),
        ("ops", "typo", f"{MODE}=anyone", ["anyone", "allowlist"]),
        ("ops", OPS, f"{MODE}=owner-only", ["owner-only", "allowlist"]),
        ("ops", DEV, f"{MODE}=anyone", ["allowlist", "allowlist"]),
        ("second", f"{OPS},{DEV}", f"{MODE}=nobody", ["nobody", "nobody"]),
    ],
)
def test_each_channel_loses_what_its_file_takes_away(edit, name, channels, line, expected):
    channel_file("ops", OPS, f"{MODE}=anyone", "BUZZ_ACP_MODEL=small")
    own = f"{TEAM}BUZZ_GATEWAY_CHANNELS_DIR=channels"

    _, new = edit(own, own, lambda: channel_file(name, channels, line, BAD))

    assert [new.for_channel(channel).respond_to for channel in (OPS, DEV)] == expected
    assert (new.for_channel(OPS).model, new.respond_to) == ("small", "allowlist")
