"""The short forms of the campaigns, and that their accounts notice what is wrong."""

import random
from collections import Counter

import pytest

from tests.chaos.accounts import Accounts, count_messages
from tests.chaos.kills import KillCampaign
from tests.chaos.replicas import ReplicaCampaign
from tests.chaos.traffic import ADMITTED, Role, Traffic
from tests.support.people import AGENT


@pytest.mark.timeout(300)
async def test_every_message_is_accounted_for_after_kills(tmp_path):
    accounts = await KillCampaign(tmp_path, seed=1, messages=60, kills=3).run()
    assert not accounts.failures, str(accounts)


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
