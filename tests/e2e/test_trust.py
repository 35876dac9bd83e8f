"""Rights follow content from agent to agent, and access that is taken away is gone."""

import time

import pytest

from gateway.gate import verdicts
from gateway.nostr import kinds
from gateway.nostr.attestation import attest
from gateway.nostr.markers import FOR_TAG, written_for
from tests.support.people import OWNER, SIBLING, STRANGER, keys_for, profile
from tests.support.turns import sessions_prompted


def listing(*people):
    keys = ",".join(each.pubkey for each in people)
    return {"BUZZ_ACP_RESPOND_TO": "allowlist", "BUZZ_ACP_RESPOND_TO_ALLOWLIST": keys}


async def test_every_post_and_edit_of_a_guests_turn_is_marked_and_not_attested(chat):
    await chat.start(BUZZ_ACP_RESPOND_TO="anyone")
    for_owner = await chat.answer(chat.say())
    edit = f'[[tool edit_message {{"message_id": "{for_owner.id}", "text": "new"}}]]'

    await chat.answer(chat.say(f'[[tool send_message {{"text": "hi"}}]] {edit} [[only done]]', STRANGER))
    await chat.relay.wait_for(lambda event: event.content == "done")

    marks = [
        (event.content, written_for(event), bool(event.value("auth")))
        for event in chat.relay.published
        if event.content in (for_owner.content, "hi", "new", "done")
    ]
    assert marks == [
        (for_owner.content, [], True),
        *((text, ["guest"], False) for text in ("hi", "new", "done")),
    ]


async def test_a_siblings_message_has_the_trust_that_it_was_written_with(chat):
    chat.relay.inject(profile(SIBLING, owner=OWNER))
    gateway = await chat.start()
    for marks, state, trust in [
        ([], "done", "sibling"),
        (["listed"], "done", "listed"),
        (["workflow"], "done", "workflow"),
        (["guest"], "refused", None),
        (["owner"], "refused", None),
        (["listed", "listed"], "refused", None),
    ]:
        said = chat.say(author=SIBLING, tags=[[*FOR_TAG, mark] for mark in marks])
        assert (await gateway.reaches(said, state))["trust"] == trust


async def test_what_was_written_for_a_guest_is_untrusted_in_history(chat):
    gateway = await chat.start()
    root = chat.say("root", to=None)
    tags = [attest(OWNER, SIBLING.pubkey)]
    chat.say("for the owner", SIBLING, to=None, reply_to=root, tags=tags)
    chat.say("for a guest", SIBLING, to=None, reply_to=root, tags=[*tags, [*FOR_TAG, "guest"]])

    prompt = await gateway.prompted(chat.say(reply_to=root))

    standings = [
        line.split()[1] for line in prompt.splitlines() if "for the owner" in line or "for a guest" in line
    ]
    assert sorted(standings) == ["[allowed]", "[untrusted]"]


@pytest.mark.parametrize("settings", [listing(STRANGER), {"BUZZ_ACP_RESPOND_TO": "anyone"}])
async def test_the_deny_list_beats_everything_but_the_owner(chat, settings):
    denied = ",".join(each.pubkey for each in (OWNER, SIBLING, STRANGER))
    gateway = await chat.start(**settings, BUZZ_GATEWAY_DENYLIST=denied)

    for said in (chat.say(author=STRANGER), chat.say(author=SIBLING, tags=[attest(OWNER, SIBLING.pubkey)])):
        assert (await gateway.reaches(said, "refused"))["reason"] == "denied"
    await chat.answer(chat.say())


async def test_a_sibling_is_looked_up_again_once_its_verdict_has_lapsed(chat, monkeypatch):
    chat.relay.inject(profile(SIBLING, owner=OWNER))
    gateway = await chat.start()
    await chat.answer(chat.say(author=SIBLING))
    lookups = gateway.runner._lookups

    monkeypatch.setattr(lookups, "_clock", lambda: time.monotonic() + verdicts.SIBLING_SECONDS)
    await chat.answer(chat.say(author=SIBLING))
    chat.relay.inject(profile(SIBLING, at=time.time() + 1))
    monkeypatch.setattr(lookups, "_clock", lambda: time.monotonic() + 2 * verdicts.SIBLING_SECONDS)

    assert (await gateway.reaches(chat.say(author=SIBLING), "refused"))["reason"] == "not_sibling"


async def test_waiting_messages_are_judged_by_the_settings_of_their_turn(chat):
    stays, new_owner = keys_for("stays listed"), keys_for("new owner")
    chat.relay.inject(profile(SIBLING, owner=OWNER))
    gateway = await chat.start(**listing(STRANGER, stays))
    await chat.notice(chat.say("!pause"))
    *former, kept = [chat.say(author=each) for each in (STRANGER, OWNER, SIBLING, stays)]
    for each in (*former, kept):
        await gateway.reaches(each, "queued")
    await gateway.stop()

    gateway = await chat.start(**listing(stays), BUZZ_ACP_AGENT_OWNER=new_owner.pubkey, BUZZ_AUTH_TAG="")
    chat.say("!resume", new_owner)

    await chat.answer(kept)
    assert [(await gateway.reaches(each, "dead"))["reason"] for each in former] == ["not_admitted"] * 3
    assert len(gateway.prompts()) == 1


async def test_what_a_key_passes_on_for_others_is_neither_its_command_nor_its_approval(chat):
    gateway = await chat.start(BUZZ_ACP_PERMISSION_MODE="default", BUZZ_GATEWAY_ADMINS=SIBLING.pubkey)
    question = chat.say("[[ask rm -r build]]")
    asking, for_guest = await chat.notice(question), [*FOR_TAG, "guest"]

    chat.say("!approve", SIBLING, reply_to=asking, tags=[for_guest])
    chat.say("✅", SIBLING, to=None, kind=kinds.REACTION, tags=[["e", asking.id], for_guest])
    pause = chat.say("!pause", SIBLING, tags=[for_guest])
    from_workflow = chat.say("!pause", OWNER, tags=[["buzz:workflow", "true"]])
    await chat.settle()
    chat.say("!deny", SIBLING, reply_to=asking)

    assert (await chat.answer(question)).content == "denied"
    assert gateway.record(pause)["state"] == "refused"
    assert (await gateway.reaches(from_workflow, "done"))["trust"] == "workflow"


@pytest.mark.parametrize("how", ["deleted", "cancelled"])
async def test_a_session_is_replaced_when_a_message_that_it_failed_on_is_withdrawn(chat, how):
    gateway = await chat.start(**listing(STRANGER), BUZZ_GATEWAY_RETRY_DELAY=60)
    await chat.answer(chat.say())
    failed = chat.say("[[error server]]", STRANGER)
    await gateway.prompted(failed)
    await gateway.reaches(failed, "queued")

    if how == "deleted":
        chat.say("", STRANGER, to=None, kind=kinds.DELETION, tags=[["e", failed.id]])
    else:
        chat.say("!cancel", STRANGER)
    await chat.answer(chat.say())

    first, second, third = sessions_prompted(gateway)
    assert first == second != third
