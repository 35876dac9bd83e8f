"""The main job, on the real process."""

from gateway.nostr.attestation import attested_owner
from gateway.nostr.threads import Thread, thread_of
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, profile


async def test_the_owner_and_a_sibling_are_answered_and_a_stranger_is_refused(chat):
    chat.relay.inject(profile(SIBLING, owner=OWNER))
    chat.relay.inject(profile(STRANGER))
    gateway = await chat.start(process=True)

    question = chat.say("[[say Green.]] a private question")
    answer = await chat.answer(question)
    assert (answer.content, thread_of(answer)) == ("Green.", Thread(question.id, question.id))
    assert answer.values("p") == [OWNER.pubkey]
    assert attested_owner(answer) == OWNER.pubkey

    assert (await chat.answer(chat.say(author=SIBLING))).values("p") == []
    refused = chat.say(author=STRANGER)
    assert (await gateway.reaches(refused, "refused"))["reason"] == "not_sibling"
    assert not any(refused.id in prompt for prompt in gateway.prompts())

    assert await gateway.metric("turns_total", outcome="answered", agent="default") == 2
    assert await gateway.metric("sibling_lookups_total", verdict="sibling") == 1
    assert await gateway.metric("dead_letters_total", reason="auth") == 0
    assert await gateway.metric("inbox_events", state="done") == 2
    assert await gateway.metric("relay_connected") == 1
    assert [(await gateway.get(path))[0] for path in ("/healthz", "/readyz", "/")] == [200, 200, 404]

    await gateway.stop()
    (logged,) = gateway.logs("event_refused")
    assert (logged["level"], logged["author"], logged["event_id"]) == ("info", STRANGER.pubkey, refused.id)
    for private in ("private question", "Green.", AGENT.nsec, AGENT.secret.hex()):
        assert private not in gateway.log_file.read_text()
    assert [event.content for event in chat.relay.published if event.kind == 20001][-1] == "offline"


async def test_an_auth_error_is_a_dead_letter_at_once_and_a_replay_answers_it(chat, tmp_path):
    gateway = await chat.start(process=True)
    question = chat.say(f"[[error auth until {tmp_path}/logged-in]]")
    assert "log in again" in (await chat.notice(question)).content

    (letter,) = await gateway.json("dead-letters", "list")
    assert (letter["reason"], letter["event_ids"], letter["attempts"]) == ("auth", [question.id], 1)
    (tmp_path / "logged-in").touch()
    assert (await gateway.command("dead-letters", "replay", letter["id"]))[0] == 0

    await chat.answer(question)
    first, second = gateway.received("session/prompt")
    assert first["pid"] != second["pid"]
    assert len(chat.notices()) == 1
    assert (await gateway.json("why", question.id[:12]))["state"] == "done"


async def test_a_kill_in_mid_turn_runs_the_turn_again_and_says_so(chat, tmp_path):
    gateway = await chat.start(process=True)
    question = chat.say(f"[[wait {tmp_path}/go]]")
    await gateway.prompted(question)
    await gateway.kill()
    missed = chat.say(reply_to=chat.say("Another thread.", to=None))
    (tmp_path / "go").touch()

    gateway = await chat.start(process=True)
    await chat.answer(question)
    await chat.answer(missed)
    assert "cut short" in gateway.prompts()[1]
    assert gateway.record(question)["attempts"] == 1
    assert len(chat.answers()) == 2
