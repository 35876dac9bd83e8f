"""What teammates and admins can do with commands."""

import pytest

from gateway.nostr.identity import Identity
from gateway.nostr.markers import POST_TAG
from tests.support.people import AGENT, OWNER, STRANGER, keys_for, profile

ANN, BOB, ADMIN = keys_for("ann"), keys_for("bob"), keys_for("admin")
TEAM = {
    "BUZZ_ACP_RESPOND_TO": "allowlist",
    "BUZZ_ACP_RESPOND_TO_ALLOWLIST": f"{ANN.pubkey},{BOB.pubkey}",
    "BUZZ_GATEWAY_ADMINS": ADMIN.pubkey,
    "BUZZ_ACP_SESSION_POLICY": "thread",
}


async def obeyed(chat, text, author, **options):
    return (await chat.notice(chat.say(text, author, **options))).content


async def test_a_teammate_sees_their_place_in_line_and_cancels_only_their_own(chat):
    chat.relay.inject(profile(ANN, content='{"name": "Ann"}'))
    private = chat.relay.create_channel(owner=OWNER, bots=[AGENT], private=True)
    gateway = await chat.start(**TEAM, BUZZ_ACP_AGENTS=2)
    hers, secret = chat.say("[[hang]]", ANN), chat.say("[[hang]]", channel=private)
    for job in (hers, secret):
        await gateway.prompted(job)
    chat.say("[[hang]]", channel=private)
    his = chat.say("mine", BOB)

    status = await obeyed(chat, "!status", BOB)
    assert all(
        words in status for words in ("for `Ann`", hers.id, "1 job elsewhere", "number 2 in line", his.id)
    )
    assert not any(words in status for words in (private, secret.id, "Today"))
    assert "nothing of yours" in await obeyed(chat, "!cancel", BOB, reply_to=hers)
    assert his.id in await obeyed(chat, "!cancel", BOB)
    assert [gateway.record(job)["state"] for job in (hers, his)] == ["running", "cancelled"]
    assert "Cancelled" in await obeyed(chat, "!cancel", ANN, reply_to=hers)
    assert [gateway.record(job)["reason"] for job in (hers, secret)] == ["author", None]


async def test_a_top_level_cancel_takes_the_one_job_in_a_thread_and_lists_several(chat):
    gateway = await chat.start(**TEAM, BUZZ_ACP_AGENTS=2)
    jobs = [chat.say("[[hang]]", person) for person in (ANN, BOB)]
    for job in jobs:
        await gateway.prompted(job)

    listing = await obeyed(chat, "!cancel", ADMIN)
    assert all(f"buzz://message?channel={chat.channel}&id={job.id}" in listing for job in jobs)
    await obeyed(chat, "!cancel", ADMIN, reply_to=jobs[0])
    assert jobs[1].id in await obeyed(chat, "!cancel", OWNER)
    assert [gateway.record(job)["state"] for job in jobs] == ["cancelled"] * 2


async def test_a_teammate_retries_only_their_own_part_of_a_dead_letter(chat, tmp_path):
    gateway = await chat.start(**TEAM)
    await obeyed(chat, "!pause", ADMIN)
    hers = chat.say(f"[[error model until {tmp_path}/ok]]", ANN)
    his = chat.say("and this", BOB, reply_to=hers)
    await obeyed(chat, "!resume", ADMIN)
    assert (await gateway.reaches(his, "dead"))["letter"] == gateway.record(hers)["letter"]

    assert "1 message again" in await obeyed(chat, "!retry", BOB)
    await chat.answer(his)
    assert gateway.record(hers)["state"] == "dead"


async def test_help_and_the_commands_follow_who_asks(chat):
    chat.relay.inject(Identity(STRANGER).sign(0, "{}", []))
    gateway = await chat.start(**TEAM)
    helps = [await obeyed(chat, "!help", person) for person in (ANN, ADMIN, OWNER)]
    assert [["`!cancel`" in text, "`!pause`" in text, "`!shutdown`" in text] for text in helps] == [
        [True, False, False],
        [True, True, False],
        [True, True, True],
    ]

    await gateway.reaches(chat.say("!status", STRANGER), "refused")
    gateways_post = [[POST_TAG, "1"]]
    for text, author, tags in (
        ("!pause", ANN, []),
        ("!shutdown", ADMIN, []),
        ("!status", BOB, gateways_post),
        ("!pause", ADMIN, gateways_post),
    ):
        await chat.answer(chat.say(text, author, tags=tags))
    assert len(chat.notices()) == len(helps)


@pytest.mark.parametrize("mode", ["owner-only", "anyone"])
async def test_an_admin_is_listed_in_any_mode_and_may_approve(chat, mode):
    gateway = await chat.start(
        BUZZ_ACP_RESPOND_TO=mode, BUZZ_GATEWAY_ADMINS=ADMIN.pubkey, BUZZ_ACP_PERMISSION_MODE="default"
    )
    job = chat.say("[[ask deploy]]", ADMIN)

    chat.say("!approve", ADMIN, reply_to=await chat.notice(job), to=None)

    assert (await chat.answer(job)).content == "allowed"
    assert gateway.record(job)["trust"] == "listed"


async def test_model_shows_the_choices_and_an_admins_switch_holds_for_that_conversation(chat):
    gateway = await chat.start(**TEAM)
    root = chat.say("hello", ANN)
    await chat.answer(root)
    assert "`small`, `large`" in await obeyed(chat, "!model", ANN, reply_to=root)
    assert "Only my owner" in await obeyed(chat, "!model large", ANN, reply_to=root)
    assert "no model `huge`" in await obeyed(chat, "!model huge", ADMIN, reply_to=root)
    assert "I use `large`" in await obeyed(chat, "@Scout !model `large`", ADMIN, reply_to=root)
    await gateway.stop()

    gateway = await chat.start(**TEAM)
    for thread in (root, None):
        await gateway.reaches(chat.say("again", ANN, reply_to=thread), "done")
    await obeyed(chat, "!model default", OWNER, reply_to=root)
    await gateway.reaches(chat.say("once more", ANN, reply_to=root), "done")

    models = [row["model"] for row in gateway.rows("SELECT model FROM turns ORDER BY started_at")]
    assert models == ["small", "large", "small", "small"]
