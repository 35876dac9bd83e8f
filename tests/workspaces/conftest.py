import asyncio
import subprocess

import pytest

from gateway.model.repository import Checkout, Remote, Repository, RepositoryFolder
from gateway.nostr.identity import Identity
from gateway.relay.address import RelayAddress
from gateway.workspaces.checkout import WorkTree
from gateway.workspaces.git import access_to
from gateway.workspaces.mirror import Mirror
from tests.support.git import ENVIRONMENT, GitHost, Origin
from tests.support.people import AGENT


@pytest.fixture(autouse=True)
def plain_git(monkeypatch):
    monkeypatch.setattr("gateway.workspaces.mirror.FIRST_RETRY_SECONDS", 0)
    for name in ("GIT_CONFIG_NOSYSTEM", "GIT_CONFIG_GLOBAL"):
        monkeypatch.setenv(name, ENVIRONMENT[name])
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path / "remotes" / "app.git")


@pytest.fixture
async def host(tmp_path):
    async with GitHost(tmp_path / "remotes") as serving:
        yield serving


async def as_worker(argv, *, into=None, max_bytes=0):
    done = await asyncio.to_thread(
        subprocess.run, argv, stdin=subprocess.DEVNULL, stdout=into or subprocess.PIPE, stderr=subprocess.PIPE
    )
    return done.returncode, done.stdout or b"", done.stderr.decode()


class Copy:
    """What one agent keeps of a remote."""

    def __init__(self, url, parent, relay):
        remote = Remote.parse(str(url))
        self.folder = RepositoryFolder.of(remote, parent, b"secret")
        self.folder.checkouts.mkdir(parents=True, exist_ok=True)
        self.mirror = Mirror(
            Repository(remote, self.folder), lambda _: access_to(remote, relay, Identity(AGENT), None)
        )

    async def checkout(self, name="one"):
        tree = WorkTree(Checkout(self.folder, f"buzz/agent/{name}"), as_worker)
        await tree.make(await self.mirror.fetch_default_branch())
        return tree

    async def push(self, tree):
        async with tree.exporting() as export, self.mirror.receiving(export.tip, export.pack) as commits:
            return await self.mirror.push(commits, tree.checkout.branch)


@pytest.fixture
def copy_of(tmp_path):
    def make(url, *, relay=("ws://relay.example",), data="it's data"):
        return Copy(url, tmp_path / data, RelayAddress(*relay))

    return make
