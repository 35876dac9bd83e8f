"""Talking to an agent as people do: DMs, threads, edits, deletions and forums."""

import time
from functools import partial

from gateway.intake import edits
from gateway.nostr import kinds
from gateway.nostr.attestation import attest
from gateway.nostr.threads import Thread, thread_of
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, keys_for, profile
from tests.support.waiting import until

ATTESTED = [attest(OWNER, SIBLING.pubkey)]


def edit(chat, event, text, author=OWNER, *, to=None, **options):
    return chat.say(text, author, to=to, kind=kinds.EDIT, tags=[["e", event.id]], **options)


def delete(chat, event, author, kind=kinds.DELETION):
    return chat.say("", author, to=None, kind=kind, channel=event.channel, tags=[["e", event.id]])


async def test_a_dm_needs_no_tag_and_a_listed_key_needs_the_setting(chat):
    chat.relay.inject(profile(STRANGER))
    owners, theirs = chat.relay.open_dm(OWNER, AGENT), chat.relay.open_dm(STRANGER, AGENT)
    listing = {"BUZZ_ACP_RESPOND_TO": "allowlist", "BUZZ_ACP_RESPOND_TO_ALLOWLIST": STRANGER.pubkey}
    gateway = await chat.start(**listing)
    await chat.answer(chat.say(channel=owners, to=None))
    await chat.notice(chat.say("!status", channel=owners, to=None))
    await chat.answer(chat.say(author=STRANGER))
    await gateway.reaches(chat.say(author=STRANGER, channel=theirs, to=None), "refused")
    await gateway.stop()

    await chat.start(BUZZ_GATEWAY_ALLOWLIST_DMS=1, **listing)
    await chat.answer(chat.say(author=STRANGER, channel=theirs, to=None))


async def test_a_followed_thread_wakes_the_agent_only_for_a_persons_new_reply(chat):
    gateway = await chat.start(BUZZ_GATEWAY_FOLLOW_THREADS=1, BUZZ_ACP_REPLAY_FLOOR=int(time.time() - 60))
    root, other = (chat.say(to=None, at=time.time() - 20) for _ in range(2))
    old = chat.say(to=None, reply_to=root, at=time.time() - 10)
    answer = await chat.answer(chat.say(reply_to=root))
    unwanted = [
        chat.relay.inject(old),
        chat.say(to=STRANGER, reply_to=answer),
        chat.say(author=STRANGER, to=None, reply_to=answer),
        chat.say(to=SIBLING, reply_to=answer),
        chat.say(to=None, reply_to=other),
    ]
    await chat.answer(chat.say(to=None, reply_to=answer))
    await gateway.stop()

    gateway = await chat.start(BUZZ_GATEWAY_FOLLOW_THREADS=1)
    await chat.answer(chat.say(to=None, reply_to=root))
    assert "Running" in (await chat.notice(chat.say("!status", to=None, reply_to=root))).content
    assert [gateway.record(event) for event in unwanted] == [None] * 5


async def test_an_untagged_reply_wakes_only_the_agent_that_spoke_last(chat):
    gateway = await chat.start(BUZZ_GATEWAY_FOLLOW_THREADS=1)
    root = chat.say()
    await chat.answer(root)
    reply = partial(chat.say, to=None, reply_to=root)
    reply(author=SIBLING, tags=[*ATTESTED, ["buzz:gateway", "notice"]])
    await chat.answer(reply())

    unwanted = [reply(author=SIBLING, tags=ATTESTED), reply(at=time.time() - 1)]
    await chat.answer(reply(to=AGENT))
    await chat.answer(reply())
    await chat.settle()
    await gateway.stop()

    first = reply(at=time.time() + 1)
    unwanted += [reply(author=SIBLING, tags=ATTESTED, at=time.time() + 2), reply(at=time.time() + 3)]
    gateway = await chat.start(BUZZ_GATEWAY_FOLLOW_THREADS=1)
    await chat.answer(first)
    assert [gateway.record(event) for event in unwanted] == [None] * 4


async def test_of_two_answers_that_cross_the_one_that_the_relay_took_last_counts(chat):
    await chat.start(BUZZ_GATEWAY_FOLLOW_THREADS=1)
    root = chat.say(to=None)
    crossing = partial(chat.say, author=SIBLING, to=None, reply_to=root, tags=ATTESTED)
    chat.relay.faults.refuse_events("never", lambda event: event.kind == kinds.MESSAGE and not crossing())

    await chat.answer(chat.say(reply_to=root))
    await chat.answer(chat.say(to=None, reply_to=root))


async def test_in_a_group_dm_the_text_must_name_the_agent(chat):
    group = chat.relay.open_dm(OWNER, AGENT, STRANGER)
    gateway = await chat.start(BUZZ_ACP_DISPLAY_NAME="Scout")
    say = partial(chat.say, channel=group, tags=[["p", STRANGER.pubkey]])

    lunch = say("Lunch?")
    await chat.answer(say("Ask @scout."))
    assert gateway.record(lunch) is None
    assert "Running" in (await chat.notice(say("!status"))).content


async def test_a_read_only_guest_starts_no_turn_and_says_why(chat):
    chat.relay.make_guests_read_only()
    announcements = chat.relay.create_channel(owner=OWNER)
    chat.relay.add_member(announcements, AGENT, "guest")
    gateway = await chat.start()

    question = chat.say(channel=announcements)
    assert (await gateway.reaches(question, "refused"))["reason"] == "read_only"
    assert "no guest post" in str(await gateway.command("why", question.id))
    chat.relay.add_member(announcements, AGENT, "bot")
    await until(lambda: gateway.runner.community.channel(announcements).is_bot(AGENT.pubkey))
    await chat.answer(chat.say(channel=announcements))


async def test_threads_are_not_followed_unless_asked(chat):
    gateway = await chat.start(BUZZ_ACP_PERMISSION_MODE="default")
    reply = chat.say(to=None, reply_to=await chat.answer(chat.say()))
    await chat.settle()
    assert gateway.record(reply) is None


async def test_an_edit_that_adds_a_mention_starts_one_turn(chat):
    gateway = await chat.start()
    question = chat.say("[[say Before.]]", to=None)
    first = edit(chat, question, "[[say After.]]", to=AGENT)
    assert (await chat.answer(question)).content == "After."
    chat.relay.inject(first)
    await gateway.reaches(edit(chat, question, "[[say Again.]]", to=AGENT), "done")
    await chat.settle()
    assert (len(gateway.prompts()), len(chat.answers())) == (1, 1)


async def test_catching_up_runs_the_latest_text_of_each_message_that_gained_a_mention(chat, monkeypatch):
    monkeypatch.setattr(edits, "PER_REQUEST", 1)
    now = time.time()
    root = chat.say(to=None, at=now - 40)
    questions = [chat.say(to=None, reply_to=parent, at=now - 30) for parent in (None, root)]
    for question in questions:
        edit(chat, question, "[[say Wrong.]]", to=AGENT, at=now - 20)
        edit(chat, question, "[[say Right.]]", at=now - 10)
        edit(chat, question, "[[say Not mine.]]", STRANGER, at=now - 5)
    await chat.start(BUZZ_ACP_REPLAY_FLOOR=int(now - 60))
    assert [(await chat.answer(question)).content for question in questions] == ["Right."] * 2


async def test_an_edit_starts_no_turn_unless_an_admitted_author_made_it_to_their_own_message(chat):
    chat.relay.inject(profile(STRANGER))
    gateway = await chat.start()
    strangers, owners = chat.say(author=STRANGER, to=None), chat.say(to=None)
    delete(chat, owners, OWNER)
    attempts = [
        (strangers, OWNER, "not_the_author"),
        (strangers, STRANGER, "not_sibling"),
        (owners, OWNER, "edit_target"),
    ]
    for event, editor, reason in attempts:
        refused = await gateway.reaches(edit(chat, event, "do this", editor, to=AGENT), "refused")
        assert refused["reason"] == reason
    assert gateway.prompts() == []


async def test_a_waiting_message_takes_its_authors_newest_edit(chat):
    gateway = await chat.start(BUZZ_ACP_RESPOND_TO="anyone")
    await chat.notice(chat.say("!pause"))
    question = chat.say("[[say First.]]", STRANGER)
    edit(chat, question, "[[say Newest.]]", STRANGER, at=question.created_at + 2)
    edit(chat, question, "[[say Older.]]", STRANGER, at=question.created_at + 1)
    foreign = edit(chat, question, "[[say Not theirs.]]", OWNER, to=AGENT, at=question.created_at + 3)
    assert (await gateway.reaches(foreign, "refused"))["reason"] == "not_the_author"
    chat.say("!resume")
    assert (await chat.answer(question)).content == "Newest."


async def test_the_author_the_owner_or_an_admin_can_delete_a_waiting_message(chat):
    admin, member = keys_for("admin"), keys_for("member")
    channel = chat.relay.create_channel(OWNER, STRANGER, member, bots=[AGENT])
    chat.relay.add_member(channel, admin, "admin")
    gateway = await chat.start(BUZZ_ACP_RESPOND_TO="anyone")
    await chat.notice(chat.say("!pause"))
    messages = [chat.say(author=STRANGER, channel=channel) for _ in range(4)]
    for event, deleter, kind in zip(
        messages, (STRANGER, OWNER, admin, member), (5, 5, 9005, 9005), strict=True
    ):
        delete(chat, event, deleter, kind)
    await chat.settle()
    assert [gateway.record(event)["reason"] for event in messages] == ["deleted"] * 3 + [None]
    chat.say("!resume")
    assert (await chat.answer(messages[3])).content == f"answered {messages[3].id}"


async def test_deleting_a_running_message_stops_the_turn_and_the_rest_of_its_batch_runs_again(chat):
    gateway = await chat.start()
    await chat.notice(chat.say("!pause"))
    kept, deleted = chat.say(), chat.say("[[hang]]")
    await chat.notice(chat.say("!resume"))
    assert kept.id in await gateway.prompted(deleted)
    delete(chat, deleted, OWNER)
    assert (await chat.answer(kept)).content == f"answered {kept.id}"
    assert (gateway.record(deleted)["state"], gateway.record(kept)["attempts"]) == ("cancelled", 0)
    assert (len(chat.answers()), len(chat.notices())) == (1, 2)


async def test_forum_posts_and_comments_are_answered_with_comments_each_in_its_own_thread(chat):
    forum = chat.relay.create_channel(owner=OWNER, bots=[AGENT], type="forum")
    await chat.start()
    posts = [chat.say(channel=forum, kind=kinds.FORUM_POST) for _ in range(2)]
    for post in posts:
        answer = await chat.answer(post)
        assert (answer.kind, answer.content) == (kinds.FORUM_COMMENT, f"answered {post.id}")
    comment = chat.say(channel=forum, kind=kinds.FORUM_COMMENT, reply_to=answer)
    answer = await chat.answer(comment)
    assert (answer.kind, thread_of(answer)) == (kinds.FORUM_COMMENT, Thread(posts[1].id, comment.id))
