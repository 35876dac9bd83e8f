"""What is done to a checkout. Its hooks and config are the worker's, so all of it runs as a worker would."""

import asyncio
import contextlib
import functools
import os
import re
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from gateway.model.repository import Checkout
from gateway.workspaces.git import GitError

MAX_PUSH_BYTES = 500_000_000
MAX_SAVED_BYTES = 2_000_000_000
_SECONDS = 600.0
_LOOK_SECONDS = 20.0


class AsWorker(Protocol):
    """Runs a command in the workers' sandbox and as their user. Gives its status, output and error."""

    async def __call__(
        self, argv: Sequence[str], *, into: BinaryIO | None = None, max_bytes: int = ...
    ) -> tuple[int, bytes, str]: ...


class Export(NamedTuple):
    tip: str | None
    """None while the branch has no commit."""
    pack: BinaryIO | None
    """The objects that the remote lacks, if there are any."""
    has_uncommitted: bool
    has_commits_elsewhere: bool
    """Whether HEAD has commits that the branch lacks."""


class WorkTree:
    """Each method raises GitError."""

    def __init__(self, checkout: Checkout, as_worker: AsWorker) -> None:
        self.checkout = checkout
        self._as_worker = as_worker

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.checkout.path)

    async def make(self, default_branch: str | None) -> None:
        """From its saved work, else from its pushed branch, else from the default branch."""
        bundle = self.checkout.bundle
        await self._run("make", default_branch or "", str(bundle) if bundle.exists() else "")
        bundle.unlink(missing_ok=True)

    async def catch_up(self) -> bool:
        """Take what was pushed to its branch from elsewhere. False if that would need a merge."""
        return bool(await self._run("catch-up"))

    async def fetch(self) -> None:
        await self._run("fetch")

    async def has_unpushed_work(self) -> bool:
        return bool(await self._run("unpushed", seconds=_LOOK_SECONDS))

    @contextlib.asynccontextmanager
    async def exporting(self) -> AsyncIterator[Export]:
        with tempfile.TemporaryFile(dir=self.checkout.folder.root, buffering=0) as file:
            await self._run("export", into=file, max_bytes=MAX_PUSH_BYTES)
            file.seek(0)
            with open(file.fileno(), "rb", closefd=False) as reader:
                words, start = reader.readline(200).decode(errors="replace").split(), None
                if reader.readline(200):
                    # A bundle is a list of refs, an empty line and a pack.
                    await asyncio.to_thread(_skip_refs, reader)
                    start = reader.tell()
            file.seek(start or 0)
            tip = words[0] if words and re.fullmatch("[0-9a-f]{40}", words[0]) else None
            yield Export(tip, file if start else None, "uncommitted" in words, "elsewhere" in words)

    async def remove(self, *, to_restore: bool = True) -> Path | None:
        """Returns the bundle that holds its unpushed work, if it had any. On an error the checkout stays.

        With `to_restore`, the next `make` starts from that bundle.
        """
        bundle = self.checkout.bundle
        draft, aside = bundle.with_suffix(".new"), bundle.with_suffix(f".{time.time_ns()}.bundle")
        try:
            if not to_restore:
                bundle = aside
            elif bundle.exists():
                bundle.rename(aside)  # An earlier removal was cut short.
            with draft.open("wb") as file:
                await self._run("save", into=file, max_bytes=MAX_SAVED_BYTES)
            if has_work := draft.stat().st_size > 0:
                await asyncio.to_thread(_keep, draft, bundle)
        except OSError as error:
            raise GitError(f"cannot save it in {bundle.parent}: {error.strerror}") from None
        finally:
            draft.unlink(missing_ok=True)
        await self._run("remove")
        return bundle if has_work else None

    async def _run(
        self,
        action: str,
        *arguments: str,
        into: BinaryIO | None = None,
        max_bytes: int = 4096,
        seconds: float = _SECONDS,
    ) -> bytes:
        checkout = self.checkout
        places = (str(checkout.path), str(checkout.folder.mirror), checkout.branch)
        argv = ["sh", "-c", _script(), "checkout", action, *places, *arguments]
        try:
            async with asyncio.timeout(seconds):
                status, output, problem = await self._as_worker(argv, into=into, max_bytes=max_bytes)
        except TimeoutError:
            status, problem = 1, f"it took over {seconds:g} s"
        except OSError as error:
            status, problem = 1, str(error)
        if status:
            raise GitError(f"Git's `{action}` step failed in {checkout.path}: {problem}")
        return output


@functools.cache
def _script() -> str:
    return files(__package__).joinpath("checkout.sh").read_text()


def _skip_refs(bundle: BinaryIO) -> None:
    is_new_line = True
    while (line := bundle.readline(4096)) and not (is_new_line and line == b"\n"):
        is_new_line = line.endswith(b"\n")


def _keep(draft: Path, bundle: Path) -> None:
    """The bundle is on the disk before the checkout leaves it."""
    draft.chmod(0o644)
    _flush(draft)
    draft.rename(bundle)
    _flush(bundle.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
