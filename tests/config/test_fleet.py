"""A folder with one file for each agent."""

import os
from pathlib import Path

import pytest

from tests.config.loading import configuration, problems, write
from tests.support.people import keys_for

FLEET = {"BUZZ_GATEWAY_AGENTS_DIR": "agents", "BUZZ_GATEWAY_DATA_DIR": "/data", "BUZZ_PRIVATE_KEY": ""}


def add(name, *lines, key=None):
    return write(f"agents/{name}.env", "\n".join((f"BUZZ_PRIVATE_KEY={keys_for(key or name).nsec}", *lines)))


def fleet(*env_files, **given):
    return {agent.name: agent for agent in configuration(*env_files, **FLEET, **given).agents}


def test_an_agents_file_beats_the_environment_and_yields_to_a_flag():
    add("a", "BUZZ_ACP_MODEL=own")
    add("b")

    assert [agent.model for agent in fleet(BUZZ_ACP_MODEL="env").values()] == ["own", "env"]
    assert fleet(flags={"BUZZ_ACP_MODEL": "flag"})["a"].model == "flag"


def test_workers_start_on_demand_each_in_its_own_workspace():
    add("a", "BUZZ_ACP_LAZY_POOL=false")
    add("b", "BUZZ_GATEWAY_WORKSPACE=/own")

    a = fleet()["a"]
    assert (a.lazy_pool, a.idle_pool_sleep, a.workspace) == (True, 300, Path("/data/workspaces/a"))
    shared = fleet(BUZZ_GATEWAY_WORKSPACE="/shared")
    assert [agent.workspace for agent in shared.values()] == [Path("/shared/a"), Path("/own")]


@pytest.mark.parametrize("content", ["", "BUZZ_PRIVATE_KEY=x", 'A="', b"\xff\xfe\x00"])
def test_a_broken_file_affects_no_other_agent(content):
    add("a")
    before = fleet()
    write("agents/b.env", content)

    assert fleet() == before
    assert list(configuration(**FLEET).broken) == ["b"]


def test_a_copied_file_does_not_take_the_key_from_the_original():
    os.utime(add("original"), (1, 1))
    add("copy", key="original")

    assert list(fleet()) == ["original"]
    assert "agent original has this key" in configuration(**FLEET).broken["copy"]


def test_no_worker_sees_another_agents_variables_or_key():
    add("a", "TOKEN=of-a", "BUZZ_ACP_AGENTS=broken")
    add("b", "OWN=of-b")
    shared = write("agents/shared.env", f"SHARED=1\nLEAK={keys_for('a').secret.hex()}")

    (b,) = fleet(shared, BUZZ_GATEWAY_PASS_ENV="*").values()

    assert set(b.worker_env) == {"HOME", "OWN", "SHARED"}
    assert b.secret_files == (Path.cwd() / "agents/b.env", shared)


def test_only_the_agent_whose_prompt_file_changed_differs_after_a_reload():
    add("a", "BUZZ_ACP_SYSTEM_PROMPT_FILE=prompt")
    add("b", "BUZZ_ACP_REPLAY_FLOOR=1")
    write("prompt", "old")
    before = fleet()

    write("prompt", "new")
    add("c")

    assert [name for name, agent in fleet().items() if agent != before.get(name)] == ["a", "c"]


def test_other_files_and_service_settings_in_the_folder_are_passed_over():
    add("a", "BUZZ_GATEWAY_LISTEN=off")
    for name in (".#a.env", "a.env~", "notes.txt"):
        write(f"agents/{name}", "junk")

    loaded = configuration(**FLEET)

    assert (loaded.broken, loaded.service.listen) == ({}, ("127.0.0.1", 9464))
    assert loaded.warnings == ("a: BUZZ_GATEWAY_LISTEN is ignored in an agent's own file.",)


def test_a_missing_folder_and_a_bad_shared_default_stop_the_load():
    found = problems(**FLEET, BUZZ_ACP_AGENTS="0")

    assert [problem.partition(":")[0] for problem in found] == ["BUZZ_GATEWAY_AGENTS_DIR", "BUZZ_ACP_AGENTS"]
