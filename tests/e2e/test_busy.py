"""Batches, and messages that meet a running turn."""

import pytest

from gateway.acp.prompt import Prompt
from gateway.model.changes import Queued
from gateway.nostr.attestation import attest
from gateway.nostr.threads import thread_of
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER
from tests.support.turns import Hold, busy, named
from tests.support.waiting import until

HANDLING = "BUZZ_ACP_MULTIPLE_EVENT_HANDLING"
STEER = "_session/steering"
WITH_STRANGER = {"BUZZ_ACP_RESPOND_TO": "allowlist", "BUZZ_ACP_RESPOND_TO_ALLOWLIST": STRANGER.pubkey}


def ids(events):
    return [event.id for event in events]


async def test_batches_hold_fifty_from_one_place_and_the_longest_waiting_goes_first(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start(**{HANDLING: "queue"}, SCRIPTED_STEERING=1)
    root = await busy(chat, gateway, f"{hold}")
    in_thread = [chat.say(reply_to=root)]
    top = [chat.say() for _ in range(52)]
    in_thread.append(chat.say(reply_to=root))
    await gateway.reaches(in_thread[-1], "queued")

    hold.release()

    await chat.answer(top[-1])
    assert list(map(named, chat.answers())) == [[root.id], ids(in_thread), ids(top[:50]), ids(top[50:])]


async def test_a_batch_holds_a_mebibyte_of_text(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start()
    await busy(chat, gateway, f"{hold}")
    large = [chat.say("x" * 2**16) for _ in range(17)]
    await gateway.reaches(large[-1], "queued")

    hold.release()

    await chat.answer(large[-1])
    assert list(map(named, chat.answers()))[1:] == [ids(large[:16]), ids(large[16:])]


async def test_a_burst_while_the_worker_starts_is_one_batch(chat, tmp_path):
    gate = Hold(tmp_path)
    gateway = await chat.start(BUZZ_ACP_LAZY_POOL=True, SCRIPTED_START_GATE=gate.path)
    burst = [chat.say()]
    await gateway.reaches(burst[0], "running")
    burst += [chat.say(), chat.say()]
    await gateway.reaches(burst[-1], "queued")

    gate.release()

    assert named(await chat.answer(burst[-1])) == ids(burst)


async def test_a_warm_session_is_prompted_after_one_commit_and_no_request(chat, monkeypatch):
    gateway = await chat.start(BUZZ_ACP_CONTEXT_MESSAGE_LIMIT=0)
    await chat.answer(chat.say())
    await until(lambda: gateway.runner.scheduler.is_idle)
    store, steps = gateway.runner.store, []
    run, begin = store.run, Prompt.__init__

    def noting_run(work, *arguments, **options):
        if work.__module__.startswith(
            ("gateway.turns", "gateway.store.conversations", "gateway.store.backlog")
        ):
            steps.append(work.__name__)
        return run(work, *arguments, **options)

    monkeypatch.setattr(store, "run", noting_run)
    store.listen(Queued, lambda queued: queued.arrivals and steps.append("stored"))
    monkeypatch.setattr(Prompt, "__init__", lambda *a, **k: steps.append("prompt") or begin(*a, **k))
    await chat.settle()
    requests = chat.relay.faults.on_query(hang=True)
    steps.clear()

    await chat.answer(chat.say())

    assert steps[: steps.index("prompt")] == ["claim", "stored"]
    assert requests.hits == 0


@pytest.mark.parametrize(("transport", "method"), [("1", STEER), ("goose", "_goose/unstable/session/steer")])
async def test_only_a_message_from_the_same_place_is_steered_in(chat, tmp_path, transport, method):
    hold, gateway = Hold(tmp_path), await chat.start(SCRIPTED_STEERING=transport)
    first = await busy(chat, gateway, f"{hold}")
    elsewhere, follow_up = chat.say(reply_to=chat.say(to=None)), chat.say()
    await until(lambda: gateway.received(method))

    hold.release()

    await chat.answer(elsewhere)
    assert list(map(named, chat.answers())) == [ids([first, follow_up]), [elsewhere.id]]


async def test_a_message_that_comes_before_goose_offers_steering_is_steered_in(chat):
    gateway = await chat.start(SCRIPTED_STEERING="goose")
    root = chat.say(to=None)
    history = chat.relay.faults.on_query(lambda wanted: "#e" in wanted, hang=True)
    chat.say("[[hang]]", reply_to=root)
    await history.reached()
    follow_up = chat.say(reply_to=root)
    await until(lambda: gateway.record(follow_up))

    history.release()

    await gateway.reaches(follow_up, "running")


async def test_an_agent_that_cannot_be_steered_finishes_its_turn_first(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start()
    first = await busy(chat, gateway, f"{hold}")
    second = chat.say()
    await gateway.reaches(second, "queued")

    hold.release()

    await chat.answer(second)
    assert list(map(named, chat.answers())) == [[first.id], [second.id]]
    assert gateway.received(STEER) == gateway.received("session/cancel") == []


@pytest.mark.parametrize(
    ("ending", "state", "attempts"),
    [
        ("[[error auth]]", "dead", 1),
        ("[[crash]]", "queued", 1),
        ("[[error quota]]", "queued", 0),
        ("stop", "queued", 0),
        ("!cancel", "cancelled", 0),
    ],
)
async def test_a_steered_message_shares_the_fate_of_its_turn(chat, tmp_path, ending, state, attempts):
    hold, gateway = Hold(tmp_path), await chat.start(SCRIPTED_STEERING=1, BUZZ_GATEWAY_RETRY_DELAY=100)
    first = await busy(chat, gateway, f"{hold} {ending}")
    steered = chat.say()
    await until(lambda: gateway.received(STEER))

    if ending == "stop":
        await gateway.stop()
    elif ending == "!cancel":
        chat.say(ending)
    else:
        hold.release()

    assert [(await gateway.reaches(each, state))["attempts"] for each in (first, steered)] == [attempts] * 2


async def test_follow_ups_that_race_with_the_ends_of_turns_are_each_answered_once(chat):
    gateway = await chat.start(SCRIPTED_STEERING=1)
    questions = []
    for _ in range(25):
        questions.append(question := chat.say())
        await until(lambda: gateway.record(question), interval=0)

    await until(lambda: len([each for answer in chat.answers() for each in named(answer)]) >= 25)
    await until(lambda: gateway.runner.scheduler.is_idle)
    assert sorted(each for answer in chat.answers() for each in named(answer)) == sorted(ids(questions))


async def test_a_steer_that_comes_too_late_is_the_next_batch(chat, tmp_path, monkeypatch):
    hold, gateway = Hold(tmp_path), await chat.start(SCRIPTED_STEERING=1)
    first, steer = await busy(chat, gateway, f"{hold}"), Prompt.steer

    async def late(prompt, blocks):
        hold.release()
        await prompt.result()
        return await steer(prompt, blocks)

    monkeypatch.setattr(Prompt, "steer", late)
    second = chat.say()

    await chat.answer(second)
    assert list(map(named, chat.answers())) == [[first.id], [second.id]]


@pytest.mark.parametrize(("handling", "author"), [("interrupt", STRANGER), ("owner-interrupt", OWNER)])
async def test_a_newer_request_replaces_the_running_one(chat, handling, author):
    gateway, root = await chat.start(**{HANDLING: handling}, **WITH_STRANGER), chat.say(to=None)
    first = await busy(chat, gateway, "[[hang]]", reply_to=root)

    second = chat.say("[[say New.]]", author, reply_to=root)

    assert first.id in await gateway.prompted(second)
    assert "cut short by a newer request" in gateway.prompts()[1]
    assert (await chat.answer(second)).content == "New."
    assert (gateway.record(first)["state"], gateway.record(first)["attempts"]) == ("done", 0)


async def test_the_owner_goes_ahead_of_a_top_level_job_that_they_interrupt(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start(**{HANDLING: "owner-interrupt"}, **WITH_STRANGER)
    first = await busy(chat, gateway, f"{hold}", author=STRANGER)

    second = chat.say()
    assert named(await chat.answer(second)) == [second.id]
    hold.release()

    assert named(await chat.answer(first)) == [first.id]


@pytest.mark.parametrize("handling", ["steer", "queue", "interrupt"])
async def test_two_peoples_top_level_jobs_each_get_their_own_answer(chat, tmp_path, handling):
    hold = Hold(tmp_path)
    gateway = await chat.start(**{HANDLING: handling}, **WITH_STRANGER, SCRIPTED_STEERING=1)
    first = await busy(chat, gateway, f"{hold}")
    second, third = chat.say(author=STRANGER), chat.say(author=SIBLING, tags=[attest(OWNER, SIBLING.pubkey)])
    await gateway.reaches(third, "queued")

    hold.release()

    assert [named(await chat.answer(each)) for each in (first, second, third)] == [
        [first.id],
        [second.id],
        [third.id],
    ]
    assert len(gateway.prompts()) == 3


async def test_a_reply_to_a_running_top_level_message_steers_it_and_keeps_it_in_that_thread(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start(**WITH_STRANGER, SCRIPTED_STEERING=1)
    first = await busy(chat, gateway, f"{hold}")
    reply = chat.say(author=STRANGER, reply_to=first)
    await until(lambda: gateway.received(STEER))
    later = chat.say()
    await gateway.reaches(later, "queued")

    hold.release()

    await chat.answer(later)
    assert list(map(named, chat.answers())) == [ids([first, reply]), [later.id]]
    assert thread_of(chat.answers()[0]).root == first.id


async def test_neither_another_author_nor_another_place_interrupts_the_owner(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start(**{HANDLING: "owner-interrupt"}, **WITH_STRANGER)
    first = await busy(chat, gateway, f"{hold}")
    chat.say(author=STRANGER)
    chat.say(reply_to=first)
    await chat.settle()

    hold.release()

    assert named(await chat.answer(first)) == [first.id]
    assert gateway.received("session/cancel") == []


async def test_drop_refuses_what_meets_a_turn_and_does_not_retry(chat, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start(BUZZ_ACP_DEDUP="drop")
    first = await busy(chat, gateway, f"{hold} [[error server]]")

    assert (await gateway.reaches(chat.say(), "refused"))["reason"] == "busy"
    hold.release()
    assert (await gateway.reaches(first, "dead"))["attempts"] == 1


async def test_a_long_turn_gets_a_card_that_wakes_nobody_and_shrinks_at_the_end(chat, relay, tmp_path):
    hold, gateway = Hold(tmp_path), await chat.start(BUZZ_GATEWAY_PROGRESS_AFTER=0.1)
    question = await busy(chat, gateway, f"{hold}")
    card = await chat.notice(question)
    hold.release()
    await chat.answer(question)

    await relay.wait_for(
        lambda event: event.has_tag("e", card.id) and event.content.startswith("✅ Finished")
    )
    assert (chat.notices(author=AGENT), card.values("p")) == ([card], [])
