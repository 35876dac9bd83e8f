"""The short forms of the campaigns, and that their accounts notice what is wrong."""

import random
from collections import Counter

import pytest

from gateway.nostr.threads import under
from tests.chaos.accounts import Accounts, count_firings, count_messages
from tests.chaos.kills import KillCampaign
from tests.chaos.replicas import ReplicaCampaign
from tests.chaos.traffic import ADMITTED, Role, Traffic
from tests.support.people import AGENT, message


@pytest.mark.timeout(300)
async def test_every_message_is_accounted_for_after_kills(tmp_path):
    accounts = await KillCampaign(tmp_path, seed=1, messages=60, kills=3).run()
    assert not accounts.failures, str(accounts)


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_every_message_is_accounted_for_after_failovers(tmp_path):
    accounts = await ReplicaCampaign(tmp_path, seed=1, messages=50, replicas=2, agents=2, rounds=1).run()
    assert not accounts.failures, str(accounts)


async def test_the_accounts_name_each_broken_promise(relay, tmp_path):
    traffic = Traffic(relay, [AGENT], tmp_path, random.Random(1), messages=50)
    traffic.send(50)
    lost, doubled, *others = traffic.ids(*ADMITTED)
    (stranger, *_), (poison,) = traffic.ids(Role.FACELESS), traffic.ids(Role.POISON)
    (banned,) = traffic.ids(Role.BANNED)
    answered, accounts = Counter([doubled, doubled, *others]), Accounts()

    count_messages(
        accounts,
        traffic,
        answered=answered,
        forwarded={*answered, stranger},
        dead={lost: "exhausted", banned: "undeliverable"},
        looping=set(),
    )
    accounts.must_have_done("SIGKILLs")

    assert accounts.failures == [
        f"admitted but lost untold: {lost}",
        f"answered twice: {doubled}",
        f"from unproven authors, forwarded: {stranger}",
        f"poison or refused, but no dead letter: {poison}",
        f"dead letters with no cause: {lost}",
        "the campaign had no SIGKILLs",
    ]


async def test_the_accounts_name_a_one_off_that_was_lost_or_doubled(relay, tmp_path):
    traffic = Traffic(relay, [AGENT], tmp_path, random.Random(1), messages=50)
    traffic.send(50)
    lost, doubled, answered = traffic.sent[Role.ONE_OFF].values()
    for asking in (doubled, doubled, answered):
        relay.inject(message(AGENT, "fired", to=None, channel=asking.channel, tags=under(asking).tags()))
    prompt = (
        "<buzz-event>\nEvent ID: {}\n</buzz-event>\nyour schedule ab, a repeat. It was due on Friday (UTC)."
    )
    accounts = Accounts()

    count_firings(accounts, traffic, [prompt.format(event_id) for event_id in ("01", "01", "02")])

    assert accounts.failures == [
        f"one-offs lost untold: {lost.id}",
        f"one-offs answered twice: {doubled.id}",
        "due once but fired twice: ('ab', 'Friday (UTC)')",
        "firings have more answers than workers were given firings",
    ]
