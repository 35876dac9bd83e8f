"""The owner's commands."""

import time

import pytest

from gateway.config.sources import Sources
from gateway.nostr import kinds
from gateway.nostr.attestation import attest
from gateway.relay import profiles
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, message, profile
from tests.support.waiting import until


async def obeyed(chat, text, **options):
    return (await chat.notice(chat.say(text, **options))).content


async def obeyed_late(chat, gateway, text, *, at):
    """A command that only catching up finds."""
    command = chat.relay.inject(message(OWNER, text, channel=chat.channel, at=at), live=False)
    gateway.runner._feed.refresh()
    return (await chat.notice(command)).content


@pytest.mark.parametrize(("message_skew", "command_skew"), [(30, 0), (0, -30)])
async def test_a_live_cancel_takes_what_arrived_before_it_whatever_the_dates(
    chat, message_skew, command_skew
):
    gateway = await chat.start()
    await gateway.prompted(running := chat.say("[[hang]]", at=time.time() + message_skew))

    assert "Cancelled" in await obeyed(chat, "!cancel", at=time.time() + command_skew)
    await gateway.reaches(running, "cancelled")


async def test_cancel_stops_the_running_turn_and_leaves_what_was_waiting_or_sent_later(chat):
    gateway = await chat.start(BUZZ_ACP_MULTIPLE_EVENT_HANDLING="queue")
    assert "nothing to cancel" in await obeyed(chat, "!cancel")
    running = chat.say(
        "[[hang]]", at=time.time() + 1
    )  # Catching up reads nothing from before the first start.
    await gateway.prompted(running)
    assert "nothing to cancel" in await obeyed_late(chat, gateway, "!cancel", at=running.created_at - 1)

    waiting = chat.say(at=running.created_at)
    assert "Cancelled" in await obeyed(chat, "!cancel", at=running.created_at)
    assert (await chat.answer(waiting)).content == f"answered {waiting.id}"
    assert (gateway.record(running)["state"], gateway.record(running)["reason"]) == ("cancelled", "owner")
    assert len(gateway.received("session/cancel")) == 1


async def test_within_one_second_cancel_takes_what_came_before_it_however_often_it_is_repeated(chat):
    gateway = await chat.start()
    await obeyed(chat, "!pause")
    now = time.time()
    before, cancel, after = chat.say(at=now), chat.say("!cancel", at=now), chat.say(at=now)
    chat.relay.inject(cancel)
    await chat.settle()
    await gateway.stop()

    gateway = await chat.start()
    await chat.settle()
    assert [gateway.record(event)["state"] for event in (before, after)] == ["cancelled", "queued"]
    assert len(chat.notices(cancel)) == 1


async def test_rotate_starts_a_fresh_session_and_that_sticks_across_a_restart(chat):
    gateway = await chat.start(SCRIPTED_RESUME=1)
    for _ in range(2):
        await chat.answer(chat.say())
    assert "fresh session" in await obeyed(chat, "!rotate")
    await gateway.reaches(chat.say(), "done")
    assert len(gateway.received("session/new")) == 2
    await obeyed(chat, "!rotate")
    await gateway.stop()

    gateway = await chat.start(SCRIPTED_RESUME=1)
    await chat.answer(chat.say())
    assert (len(gateway.received("session/new")), gateway.received("session/resume")) == (3, [])


async def test_shutdown_is_confirmed_and_acts_once_and_one_from_before_the_start_is_ignored(chat):
    gateway = await chat.start()
    shutdown = chat.say("!shutdown")
    await until(gateway.task.done)
    await gateway.end()
    stale = chat.say("!shutdown", at=Sources().started_at - 1)

    gateway = await chat.start(BUZZ_ACP_REPLAY_FLOOR=stale.created_at)
    assert (await gateway.reaches(stale, "done"))["reason"] == "stale_command"
    await chat.answer(chat.say())
    assert [notice.content for notice in chat.notices()] == ["👋 Shutting down."]
    assert chat.notices(shutdown)


async def test_a_pause_keeps_messages_across_a_restart_until_resume(chat):
    gateway = await chat.start()
    assert "Paused" in await obeyed(chat, "!pause")
    question = chat.say()
    await gateway.reaches(question, "queued")
    await gateway.stop()

    gateway = await chat.start()
    assert "Waiting (paused). Messages: 0 in progress, 1 waiting" in await obeyed(chat, "!status")
    assert gateway.prompts() == []
    assert "Resumed" in await obeyed(chat, "!resume")
    await chat.answer(question)


async def test_live_pauses_and_resumes_count_in_order_of_arrival(chat):
    await chat.start()
    for text, skew in (("!pause", 300), ("!resume", 0), ("!pause", -30), ("!resume", -60)):
        assert text[1:].title() in await obeyed(chat, text, at=time.time() + skew)
    await chat.answer(chat.say())


async def test_a_pause_that_catching_up_finds_never_beats_a_resume_that_may_be_newer(chat):
    floor = {"BUZZ_ACP_REPLAY_FLOOR": int(time.time() - 60)}
    gateway = await chat.start(**floor)
    resume = chat.say("!resume")
    await chat.notice(resume)
    await gateway.stop()
    missed = [chat.say("!pause", at=resume.created_at + skew) for skew in (-30, 0, 300)]

    gateway = await chat.start(**floor)
    for pause in missed:
        assert "changes nothing" in (await chat.notice(pause)).content
    await chat.answer(chat.say())
    assert "Paused" in await obeyed_late(chat, gateway, "!pause", at=time.time() + 2)
    assert "changes nothing" in await obeyed_late(chat, gateway, "!resume", at=resume.created_at - 1)


async def test_retry_runs_this_conversations_dead_letters_and_status_counts_them(chat, tmp_path):
    elsewhere = chat.relay.create_channel(owner=OWNER, bots=[AGENT])
    gateway = await chat.start(BUZZ_GATEWAY_DAILY_TURNS=1000, BUZZ_GATEWAY_DAILY_USD=5)
    assert "no dead letters" in await obeyed(chat, "!retry")
    here, there = (
        chat.say(f"[[error model until {tmp_path}/ok]]", channel=each) for each in (None, elsewhere)
    )
    for event in (here, there):
        await gateway.reaches(event, "dead")
    status = await obeyed(chat, "!status")
    assert all(words in status for words in ("2 in dead letters", "of 1,000 turns", "of $5.00"))

    (tmp_path / "ok").touch()
    assert "1 message again" in await obeyed(chat, "!retry")
    await chat.answer(here)
    assert gateway.record(there)["state"] == "dead"


async def test_commands_follow_either_name_and_work_even_if_nobody_is_answered(chat):
    chat.relay.inject(profile(AGENT, content='{"display_name": "Ada of Ops"}'))
    forum = chat.relay.create_channel(owner=OWNER, bots=[AGENT], type="forum")
    gateway = await chat.start(BUZZ_ACP_DISPLAY_NAME="Night Shift", BUZZ_ACP_RESPOND_TO="nobody")
    for text in ("!help", "@Ada of Ops !help", "@Night Shift !help"):
        help_text = await obeyed(chat, text)
    for name in ("cancel", "rotate", "shutdown", "status", "pause", "resume", "retry"):
        assert f"`!{name}`" in help_text
    post = chat.say(channel=forum, kind=kinds.FORUM_POST, to=None)
    comment = chat.say("!status", channel=forum, kind=kinds.FORUM_COMMENT, reply_to=post)
    assert (await chat.notice(comment)).kind == kinds.FORUM_COMMENT
    assert gateway.prompts() == []


async def test_a_new_name_is_learnt_without_a_reconnect(chat, monkeypatch):
    monkeypatch.setattr(profiles, "_RETRY_SECONDS", 0)
    gateway = await chat.start()
    chat.relay.inject(profile(AGENT, content='{"name": "Ada of Ops"}'))
    await chat.settle()
    await until(lambda: gateway.runner.community.own_names)
    assert "Running" in await obeyed(chat, "@Ada of Ops !status")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("!pause", {"author": SIBLING, "tags": [attest(OWNER, SIBLING.pubkey)]}),
        ("!pause", {"author": STRANGER}),
        ("!pause", {"to": None}),
        ("@Other !pause", {"tags": [["p", SIBLING.pubkey]]}),
    ],
    ids=["a sibling's", "a guest's", "untagged", "for another agent"],
)
async def test_any_other_command_is_ordinary_text(chat, text, options):
    await chat.start(BUZZ_ACP_RESPOND_TO="anyone", BUZZ_ACP_SUBSCRIBE="all")
    await chat.answer(chat.say(text, **options))
    assert chat.notices() == []
