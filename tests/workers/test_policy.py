from functools import partial
from pathlib import Path

import pytest

from gateway.workers.sandbox.installation import Installations
from gateway.workers.sandbox.policy import SandboxError, is_within, make_policy, real


def shows(policy, path):
    return is_within(real(path), (*policy.read, *policy.write))


@pytest.fixture
def make(tmp_path):
    def make(name, text="", *, to=None):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if to:
            path.symlink_to(to)
        else:
            path.write_text(text)
            path.chmod(0o755)
        return path

    return make


def test_secrets_their_copies_and_other_workspaces_are_left_out_of_a_readable_folder(tmp_path, make):
    secret = make("conf/a.env")
    hidden = [
        secret,
        make("conf/a.env~"),
        make("conf/.a.env.swp"),
        make("conf/alias", to=secret),
        make("other/x"),
    ]
    shown = [make("conf/notes"), make("docs/deep/page")]

    policy = make_policy(read=[tmp_path, secret], write=[], secrets=[secret], workspaces=[tmp_path / "other"])

    assert [path for path in hidden + shown if shows(policy, path)] == shown
    assert not shows(policy, tmp_path / "conf/written-later.env")


@pytest.mark.parametrize("kind", ["secrets", "trusted"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_a_writable_folder_that_holds_the_gateways_files_or_a_link_to_them_is_refused(
    tmp_path, make, kind, is_linked
):
    file = make("work/deep/a.env", to=make("safe/a.env") if is_linked else None)

    with pytest.raises(SandboxError, match=f"{file}.*BUZZ_GATEWAY_WORKSPACE"):
        make_policy(read=[], write=[tmp_path / "work"], **{"secrets": [], kind: [file]})


def test_a_link_that_a_worker_can_change_grants_nothing(tmp_path, make):
    outside = make("outside/file")
    link, work = make("work/link", to=outside.parent), tmp_path / "work"

    assert not shows(make_policy(read=[link], write=[work], secrets=[]), outside)
    with pytest.raises(SandboxError, match="which a worker can change"):
        make_policy(read=[], write=[link], secrets=[], workspaces=[work])


def test_the_links_on_the_way_to_a_path_are_kept(tmp_path, make):
    make("v2/file")
    current, entry = make("current", to="v2"), make("bin/entry", to="../current/file")

    policy = make_policy(read=[entry], write=[], secrets=[])

    assert policy.read == (tmp_path / "v2/file",)
    assert policy.links == {current: Path("v2"), entry: Path("../current/file")}


def shown_for(tmp_path, command, *args):
    found = Installations(
        f"{tmp_path}/path",
        homes=[tmp_path / "home"],
        private=[tmp_path / "data"],
        writable=[tmp_path / "work"],
    )
    found.add_command(str(command), list(map(str, args)))
    return partial(shows, make_policy(read=found.paths, write=[], secrets=[]))


def test_an_npm_program_comes_with_its_packages_and_its_node(tmp_path, make):
    make("path/agent", to=make("app/node_modules/agent/cli.js", "#!/usr/bin/env -S node --flag\n"))
    make("path/node", to=make("node/bin/node", "\x7fELF"))
    needed = [make("app/node_modules/dep/index.js"), make("node/lib/libnode.so")]
    beside = [make("app/.env"), make("node/etc/npmrc"), make("path/other")]

    assert list(filter(shown_for(tmp_path, "agent"), needed + beside)) == needed


def test_a_python_program_comes_with_its_environment_and_the_python_behind_that(tmp_path, make):
    python = make("venv/bin/python", to=make("python/bin/python3", "\x7fELF"))
    make("venv/pyvenv.cfg", f"home = {tmp_path}/python/bin\n")
    needed = [
        make("venv/lib/site.py"),
        make("python/lib/os.py"),
        make("agent/main.py"),
        make("agent/more.py"),
    ]
    wrapper = make("path/start", f'#!/bin/sh\nexec {python} {needed[2]} "$@"\n')

    assert all(map(shown_for(tmp_path, wrapper), needed))


@pytest.mark.parametrize("place", ["home", "home/bin", "home/.local/bin", "."])
def test_a_script_among_somebodys_files_comes_alone(tmp_path, make, place):
    script = make(f"{place}/agent", "#!/bin/sh\n")
    others = [make("home/notes"), make("home/lib/x"), make("home/.local/share/keyring"), make("beside")]

    assert list(filter(shown_for(tmp_path, script, tmp_path / "home"), [script, *others])) == [script]


def test_a_script_in_the_workspace_cannot_name_what_the_next_worker_sees(tmp_path, make):
    wanted = make("private/bin/tool")

    assert not shown_for(tmp_path, make("work/agent", f"#!{wanted}\n"))(wanted)
    assert not shown_for(tmp_path, make("work/linked", to=wanted))(wanted)
