"""`send_direct_message`."""

import pytest

from gateway.model.states import Trust
from gateway.nostr import kinds
from gateway.nostr.keys import npub


async def test_a_dm_is_opened_once_and_its_reader_is_notified(chat):
    await chat.owner.add_member(chat.home, chat.stranger.keys, "member")
    await chat.stranger.set_profile(name="Ann Lee")
    await chat.rediscover()
    ann = chat.stranger.pubkey

    for number, to in enumerate((ann, f"nostr:{npub(ann)}", "@ann lee", ann)):
        await chat.do("send_direct_message", to=to, text=f"note {number % 3}")

    dm = await chat.stranger.open_dm(chat.keys)
    events = await chat.stranger.query({"kinds": [9], "#h": [dm], "#p": [ann]})
    assert sorted(event.content for event in events) == ["note 0", "note 1", "note 2"]
    assert await chat.posted() == []


async def test_a_name_cannot_be_taken_to_get_somebody_elses_message(chat):
    await chat.owner.add_member(chat.home, chat.stranger.keys, "member")
    for person in (chat.owner, chat.stranger):
        await person.set_profile(name="Owner")
    await chat.rediscover()

    assert (await chat.do("send_direct_message", to="Owner", text="hello"))["to"] == chat.owner.pubkey


@pytest.mark.parametrize(
    ("to", "text", "words"),
    [("Sam", "hi", "No single member"), ("", "hi", "No single member"), ("owner", " ", "empty")],
)
async def test_a_bad_call_opens_nothing(faulty_chat, relay, to, text, words):
    chat = faulty_chat
    await chat.owner.add_member(chat.home, chat.stranger.keys, "member")
    for person in (chat.owner, chat.stranger):
        await person.set_profile(name="Sam")
    await chat.rediscover()

    assert words in await chat.refusal("send_direct_message", to=to, text=text)
    assert [event for event in relay.offered if event.kind == kinds.OPEN_DM] == []


async def test_only_a_turn_that_stays_fully_trusted_may_send_one(faulty_chat, relay):
    def lose_trust(event):
        if event.kind == kinds.OPEN_DM:
            chat.scope.trust = Trust.LISTED

    chat = faulty_chat
    relay.faults.refuse_events("never", lose_trust)
    for _ in range(2):
        assert "cannot send direct" in await chat.refusal("send_direct_message", to="owner", text="hi")

    assert [event.kind for event in relay.offered if event.pubkey == chat.keys.pubkey] == [kinds.OPEN_DM]
