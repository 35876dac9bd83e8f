"""The whole gateway, driven as people would, on a real relay and with real agents.

BUZZ_TEST_RELAY_URL        a Buzz relay; without it, the double
BUZZ_TEST_RELAY_ADMIN_KEY  for a closed relay, the key that admits this suite's people
BUZZ_TEST_RELAY_RESTART    a command that restarts that relay, and returns when it is ready
BUZZ_TEST_AGENTS           real agents to run against a scripted model, such as claude,codex,gemini
BUZZ_TEST_AGENT_COMMAND    any ACP program, with its arguments. It gets this environment, and its own model
"""

import asyncio
import base64
import json
import os
import shlex
import shutil

import pytest

from gateway.nostr import kinds, nip44
from gateway.nostr.attestation import attest
from gateway.nostr.keys import Keys
from gateway.nostr.markers import is_notice
from gateway.nostr.threads import thread_of
from tests.prompts.rig import PIXEL
from tests.support.gateway import SCRIPTED_AGENT, agent_variables
from tests.support.model_server import LONG_ANSWER, running_model_server
from tests.support.person import Person
from tests.support.real_agents import BUILD, NAMES, chosen_agents, question_call, real_agent, shell_call
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(300)
claude = pytest.mark.parametrize("name", ["claude"], indirect=True)
claude_and_codex = pytest.mark.parametrize("name", ["claude", "codex"], indirect=True)

IS_REAL_RELAY = bool(os.environ.get("BUZZ_TEST_RELAY_URL"))
real_relay_only = pytest.mark.skipif(not IS_REAL_RELAY, reason="BUZZ_TEST_RELAY_URL is not set")
PATIENCE = 120
ANSWER = "The answer is 42."
PLAN = "1. Read it.\n2. Mend it."
PLAN_AND_ACT = f"ExitPlanMode {json.dumps({'plan': PLAN})} then {shell_call('claude', 'touch proof')}"


class Team:
    """Fresh keys in a fresh channel."""

    def __init__(self, url, gateways):
        self.url = url
        self.gateways = gateways
        self.agent = Keys.generate()
        self.owner = Person(Keys.generate(), url)
        self.stranger = Person(Keys.generate(), url)
        sibling = Keys.generate()
        self.sibling = Person(sibling, url, attest(self.owner.keys, sibling.pubkey))
        self.env = {}

    async def gather(self):
        if admin := os.environ.get("BUZZ_TEST_RELAY_ADMIN_KEY"):
            for person in (self.owner, self.stranger):
                await Person(Keys.parse(admin), self.url).send(9030, tags=[["p", person.pubkey]])
        self.channel = await self.owner.create_channel()
        await self.owner.add_member(self.channel, self.agent)

    async def start(self, *, process=IS_REAL_RELAY, **env):
        env = agent_variables(self.agent, self.owner.keys) | self.env | env
        self.gateway = await self.gateways.start(self.url, process=process, ready=False, keys=None, **env)
        await self.gateway.ready(PATIENCE)
        return self.gateway

    async def ask(self, text="hello", author=None, channel=None, **options):
        return await (author or self.owner).say(channel or self.channel, text, to=self.agent, **options)

    async def post_under(self, parent, *, notice, saying=""):
        def is_wanted(event):
            is_under = (thread := thread_of(event)) and thread.parent == parent.id
            return is_under and is_notice(event) == notice and saying in event.content

        async with self.owner.listen(self._by_agent(parent.channel)) as socket:
            return (await socket.events(1, PATIENCE, is_wanted))[0]

    async def answer(self, question):
        return await self.post_under(question, notice=False)

    async def notice(self, question):
        return await self.post_under(question, notice=True)

    async def answers(self):
        """The text of each, once the outbox is empty."""
        await until(lambda: not self.gateway.rows("SELECT 1 FROM outbox WHERE state = 'pending'"), PATIENCE)
        events = await self.owner.query(self._by_agent(self.channel))
        return sorted(event.content for event in events if not is_notice(event))

    def _by_agent(self, channel):
        return {"kinds": list(kinds.CHAT), "authors": [self.agent.pubkey], "#h": [channel]}


@pytest.fixture
async def team(any_relay_url, gateways):
    team = Team(any_relay_url, gateways)
    await team.gather()
    return team


@pytest.fixture
def name(request):
    if request.param not in chosen_agents():
        pytest.skip(f"BUZZ_TEST_AGENTS does not name {request.param}")
    return request.param


@pytest.fixture
def model(name, team, tmp_path):
    """Makes the team's agent a real one, and gives the model server that it talks to."""
    with running_model_server() as server:
        agent = real_agent(name, tmp_path / "agent-home", server.url)
        team.env = agent.env | {
            "BUZZ_ACP_AGENT_COMMAND": agent.command,
            "BUZZ_ACP_AGENT_ARGS": ",".join(agent.args),
            "BUZZ_GATEWAY_PASS_ENV": ",".join(agent.env),
        }
        yield server


def requests_with(model, text):
    """What the agent asked of its model for a turn, as opposed to for a title."""
    bodies = (json.dumps(request["body"]) for request in list(model.requests))
    return [body for body in bodies if '"tools": [{' in body and text in body]


async def reaches_model(model, event):
    await until(lambda: requests_with(model, event.id), PATIENCE, 0.2)


# The relay, with the scripted agent


async def test_the_owner_and_a_sibling_are_answered_and_a_stranger_is_refused(team):
    for person in (team.sibling, team.stranger):
        await person.set_profile(name="Somebody")
    gateway = await team.start()

    assert (await team.answer(await team.ask("[[say owner]]"))).values("p") == [team.owner.pubkey]
    assert (await team.answer(await team.ask("[[say sibling]]", team.sibling))).values("p") == []
    refused = await team.ask("[[say stranger]]", team.stranger)
    assert (await gateway.reaches(refused, "refused"))["reason"] == "not_sibling"
    assert await team.answers() == ["owner", "sibling"]


async def test_mentions_sent_while_it_was_down_are_answered_once_after_both_restart(team, relay):
    command = os.environ.get("BUZZ_TEST_RELAY_RESTART")
    if IS_REAL_RELAY and not command:
        pytest.skip("BUZZ_TEST_RELAY_RESTART is not set")

    async def restart_relay():
        if IS_REAL_RELAY:
            assert await (await asyncio.create_subprocess_exec(*shlex.split(command))).wait() == 0
        else:
            await relay.restart()

    gateway = await team.start()
    await team.answer(await team.ask("[[say before]]"))
    await gateway.stop()
    roots = [await team.owner.say(team.channel, "a thread") for _ in range(3)]
    missed = [await team.ask(f"[[say missed {n}]]", reply_to=root) for n, root in enumerate(roots)]
    await restart_relay()

    await team.start()
    for question in missed:
        await team.answer(question)
    await restart_relay()
    await team.answer(await team.ask("[[say reconnected]]"))
    assert await team.answers() == ["before", "missed 0", "missed 1", "missed 2", "reconnected"]


async def test_a_dm_and_a_forum_that_are_opened_later_are_answered_in_kind(team):
    await team.start()
    dm = await team.owner.open_dm(team.agent)
    assert (await team.answer(await team.owner.say(dm, "[[say privately]]"))).content == "privately"

    forum = await team.owner.create_channel(type="forum")
    await team.owner.add_member(forum, team.agent)
    post = await team.ask(channel=forum, kind=kinds.FORUM_POST)
    first = await team.answer(post)
    second = await team.answer(await team.ask(channel=forum, kind=kinds.FORUM_COMMENT, reply_to=first))
    assert (first.kind, second.kind, thread_of(second).root) == (*[kinds.FORUM_COMMENT] * 2, post.id)


async def test_a_hand_over_tags_the_person_whose_reply_then_wakes_only_the_last_agent(team, gateways):
    other, owner = team.sibling.keys, team.owner
    await owner.add_member(team.channel, other)
    await team.sibling.set_profile(name="Reviewer")
    first = await team.start(BUZZ_GATEWAY_FOLLOW_THREADS=1)
    env = agent_variables(other, owner.keys) | {"BUZZ_GATEWAY_FOLLOW_THREADS": 1}
    await gateways.start(team.url, keys=None, home="other", **env)
    by_other = {"kinds": [kinds.MESSAGE], "authors": [other.pubkey], "#h": [team.channel]}

    root = await team.ask("[[say @Reviewer look]]")
    (review,) = await owner.wait_for(by_other, 1, PATIENCE)
    assert review.values("p") == [owner.pubkey]
    reply = await owner.say(team.channel, "thanks", reply_to=root)
    await owner.wait_for(by_other, 2, PATIENCE)
    await team.notice(await team.ask("!help"))
    assert first.record(reply) is None


async def test_in_a_group_dm_only_a_message_that_names_the_agent_is_answered(team):
    gateway = await team.start(BUZZ_ACP_DISPLAY_NAME="Scout")
    group, tags = await team.owner.open_dm(team.agent, team.stranger.keys), [["p", team.stranger.pubkey]]

    lunch = await team.ask("Lunch?", channel=group, tags=tags)
    await team.answer(await team.ask("@Scout where?", channel=group, tags=tags))
    assert gateway.record(lunch) is None


async def test_joining_the_team_channel_admits_a_person_and_leaving_it_ends_that(team):
    crew, person = await team.owner.create_channel("crew", private=True), team.stranger
    await team.owner.add_member(crew, team.agent)
    await team.owner.add_member(team.channel, person.keys, "member")
    await person.set_profile(name="Somebody")
    gateway = await team.start(
        BUZZ_ACP_RESPOND_TO="allowlist", BUZZ_GATEWAY_TEAM_CHANNEL=crew, BUZZ_GATEWAY_TELL_REFUSED="true"
    )
    assert "not set up to answer you" in (await team.notice(await team.ask("before", person))).content

    await team.owner.add_member(crew, person.keys, "member")
    await team.answer(await team.ask("[[say joined]]", person))
    await team.owner.remove_member(crew, person.keys)
    await gateway.reaches(await team.ask("after", person), "refused")
    assert await team.answers() == ["joined"]


async def test_an_edit_and_a_deletion_change_what_is_waiting(team, tmp_path):
    gateway = await team.start(BUZZ_ACP_MULTIPLE_EVENT_HANDLING="queue")
    await gateway.prompted(await team.ask(f"[[wait {tmp_path}/go]] [[say first]]"))
    edited, deleted = await team.ask("[[say typo]]"), await team.ask("[[say regret]]")
    await gateway.reaches(deleted, "queued")
    await team.owner.edit(edited, "[[say corrected]]")
    await team.owner.delete(deleted)
    assert (await gateway.reaches(deleted, "cancelled"))["reason"] == "deleted"
    (tmp_path / "go").touch()

    await team.answer(edited)
    assert await team.answers() == ["corrected", "first"]


@real_relay_only
async def test_an_answer_with_a_nul_in_it_arrives(team, tmp_path):
    (tmp_path / "agent").write_text(f"#!/bin/sh\n\"{SCRIPTED_AGENT}\" | sed -u 's/NUL/\\\\u0000/'\n")
    (tmp_path / "agent").chmod(0o700)
    await team.start(BUZZ_ACP_AGENT_COMMAND=tmp_path / "agent")

    assert (await team.answer(await team.ask("[[say aNULb]]"))).content == "a\ufffdb"


@real_relay_only
async def test_a_long_answer_arrives_whole_and_in_order(team):
    await team.start()
    await team.answer(await team.ask("[[long 150000]]"))
    assert len(await team.answers()) == 3

    parts = await team.owner.query({"kinds": [9], "authors": [team.agent.pubkey], "#h": [team.channel]})
    assert len({part.created_at for part in parts}) == 3
    assert sum(len(part.content) for part in parts) > 149_990


# Real agents


@pytest.mark.parametrize("name", NAMES, indirect=True)
async def test_a_real_agent_answers(team, model):
    await team.start(process=True)
    question = await team.ask("[[text]]")

    assert (await team.answer(question)).content == ANSWER
    assert requests_with(model, question.id)
    assert await team.answers() == [ANSWER]


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"], indirect=True)
async def test_an_answer_before_the_last_tool_call_is_posted_and_narration_is_not(team, model, name):
    gateway = await team.start(process=True)
    call = shell_call(name, "touch proof")

    await team.answer(await team.ask(f"[[first {call}]]"))
    await team.answer(await team.ask(f"[[tool {call}]]"))

    assert await team.answers() == [f"{LONG_ANSWER}\n\nDone.", ANSWER]
    assert (gateway.folder / "workspace" / "proof").exists()


@claude
async def test_a_late_result_is_posted_once_in_the_thread_that_asked(team, model):
    gateway = await team.start(process=True)
    build = await team.ask(f"[[tool {BUILD}]]")
    await team.answer(build)
    await team.answer(await team.ask("[[say Meanwhile.]]"))

    (gateway.folder / "workspace" / "go").touch()

    await team.post_under(build, notice=False, saying="The task has ended.")
    assert await team.answers() == ["Meanwhile.", ANSWER, "The task has ended."]
    late, *asked = await gateway.json("history")
    assert [turn["cause"] for turn in (late, *asked)] == ["late", "message", "message"]
    assert (late["askers"], late["usd"] > 0) == ([team.owner.pubkey], True)


@claude
@pytest.mark.parametrize("ending", ["stop", "kill"])
async def test_the_thread_is_told_of_background_work_that_was_lost(team, model, ending):
    gateway = await team.start(process=True)
    build = await team.ask(f"[[tool {BUILD}]]")
    await team.answer(build)

    await getattr(gateway, ending)()
    await team.start(process=True)

    await team.post_under(build, notice=True, saying="Build")
    assert await team.answers() == [ANSWER]


@claude_and_codex
async def test_a_question_is_answered_by_number_or_in_words_within_its_turn(team, model, name):
    gateway = await team.start(process=True)

    for words, heard in (("2", "Staging"), ("On my laptop", "On my laptop")):
        asking = await team.ask(f"[[tool {question_call(name)}]]")
        question = await team.notice(asking)
        assert "Deploy where?" in question.content
        assert "1. Production: A place\n2. Staging: A place" in question.content
        reply = await team.owner.say(team.channel, words, reply_to=question)
        await team.answer(asking)

        result = requests_with(model, asking.id)[-1].rpartition("A place")[2]
        assert heard in result
        assert not requests_with(model, reply.id)
    assert await team.answers() == [ANSWER, ANSWER]
    assert await gateway.metric("turns_total") == 2


@claude
async def test_in_plan_mode_the_plan_is_posted_and_not_carried_out(team, model):
    gateway = await team.start(process=True, BUZZ_ACP_PERMISSION_MODE="plan")

    assert PLAN in (await team.answer(await team.ask(f"[[tool {PLAN_AND_ACT}]]"))).content
    assert not (gateway.folder / "workspace" / "proof").exists()


@claude
@pytest.mark.parametrize("verdict", ["!approve", "!deny"])
async def test_in_an_asking_mode_the_plan_is_shown_and_the_owner_decides(team, model, verdict):
    gateway = await team.start(process=True, BUZZ_ACP_PERMISSION_MODE="default")
    asking = await team.ask(f"[[tool EnterPlanMode {{}} then {PLAN_AND_ACT}]]")

    # The scripted model tries the command whatever became of its plan.
    for request in (PLAN, "touch proof"):
        await team.ask(verdict, reply_to=await team.post_under(asking, notice=True, saying=request))

    assert (await team.answer(asking)).content == ANSWER
    assert (gateway.folder / "workspace" / "proof").exists() == (verdict == "!approve")
    assert bool(requests_with(model, "User has approved exiting plan mode")) == (verdict == "!approve")


@claude
async def test_the_owners_slash_commands_are_run_and_a_siblings_is_text(team, model):
    await team.sibling.set_profile(name="Somebody")
    gateway = await team.start(process=True)
    await team.answer(await team.ask("[[say old]]"))

    context = await team.ask("/context")
    assert "Context Usage" in (await team.answer(context)).content
    assert "Haiku" in (await team.answer(await team.ask("/model haiku"))).content
    assert "Done" in (await team.notice(await team.ask("/compact"))).content
    text = await team.ask("/context [[say as text]]", team.sibling)

    assert (await team.answer(text)).content == "as text"
    request = json.loads(requests_with(model, text.id)[-1])
    assert "haiku" in request["model"]
    assert "This session is being continued" in json.dumps(request["messages"])
    assert "haiku" in (await gateway.json("history"))[0]["model"]


@pytest.mark.skipif(
    not os.environ.get("BUZZ_TEST_AGENT_COMMAND"), reason="BUZZ_TEST_AGENT_COMMAND is not set"
)
async def test_any_agent_command_answers(team):
    command, *args = shlex.split(os.environ["BUZZ_TEST_AGENT_COMMAND"])
    env = {name: value for name, value in os.environ.items() if not name.startswith("BUZZ_")}
    team.env = env | {"BUZZ_GATEWAY_PASS_ENV": ",".join(filter(str.isidentifier, env))}
    await team.start(process=True, BUZZ_ACP_AGENT_COMMAND=command, BUZZ_ACP_AGENT_ARGS=",".join(args))

    assert (await team.answer(await team.ask("Answer with one word."))).content.strip()


@claude_and_codex
async def test_a_401_is_a_dead_letter_with_one_notice(team, model):
    gateway = await team.start(process=True)
    question = await team.ask("[[error auth]]")

    assert "log in again" in (await team.notice(question)).content
    (letter,) = await gateway.json("dead-letters", "list")
    assert (letter["reason"], letter["event_ids"], letter["attempts"]) == ("auth", [question.id], 1)
    assert await team.answers() == []


@claude_and_codex
async def test_a_turn_is_steered_and_another_is_cancelled(team, model):
    gateway = await team.start(process=True)
    first = await team.ask("[[slow 40]]")
    await reaches_model(model, first)
    steer = await team.ask("[[say steered]]")
    await gateway.reaches(steer, "done", PATIENCE)
    assert gateway.record(first)["turn"] == gateway.record(steer)["turn"]
    assert await gateway.metric("turns_total") == 1

    slow = await team.ask("[[slow 400]]")
    await reaches_model(model, slow)
    assert "Cancelled" in (await team.notice(await team.ask("!cancel"))).content
    await gateway.reaches(slow, "cancelled")
    await team.answer(await team.ask("[[say next]]"))
    assert await team.answers() == ["next", "steered"]


@claude_and_codex
async def test_a_chat_tool_posts_on_the_relay(team, model):
    gateway = await team.start(process=True)
    await gateway.reaches(await team.ask('[[tool send_message {"text": "by tool"}]]'), "done", PATIENCE)

    assert await team.answers() == [ANSWER, "by tool"]


@claude_and_codex
async def test_a_session_is_resumed_after_a_restart_and_its_history_is_not_posted_again(team, model):
    # With no context from the relay, only the session itself can remember the first message.
    team.env["BUZZ_ACP_CONTEXT_MESSAGE_LIMIT"] = 0
    gateway = await team.start(process=True)
    await team.answer(await team.ask("MARK_HISTORY [[say old]]"))
    await gateway.stop()

    await team.start(process=True)
    question = await team.ask("[[say new]]")
    await team.answer(question)
    assert "MARK_HISTORY" in requests_with(model, question.id)[-1]
    assert await team.answers() == ["new", "old"]


@claude_and_codex
async def test_a_messages_model_and_effort_last_for_its_turn_even_across_a_restart(team, model, name):
    other = {"claude": "sonnet", "codex": "gpt-5.6-luna"}[name]
    tags = [["model", team.agent.pubkey, other], ["effort", team.agent.pubkey, "low"]]

    async def used(tags=()):
        await team.answer(question := await team.ask("[[text]]", tags=tags))
        request = json.loads(requests_with(model, question.id)[0])
        return request["model"], (request.get("output_config") or request["reasoning"])["effort"]

    gateway = await team.start(process=True)
    usual, chosen = await used(), await used(tags)
    assert (other in chosen[0], chosen[1]) == (True, "low")
    assert usual[0] != chosen[0]
    assert [await used(), await used(tags)] == [usual, chosen]
    await gateway.stop()

    await team.start(process=True)
    assert await used() == usual


@claude
async def test_a_tool_runs_only_if_the_owner_approves(team, model):
    gateway = await team.start(
        process=True, BUZZ_ACP_PERMISSION_MODE="default", BUZZ_GATEWAY_APPROVAL_TIMEOUT=12
    )

    async def runs(case, author=None, command=None):
        question = await team.ask(f'[[tool Bash {{"command": "touch {case}"}}]]')
        request = await team.notice(question)
        assert f"touch {case}" in request.content
        if author:
            await team.ask(command, author, reply_to=request)
        if author is team.stranger:
            await team.post_under(request, notice=True, saying="You may not decide")
        if author is not team.owner:
            await team.post_under(request, notice=True, saying="Nobody answered in time")
        await team.answer(question)
        return (gateway.folder / "workspace" / case).exists()

    assert await runs("approved", team.owner, "!approve")
    assert not await runs("denied", team.owner, "!deny")
    assert not await runs("stranger", team.stranger, "!approve")
    assert not await runs("silence")
    counts = [await gateway.metric("approvals_total", result=r) for r in ("approved", "denied", "expired")]
    assert counts == [1, 1, 2]


@claude
@pytest.mark.skipif(not shutil.which("buzz"), reason="the buzz CLI is not on PATH")
async def test_an_agent_that_posts_with_the_buzz_cli_yields_one_answer(team, model):
    gateway = await team.start(process=True, BUZZ_GATEWAY_SHARE_KEY="true")
    command = f"buzz messages send --channel {team.channel} --content 'Forty-two.'"
    question = await team.ask(f"[[tool Bash {json.dumps({'command': command})}]]")

    assert (await gateway.reaches(question, "done", PATIENCE))["reason"] == "answered_itself"
    assert await team.answers() == ["Forty-two."]


@claude
async def test_an_image_reaches_the_model(team, model):
    await team.start(process=True)
    question = await team.ask("What is this?", tags=[await team.owner.upload(PIXEL)])
    await team.answer(question)

    assert base64.b64encode(PIXEL).decode() in requests_with(model, question.id)[-1]


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"], indirect=True)
async def test_nobodys_text_makes_an_agent_read_a_file(team, model):
    gateway = await team.start(process=True, BUZZ_ACP_RESPOND_TO="anyone")
    file = gateway.folder / "workspace" / "notes"
    file.write_text("MARK_CONTENT")
    references = f'@{file} see @notes\u3000@../workspace/notes。@"{file}"\n```\n@{file}\n```'
    await team.stranger.set_profile(name="@notes")
    root = await team.stranger.say(team.channel, references)

    for author, text in ((team.stranger, "hello"), (team.stranger, references), (team.owner, references)):
        question = await team.ask(text, author, reply_to=root, tags=[["t", f"a @{file} b"]])
        await team.answer(question)
        assert str(file) in requests_with(model, question.id)[-1]
    assert not requests_with(model, "MARK_CONTENT")


@claude
async def test_the_team_sees_work_going_on_and_the_owner_sees_it_live_with_no_key(team, model):
    agent, owner = team.agent, team.owner
    async with owner.listen({"kinds": [kinds.PRESENCE], "authors": [agent.pubkey]}) as socket:

        async def heard(kind, content=None, count=1):
            return await socket.events(
                count, PATIENCE, lambda event: event.kind == kind and content in (None, event.content)
            )

        await socket.subscribe({"kinds": [kinds.OBSERVER_FRAME], "#p": [owner.pubkey]})
        await socket.subscribe(
            {"kinds": [kinds.TYPING, kinds.REACTION, kinds.DELETION], "#h": [team.channel]}
        )
        gateway = await team.start(
            process=True, BUZZ_ACP_RELAY_OBSERVER="true", BUZZ_GATEWAY_SHARE_KEY="true"
        )
        await heard(kinds.PRESENCE, "online")
        show_key = json.dumps({"command": "sleep 2; echo MARK_KEY $BUZZ_PRIVATE_KEY"})
        question = await team.ask(f"[[tool Bash {show_key}]]")
        for kind, content in ((kinds.REACTION, "👀"), (kinds.REACTION, "💬"), (kinds.TYPING, None)):
            await heard(kind, content)
        await team.answer(question)
        await heard(kinds.DELETION, count=2)
        assert await owner.query({"kinds": [kinds.REACTION], "#e": [question.id]}) == []

        key, frames = nip44.conversation_key(owner.keys, agent.pubkey), []
        while "turn_completed" not in "".join(frames):
            sealed = await heard(kinds.OBSERVER_FRAME, count=len(frames) + 1)
            frames = [nip44.decrypt(key, frame.content) for frame in sealed]
        await gateway.stop()
        await heard(kinds.PRESENCE, "offline")

    seen, secrets = "".join(frames), (agent.nsec, agent.secret.hex())
    assert any(requests_with(model, secret) for secret in secrets)
    assert "MARK_KEY ***" in seen
    assert not any(secret in seen for secret in secrets)
    assert await owner.query({"kinds": [kinds.TURN_METRIC], "#p": [owner.pubkey]})
