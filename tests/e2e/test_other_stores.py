"""One key with two stores: one after the other, as after a restore from backup, or both at once."""

import pytest

from gateway.nostr import kinds
from gateway.nostr.markers import ANSWERS_TAG, POST_TAG
from tests.support.people import AGENT, OWNER, SIBLING
from tests.support.waiting import until


def answer(chat, question, *tags, author=AGENT, **options):
    return chat.say("An answer.", author, reply_to=question, to=None, tags=list(tags), **options)


def asks_for_own_posts(query):
    return query.get("authors") == [AGENT.pubkey] and kinds.MESSAGE in query["kinds"]


async def left_behind(chat, relay):
    """A store with one unfinished message, and a later message that it has never seen."""
    gateway = await chat.start()
    await chat.notice(chat.say("!pause"))
    waiting = chat.say()
    await gateway.reaches(waiting, "queued")
    await gateway.stop()
    return waiting, chat.say()


@pytest.mark.parametrize("kind", ["buzz", "plain"])
async def test_after_a_restore_only_what_has_no_answer_on_the_relay_runs(chat, relay, kind):
    answered = await left_behind(chat, relay)
    newest = answer(chat, answered[1], [*ANSWERS_TAG, *(each.id for each in answered)])
    relay.faults.lag(lambda event: event.id == newest.id)
    untagged, forged = chat.say(), chat.say()
    answer(chat, untagged, [POST_TAG, "progress"])
    answer(chat, forged, [*ANSWERS_TAG, forged.id], author=SIBLING)

    gateway = await chat.start(BUZZ_GATEWAY_RELAY_KIND=kind)
    chat.say("!resume", OWNER)

    for event in (untagged, forged):
        assert (await gateway.reaches(event, "done"))["reason"] == "answered"
    assert [gateway.record(each)["reason"] for each in answered] == ["already_answered"] * 2
    assert await gateway.metric("other_gateway_posts_total") == 0


async def test_a_failed_lookup_runs_the_messages(chat, relay):
    messages = await left_behind(chat, relay)
    answer(chat, messages[1], [*ANSWERS_TAG, *(each.id for each in messages)])
    fault = relay.faults.on_query(asks_for_own_posts, status=500)

    gateway = await chat.start()
    chat.say("!resume")

    for event in messages:
        assert (await gateway.reaches(event, "done"))["reason"] == "answered"
    assert fault.hits == 2


async def test_another_gateways_post_is_noticed_and_ones_own_is_not(chat):
    gateway = await chat.start()
    question = chat.say()
    await chat.answer(question)
    answer(chat, question)  # As a worker that has the key would post.
    answer(chat, question, [POST_TAG, "another"], [*ANSWERS_TAG, question.id])

    await until(lambda: gateway.rows("SELECT 1 FROM agents WHERE report LIKE '%Another gateway%'"))
    assert await gateway.metric("other_gateway_posts_total") == 1
