import asyncio
import base64

import pytest

from gateway.nostr.event import decode_event, is_authentic
from gateway.workspaces.git import GitError
from gateway.workspaces.mirror import Diverged
from tests.support.git import Origin, sh
from tests.support.people import AGENT, OWNER

COMMIT = "echo $$ >>change; git add -A; git commit -qm change"


def is_push(request):
    return request.path.endswith("git-receive-pack")


async def test_a_push_sends_the_branch_and_no_other_ref(copy_of, origin, monkeypatch, tmp_path):
    (tmp_path / "gitconfig").write_text("[push]\nfollowTags = true\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    copy, before = copy_of(origin.path), origin.refs
    tree = await copy.checkout()
    tip = sh(tree.checkout.path, f"{COMMIT}; git tag -am v1 v1; git branch trunk; git rev-parse HEAD")

    await copy.push(tree)
    await copy.push(tree)

    assert origin.refs == before | {"refs/heads/buzz/agent/one": tip}


async def test_rewritten_history_is_never_forced(copy_of, origin):
    copy = copy_of(origin.path)
    tree = await copy.checkout()
    sh(tree.checkout.path, COMMIT)
    await copy.push(tree)
    before = origin.refs
    sh(tree.checkout.path, "git commit -q --amend -m other")

    with pytest.raises(Diverged):
        await copy.push(tree)

    assert origin.refs == before


async def test_a_malformed_commit_reaches_neither_the_remote_nor_the_mirror(copy_of, origin):
    copy, before = copy_of(origin.path), origin.refs
    tree = await copy.checkout()
    tip = sh(
        tree.checkout.path,
        "bad=$(git cat-file commit HEAD | sed 's/^author .*/author x/' | "
        'git hash-object -w -t commit --literally --stdin); git reset -q "$bad"; echo "$bad"',
    )

    with pytest.raises(GitError, match="fsck"):
        await copy.push(tree)

    assert origin.refs == before
    sh(copy.folder.mirror, f"! git cat-file -e {tip}")


async def test_pushes_wait_for_each_other_and_a_conflict_is_retried(copy_of, origin, host):
    copies = [copy_of(f"{host.url}/app.git", data=name) for name in "abc"]
    trees = [await copy.checkout(name) for copy, name in zip(copies, "abc", strict=True)]
    for tree in trees:
        sh(tree.checkout.path, COMMIT)
    conflicts = [409, 409]
    host.judge = lambda request: conflicts.pop() if is_push(request) and conflicts else None

    await asyncio.gather(*(copy.push(tree) for copy, tree in zip(copies, trees, strict=True)))

    assert len(origin.refs) == 4
    steps = [request.method for request in host.requests if "receive-pack" in request.path_qs]
    assert steps == ["GET", "POST"] * 5


async def test_a_hosts_refusal_is_not_retried_and_its_link_is_returned(copy_of, origin, host):
    copy, hook = copy_of(f"{host.url}/app.git"), origin.path / "hooks" / "pre-receive"
    tree = await copy.checkout()
    sh(tree.checkout.path, COMMIT)
    hook.write_text("#!/bin/sh\necho the branch is protected; exit 1")
    hook.chmod(0o755)
    with pytest.raises(GitError, match="protected"):
        await copy.push(tree)
    assert sum(map(is_push, host.requests)) == 1

    link = "https://host.example/app/pull/new/buzz/agent/one"
    hook.write_text(f"#!/bin/sh\necho See https://host.example/security; echo Visit:; echo '   {link}'")

    assert await copy.push(tree) == link


@pytest.mark.parametrize(("login", "sent"), [("ann:p%40ss", "ann:p@ss"), ("token123", "token123:")])
async def test_a_login_in_the_url_is_sent_and_stored_nowhere(copy_of, origin, host, login, sent):
    wanted = f"Basic {base64.b64encode(sent.encode()).decode()}"
    host.judge = lambda request: None if request.headers.get("Authorization") == wanted else 401
    copy = copy_of(f"{host.url.replace('//', f'//{login}@')}/app.git")

    await copy.checkout()

    sh(copy.folder.root, f"! grep -rF -e {login} -e '{wanted[6:]}' -e {host.url} .")


async def test_the_relay_gets_a_signature_for_its_public_url_and_no_other_host_gets_one(
    copy_of, host, tmp_path
):
    path = f"/git/{OWNER.pubkey}/app"
    Origin(tmp_path / f"remotes{path}")
    dial = host.url.replace("http", "ws")

    await copy_of(f"https://relay.example{path}", relay=("wss://relay.example", dial)).mirror.fetch()
    headers = host.requests[-1].headers
    token = decode_event(base64.b64decode(headers["Authorization"].removeprefix("Nostr ")))
    assert is_authentic(token)
    assert (token.pubkey, token.value("u")) == (AGENT.pubkey, f"https://relay.example{path}")
    assert headers.getall("Host") == ["relay.example"]

    await copy_of(host.url + path).mirror.fetch()
    assert "Authorization" not in host.requests[-1].headers


async def test_an_ssh_url_uses_the_operators_ssh_command(copy_of, origin, monkeypatch, tmp_path):
    (tmp_path / "ssh").write_text('for last; do :; done; exec sh -c "$last"')
    monkeypatch.setenv("GIT_SSH_COMMAND", f"sh {tmp_path}/ssh")
    copy = copy_of(f"git@host.example:{origin.path}")
    tree = await copy.checkout()
    sh(tree.checkout.path, COMMIT)

    await copy.push(tree)

    assert "refs/heads/buzz/agent/one" in origin.refs


async def test_waiting_fetches_share_a_failure_and_the_next_tries_again(copy_of, origin, host):
    mirror = copy_of(f"{host.url}/app.git").mirror
    host.judge = lambda request: 503

    failures = await asyncio.gather(*(mirror.fetch() for _ in range(5)), return_exceptions=True)

    assert all("503" in str(each) for each in failures)
    assert len(host.requests) == 3
    host.judge = lambda request: None
    assert await mirror.fetch_default_branch() == "trunk"


async def test_a_silent_remote_is_given_up(copy_of, monkeypatch):
    monkeypatch.setattr("gateway.workspaces.git.SILENCE_SECONDS", 0.2)
    monkeypatch.setenv("GIT_SSH_COMMAND", "sleep 60; :")

    with pytest.raises(GitError, match="no progress"):
        await copy_of("git@host.example:app").mirror.fetch()


async def test_a_lock_that_a_killed_fetch_left_is_cleared_at_the_next_start(copy_of, origin):
    copy = copy_of(origin.path)
    await copy.mirror.fetch()
    (copy.folder.mirror / "refs/heads/trunk.lock").touch()
    origin.commit("later", "yes")

    await copy_of(origin.path).mirror.fetch()

    assert sh(copy.folder.mirror, "git show trunk:later") == "yes"


async def test_a_long_diff_is_cut_at_a_line(copy_of, origin):
    copy = copy_of(origin.path)
    tree = await copy.checkout()
    sh(tree.checkout.path, f"seq 1000 | sed 's/$/é/' >long; printf '\\377\\n' >latin; {COMMIT}")

    async with tree.exporting() as export, copy.mirror.receiving(export.tip, export.pack) as commits:
        base = await commits.merge_base("trunk")
        whole, cut = await commits.diff(base, 60_000), await commits.diff(base, 2000)

    assert base == origin.refs["refs/heads/trunk"]
    assert (whole.is_cut, cut.is_cut) == (False, True)
    assert whole.text.startswith(cut.text)
    assert cut.text.endswith("é\n")
    assert 1990 < len(cut.text.encode()) <= 2000
