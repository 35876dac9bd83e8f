"""Guests have their own turns, sessions, workers and home."""

import os

from tests.support.gateway import SCRIPTED_AGENT
from tests.support.people import AGENT, OWNER, STRANGER
from tests.support.waiting import until

OPEN = {"BUZZ_ACP_RESPOND_TO": "anyone"}


def ran_in(gateway, event):
    """The worker and the session that were last given the event."""
    *_, prompt = (each for each in gateway.received("session/prompt") if f"Event ID: {event.id}" in str(each))
    return prompt["pid"], prompt["sessionId"]


async def test_a_guest_neither_steers_the_owners_turn_nor_costs_the_owner_a_session(chat, tmp_path):
    gateway = await chat.start(SCRIPTED_STEERING=1, **OPEN)
    first = chat.say(f"[[wait {tmp_path}/go]]")
    await gateway.prompted(first)
    guest = chat.say(author=STRANGER, reply_to=first)
    other = chat.say(author=STRANGER)
    await gateway.reaches(guest, "queued")
    await gateway.reaches(other, "queued")
    follow_up = chat.say("and this")
    await gateway.reaches(follow_up, "running")
    assert gateway.record(other)["state"] == "queued"
    (tmp_path / "go").touch()
    await chat.answer(other)
    await chat.answer(last := chat.say())

    assert ran_in(gateway, last) == ran_in(gateway, first)
    assert ran_in(gateway, other)[0] != ran_in(gateway, first)[0]
    assert other.id not in str(gateway.received("_session/steering"))
    await chat.notice(chat.say("!rotate"))
    assert gateway.rows("SELECT * FROM sessions") == []


async def test_a_guests_detached_job_is_refused_on_every_socket_during_the_owners_turn(chat, tmp_path):
    dm = chat.relay.create_channel(owner=OWNER, bots=[AGENT])
    gateway = await chat.start(**OPEN)
    os.mkfifo(told := tmp_path / "told")
    (tmp_path / "job").write_text(
        f"read owners <{told}\n"
        'for each in "$BUZZ_AGENT_CONNECTION" "$owners"; do\n'
        '  BUZZ_AGENT_CONNECTION=$each buzz-agent-command list_channels >/dev/null 2>&1; printf "$? "\n'
        f"done >{tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/statuses"
    )
    await chat.answer(chat.say(f"[[sh setsid sh {tmp_path}/job >/dev/null 2>&1 &]]", STRANGER))

    owners = f'[[sh echo "$BUZZ_AGENT_CONNECTION" >{told}]] [[wait {tmp_path}/statuses]]'
    answer = await chat.answer(chat.say(f"{owners} [[tool list_channels {{}}]]", channel=dm), timeout=30)

    assert [status != "0" for status in (tmp_path / "statuses").read_text().split()] == [True, True]
    assert chat.channel in answer.content
    assert await gateway.metric("worker_starts_total") == 2


async def test_a_guests_home_has_the_login_and_none_of_the_teams_transcripts(chat, tmp_path):
    (tmp_path / "claude-agent-acp").symlink_to(SCRIPTED_AGENT)
    gateway = await chat.start(BUZZ_ACP_AGENT_COMMAND=tmp_path / "claude-agent-acp", **OPEN)
    keep = "mkdir -p ~/.claude/projects; cd ~/.claude; echo login >.credentials.json; echo said >projects/1"
    await chat.answer(chat.say(f"[[sh {keep}]]"))

    answer = await chat.answer(chat.say("[[sh find -L ~ -type f | xargs cat]]", STRANGER))

    assert answer.content == "login"
    assert (gateway.folder / ".claude/projects/1").exists()


async def test_at_the_limit_of_processes_an_idle_worker_of_another_launch_gives_way(chat):
    gateway = await chat.start(BUZZ_GATEWAY_MAX_WORKERS=1, SCRIPTED_RESUME=1, **OPEN)
    asked = []
    for author in (OWNER, STRANGER, OWNER):
        asked.append(chat.say(author=author))
        await chat.answer(asked[-1])
        assert gateway.runner.pool.worker_count == 1

    first, guests, last = (ran_in(gateway, event) for event in asked)
    assert len({first[0], guests[0], last[0]}) == 3
    assert first[1] == last[1] != guests[1]


async def test_a_guests_turn_leaves_the_owners_background_work_running(chat, tmp_path):
    gateway = await chat.start(**OPEN)
    await chat.answer(chat.say(f"[[say started]] [[background {tmp_path}/go]] [[say built]]"))
    await chat.answer(chat.say(author=STRANGER))
    (tmp_path / "go").touch()

    await until(lambda: "built" in [event.content for event in chat.answers()])
    await chat.notice(chat.say("!rotate"))
    # A guests' worker ends with its last session.
    await until(lambda: gateway.runner.pool.worker_count == 1)
