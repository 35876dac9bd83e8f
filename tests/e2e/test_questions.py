"""An agent's question, and the asker's reply."""

from gateway.nostr.attestation import attest
from gateway.outbox import notices
from gateway.turns import questions
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER
from tests.support.waiting import until


async def ask(chat, **options):
    asking = chat.say("[[choose Production, Staging]]", **options)
    return asking, await chat.notice(asking)


async def test_the_asker_answers_by_number_or_in_words_with_no_mention(chat):
    gateway = await chat.start()
    for reply, answer in [("2", "chose Staging"), ("production", "chose Production"), ("skip", "declined")]:
        asking, question = await ask(chat)
        assert "1. Production\n2. Staging" in question.content

        said = chat.say(reply, reply_to=asking, to=None)

        assert (await chat.answer(asking)).content == answer
        assert gateway.record(said)["reason"] == "reply_to_question"
    assert len(gateway.prompts()) == 3


async def test_only_the_asker_answers_and_an_unclear_reply_is_asked_again(chat):
    await chat.start(BUZZ_ACP_RESPOND_TO="anyone")
    asking, question = await ask(chat)

    chat.say("1", STRANGER, reply_to=question, to=None)
    await chat.notice(chat.say("7", reply_to=question, to=None))
    chat.say("2", reply_to=question, to=None)

    assert (await chat.answer(asking)).content == "chose Staging"


async def test_a_question_for_an_agent_is_declined_at_once(chat):
    await chat.start()

    asking = chat.say("[[choose A, B]]", SIBLING, tags=[attest(OWNER, SIBLING.pubkey)])

    assert ((await chat.answer(asking)).content, chat.notices()) == ("declined", [])


async def test_silence_a_cancel_and_a_crash_each_end_a_question(chat):
    gateway = await chat.start(BUZZ_GATEWAY_APPROVAL_TIMEOUT=1)
    asking, question = await ask(chat)
    assert (await chat.notice(question)).content == notices.QUESTION_EXPIRED
    assert (await chat.answer(asking)).content == "declined"
    await gateway.stop()

    gateway = await chat.start(process=True)
    asking, question = await ask(chat)
    chat.say("!cancel", reply_to=asking, to=None)
    assert (await chat.notice(question)).content == notices.QUESTION_WITHDRAWN

    asking, question = await ask(chat)
    await gateway.kill()
    await chat.start()
    assert (await chat.notice(question)).content == notices.QUESTION_WITHDRAWN


async def test_a_question_gives_way_to_other_work_and_its_reply_starts_the_next_turn(chat, monkeypatch):
    monkeypatch.setattr(questions, "GIVE_WAY_SECONDS", 0.1)
    monkeypatch.setattr(questions, "_LOOK_SECONDS", 0.05)
    gateway = await chat.start()
    asking, question = await ask(chat)
    elsewhere = chat.relay.create_channel(STRANGER, bots=[AGENT])

    await chat.answer(chat.say("other work", channel=elsewhere))
    assert (await chat.notice(question)).content == notices.QUESTION_LEFT
    reply = chat.say("Staging", reply_to=asking, to=None)

    await gateway.prompted(reply)
    await until(lambda: gateway.rows("SELECT * FROM approvals") == [])
