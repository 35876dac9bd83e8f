"""Who starts a turn, seen from outside the running gateway."""

import time

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from gateway.admin import record, why
from gateway.gate import verdicts
from gateway.nostr import kinds
from gateway.nostr.markers import NOTICE_TAG
from gateway.store import admission
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, keys_for, message, profile
from tests.support.waiting import until


def about(author):
    return lambda wanted: wanted.get("kinds") == [kinds.PROFILE] and author.pubkey in wanted["authors"]


def workflow(chat, owner, text="hello"):
    tags = [["buzz:workflow", "true"], ["buzz:workflow-owner", owner.pubkey]]
    return chat.say(text, chat.relay.keys, tags=[*tags, ["buzz:workflow-mention", AGENT.pubkey]])


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(verdicts, "FIRST_RETRY_SECONDS", 0.05)


async def test_the_owner_is_answered_while_a_strangers_lookup_hangs(chat, monkeypatch):
    monkeypatch.setattr("gateway.gate.siblings.LOOKUP_SECONDS", 600)
    gateway = await chat.start()
    hang = chat.relay.faults.on_query(lambda wanted: wanted.get("authors") == [STRANGER.pubkey], hang=True)
    held = chat.say(author=STRANGER)
    await hang.reached()
    flood = [chat.say(author=keys_for(f"stranger {number}")) for number in range(50)]

    await chat.answer(chat.say())
    assert {gateway.record(event)["state"] for event in (held, *flood)} == {"held"}
    assert len(gateway.prompts()) == 1


async def test_a_held_message_is_answered_once_its_author_proves_to_be_a_sibling(chat, quick_retries):
    gateway = await chat.start()
    question, intrusion = chat.say(author=SIBLING), chat.say(author=STRANGER)
    await until(lambda: (gateway.record(question) or {}).get("reason") == "no_profile")
    assert gateway.prompts() == []

    chat.relay.inject(profile(SIBLING, owner=OWNER))
    chat.relay.inject(profile(STRANGER))
    assert (await chat.answer(question)).content == f"answered {question.id}"
    assert (await gateway.reaches(intrusion, "refused"))["reason"] == "not_sibling"


async def test_holds_survive_a_restart_even_if_the_relay_is_slow_to_say_who_it_is(chat):
    gateway = await chat.start()
    held = [chat.say(author=SIBLING), workflow(chat, SIBLING)]
    await gateway.reaches(held[-1], "held")
    await gateway.stop()

    chat.relay.inject(profile(SIBLING, owner=OWNER))
    refusals = chat.relay.faults.fail_http(502, path="/")
    gateway = await chat.start(ready=False)
    await refusals.reached(3)
    refusals.release()
    assert [(await gateway.reaches(event, "done"))["trust"] for event in held] == ["sibling", "workflow"]


async def test_with_no_hold_an_unproven_author_is_refused_at_once_and_not_looked_up_again(chat, monkeypatch):
    monkeypatch.setattr(verdicts, "FIRST_RETRY_SECONDS", 60)
    chat.relay.inject(profile(SIBLING, owner=OWNER))
    gateway = await chat.start(BUZZ_GATEWAY_SIBLING_HOLD=0)
    lookups = chat.relay.faults.on_query(about(STRANGER), status=500)
    for _ in range(2):
        assert (await gateway.reaches(chat.say(author=STRANGER), "refused"))["reason"] == "author_unproven"
    assert lookups.hits == 1
    await chat.answer(chat.say(author=SIBLING))


async def test_a_hold_runs_out_and_the_refusal_is_logged(chat):
    gateway = await chat.start(BUZZ_GATEWAY_SIBLING_HOLD=1)
    with capture_logs() as logs:
        held = chat.say(author=STRANGER)
        logged = await until(lambda: next((each for each in logs if each["event"] == "event_refused"), None))
    row = gateway.record(held)
    assert (row["state"], row["event"], "held" in row["story"]) == ("refused", None, True)
    assert row["state_at"] - row["aged_from"] >= 1
    assert (logged["log_level"], logged["author"], logged["event_id"]) == ("info", STRANGER.pubkey, held.id)
    assert logged["reason"] == row["reason"]


async def test_a_flood_of_refusals_is_summarised_and_every_one_is_counted(chat, monkeypatch):
    monkeypatch.setattr("gateway.telemetry.inbox_log._WINDOW_SECONDS", 600)
    monkeypatch.setattr(admission, "MAX_HELD", 21)
    gateway = await chat.start()
    with capture_logs() as logs:
        flood = [chat.say(author=STRANGER) for _ in range(50)]
        await until(lambda: (gateway.record(flood[0]) or {}).get("reason") == "no_profile")
        await gateway.reaches(flood[-1], "refused")
        assert [gateway.record(event)["state"] for event in flood] == ["held"] * 20 + ["refused"] * 30

        for event in [chat.say(author=SIBLING) for _ in range(2)]:
            await gateway.reaches(event, "held")
        assert gateway.record(flood[0])["reason"] == "held_limit"
        await chat.settle()
        assert await gateway.metric("events_total", outcome="refused") == 31
        await gateway.stop()
    assert sum(entry["event"] == "event_refused" for entry in logs) == 20
    assert [entry["reasons"] for entry in logs if entry["event"] == "events_refused"] == [{"held_limit": 11}]


async def test_a_verdict_that_needs_the_channels_type_waits_for_it(chat):
    dm = chat.relay.open_dm(STRANGER, AGENT)
    chat.relay.inject(profile(STRANGER))
    outage = chat.relay.faults.on_query(
        lambda wanted: kinds.CHANNEL_METADATA in wanted.get("kinds", ()), status=500
    )
    gateway = await chat.start(BUZZ_ACP_RESPOND_TO="anyone", ready=False)
    for channel in (chat.channel, dm):
        await chat.relay.subscribed(AGENT, channel)
    public, private = chat.say(author=STRANGER), chat.say(author=STRANGER, channel=dm)
    for event in (public, private):
        assert (await gateway.reaches(event, "held"))["reason"] == "channel_unknown"
    await chat.answer(chat.say(channel=dm))

    outage.release()
    await chat.answer(public, timeout=20)
    assert (await gateway.reaches(private, "refused"))["reason"] == "not_sibling"


async def test_a_forged_event_starts_nothing_and_does_not_block_the_event_whose_id_it_took(chat):
    real = message(OWNER, "[[say Real.]]", channel=chat.channel)
    impostor = replace(message(STRANGER, "!shutdown", channel=chat.channel), pubkey=OWNER.pubkey)
    gateway = await chat.start()
    for forged in (replace(real, content="[[say Forged.]]"), replace(real, sig="0" * 128), impostor):
        chat.relay.inject(forged)
    await chat.settle()
    assert await gateway.metric("events_total", outcome="invalid") == 3
    await gateway.stop()

    gateway = await chat.start()
    assert (gateway.record(real), gateway.record(impostor), gateway.prompts()) == (None, None, [])
    assert (await chat.answer(chat.relay.inject(real))).content == "Real."


async def test_the_owners_workflow_is_answered_but_is_never_a_command(chat):
    chat.relay.inject(profile(STRANGER))
    gateway = await chat.start()
    event = workflow(chat, OWNER, "!shutdown")
    assert (await chat.answer(event)).values("p") == []
    assert gateway.record(event)["trust"] == "workflow"
    assert (await gateway.reaches(workflow(chat, STRANGER), "refused"))["author"] == STRANGER.pubkey


async def test_why_explains_a_workflow_message_from_a_relay_that_names_no_owner(chat):
    gateway, tags = await chat.start(), [["p", OWNER.pubkey], ["buzz:workflow", "true"]]
    old, forged = (chat.say(author=signer, tags=tags) for signer in (chat.relay.keys, STRANGER))
    for event in (old, forged):
        await gateway.reaches(event, "held")

    account = await gateway.json("why", old.id)

    assert "too old to name the workflow's owner" in account["explanation"]
    assert account["next"].startswith("Upgrade the relay.")
    assert "workflow" not in str(await gateway.json("why", forged.id))


async def test_why_names_the_setting_that_kept_a_listed_persons_dm_out(chat):
    settings = {"BUZZ_ACP_RESPOND_TO": "allowlist", "BUZZ_ACP_RESPOND_TO_ALLOWLIST": STRANGER.pubkey}
    dm = chat.relay.open_dm(STRANGER, AGENT)
    gateway = await chat.start(**settings, BUZZ_GATEWAY_SIBLING_HOLD=0)
    await gateway.reaches(event := chat.say(author=STRANGER, channel=dm), "refused")

    (account,) = await gateway.fleet.database.read(why.accounts, event.id, agent=None)
    (refusal,) = await gateway.fleet.database.read(record.refusals, since=0, limit=9)

    assert "BUZZ_GATEWAY_ALLOWLIST_DMS" in account["next"]
    assert refusal["next"] == account["next"]


async def test_by_default_only_a_mention_starts_a_turn(chat):
    gateway = await chat.start()
    unaddressed = [chat.say(to=None), chat.say(to=SIBLING), chat.say(author=AGENT)]
    assert '<buzz-event type="@mention"' in await gateway.prompted(chat.say())
    assert [gateway.record(event) for event in unaddressed] == [None] * 3


@pytest.mark.parametrize("wanted_kinds", [None, "5,7,9,9005,20001,20002"])
async def test_hearing_everything_still_starts_turns_only_for_requests(chat, wanted_kinds):
    gateway = await chat.start(BUZZ_ACP_SUBSCRIBE="all", BUZZ_ACP_KINDS=wanted_kinds)
    for to in (AGENT, None):
        chat.say(to=to, tags=[NOTICE_TAG])
        for kind in (kinds.REACTION, kinds.TYPING, kinds.PRESENCE, *kinds.DELETIONS):
            chat.say(to=to, kind=kind, tags=[["e", "0" * 64]])
    question = chat.say(to=None)
    await chat.answer(question)
    assert gateway.rows("SELECT event_id FROM inbox WHERE state != 'refused'") == [{"event_id": question.id}]


async def test_a_rule_file_chooses_and_labels_events_but_admits_no_author(chat, tmp_path):
    rules = tmp_path / "rules.toml"
    rules.write_text(
        """[[rules]]\nname = "page"\nchannels = "all"\nfilter = 'str_contains(content, "P1")'\n"""
    )
    chat.relay.inject(profile(STRANGER))
    gateway = await chat.start(BUZZ_ACP_SUBSCRIBE="config", BUZZ_ACP_CONFIG=rules)
    unmatched, mention = chat.say("P2", STRANGER, to=None), chat.say("P2")
    assert '<buzz-event type="page"' in await gateway.prompted(chat.say("P1", to=None))
    assert (gateway.record(unmatched), gateway.record(mention)["reason"]) == (None, "no_rule")
    assert (await gateway.reaches(chat.say("P1", STRANGER, to=None), "refused"))["reason"] == "not_sibling"


async def test_what_is_too_old_on_catching_up_is_kept_with_one_notice_and_not_run(chat):
    now = time.time()
    old = [chat.say(at=now - age) for age in (500, 400)]
    recent = chat.say(at=now - 100)
    gateway = await chat.start(BUZZ_GATEWAY_MAX_AGE=300, BUZZ_ACP_REPLAY_FLOOR=int(now - 600))
    assert (await chat.answer(recent)).content == f"answered {recent.id}"
    assert [gateway.record(event)["reason"] for event in old] == ["expired"] * 2
    assert "waited too long" in (await chat.notice()).content
    assert len(chat.notices()) == 1


async def test_a_full_conversation_overflows_with_one_notice_and_a_guest_has_a_smaller_share(chat):
    gateway = await chat.start(BUZZ_ACP_RESPOND_TO="anyone")
    await chat.notice(chat.say("!pause"))
    from_guest = [chat.say(author=STRANGER) for _ in range(51)]
    for number in range(9):
        guest = keys_for(f"guest {number}")
        last = [chat.say(author=guest) for _ in range(50)][-1]
    for _ in range(2):
        assert (await gateway.reaches(chat.say(author=SIBLING), "dead"))["reason"] == "overflow"
    await gateway.reaches(chat.say(), "queued")
    await chat.settle()
    assert [gateway.record(event)["reason"] for event in (*from_guest[-2:], last)] == [
        None,
        "author_limit",
        None,
    ]
    assert sum("Too many messages" in notice.content for notice in chat.notices()) == 1
