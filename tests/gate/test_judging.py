"""The gate's verdict on one event, from what is already known."""

import pytest

from gateway.gate.commands import is_for_others, parse_command
from gateway.gate.gate import Gate, Policy
from gateway.gate.modes import Audience, RespondTo
from gateway.gate.rules import EVERYTHING, Rules
from gateway.model.channel import Channel, ChannelType
from gateway.nostr.keys import npub
from gateway.nostr.markers import NOTICE_TAG
from tests.support.people import AGENT, CHANNEL, OWNER, SIBLING, STRANGER, keys_for, message

LISTED, UNPROVEN, RELAY = map(keys_for, ("listed", "unproven", "relay"))
KNOWN = {SIBLING.pubkey: True, STRANGER.pubkey: False, LISTED.pubkey: False}
STREAM = Channel(CHANNEL, ChannelType.STREAM)


def gate(mode="owner-only", *, owner=OWNER.pubkey, listed_may_dm=False, rules=None):
    audience = Audience(RespondTo(mode), owner, frozenset([LISTED.pubkey]), listed_may_dm)
    known = KNOWN if owner else {}
    return Gate(
        AGENT.pubkey,
        lambda _: Policy(audience, rules or Rules()),
        lambda author, _: known.get(author),
        lambda: RELAY.pubkey,
        lambda: ["Build Bot"],
    )


def verdicts(gate, channel_type):
    channel = Channel(CHANNEL, ChannelType(channel_type))
    entries = [gate.judge(message(each), channel) for each in (OWNER, SIBLING, LISTED, STRANGER, UNPROVEN)]
    return " ".join(entry.trust or entry.state for entry in entries)


@pytest.mark.parametrize(
    ("mode", "channel_types", "expected"),
    [
        ("owner-only", "stream forum dm unknown", "owner sibling refused refused held"),
        ("allowlist", "stream forum", "owner sibling listed refused held"),
        ("allowlist", "dm", "owner sibling refused refused held"),
        ("allowlist", "unknown", "owner sibling held refused held"),
        ("anyone", "stream forum", "owner sibling guest guest guest"),
        ("anyone", "dm", "owner sibling refused refused held"),
        ("anyone", "unknown", "owner sibling held held held"),
        ("nobody", "stream forum dm unknown", "refused refused refused refused refused"),
    ],
)
def test_each_mode_admits_its_authors_in_each_type_of_channel(mode, channel_types, expected):
    assert {verdicts(gate(mode), each) for each in channel_types.split()} == {expected}


@pytest.mark.parametrize(
    ("text", "is_mention", "is_followed"),
    [
        ("Lunch?", False, True),
        ("write to me@build bot", False, True),
        ("@Ann lunch?", False, False),
        ("@Build Botany", False, False),
        ("thanks, @build bot.", True, True),
        (f"nostr:{npub(AGENT.pubkey)} go", True, True),
    ],
)
def test_in_a_group_dm_a_tag_is_no_mention(text, is_mention, is_followed):
    roles = {each.pubkey: "member" for each in (OWNER, AGENT, STRANGER)}
    group, event = (
        Channel(CHANNEL, ChannelType.DM, roles=roles),
        message(OWNER, text, tags=[["p", STRANGER.pubkey]]),
    )

    assert event.has_tag("p", AGENT.pubkey)
    assert (gate().judge(event, group) is not None) == is_mention
    assert (gate().judge(event, group, in_followed_thread=True) is not None) == is_followed


def test_listed_keys_may_be_let_into_dms_and_nobody_else_with_them():
    assert verdicts(gate("allowlist", listed_may_dm=True), "dm") == "owner sibling listed refused held"
    assert verdicts(gate("anyone", listed_may_dm=True), "dm") == "owner sibling refused refused held"


@pytest.mark.parametrize(("mode", "channel_type"), [("owner-only", "stream"), ("anyone", "dm")])
def test_without_an_owner_there_are_no_siblings_to_wait_for(mode, channel_type):
    assert set(verdicts(gate(mode, owner=None), channel_type).split()) == {"refused"}


def workflow(owner=OWNER, *, signer=RELAY, mentions=AGENT, extra=()):
    tags = [["buzz:workflow", "true"], ["buzz:workflow-owner", owner.pubkey], *extra]
    return message(signer, tags=[*tags, ["buzz:workflow-mention", mentions.pubkey]])


@pytest.mark.parametrize(
    ("event", "author", "expected"),
    [
        (workflow(), OWNER, "workflow"),
        (workflow(SIBLING), SIBLING, "workflow"),
        (workflow(STRANGER), STRANGER, "refused"),
        (workflow(UNPROVEN), UNPROVEN, "held"),
        (workflow(signer=STRANGER), STRANGER, "refused"),
        (workflow(mentions=SIBLING), RELAY, "held"),
        (workflow(extra=[["buzz:workflow-owner", STRANGER.pubkey]]), RELAY, "held"),
    ],
)
def test_a_workflow_message_is_judged_as_its_owners_only_on_the_relays_word(event, author, expected):
    entry = gate().judge(event, STREAM)
    assert (entry.author, entry.trust or entry.state) == (author.pubkey, expected)
    assert not gate().is_admitted_person(event, STREAM)
    assert gate("nobody").judge(event, STREAM).state == "refused"


def test_an_agents_workflow_counts_towards_a_loop_and_the_owners_does_not():
    assert [gate().judge(workflow(each), STREAM).from_agent for each in (SIBLING, OWNER)] == [True, False]


@pytest.mark.parametrize(
    "options", [{"kind": kind} for kind in (5, 7, 9005, 20001, 20002)] + [{"tags": [NOTICE_TAG]}]
)
def test_what_is_not_a_request_starts_no_turn_under_any_rule(options):
    wide = gate("anyone", rules=Rules((EVERYTHING,)))
    assert wide.judge(message(OWNER, **options), STREAM).reason == "not_a_request"
    assert wide.judge(message(OWNER, to=None, **options), Channel(CHANNEL, ChannelType.DM)) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" !Cancel\n", "cancel"),
        ("@Agent Name !rotate", "rotate"),
        ("@agent name: !status", "status"),
        ("@Other @Agent Name, !pause", "pause"),
        (f"nostr:{npub(AGENT.pubkey)} !help", "help"),
        ("@Agent Name do not !shutdown", None),
        ("@Someone Else !shutdown", None),
        ("!shutdown now", None),
        ("`!shutdown`", None),
        ("!cancelled", None),
    ],
)
def test_a_command_stands_alone_or_after_mentions(text, expected):
    assert parse_command(text, ["Agent", "Agent Name"]) == expected


@pytest.mark.parametrize(
    ("text", "also_tags", "expected"),
    [
        ("@Other !shutdown", SIBLING, True),
        ("@Agent-2 !shutdown", SIBLING, True),
        (f"nostr:{npub(SIBLING.pubkey)} !shutdown", SIBLING, True),
        ("@Other @agent !shutdown", SIBLING, False),
        (f"nostr:{npub(AGENT.pubkey)} !shutdown", SIBLING, False),
        ("!shutdown", SIBLING, False),
        ("@Renamed !shutdown", OWNER, False),
    ],
)
def test_a_command_that_names_only_another_of_those_it_tags_is_theirs(text, also_tags, expected):
    event = message(OWNER, text, tags=[["p", also_tags.pubkey]])
    assert is_for_others(event, AGENT.pubkey, ["Agent"]) is expected
