"""What a thread waits for its checkout once the repository has a mirror, against a fresh clone."""

import asyncio
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

from bench.plan import Plan
from bench.results import Check, Figure, Row, require
from gateway.config.load import Sources, load
from gateway.model.repository import Checkout
from gateway.nostr.keys import Keys
from gateway.workers.confinement import Confinement
from gateway.workspaces.checkout import WorkTree
from gateway.workspaces.git import Access
from gateway.workspaces.mirror import Mirror
from tests.support.git import GitHost

_FILES, _FILE_BYTES = 500, 20_000
_CLONE, _CHECKOUT = "a fresh clone", "a further checkout"


def _make_repository(path: Path, megabytes: int) -> None:
    """Each commit rewrites a tenth of the files with words that pack to about half their size."""
    chance = random.Random(0)
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", path], check=True)
    with subprocess.Popen(["git", "-C", path, "fast-import", "--quiet"], stdin=subprocess.PIPE) as importer:
        assert importer.stdin
        for number in range(round(megabytes * 1.75)):
            importer.stdin.write(b"commit refs/heads/main\ncommitter B <b@example.com> 1 +0000\ndata 0\n")
            for file in range(number % 10, _FILES, 10):
                text = chance.randbytes(_FILE_BYTES // 2).hex().encode()
                importer.stdin.write(
                    b"M 644 inline d%d/f%d\ndata %d\n%s\n" % (file % 20, file, len(text), text)
                )
    require(importer.returncode == 0, "git could not make the repository")


def _megabytes(folder: Path, pattern: str) -> float:
    return sum(path.stat().st_size for path in folder.glob(pattern)) / 1e6


async def measure(plan: Plan) -> Row:
    scratch = plan.scratch / "checkout"
    origin = scratch / "remotes" / "app.git"
    await asyncio.to_thread(_make_repository, origin, plan.size(100, quick=20))
    async with GitHost(origin.parent) as host:
        url = f"{host.url}/app.git"
        environ = {
            "PATH": os.environ["PATH"],
            "BUZZ_PRIVATE_KEY": Keys.generate().nsec,
            "BUZZ_GATEWAY_DATA_DIR": str(scratch / "data"),
            "BUZZ_GATEWAY_WORKSPACE": str(scratch / "workspace"),
            "BUZZ_GATEWAY_REPOSITORY": url,
        }
        settings = load(Sources(environ=environ)).agents[0]
        assert settings.repository
        mirror = Mirror(settings.repository, lambda _: Access(url))
        as_worker = Confinement(settings, settings.programs[0], is_guest=False).run
        tree = WorkTree(Checkout(settings.repository.folder, "buzz/bench/thread"), as_worker)

        async def trial(case: str) -> float:
            began, path = time.perf_counter(), scratch / "clone" if case == _CLONE else tree.checkout.path
            if case == _CLONE:
                await (await asyncio.create_subprocess_exec("git", "clone", "-q", url, path)).wait()
            else:
                await tree.make(await mirror.fetch_default_branch())
            seconds = time.perf_counter() - began
            require(_megabytes(path, "d*/f*") == _FILES * _FILE_BYTES / 1e6, f"{case} lacks files")
            shutil.rmtree(path)
            return seconds * 1000

        first = await trial(_CHECKOUT)
        times = await plan.compare([_CHECKOUT, _CLONE], trial)
    further, clone = (Figure(label, "ms", samples) for label, samples in times.items())
    history = _megabytes(origin, "objects/pack/*.pack")
    return Row(
        "A thread's checkout, with the mirror's fetch",
        [further, clone],
        [Check.ratio(further.label, further, clone, 0.2)],
        [
            f"{history:.0f} MB of packed history and a 10 MB tree of {_FILES} files, over loopback HTTP.",
            f"The first checkout, which makes the mirror, took {first:.0f} ms.",
        ],
    )
