import json

from tests.support.chat import setting
from tests.support.people import AGENT, OWNER, STRANGER


async def test_a_one_off_is_answered_in_its_thread_and_why_explains_it(chat):
    gateway = await chat.start()
    asking = chat.say(setting("[[say Still green.]]", in_seconds=1))
    schedule = json.loads((await chat.answer(asking)).content)["id"]

    (answer,) = await chat.relay.wait_for(lambda event: event.content == "Still green.")

    assert f"It comes from your schedule {schedule}" in str(gateway.prompts()[-1])
    account = await gateway.json("why", schedule)
    assert chat.answers(asking)[-1] == answer
    assert account["explanation"].startswith("A schedule made it")
    assert (account["story"][0]["step"], account["reply_ids"]) == ("schedule", [answer.id])
    assert [(turn["cause"], turn["askers"]) for turn in account["turns"]] == [("schedule", [OWNER.pubkey])]
    assert not [each for each in chat.relay.published if account["event_id"] in (each.id, *each.values("e"))]


async def test_the_commands_show_and_end_schedules_within_their_authors_reach(chat):
    private = chat.relay.create_channel(owner=OWNER, bots=[AGENT])
    dm = chat.relay.open_dm(OWNER, AGENT)
    await chat.start(BUZZ_ACP_RESPOND_TO="allowlist", BUZZ_ACP_RESPOND_TO_ALLOWLIST=STRANGER.pubkey)

    async def set_one(text, **where):
        return json.loads((await chat.answer(chat.say(setting(text, cron="0 9 * * *"), **where))).content)[
            "id"
        ]

    async def command(text, author=OWNER, **where):
        return (await chat.notice(chat.say(text, author, **where))).content

    owners, theirs = await set_one("Sum up."), await set_one("Tidy.", author=STRANGER)
    secret = await set_one("Plan the party.", channel=private)

    here, for_teammate = await command("!schedules"), await command("!schedules", STRANGER)
    assert [each in here for each in (owners, "Sum up.", "at 09:00", secret, "party")] == [*[True] * 4, False]
    assert (owners in for_teammate, secret in for_teammate) == (True, False)
    assert "party" in await command("!schedules", channel=dm)
    assert "Only its creator" in await command(f"!unschedule {owners}", STRANGER)
    assert "no schedule" in await command(f"!unschedule {secret}", STRANGER)
    assert "is cancelled" in await command(f"!unschedule `{theirs}`", STRANGER)
    assert "is cancelled" in await command(f"!Unschedule {secret}")
    assert "Say which" in await command("!unschedule")
    assert (await command("!schedules", channel=dm)).count("\n- ") == 0
