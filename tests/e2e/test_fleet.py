"""Many agents in one process."""

import json
import os
import time
from pathlib import Path

import psutil
import pytest

from gateway.service import health
from gateway.store.errors import StoreError
from tests.support.fleet import AgentsFolder, running, serves, ticks
from tests.support.people import OWNER, keys_for
from tests.support.waiting import until


def broken_names(gateway):
    return sorted(row["name"] for row in gateway.rows("SELECT name FROM broken_agents"))


async def test_a_broken_file_or_agent_is_named_and_affects_no_other(team):
    ann = team.add("ann")
    lame = team.add("lame", BUZZ_ACP_AGENT_COMMAND="/bin/false")
    team.folder.file("typo").write_text("BUZZ_PRIVATE_KEY=nonsense\n")
    team.folder.file(os.fsdecode(b"odd\xff")).touch()
    gateway = await team.start()
    await team.chat.notice(team.chat.say(to=lame), lame)
    await team.ask(ann)
    await ticks(gateway)

    status = await gateway.json("status")
    assert [each["name"] for each in status["broken"]] == ["odd", "typo"]
    assert "BUZZ_PRIVATE_KEY" in status["broken"][1]["problem"]
    assert {each["name"]: each["status"] for each in status["agents"]} == {
        "ann": "ready",
        "lame": "not ready",
    }
    assert [await gateway.metric("agent_broken", agent=name) for name in ("ann", "typo")] == [0, 1]
    assert [await gateway.metric("agent_ready", agent=name) for name in ("ann", "lame")] == [1, 0]
    is_ready, problems = health.readiness(gateway.fleet)
    assert is_ready
    assert sorted(line.partition(":")[0] for line in problems) == ["lame", "odd", "typo"]
    assert all(line.isprintable() for line in problems)


async def test_a_change_in_the_folder_adds_removes_and_changes_agents(team, tmp_path):
    rules = tmp_path / "rules.toml"
    rules.write_text('[[rules]]\nname = "all"\nchannels = "all"\nkinds = [9]\nfilter = "kind == 9"\n')
    team.add("same", BUZZ_ACP_SUBSCRIBE="config", BUZZ_ACP_CONFIG=rules)
    for name in ("changed", "removed", "slipped"):
        team.add(name)
    gateway = await team.start()
    before = await serves(gateway, "same", "changed", "removed", "slipped")
    sound = team.folder.file("slipped").read_text()

    changed, added = keys_for("changed"), team.add("added")
    with team.folder.file("changed").open("a") as file:
        file.write("SCRIPTED_REPLY=anew\n")
    team.folder.file("removed").unlink()
    team.folder.file("slipped").write_text("BUZZ_PRIVATE_KEY=nonsense\n")
    await ticks(gateway)
    after = await serves(gateway, "same", "changed", "added", "slipped")

    assert all(after[name] is before[name] for name in ("same", "changed", "slipped"))
    assert await team.ask(changed) == "anew"
    await team.ask(added)
    assert broken_names(gateway) == ["slipped"]
    assert 'agent="removed"' not in await gateway.scrape()

    team.folder.file("slipped").write_text(sound)
    gateway.fleet.reload()
    await until(lambda: not broken_names(gateway))
    await ticks(gateway)
    assert running(gateway) == after


async def test_a_renamed_agent_keeps_its_messages(team, tmp_path):
    ann = team.add("ann")
    gateway = await team.start()
    question = team.chat.say(f"[[wait {tmp_path}/go]]", to=ann)
    await gateway.prompted(question)

    team.folder.file("ann").rename(team.folder.file("anna"))
    await serves(gateway, "anna")
    (tmp_path / "go").touch()

    await team.chat.answer(question, ann)
    assert gateway.rows("SELECT name FROM agents") == [{"name": "anna"}]
    assert 'agent="ann"' not in await gateway.scrape()


async def test_agents_that_swap_keys_never_share_a_name(team, tmp_path):
    first, second = team.add("ann"), team.add("bob")
    gateway = await team.start(BUZZ_GATEWAY_STOP_GRACE=60)
    await gateway.prompted(team.chat.say(f"[[wait {tmp_path}/go]]", to=first))

    team.add("ann", second, SCRIPTED_REPLY="I am Ann")
    team.add("bob", first, SCRIPTED_REPLY="I am Bob")
    await until(lambda: not gateway.fleet.members[second.pubkey].task)
    await ticks(gateway)
    assert [member.settings.name for member in gateway.fleet.members.values() if member.task] == ["ann"]
    (tmp_path / "go").touch()

    await serves(gateway, "ann", "bob")
    assert [await team.ask(keys) for keys in (first, second)] == ["I am Bob", "I am Ann"]
    assert await gateway.metric("dead_letters_total", agent="ann") == 0


async def test_a_folder_that_cannot_be_read_for_a_while_changes_nothing(team, tmp_path):
    team.add("ann")
    bob = team.add("bob")
    gateway = await team.start()
    team.chat.say("!shutdown", to=bob)
    await team.chat.notice(author=bob)
    before = await serves(gateway, "ann")

    for source, target in ((team.folder.path, tmp_path / "away"), (tmp_path / "away", team.folder.path)):
        source.rename(target)
        await ticks(gateway)
        assert await serves(gateway, "ann") == before


async def test_shutdown_stops_one_agent_across_restarts_until_it_is_reloaded(team):
    ann, bob = team.add("ann"), team.add("bob")
    gateway = await team.start()
    await team.chat.notice(team.chat.say("!shutdown", to=bob), bob)
    await serves(gateway, "ann")
    await team.ask(ann)
    await gateway.stop()

    gateway = await team.start()
    question = team.chat.say(to=bob)
    team.add("cy")
    await ticks(gateway)
    await serves(gateway, "ann", "cy")

    team.folder.file("bob").touch()
    await team.chat.answer(question, bob)


async def test_inactivity_stops_only_that_agent(team):
    ann = team.add("ann")
    team.add("bob", BUZZ_ACP_EXIT_AFTER_INACTIVITY=1)
    gateway = await team.start()
    await until(lambda: gateway.rows("SELECT 1 FROM agents WHERE name = 'bob' AND stopped = 'inactivity'"))
    await serves(gateway, "ann")
    await team.ask(ann)


async def test_workers_start_on_demand_apart_from_each_other_and_stop_when_idle(team):
    ann = team.add("ann", ANN_TOKEN="for ann", BUZZ_ACP_IDLE_POOL_SLEEP=1)
    bob = team.add("bob", BOB_TOKEN="for bob")
    gateway = await team.start()
    await serves(gateway, "ann", "bob")
    assert await gateway.metric("worker_starts_total") == 0

    hers, his = [json.loads(Path(await team.ask(keys, "[[dump]]")).read_text()) for keys in (ann, bob)]
    assert [hers["cwd"], his["cwd"]] == [str(gateway.folder / "workspace" / name) for name in ("ann", "bob")]
    assert (hers["env"]["ANN_TOKEN"], his["env"]["BOB_TOKEN"]) == ("for ann", "for bob")
    for secret in ("for bob", ann.nsec, bob.nsec, str(team.folder.path)):
        assert secret not in json.dumps(hers)

    await until(lambda: not psutil.pid_exists(hers["pid"]))
    assert psutil.pid_exists(his["pid"])
    await team.ask(ann)


async def test_a_greedy_agent_gives_way_and_the_cap_is_never_exceeded(team, tmp_path):
    chat, greedy, modest = team.chat, team.add("greedy", BUZZ_ACP_AGENTS=4), team.add("modest")
    channels = [chat.relay.create_channel(owner=OWNER, bots=[greedy]) for _ in range(4)]
    gateway = await team.start(BUZZ_GATEWAY_MAX_WORKERS=2)
    await serves(gateway, "greedy", "modest")

    def prompted(count):
        pids = {each["pid"] for each in gateway.received("initialize")}
        assert sum(map(psutil.pid_exists, pids)) <= 2
        return len(gateway.prompts()) >= count

    flood = [chat.say(f"[[wait {tmp_path}/{n}]]", to=greedy, channel=at) for n, at in enumerate(channels)]
    await until(lambda: prompted(2))
    question = chat.say(to=modest)
    await gateway.reaches(question, "queued")
    await ticks(gateway)
    assert len(gateway.prompts()) == 2

    (tmp_path / str(next(n for n, each in enumerate(flood) if each.id in gateway.prompts()[0]))).touch()
    await until(lambda: prompted(3))
    assert question.id in gateway.prompts()[2]

    for n in range(4):
        (tmp_path / str(n)).touch()
    await until(lambda: prompted(5))
    for each in flood:
        await chat.answer(each, greedy)


async def test_agents_on_one_login_pause_together_probe_once_and_resume_staggered(
    team, tmp_path, monkeypatch
):
    spans = []
    monkeypatch.setattr("gateway.turns.limits.random.uniform", lambda *span: spans.append(span) or span[0])
    chat, limited, probing = team.chat, tmp_path / "lifted", tmp_path / "probing"
    first, *others = (team.add(name) for name in ("ann", "bob", "cy"))
    apart = team.add("apart", ANTHROPIC_API_KEY="another login")
    gateway = await team.start()
    await serves(gateway, "ann", "bob", "cy", "apart")

    questions = {first: chat.say(f"[[error quota 3600 until {limited}]] [[wait {probing}]]", to=first)}
    await chat.notice(author=first)
    await ticks(gateway)
    for keys in others:
        questions[keys] = chat.say(f"[[wait {probing}]]", to=keys)
        await chat.notice(author=keys)
    await team.ask(apart)
    assert len(gateway.prompts()) == 2

    limited.touch()
    await gateway.fleet.database.run(
        lambda connection: connection.exec_driver_sql(f"UPDATE usage_limits SET until = {time.time()}")
    )
    await until(lambda: len(gateway.prompts()) > 2)
    await ticks(gateway)
    assert len(gateway.rows("SELECT 1 FROM inbox WHERE state = 'running'")) == 1

    probing.touch()
    for keys, question in questions.items():
        await chat.answer(question, keys)
    assert spans.count((0, 10)) == 2


async def test_an_internal_error_restarts_only_that_agent(team, monkeypatch):
    monkeypatch.setattr("gateway.service.member.doubling", lambda *_, **__: 3600)
    team.add("ann")
    bob = team.add("bob")
    gateway = await team.start()
    before = await serves(gateway, "ann", "bob")
    assert await gateway.metric("agent_ready", agent="bob") == 1

    monkeypatch.setattr(before["bob"].pool, "reserving", lambda: 1 / 0)
    question = team.chat.say(to=bob)
    await until(lambda: broken_names(gateway) == ["bob"])
    assert "ZeroDivisionError" in gateway.fleet.broken["bob"]
    assert [await gateway.metric(name, agent="bob") for name in ("agent_broken", "agent_ready")] == [1, 0]

    gateway.fleet.members[bob.pubkey].retry_at = 0
    await team.chat.answer(question, bob)
    assert running(gateway)["ann"] is before["ann"]
    await until(lambda: not broken_names(gateway))


async def test_an_agent_that_another_process_runs_is_taken_up_when_that_ends(team, monkeypatch):
    monkeypatch.setattr("gateway.service.member._LOCK_RETRY_SECONDS", 0.1)
    team.add("ann")
    bob = team.add("bob")
    single = await team.chat.start(keys=bob)
    gateway = await team.start()
    assert "already running" in gateway.fleet.broken["bob"]

    await single.stop()
    await serves(gateway, "ann", "bob")
    assert gateway.fleet.broken == {}


async def test_processes_on_one_store_keep_their_own_broken_files_and_clear_those_of_the_dead(team, tmp_path):
    chat, elsewhere = team.chat, AgentsFolder(tmp_path / "elsewhere")
    for folder, name in ((team.folder, "one"), (elsewhere, "two")):
        folder.add(name)
        folder.file(f"bad-{name}").touch()
    one, two = await team.start(), await chat.start(**elsewhere.settings)
    assert broken_names(one) == ["bad-one", "bad-two"]
    with pytest.raises(StoreError, match="already running"):
        await team.start()
    assert broken_names(one) == ["bad-one", "bad-two"]

    await two.stop()
    await chat.start(keys=keys_for("single"))
    assert broken_names(one) == ["bad-one"]
