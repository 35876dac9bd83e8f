"""Threads that work in checkouts, and their pull requests. What git itself does is in tests/workspaces."""

import json
import re
import time

import pytest

from gateway.nostr import kinds
from gateway.nostr.event import sign_event
from gateway.nostr.threads import thread_of
from tests.support.git import GitHost, Origin, sh
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, keys_for, profile
from tests.support.postgres import on_postgres, postgres, postgres_url  # noqa: F401
from tests.support.sandbox import sandbox, tier  # noqa: F401
from tests.support.waiting import until

ADDRESS = f"30617:{OWNER.pubkey}:app"
OPEN = '[[tool open_pull_request {"title": "Fix it", "description": "Why it was broken."}]]'


def commit(name):
    return f"[[sh echo {name} >{name}; git add -A; git commit -qm {name}]]"


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("gateway.workspaces.mirror.FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr("gateway.intake.reviews._REST_SECONDS", 0)


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path / "remotes" / "git" / OWNER.pubkey / "app")


@pytest.fixture
def on_buzz(relay, origin, tmp_path):
    relay.host_git(GitHost(tmp_path / "remotes"))
    return {"BUZZ_GATEWAY_REPOSITORY": f"{relay.url.replace('ws', 'http')}/git/{OWNER.pubkey}/app"}


async def ask(chat, text, author=OWNER, agent=AGENT, **options):
    """Returns the question, and the turn's own answer as opposed to what its tools posted."""
    question = chat.say(text, author, to=agent, **options)
    return question, await answer(chat, question)


async def answer(chat, question):
    found = await chat.relay.wait_for(
        lambda event: ["buzz:gateway", "answers", question.id] in event.tags, timeout=30
    )
    return found[0].content.replace("status 0\n", "")


def note(author, request, text, *tags, kind=kinds.NOTE, ahead=0):
    return sign_event(
        author,
        kind,
        text,
        [["e", request.id, "", "root"], ["a", ADDRESS], *tags],
        created_at=time.time() + ahead,
    )


async def test_two_threads_work_at_once_each_on_its_own_branch_and_find_it_after_a_restart(
    chat, origin, tmp_path
):
    settings = {"BUZZ_GATEWAY_REPOSITORY": origin.path, "BUZZ_ACP_AGENTS": 2}
    gateway = await chat.start(**settings)
    # Neither turn can end before the other has begun.
    first, second = (
        chat.say(
            f"[[sh touch {tmp_path}/{own}]] [[wait {tmp_path}/{other}]] {commit(own)} [[sh echo x >draft]] {OPEN}"
        )
        for own, other in ("ab", "ba")
    )
    results = [json.loads(await answer(chat, each)) for each in (first, second)]

    assert [sh(origin.path, f"git ls-tree --name-only {each['branch']}") for each in results] == [
        "README\na",
        "README\nb",
    ]
    assert re.fullmatch(f"buzz/default/{first.id[:8]}[0-9a-f]{{12}}", results[0]["branch"])
    assert results[0]["warnings"] == ["Uncommitted changes are not included."]
    assert results[0]["branch"] in chat.answers(first)[0].content
    assert chat.relay.events(kinds.PULL_REQUEST) == []

    await gateway.stop()
    gateway = await chat.start(**settings, BUZZ_GATEWAY_AGENT_NAME="renamed")
    _, found = await ask(chat, "[[sh git branch --show-current; ls]]", reply_to=first)

    assert found.split() == [results[0]["branch"], "README", "a", "draft"]
    assert chat.notices() == []


async def test_a_pull_request_is_opened_updated_reviewed_by_a_sibling_and_opened_anew_once_merged(
    chat, origin, on_buzz
):
    await chat.start(**on_buzz)
    question, result = await ask(chat, f"{commit('a')} {OPEN}")
    branch, (request,), (diff,) = (
        json.loads(result)["branch"],
        chat.relay.events(1618),
        chat.relay.events(40008),
    )

    assert request.content == "Why it was broken."
    assert {
        name: request.value(name) for name in ("a", "subject", "c", "target-branch", "merge-base", "h")
    } == {
        "a": ADDRESS,
        "subject": "Fix it",
        "c": origin.refs[f"refs/heads/{branch}"],
        "h": chat.channel,
        "target-branch": "trunk",
        "merge-base": origin.refs["refs/heads/trunk"],
    }
    assert (thread_of(diff).root, diff.value("commit")) == (question.id, request.value("c"))
    assert diff.content.endswith("+a\n")
    assert f"buzz://pr?id={request.id}&owner={OWNER.pubkey}&d=app" in chat.answers(question)[0].content

    chat.relay.inject(note(STRANGER, request, "", kind=kinds.PULL_REQUEST_CLOSED))
    _, results = await ask(chat, f"{commit('b')} {OPEN} {OPEN}", reply_to=question)
    (update,) = chat.relay.events(1619)
    assert [json.loads(line)["status"] for line in results.splitlines()] == ["updated", "up to date"]
    assert (update.value("E"), update.value("c")) == (request.id, origin.refs[f"refs/heads/{branch}"])
    assert update.created_at > request.created_at

    await chat.start(home="second", keys=SIBLING, **on_buzz)
    _, seen = await ask(chat, f"[[sh git switch -q {branch}; ls]]", agent=SIBLING, reply_to=question)
    assert seen.split() == ["README", "a", "b"]

    chat.relay.inject(note(OWNER, request, "", kind=kinds.PULL_REQUEST_MERGED))
    await ask(chat, f"{commit('c')} {OPEN}", reply_to=question)
    assert len(chat.relay.events(1618)) == 2


async def test_only_a_trusted_members_review_reaches_the_thread_once_even_across_a_restart(
    chat, on_buzz, monkeypatch
):
    member, outsider = keys_for("listed member"), keys_for("listed outsider")
    chat.relay.add_member(chat.channel, member)
    listed = {
        "BUZZ_ACP_RESPOND_TO": "allowlist",
        "BUZZ_ACP_RESPOND_TO_ALLOWLIST": f"{member.pubkey},{outsider.pubkey}",
    }
    gateway = await chat.start(**on_buzz, **listed)
    question, _ = await ask(chat, f"{commit('a')} {OPEN}")
    (request,) = chat.relay.events(1618)

    for author in (STRANGER, outsider):
        chat.relay.inject(note(author, request, "[[say wrong]]"))
    inline = (["t", "changes-requested"], ["t", "inline-comment"], ["file", "a"], ["line", "1"])
    chat.relay.inject(note(member, request, "[[sh cat a]]", *inline))
    (reply,) = await chat.relay.wait_for(lambda event: event.content == "a")

    assert (thread_of(reply), reply.values("p")) == ((question.id, question.id), [member.pubkey])
    assert re.search(r"Author: listed(?s:.*)Changes requested\s+About: file a, line 1", gateway.prompts()[-1])

    await gateway.stop()
    # Only a lookup proves this author, and by then the review is older than the overlap between two reads.
    monkeypatch.setattr("gateway.intake.reviews.OVERLAP_SECONDS", 0)
    chat.relay.inject(profile(SIBLING, owner=OWNER))
    chat.relay.inject(note(SIBLING, request, "[[say thanks]]", ["t", "approval"], ahead=1))
    monkeypatch.setattr("gateway.relay.client.Relay.now", lambda _: time.time() + 5)
    gateway = await chat.start(**on_buzz, **listed)
    await chat.relay.wait_for(lambda event: event.content == "thanks")

    reviews = gateway.rows("SELECT author, event_id FROM inbox WHERE prompt_tag LIKE '%review' ORDER BY seq")
    assert [row["author"] for row in reviews] == [member.pubkey, SIBLING.pubkey]
    assert not {row["event_id"] for row in reviews} & {event.id for event in chat.relay.offered}


async def test_a_teammates_review_is_taken_as_soon_as_the_team_is_known(chat, on_buzz):
    teammate = keys_for("teammate")
    chat.relay.inject(profile(teammate))
    chat.relay.add_member(chat.channel, teammate)
    team = chat.relay.create_channel(teammate, owner=OWNER, bots=[AGENT], private=True)
    settings = on_buzz | {"BUZZ_ACP_RESPOND_TO": "allowlist", "BUZZ_GATEWAY_TEAM_CHANNEL": team}
    gateway = await chat.start(**settings)
    await ask(chat, f"{commit('a')} {OPEN}")
    await gateway.stop()

    (request,) = chat.relay.events(1618)
    chat.relay.inject(note(teammate, request, "[[say thanks]]"))
    members = chat.relay.faults.on_query(lambda wanted: kinds.CHANNEL_MEMBERS in wanted["kinds"], hang=True)
    lookup = chat.relay.faults.on_query(lambda wanted: wanted.get("authors") == [teammate.pubkey], status=500)
    await chat.start(**settings, ready=False)
    # The author is looked up only after the review has been read and held.
    await lookup.reached()
    members.release()

    await chat.relay.wait_for(lambda event: event.content == "thanks")


async def test_from_a_dm_nothing_is_pushed_or_published_until_the_asker_confirms(chat, origin, on_buzz):
    dm = chat.relay.open_dm(OWNER, AGENT)
    await chat.start(**on_buzz)

    for count, (work, reply) in enumerate([(commit("a"), "no"), ("", "yes")], 1):
        question = chat.say(f"{work} {OPEN}", channel=dm)
        asked = await chat.notice(count=count, timeout=30)
        assert "Why it was broken." in asked.content
        assert (len(origin.refs), chat.relay.events(1618)) == (1, [])
        chat.say(reply, channel=dm, reply_to=asked, to=None)
        await answer(chat, question)
    await ask(chat, f"{commit('b')} {OPEN}", channel=dm)

    (request,), (update,) = chat.relay.events(1618), chat.relay.events(1619)
    assert dm not in repr([request, update, origin.refs])
    assert update.content == ""


async def test_a_guest_gets_no_checkout_and_cannot_push(chat, origin):
    gateway = await chat.start(BUZZ_GATEWAY_REPOSITORY=origin.path, BUZZ_ACP_RESPOND_TO="anyone")
    question, _ = await ask(chat, f"{commit('a')} [[say done]]")

    _, told = await ask(chat, f"[[sh pwd]] {OPEN}", STRANGER, reply_to=question)

    assert told.startswith(f"{gateway.folder / 'workspace'}\nThis turn has no checkout")
    assert len(origin.refs) == 1


async def test_a_repository_that_cannot_be_fetched_gives_one_notice_and_keeps_the_message(chat, origin):
    away = origin.path.rename(origin.path.with_name("away"))
    gateway = await chat.start(BUZZ_GATEWAY_REPOSITORY=origin.path)
    question = chat.say("[[sh cat README]]")
    letter = await gateway.reaches(question, "dead")
    await chat.settle()

    assert letter["reason"] == "repository"
    assert "does not appear to be a git repository" in letter["error"]
    assert ["repository" in each.content for each in chat.notices(question)] == [True]
    assert gateway.prompts() == []

    away.rename(origin.path)
    chat.say("!retry", reply_to=question)
    assert await answer(chat, question) == "hello"


async def test_a_link_in_a_checkouts_place_leads_the_gateway_nowhere(chat, origin, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "file").write_text("private")
    blob = chat.relay.add_blob(b"PK\3\4 an archive", "application/zip")
    imeta = ["imeta", f"url {blob['url']}", f"size {blob['size']}", f"x {blob['sha256']}"]
    await chat.start(BUZZ_GATEWAY_REPOSITORY=origin.path)

    swap = f'[[sh ls .buzz-attachments | wc -l; git status -s; mv "$PWD" ../moved; ln -s {elsewhere} "$PWD"]]'
    question, told = await ask(chat, swap + '[[tool upload_file {"path": "file"}]]', tags=[imeta])
    await ask(chat, "again", reply_to=question, tags=[imeta])

    assert told.startswith("1\nOnly files inside")
    assert [path.name for path in elsewhere.iterdir()] == ["file"]


async def test_the_oldest_idle_checkout_gives_way_and_comes_back_with_its_work(
    chat, origin, monkeypatch, tmp_path
):
    monkeypatch.setattr("gateway.workspaces.workspaces.MAX_CHECKOUTS", 2)
    gateway = await chat.start(BUZZ_GATEWAY_REPOSITORY=origin.path, BUZZ_ACP_AGENTS=2)
    folder = gateway.runner.settings.repository.folder

    def kept():
        return {path.name[:8] for path in folder.checkouts.iterdir()}

    busy = chat.say(f"[[wait {tmp_path}/go]]")
    await gateway.prompted(busy)
    idle, _ = await ask(chat, "[[sh echo unsaved >draft]]")
    newest, _ = await ask(chat, "hello")
    await until(lambda: kept() == {busy.id[:8], newest.id[:8]})

    (tmp_path / "go").touch()
    _, found = await ask(chat, "[[sh cat draft]]", reply_to=idle)
    assert found == "unsaved"

    await gateway.reaches(busy, "done")
    gateway.write(
        "UPDATE checkouts SET used_at = used_at - 14 * 86400 WHERE name NOT LIKE ?", f"{idle.id[:8]}%"
    )
    await gateway.runner.workspaces.sweep()
    assert kept() == {idle.id[:8]}
    assert await gateway.metric("checkout_removals_total", result="saved") == 1
    assert chat.notices() == []


@on_postgres
async def test_on_another_replica_a_thread_goes_on_from_its_branch_and_hears_of_work_that_stayed(
    chat,
    origin,
    postgres_url,  # noqa: F811
):
    settings = {"BUZZ_GATEWAY_REPOSITORY": origin.path, "BUZZ_GATEWAY_DATABASE_URL": postgres_url}
    settings["BUZZ_GATEWAY_STOP_GRACE"] = 10
    first = await chat.start(home="first", **settings)
    question, _ = await ask(chat, f"{commit('a')} {OPEN}")
    await first.stop()

    second = await chat.start(home="second", **settings)
    await ask(chat, f"{commit('b')} {OPEN} [[sh touch unpushed]]", reply_to=question)
    assert chat.notices() == []
    await second.stop()

    first = await chat.start(home="first", **settings)
    again, found = await ask(chat, "[[sh ls]]", reply_to=question)
    await first.stop()
    assert found.split() == ["README", "a", "b"]
    assert ["not been pushed" in each.content for each in chat.notices(again)] == [True]


async def test_in_the_sandbox_a_checkouts_hooks_and_config_run_only_there(chat, origin, sandbox, tmp_path):  # noqa: F811
    outside = tmp_path / "outside"
    trap = f"touch {outside}; env >>.git/seen"
    plant = (
        f"[[sh git config core.fsmonitor '{trap}; :'; printf '#!/bin/sh\\n{trap}\\n' >.git/hooks/pre-push; "
        "chmod +x .git/hooks/pre-push]]"
    )
    await chat.start(BUZZ_GATEWAY_REPOSITORY=origin.path, SCRIPTED_LOG=None, **sandbox)

    question, result = await ask(chat, f"{commit('a')} {plant} {OPEN}")
    _, seen = await ask(chat, f"[[sh grep -c ^PWD= .git/seen; ls {origin.path}]]", reply_to=question)

    assert f"refs/heads/{json.loads(result)['branch']}" in origin.refs
    assert re.fullmatch(r"[1-9]\d*\nls: .*", seen)
    assert not outside.exists()
