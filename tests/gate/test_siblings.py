"""The sibling verdict, through the real gate and client, against a loopback `/query` and a stepped clock."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from gateway.gate import siblings
from gateway.gate.gate import Gate, Policy
from gateway.gate.modes import Audience, RespondTo
from gateway.gate.rules import Rules
from gateway.gate.siblings import LOOKUP_SECONDS, SiblingLookups
from gateway.intake.profiles import RelayProfiles
from gateway.model.channel import Channel, ChannelType
from gateway.model.reasons import Held
from gateway.model.states import State
from gateway.nostr.attestation import attest
from gateway.nostr.event import sign_event
from gateway.nostr.identity import Identity
from gateway.relay import budget
from gateway.relay.address import RelayAddress
from gateway.relay.bridge import open_http_session
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from tests.support.people import AGENT, CHANNEL, OWNER, SIBLING, STRANGER, keys_for, message, profile

CROWD = [keys_for(f"crowd {number}") for number in range(258)]


class Rig:
    def __init__(self, relay, session):
        self.relay = relay
        self.now = 1000.0
        self.findings = asyncio.Queue()
        self.client = Relay(session, RelayAddress(relay.url, None), Identity(AGENT, None), kind="buzz")
        self.source = RelayProfiles(self.client)
        self.lookups = SiblingLookups(OWNER.pubkey, self.source, self.findings.put, clock=lambda: self.now)
        self.cache = self.lookups.cache
        audience = Audience(RespondTo.OWNER_ONLY, OWNER.pubkey)
        self.gate = Gate(AGENT.pubkey, lambda _: Policy(audience, Rules()), self.lookups.is_sibling)

    def hear(self, author, **options):
        """Judge a message, and ask for its author as intake does."""
        entry = self.gate.judge(message(author, **options), Channel(CHANNEL, ChannelType.STREAM))
        if entry.reason is Held.AUTHOR_UNPROVEN:
            self.lookups.want(entry.author)
        return entry.state

    async def step(self, seconds=0, hearing=()):
        """Let time pass, hear these authors, and make each lookup that is due. Returns whom each asked for."""
        self.now += seconds
        before = len(self.calls)
        for author in hearing:
            self.hear(author)
        while group := self.lookups.take_due():
            await self.lookups.look_up(group)
        return self.calls[before:]

    async def fail_once(self, *authors, after=0):
        """One lookup that finds nothing, for authors whose events are then given up."""
        await self.step(after, hearing=authors)
        self.lookups.want_only([])

    @property
    def calls(self):
        return [request.body[0]["authors"] for request in self.relay.requests if request.path == "/query"]


@pytest.fixture
async def rig(relay, monkeypatch):
    monkeypatch.setattr(siblings, "LOOKUP_SECONDS", 60)  # A busy machine must not look like a hanging relay.
    async with open_http_session() as session:
        yield Rig(relay, session)


def pubkeys(authors):
    return [author.pubkey for author in authors]


def forged_profile():
    return replace(profile(SIBLING), tags=[attest(OWNER, SIBLING.pubkey)])


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 500},
        {"status": 403},
        {"body": "<html>"},
        {"body": {"error": "not a list"}},
        {"body": []},
        {"body": [forged_profile()]},
        {"body": [replace(profile(SIBLING), sig="0" * 128)]},
        {"body": [profile(STRANGER, owner=OWNER)]},
        {"body": [message(SIBLING, tags=[attest(OWNER, SIBLING.pubkey)])]},
    ],
    ids=["500", "403", "html", "object", "no profile", "forged", "unsigned", "another's", "not kind 0"],
)
async def test_a_failed_lookup_denies_is_throttled_and_is_no_verdict(rig, fault):
    rig.relay.inject(profile(SIBLING, owner=OWNER))
    rig.relay.faults.on_query(times=1, **fault)
    assert await rig.step(hearing=[SIBLING]) == [[SIBLING.pubkey]]
    assert rig.hear(SIBLING) is State.HELD
    assert list(rig.cache) == [SIBLING.pubkey]
    assert await rig.step(4.9, hearing=[SIBLING]) == []

    assert await rig.step(0.2) == [[SIBLING.pubkey]]
    assert rig.hear(SIBLING) is State.QUEUED


async def test_an_unreachable_relay_denies_is_throttled_and_is_no_verdict(rig):
    rig.relay.inject(profile(SIBLING, owner=OWNER))
    await rig.relay.stop()
    await rig.step(hearing=[SIBLING])
    await rig.relay.start()
    assert rig.hear(SIBLING) is State.HELD
    assert await rig.step(4) == []
    assert len(await rig.step(1)) == 1
    assert rig.hear(SIBLING) is State.QUEUED


async def test_a_lookup_with_no_answer_in_time_is_indeterminate(rig, monkeypatch):
    assert LOOKUP_SECONDS == 2
    monkeypatch.setattr(siblings, "LOOKUP_SECONDS", 0.01)
    rig.relay.inject(profile(SIBLING, owner=OWNER))
    rig.relay.faults.on_query(hang=True)
    await rig.step(hearing=[SIBLING])
    assert rig.hear(SIBLING) is State.HELD
    assert rig.lookups.is_throttled(SIBLING.pubkey)


@pytest.mark.parametrize(
    "tags",
    [
        [],
        [attest(keys_for("another owner"), STRANGER.pubkey)],
        [attest(OWNER, SIBLING.pubkey)],
        [["auth", OWNER.pubkey, "", "0" * 128]],
        [attest(OWNER, STRANGER.pubkey, "created_at<5")],
    ],
    ids=["none", "another owner's", "copied", "unsigned", "lapsed"],
)
async def test_a_profile_without_a_valid_attestation_is_not_a_sibling_for_an_hour(rig, tags):
    rig.relay.inject(sign_event(STRANGER, 0, "{}", tags, created_at=100))
    assert rig.hear(STRANGER, tags=tags) is State.HELD
    assert len(await rig.step()) == 1
    rig.relay.inject(profile(STRANGER, owner=OWNER))
    assert await rig.step(3599, hearing=[STRANGER]) == []
    assert rig.hear(STRANGER) is State.REFUSED

    assert len(await rig.step(1, hearing=[STRANGER])) == 1
    assert rig.hear(STRANGER) is State.QUEUED


async def test_an_attested_profile_is_admitted_and_remembered(rig):
    rig.relay.inject(profile(SIBLING, owner=OWNER))
    assert rig.hear(SIBLING) is State.HELD
    assert len(await rig.step()) == 1
    assert await rig.step(86_000, hearing=[SIBLING]) == []
    assert rig.hear(SIBLING) is State.QUEUED


async def test_the_owner_and_an_attested_event_cost_no_lookup(rig):
    assert rig.hear(OWNER) is State.QUEUED
    assert rig.hear(SIBLING, tags=[attest(OWNER, SIBLING.pubkey)]) is State.QUEUED
    assert await rig.step() == []


async def test_an_attested_event_outranks_a_remembered_refusal(rig):
    rig.relay.inject(profile(SIBLING))
    await rig.step(hearing=[SIBLING])
    assert rig.hear(SIBLING) is State.REFUSED
    assert rig.hear(SIBLING, tags=[attest(OWNER, SIBLING.pubkey)]) is State.QUEUED


async def test_only_the_newest_authentic_profile_counts(rig):
    attested, plain = profile(SIBLING, owner=OWNER, at=100), profile(SIBLING, at=200)
    rig.relay.faults.on_query(body=[forged_profile(), attested, plain])
    await rig.step(hearing=[SIBLING])
    assert rig.hear(SIBLING) is State.REFUSED


async def test_a_burst_makes_no_call_expiry_makes_one_and_recovery_ends_the_throttling(rig):
    rig.relay.inject(profile(SIBLING, owner=OWNER))
    outage = rig.relay.faults.on_query(status=500)
    burst = [SIBLING] * 10
    assert await rig.step(hearing=burst) == [[SIBLING.pubkey]]
    assert await rig.step(4, hearing=burst) == []
    assert await rig.step(1, hearing=burst) == [[SIBLING.pubkey]]
    outage.release()
    assert await rig.step(9, hearing=burst) == []
    assert await rig.step(1, hearing=burst) == [[SIBLING.pubkey]]
    assert not rig.lookups.is_throttled(SIBLING.pubkey)
    assert rig.hear(SIBLING) is State.QUEUED
    assert await rig.step(100, hearing=burst) == []


async def test_the_wait_doubles_to_a_minute_for_each_author_separately(rig):
    asked = {SIBLING.pubkey: [], STRANGER.pubkey: []}
    for second in range(196):
        hearing = {0: [SIBLING], 137: [STRANGER]}.get(second, ())
        for group in await rig.step(1, hearing):
            for author in group:
                asked[author].append(second)
    assert asked == {SIBLING.pubkey: [0, 5, 15, 35, 75, 135, 195], STRANGER.pubkey: [137, 142, 152, 172]}


async def test_in_a_full_cache_rearming_one_author_keeps_the_other_255(rig):
    await rig.fail_once(*CROWD[:256])
    await rig.fail_once(CROWD[7], after=5)
    assert set(rig.cache) == set(pubkeys(CROWD[:256]))
    assert rig.cache.retry_at(CROWD[7].pubkey) == rig.now + 10


async def test_a_new_author_displaces_only_the_longest_expired_and_the_survivor_keeps_its_tier(rig):
    longest, survivor, newcomer, *others = CROWD[:257]
    for author in others:
        rig.relay.inject(profile(author))
    await rig.step(hearing=others)
    await rig.fail_once(longest)
    await rig.fail_once(survivor, after=1)
    rig.now += 30
    rig.lookups.is_sibling(longest.pubkey, message(longest))  # Being in use does not save it.

    await rig.fail_once(newcomer)
    assert set(rig.cache) == set(pubkeys([survivor, newcomer, *others]))
    await rig.fail_once(survivor)
    assert rig.cache.retry_at(survivor.pubkey) == rig.now + 10


async def test_up_to_32_authors_share_a_request_and_are_judged_separately(rig):
    rig.relay.inject(profile(SIBLING, owner=OWNER))
    rig.relay.inject(profile(STRANGER))
    assert list(map(len, await rig.step(hearing=[SIBLING, STRANGER, *CROWD[:38]]))) == [32, 8]
    assert [rig.hear(each) for each in (SIBLING, STRANGER, CROWD[0])] == ["queued", "refused", "held"]
    assert list(map(len, await rig.step(5))) == [32, 6]


async def test_a_group_that_failed_is_halved_until_the_author_who_spoils_it_is_alone(rig):
    spoiler, *others = CROWD[:32]
    for author in others:
        rig.relay.inject(profile(author, owner=OWNER))
    rig.relay.faults.on_query(lambda wanted: spoiler.pubkey in wanted["authors"], body="too much")
    await rig.step(hearing=CROWD[:32])
    sizes = [list(map(len, await rig.step(60))) for _ in range(5)]
    assert sizes == [[16, 16], [8, 8], [4, 4], [2, 2], [1, 1]]
    assert {rig.hear(author) for author in others} == {State.QUEUED}


async def test_first_lookups_go_before_repeats(rig):
    await rig.step(hearing=CROWD[:32])
    first, _ = await rig.step(60, hearing=[SIBLING])
    assert first[0] == SIBLING.pubkey


async def test_a_stream_of_first_lookups_cannot_starve_a_repeat(rig):
    rig.relay.faults.on_query(status=500, times=1)
    await rig.step(hearing=[SIBLING])
    rig.now += 5
    groups = []
    for stranger in CROWD[:4]:
        rig.hear(stranger)
        groups += rig.lookups.take_due()
    assert groups == pubkeys([*CROWD[:3], SIBLING])


async def test_groups_that_an_outage_has_halved_grow_back_as_soon_as_it_ends(rig, monkeypatch):
    monkeypatch.setitem(budget._SHARES, Lane.LOOKUP, (1000, 2000))
    monkeypatch.setattr(rig.client, "_budget", budget.HttpBudget())
    outage = rig.relay.faults.on_query(status=500)
    for _ in range(5):
        await rig.step(60, hearing=CROWD[:96])
    outage.release()
    assert list(map(len, await rig.step(60))) == [1, 2, 4, 8, 16, 32, 32, 1]


async def test_events_that_come_during_a_lookup_share_it_and_other_authors_do_not_wait_for_it(rig):
    rig.relay.inject(profile(SIBLING, owner=OWNER))
    hang = rig.relay.faults.on_query(lambda wanted: STRANGER.pubkey in wanted["authors"], hang=True)
    async with asyncio.TaskGroup() as group:
        running = group.create_task(rig.lookups.run())
        rig.hear(STRANGER)
        await hang.reached()
        rig.lookups.want_only([])
        for author in (STRANGER, STRANGER, SIBLING):
            rig.hear(author)
        assert (await rig.findings.get()).verdicts == {SIBLING.pubkey: "sibling"}
        hang.release()
        assert (await rig.findings.get()).verdicts == {STRANGER.pubkey: "indeterminate"}
        running.cancel()
    assert await rig.step() == []
    assert rig.calls == [[STRANGER.pubkey], [SIBLING.pubkey]]


async def test_an_author_with_no_held_message_is_looked_up_once_despite_a_sweep_of_the_hold(rig):
    rig.lookups.want_once(STRANGER.pubkey)
    rig.lookups.want_only([])
    assert await rig.step() == [[STRANGER.pubkey]]

    rig.lookups.want_only([])
    assert await rig.step(3600) == []


async def test_lookups_take_a_fifth_of_the_budget_and_leave_replies_alone(rig, monkeypatch):
    monkeypatch.setattr("gateway.relay.client.time", SimpleNamespace(monotonic=lambda: rig.now))

    async def may_send(waiting):
        task = asyncio.create_task(waiting)
        await asyncio.sleep(0)
        return not task.cancel()

    strangers = iter(CROWD)
    for _ in range(60):
        while await may_send(rig.source.wait_for_turn()):
            await rig.fail_once(next(strangers))
        assert await may_send(rig.client.wait_for(Lane.REPLY))
        rig.now += 1
    assert 55 <= len(rig.calls) <= 300 / 5


@pytest.mark.parametrize(
    ("status", "level"),
    [(400, "warning"), (401, "warning"), (403, "warning"), (404, "warning"), (429, "info"), (502, "info")],
)
async def test_a_status_that_is_not_worth_retrying_logs_a_warning(rig, status, level):
    rig.relay.faults.on_query(status=status)
    with capture_logs() as logs:
        await rig.step(hearing=[STRANGER])
    assert [entry["log_level"] for entry in logs if entry["event"] == "sibling_lookup_failed"] == [level]
