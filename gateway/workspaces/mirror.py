"""The gateway's copy of a repository. Every fetch and push goes through it, and checkouts borrow its objects."""

import asyncio
import contextlib
import random
import re
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import quote
from weakref import WeakValueDictionary

from gateway.model.backoff import doubling
from gateway.model.repository import Repository
from gateway.workspaces.git import Access, GitError, Ran, git

FETCH_TRIES = 3
PUSH_TRIES = 6
FIRST_RETRY_SECONDS = 0.5
_EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
_CONFIG = """\
[core]
\trepositoryformatversion = 0
\tbare = true
[gc]
\tpruneExpire = never
\tautoDetach = false
[receive]
\thideRefs = refs
"""
# Buzz fails all but one of the pushes that a repository gets at once, so the agents of a process take turns.
_push_queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


class Diverged(GitError):
    """The remote's branch has commits that the pushed one lacks."""


class Diff(NamedTuple):
    text: str
    is_cut: bool


class Mirror:
    """It holds only what the remote has had, and never prunes: a checkout may rest on any of its objects."""

    def __init__(self, repository: Repository, access: Callable[[Repository], Access]) -> None:
        self.repository = repository
        self._path = repository.folder.mirror
        self._access = access
        self._fetching = asyncio.Lock()
        self._fetched: tuple[float, GitError | None] = (0.0, None)
        """When the last fetch began, or when it failed and how."""
        self._is_made = False

    async def fetch(self) -> None:
        """Raises GitError. Callers that wait together share one fetch."""
        asked_at = time.monotonic()
        async with self._fetching:
            if self._fetched[0] < asked_at:
                began = time.monotonic()
                try:
                    await self._fetch()
                    self._fetched = (began, None)
                except GitError as error:
                    self._fetched = (time.monotonic(), error)
            if failure := self._fetched[1]:
                raise GitError(f"Cannot fetch {self.repository.remote.url}: {failure}")

    async def fetch_default_branch(self) -> str | None:
        """Fetch, and return the branch that the remote starts clones on. None if it has none. Raises GitError."""
        await self.fetch()
        head = await self._remote(FETCH_TRIES, "ls-remote", ["--symref"], ["HEAD"])
        named = re.findall(r"^ref: refs/heads/(.+)\tHEAD$", head.checked().text, re.MULTILINE)
        listed = await git(self._path, "for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads")
        branches = re.findall(r".+", listed.checked().text)
        # A bare repository's HEAD often names a branch that was never pushed.
        likely = [each for each in (*named, "main", "master") if each in branches]
        return next(iter(likely or [each for each in branches if not each.startswith("buzz/")]), None)

    @contextlib.asynccontextmanager
    async def receiving(self, tip: str, pack: BinaryIO | None) -> AsyncIterator["Received"]:
        """Check a worker's commits, and keep them apart from the mirror's own objects. Raises GitError."""
        with tempfile.TemporaryDirectory(prefix="incoming-", dir=self.repository.folder.root) as folder:
            Path(folder, "pack").mkdir()
            Path(folder, "info").mkdir()
            Path(folder, "info", "alternates").write_bytes(bytes(self._path / "objects"))
            received = Received(self, tip, {"GIT_OBJECT_DIRECTORY": folder})
            if pack:
                # Git 2.39 checks nothing that it fetches from a bundle, and Buzz takes a malformed commit.
                options = ("--stdin", "--strict", "--fix-thin", "-v")
                (await git(self._path, "index-pack", *options, env=received.env, stdin=pack)).checked()
            if (await received.run("cat-file", "-t", tip)).text != "commit":
                raise GitError("the branch does not end in a commit")
            yield received

    async def push(self, commits: "Received", branch: str) -> str | None:
        """Push this one branch, never by force. Returns the link that the host printed. Raises GitError."""
        options = ["--porcelain", "--progress", "--no-follow-tags", "--no-verify", "--recurse-submodules=no"]
        async with _push_queues.setdefault(self.repository.remote.url, asyncio.Lock()):
            refspec = f"{commits.tip}:refs/heads/{branch}"
            pushed = await self._remote(PUSH_TRIES, "push", options, [refspec], commits.env)
        if "\t[rejected]" in pushed.text:
            raise Diverged(f"{branch} has commits on the remote that this checkout lacks")
        if pushed.status:
            reason = re.findall(r"\[remote rejected\].*", pushed.text)
            raise GitError(" ".join([pushed.problem, *reason]))
        # The push stands even if this fails, and the next turn fetches again.
        with contextlib.suppress(GitError):
            await self.fetch()
        links = re.findall(r"^remote:.*?(https?://[\w./?&=%~:+-]+)", pushed.errors, re.MULTILINE | re.ASCII)
        signs = (branch, quote(branch, safe=""), "/pull", "/merge_requests")
        return next(iter([link for link in links if any(sign in link for sign in signs)] or links), None)

    async def _fetch(self) -> None:
        if not (self._is_made and (self._path / "HEAD").exists()):
            try:
                await asyncio.to_thread(self._make)
            except OSError as error:
                raise GitError(f"cannot make its mirror: {error}") from None
            self._is_made = True
        options = ["--progress", "--prune", "--update-shallow", "--no-write-fetch-head", "--no-tags"]
        refspecs = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]
        (await self._remote(FETCH_TRIES, "fetch", options, refspecs)).checked()

    def _make(self) -> None:
        """Its config names no remote, since workers can read it."""
        for folder in (self._path, self._path / "objects", self._path / "refs", self.repository.folder.saved):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)
        for name, text in (("config", _CONFIG), ("HEAD", "ref: refs/heads/main\n")):
            (self._path / name).write_text(text)
            (self._path / name).chmod(0o644)
        # A process that was killed in the middle of a fetch leaves these, and git would stop at them for ever.
        for lock in (*self._path.glob("*.lock"), *self._path.glob("refs/**/*.lock")):
            lock.unlink()

    async def _remote(
        self, tries: int, command: str, options: list[str], refs: list[str], env: Mapping[str, str] = {}
    ) -> Ran:
        for failures in range(tries):
            if failures:
                await asyncio.sleep(
                    doubling(failures, first=FIRST_RETRY_SECONDS, limit=4) * random.uniform(0.5, 1.5)
                )
            url, config = self._access(self.repository)
            ran = await git(self._path, command, *options, "--", url, *refs, config=config, env=env)
            if not ran.status or _is_final(ran):
                break
        return ran


@dataclass(frozen=True)
class Received:
    mirror: Mirror
    tip: str
    env: Mapping[str, str]

    async def run(self, *arguments: str, max_bytes: int = 1 << 20) -> Ran:
        return await git(self.mirror.repository.folder.mirror, *arguments, env=self.env, max_bytes=max_bytes)

    async def merge_base(self, target: str | None) -> str | None:
        return (
            (await self.run("merge-base", self.tip, f"refs/heads/{target}")).text or None if target else None
        )

    async def diff(self, base: str | None, max_bytes: int) -> Diff:
        """Cut after the last whole line that fits."""
        arguments = ("diff-tree", "-p", "-M", "--no-ext-diff", "--no-textconv", base or _EMPTY_TREE, self.tip)
        raw = (await self.run(*arguments, max_bytes=max_bytes + 1)).checked().output
        data = raw.decode(errors="replace").replace("\0", "\ufffd").encode()
        if len(data) <= max_bytes:
            return Diff(data.decode(), is_cut=False)
        return Diff(data[: data.rindex(b"\n", 0, max_bytes) + 1].decode(), is_cut=True)


def _is_final(ran: Ran) -> bool:
    """Whether the remote has judged the push, and did not merely lose a race for it."""
    return bool(re.search(r"\t\[(remote )?rejected\](?!.*(lock|failed to update))", ran.text))
