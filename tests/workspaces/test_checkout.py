import stat

import pytest

from gateway.prompts import files
from gateway.workspaces.git import GitError
from tests.support.git import Origin, sh

STATE = (
    "git status --porcelain -b | sed 's/\\.\\.\\..*//'; git rev-parse HEAD; git diff; git diff --cached; "
    "git stash list --format=%H; git tag; git ls-files -o --exclude-standard | xargs cat /dev/null"
)


@pytest.fixture
def copy(copy_of, origin):
    return copy_of(origin.path)


async def test_a_checkout_is_the_default_branch_on_a_branch_of_its_own_and_copies_no_object(copy, origin):
    origin.run("git push -q origin HEAD:refs/heads/main")
    origin.commit("newer", "yes")

    path = (await copy.checkout()).checkout.path

    assert sh(path, "git branch --show-current; cat newer; git status -s") == "buzz/agent/one\nyes"
    assert sh(path, "git rev-parse --abbrev-ref origin/HEAD") == "origin/trunk"
    assert sh(path, "find .git/objects -type f") == ".git/objects/info/alternates"


async def test_another_users_checkout_takes_attachments_from_the_gateway_and_can_delete_them(copy):
    copy.folder.checkouts.chmod(0o2770)
    path = (await copy.checkout()).checkout.path

    saved = files.save(path, "0" * 64, "notes.txt", b"text", shared=True, is_checkout=True)

    assert path.stat().st_mode & (stat.S_ISGID | stat.S_IRWXG) == stat.S_ISGID | stat.S_IRWXG
    assert saved.parent.stat().st_mode & stat.S_IWOTH


async def test_origin_gives_others_branches_and_takes_no_push(copy, origin):
    origin.run("git push -q origin HEAD:refs/heads/buzz/other")
    path = (await copy.checkout()).checkout.path
    origin.run("git push -q origin :buzz/other; git switch -qc buzz/other/two")
    origin.commit("theirs", "yes")
    await copy.mirror.fetch()

    assert sh(path, "git fetch -q; git switch -q buzz/other/two; cat theirs") == "yes"
    assert "open_pull_request" in sh(path, "! git push origin HEAD:refs/heads/x 2>&1")
    assert "hidden" in sh(path, '! git push "$(git remote get-url origin)" HEAD:refs/heads/x 2>&1')


async def test_an_empty_repository_can_be_given_its_first_commit(copy_of, tmp_path):
    origin = Origin(tmp_path / "empty.git", is_empty=True)
    copy = copy_of(origin.path)
    tree = await copy.checkout()
    sh(tree.checkout.path, "echo x >x")
    await tree.remove()
    await copy.checkout()

    sh(tree.checkout.path, "git add x; git commit -qm first")
    await copy.push(tree)

    assert list(origin.refs) == ["refs/heads/buzz/agent/one"]


async def test_a_checkout_outlives_a_rewrite_of_the_history_that_it_rests_on(copy, origin):
    path = (await copy.checkout()).checkout.path
    origin.run("git rm -q README; git commit -q --amend --allow-empty -m other; git push -qf origin HEAD")

    await copy.mirror.fetch()
    sh(copy.folder.mirror, "find objects -type f -exec touch -t 200001010000 {} +; git gc -q")

    assert sh(path, "git fsck --no-dangling; git show HEAD:README") == "hello"


@pytest.mark.parametrize(
    "work",
    [
        "echo new >untracked",
        "rm README",
        "echo a >>README; git add README; echo b >>README",
        "git commit -q --allow-empty -m local; git tag mine",
        "git switch -q --detach; git commit -q --allow-empty -m detached",
        "git switch -qc side; echo a >>README; git stash -q; echo b >b; git stash -qu",
        "git tag -a release -m notes",
        "git commit -q --allow-empty -m local; git update-ref refs/remotes/fork/main HEAD",
    ],
)
async def test_unpushed_work_of_every_kind_is_saved_and_comes_back(copy, origin, work):
    tree = await copy.checkout()
    before = sh(tree.checkout.path, f"{work}; {STATE}")
    assert await tree.has_unpushed_work()

    bundle = await tree.remove()
    assert not tree.exists
    origin.run(f'git bundle verify -q "{bundle}"')
    origin.commit("later", "yes")
    await copy.checkout()

    assert sh(tree.checkout.path, STATE) == before
    assert list(copy.folder.saved.iterdir()) == []


@pytest.mark.parametrize("mark", ["--assume-unchanged", "--skip-worktree"])
async def test_a_change_that_git_was_told_to_overlook_is_saved_too(copy, mark):
    tree = await copy.checkout()
    sh(tree.checkout.path, f"git update-index {mark} README; echo changed >README")

    await tree.remove()
    await copy.checkout()

    assert sh(tree.checkout.path, "cat README") == "changed"


async def test_a_checkout_whose_work_is_pushed_leaves_no_bundle_and_comes_back_on_its_branch(copy, origin):
    origin.run("git tag stray $(git commit-tree -m stray HEAD^{tree}); git tag -am v1 v1; git push -q --tags")
    tree = await copy.checkout()
    sh(
        tree.checkout.path,
        "echo built >.gitignore; git add -A; git commit -qm x; mkdir built; chmod 500 built",
    )
    await copy.push(tree)
    await tree.fetch()

    assert not await tree.has_unpushed_work()
    assert await tree.remove() is None
    await copy.checkout()
    assert sh(tree.checkout.path, "cat .gitignore") == "built"


@pytest.mark.parametrize(
    "work",
    [
        "git init -q inner; cd inner; git commit -q --allow-empty -m only-here",
        "echo trees >.git/info/exclude; git worktree add -q trees/a; echo x >trees/a/x",
        "rm -rf .git",
    ],
)
async def test_a_checkout_whose_work_no_bundle_can_hold_is_kept(copy, work):
    tree = await copy.checkout()
    sh(tree.checkout.path, work)

    with pytest.raises(GitError, match=r"unpushed work|not a git repository"):
        await tree.remove()

    assert tree.exists
    assert list(copy.folder.saved.iterdir()) == []


async def test_catching_up_takes_what_was_pushed_elsewhere_unless_that_needs_a_merge(copy, origin):
    tree = await copy.checkout()
    origin.run("git switch -qc buzz/agent/one")
    origin.commit("first", "yes")
    await copy.mirror.fetch()
    assert await tree.catch_up()
    sh(tree.checkout.path, "cat first; git commit -q --allow-empty -m mine")

    origin.commit("second", "yes")
    await copy.mirror.fetch()

    assert not await tree.catch_up()
