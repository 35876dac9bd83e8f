"""An answer reaches the relay once, in the right place, or is kept with the reason why not."""

import time

import pytest

from gateway.nostr import kinds
from gateway.nostr.event import sign_event
from gateway.nostr.threads import Thread, thread_of
from gateway.outbox import sender as publisher
from gateway.relay import connection, errors
from tests.support.people import OWNER, SIBLING, STRANGER, profile
from tests.support.waiting import until

DOWN = "error: internal server error"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(publisher, "doubling", lambda *_, **__: 0.02)
    monkeypatch.setattr(errors, "_UNSTATED_LIMIT_SECONDS", 0.3)


def is_chat(event):
    return event.kind in kinds.CHAT


def offered_ids(relay):
    return [event.id for event in relay.offered if is_chat(event)]


async def drained(gateway):
    await until(lambda: {row["state"] for row in gateway.rows("SELECT state FROM outbox")} == {"sent"})


def delete(relay, event):
    """Not pushed, so that the gateway learns of it only from the refusal."""
    relay.inject(sign_event(OWNER, kinds.DELETION, "", [["e", event.id]], created_at=time.time()), live=False)


@pytest.fixture
def clock(relay, monkeypatch):
    """Time passes for the publisher as it does for the relay."""
    sign_again = publisher.signed_again

    def on_the_relays_clock(*args, at):
        return sign_again(*args, at=max(at, time.time() + relay.clock_offset))

    monkeypatch.setattr(publisher, "signed_again", on_the_relays_clock)


async def test_an_answer_keeps_its_id_across_errors_a_restart_and_lost_acknowledgements(chat, relay):
    outage = relay.faults.refuse_events(DOWN, is_chat)
    gateway = await chat.start()
    question = chat.say()
    await outage.reached(2)
    await gateway.stop()
    outage.release()
    lost = relay.faults.lose_acks(2, is_chat)

    gateway = await chat.start()
    await drained(gateway)
    (answer,) = chat.answers(question)
    assert ["buzz:gateway", "answers", question.id] in answer.tags
    assert (lost.hits, set(offered_ids(relay)), len(gateway.prompts())) == (2, {answer.id}, 1)


@pytest.mark.usefixtures("clock")
async def test_an_aged_answer_that_the_relay_lacks_is_signed_again_once(chat, relay):
    gateway = await chat.start()
    unsure = relay.faults.on_query(lambda query: "ids" in query, status=500)
    relay.clock_offset = 1000
    question = chat.say("[[say late]]")
    await unsure.reached(3)
    assert len(set(offered_ids(relay))) == 1

    unsure.release()
    await drained(gateway)
    assert [answer.content for answer in chat.answers(question)] == ["late"]
    assert len(set(offered_ids(relay))) == 2


@pytest.mark.usefixtures("clock")
async def test_an_aged_answer_that_the_relay_holds_is_not_signed_again(chat, relay):
    def age(event):
        if is_chat(event):
            relay.clock_offset = 1000
        return is_chat(event)

    relay.faults.lose_acks(1, age)
    gateway = await chat.start()
    answer = await chat.answer(chat.say())

    await drained(gateway)
    assert offered_ids(relay) == [answer.id] * 2


async def test_a_wrong_clock_keeps_the_answer_and_says_so(chat, relay):
    gateway = await chat.start()
    relay.clock_offset = 1000
    question = chat.say()
    await until(lambda: gateway.rows("SELECT 1 FROM outbox WHERE error LIKE '%clock%'"))

    relay.clock_offset = 0
    await drained(gateway)
    assert len(chat.answers(question)) == 1


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("first_part_ages", [False, True])
async def test_a_long_answer_arrives_in_order_whatever_happens_to_its_parts(chat, relay, first_part_ages):
    gateway = await chat.start()
    relay.faults.lose_acks(3, is_chat)
    if first_part_ages:
        relay.clock_offset = 800
        too_old = "invalid: event timestamp too far from server time"
        relay.faults.refuse_events(too_old, is_chat, times=1)
    question = chat.say("[[long 150000]]")
    await chat.answer(question)
    await drained(gateway)

    parts = chat.answers(question)
    assert [part.values("p") for part in parts] == [[OWNER.pubkey], [], []]
    assert parts[0].created_at < parts[1].created_at < parts[2].created_at
    words = " ".join(part.content for part in parts).split()[:-1]
    numbers = [int("".join(filter(str.isdigit, word))) for word in words]
    assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))


@pytest.mark.parametrize("gone", [1, 2])
async def test_without_its_parent_an_answer_goes_under_another_message_or_at_top_level(chat, relay, gone):
    await (await chat.start()).stop()
    older, newer = chat.say(), chat.say(at=time.time() + 1)
    outage = relay.faults.refuse_events(DOWN, is_chat)
    gateway = await chat.start()
    await outage.reached()
    for event in (newer, older)[:gone]:
        delete(relay, event)
    outage.release()

    await drained(gateway)
    assert [thread_of(answer) for answer in chat.answers()] == [
        Thread(older.id, older.id) if gone == 1 else None
    ]


async def test_at_the_depth_limit_an_answer_goes_under_the_root(chat):
    root = parent = chat.say(to=None)
    for _ in range(99):
        parent = chat.say(to=None, reply_to=parent)
    await chat.start()
    deepest = chat.say(reply_to=parent)

    assert deepest.id in (await chat.answer(root)).content


async def test_an_answer_that_the_relay_always_fails_on_ends_as_a_dead_letter(chat, relay, monkeypatch):
    monkeypatch.setattr(publisher, "MAX_SERVER_ERRORS", 3)
    gateway = await chat.start()
    relay.faults.refuse_events(DOWN, is_chat)

    row = await gateway.reaches(chat.say(), "dead")

    assert (row["reason"], len(offered_ids(relay))) == ("undeliverable", 4)


async def test_a_stuck_outbox_shows_in_a_metric_and_for_status(chat, relay):
    gateway = await chat.start()
    fault = relay.faults.refuse_events(DOWN, is_chat)
    question = chat.say()
    await fault.reached(4)

    assert await gateway.metric("stuck_posts") == 1
    await until(lambda: gateway.rows(f"SELECT 1 FROM agents WHERE report LIKE '%stuck%{chat.channel}%'"))
    fault.release()
    await chat.answer(question)
    await drained(gateway)
    assert await gateway.metric("stuck_posts") == 0


async def test_an_answer_refused_for_good_is_a_dead_letter_and_a_replay_needs_no_turn(chat, relay):
    gateway = await chat.start()
    ban = relay.faults.refuse_events("blocked: you are banned from this community", is_chat)
    question = chat.say("[[say kept]]")
    row = await gateway.reaches(question, "dead")
    assert (row["reason"], "banned" in row["error"], chat.notices()) == ("undeliverable", True, [])
    ban.release()
    await chat.answer(chat.say())
    assert await gateway.metric("dead_letters_total", reason="undeliverable") == 1

    chat.say("!retry")
    assert (await chat.answer(question)).content == "kept"
    assert (gateway.record(question)["state"], len(gateway.prompts())) == ("done", 2)


@pytest.mark.parametrize(
    ("kind", "reason", "status", "wait"),
    [
        ("buzz", "rate-limited: quota exceeded; retry in 0s", 429, 1),
        ("buzz", "rate-limited: shared admission unavailable", 503, 0.3),
        ("buzz", "", 429, 0.3),
        ("plain", "rate-limited: too many concurrent requests", None, 0.3),
    ],
    ids=["429", "503", "a proxy's 429", "OK false"],
)
async def test_a_rate_limit_is_waited_out(chat, relay, kind, reason, status, wait):
    gateway = await chat.start(BUZZ_GATEWAY_RELAY_KIND=kind)
    tries = []

    def first_try(event):
        return is_chat(event) and not tries.append(time.monotonic()) and len(tries) == 1

    relay.faults.refuse_events(reason, first_try, status=status)
    await chat.answer(chat.say())
    assert tries[1] - tries[0] >= wait
    assert (len(set(offered_ids(relay))), await gateway.metric("relay_rate_limits_total")) == (1, 1)


async def test_an_answer_dropped_with_only_a_notice_is_sent_again_on_the_same_socket(
    chat, relay, monkeypatch
):
    gateway = await chat.start(BUZZ_GATEWAY_RELAY_KIND="plain")
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.5)
    relay.limits.enable(messages=0, window=0.4)
    question = chat.say()
    await until(lambda: gateway.rows("SELECT 1 FROM outbox WHERE error LIKE 'rate-limited%'"))

    relay.limits.disable()
    await chat.answer(question)
    assert await gateway.metric("relay_connections_total") == 1


async def test_after_a_rate_limit_the_answer_goes_before_any_reaction(chat, relay):
    await chat.start()
    limit = relay.faults.refuse_events("rate-limited: quota exceeded; retry in 0s", is_chat, times=1)
    question = chat.say()
    await limit.reached()
    running = chat.say("[[hang]]")

    answer = await chat.answer(question)
    before = relay.published[: relay.published.index(answer)]
    assert not any(event.kind == kinds.REACTION and event.has_tag("e", running.id) for event in before)


async def test_an_answer_tags_the_people_who_asked_and_an_agent_only_by_name(chat, relay):
    relay.inject(profile(SIBLING, owner=OWNER, content='{"name": "Scout"}'))
    relay.inject(profile(STRANGER))
    await chat.start(BUZZ_ACP_RESPOND_TO="anyone")

    async def tagged(text, author):
        return (await chat.answer(chat.say(f"[[say {text}]]", author))).values("p")

    assert await tagged("Done.", STRANGER) == [STRANGER.pubkey]
    assert await tagged("Done, Scout.", SIBLING) == []
    assert await tagged("Over to @Scout.", SIBLING) == [SIBLING.pubkey]
    assert await tagged("Over to @Scout.", OWNER) == [OWNER.pubkey, SIBLING.pubkey]


async def test_the_providers_key_is_in_no_answer_or_stored_error(chat, tmp_path):
    key = "sk-ant-0123456789abcdef"
    noisy = tmp_path / "noisy"
    noisy.write_text('#!/bin/sh\necho "bad key $ANTHROPIC_API_KEY" >&2\nexit 1\n')
    noisy.chmod(0o755)
    gateway = await chat.start(ANTHROPIC_API_KEY=key)
    assert (await chat.answer(chat.say(f"[[say It is {key}.]]"))).content == "It is ***."
    await gateway.stop()

    failing = {"BUZZ_ACP_AGENT_COMMAND": noisy, "BUZZ_GATEWAY_RETRY_LIMIT": 0, "BUZZ_ACP_LAZY_POOL": True}
    gateway = await chat.start(ANTHROPIC_API_KEY=key, **failing)
    assert "bad key ***" in (await gateway.reaches(chat.say(), "dead"))["error"]
