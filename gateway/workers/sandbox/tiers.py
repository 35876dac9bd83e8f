"""The two ways to enforce a policy, bubblewrap and Landlock: their command lines, and which one works here."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from gateway.acp.process import find_user
from gateway.model.egress import Egress
from gateway.workers.sandbox import entry
from gateway.workers.sandbox.installation import PACKAGE, gateway_python
from gateway.workers.sandbox.policy import Policy, SandboxError, make_policy, system_paths

ENTRY = (sys.executable, "-I", "-S", entry.__file__)
# SIGTERM to bubblewrap would kill the agent at once, and so take away its time to save its sessions.
_IGNORING_SIGTERM = ("/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")


@dataclass(frozen=True)
class Bubblewrap:
    program: Path
    bars_namespaces: bool
    """Whether a worker is kept from making user namespaces. Releases before 0.8 cannot do that."""

    name = "bubblewrap"

    def command(self, policy: Policy, cwd: Path, network: Sequence[str], orders: Sequence[str]) -> list[str]:
        """What comes before the worker's own command. `network` and `orders` are for `entry`."""
        words: list[object] = [self.program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL"]
        words += ["--disable-userns"] if self.bars_namespaces else []
        words += ["--die-with-parent", "--new-session", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        mounts = dict.fromkeys((*policy.read, *policy.sockets), "--ro-bind-try")
        mounts |= dict.fromkeys(policy.write, "--bind-try")
        for path, option in sorted(mounts.items()):
            words += [option, path, path]
        for link, target in policy.links.items():
            words += ["--symlink", target, link]
        words += ["--remount-ro", "/", "--chdir", cwd, "--", *ENTRY, *network, *orders, "--"]
        return [*_IGNORING_SIGTERM, *map(str, words)]

    def gaps(self, egress: Egress) -> list[str]:
        return []


@dataclass(frozen=True)
class Landlock:
    abi: int
    why: str
    """Why bubblewrap is not used."""

    name = "Landlock"

    def command(self, policy: Policy, cwd: Path, network: Sequence[str], orders: Sequence[str]) -> list[str]:
        rules = {
            "read": (*policy.read, "/proc"),
            "write": (*policy.write, *(f"/dev/{name}" for name in _DEVICES)),
            "connect": policy.sockets,
            # Python lists the folder above a package to import it.
            "list": (PACKAGE.parent,),
        }
        words = [word for kind, paths in rules.items() for path in paths for word in (kind, str(path))]
        return [*ENTRY, *words, *network, "landlock", str(self.abi), *orders, "--"]

    def gaps(self, egress: Egress) -> list[str]:
        """What a worker can do in spite of the policy, each as the end of a sentence."""
        since = (
            (3, "empty any file that its user may write (until Linux 6.2)"),
            (6, "signal its user's other processes and use abstract sockets (until Linux 6.12)"),
            (9, "use any unix socket that its user may, such as Docker's or systemd's, which is a way out"),
        )
        gaps = ["see the names, sizes and command lines outside, and chmod its user's files"]
        gaps += [text for abi, text in since if self.abi < abi]
        if egress.items != ("any",):
            ports = "any address on the proxies' port numbers" if self.abi >= 4 else "any address over TCP"
            gaps.append(
                f"get past BUZZ_GATEWAY_EGRESS, to {ports}{'' if self.abi >= 10 else ', and over UDP'}"
            )
        return gaps


Tier = Bubblewrap | Landlock


@cache
def find_tier(search_path: str, user: str | None) -> Tier:
    """Blocks. Raises SandboxError. Only a success is remembered, so a mended host needs no restart."""
    search_path = os.pathsep.join(filter(os.path.isabs, search_path.split(os.pathsep)))
    why = "bwrap is not on PATH"
    if program := shutil.which("bwrap", path=search_path):
        strict = Bubblewrap(Path(program), bars_namespaces=True)
        for tier in (strict, replace(strict, bars_namespaces=False)):
            if (problem := _try(tier, user)) is None:
                return tier
            why = problem
    if abi := entry.landlock_abi():
        return Landlock(abi, why)
    raise SandboxError(
        f"bubblewrap does not work here ({why}), and neither does Landlock. Install bubblewrap and allow user "
        "namespaces, or use Linux 5.13 or later with `landlock` in its `lsm=` list. Or set this to off."
    )


def _try(tier: Bubblewrap, user: str | None) -> str | None:
    """Why it fails, if it does. It takes the real command line, since namespaces may work where `--proc` does not."""
    policy = make_policy(read=[*system_paths(), *gateway_python()], write=(), secrets=())
    argv = [*tier.command(policy, Path("/"), (), ()), "/bin/sh", "-c", ":"]
    uid, gid = find_user(user)[:2] if user else (None, None)
    if user or os.geteuid():
        # An ordinary user's bubblewrap refuses to start with capabilities. The keeper drops them too.
        argv = [*ENTRY, "drop-capabilities", "--", *argv]
    env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    try:
        done = subprocess.run(
            argv,
            env=env,
            user=uid,
            group=gid,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=30,
        )
    except (OSError, subprocess.SubprocessError) as error:
        return f"bwrap cannot be run: {getattr(error, 'strerror', 'it hangs')}"
    if done.returncode == 0:
        return None
    return (done.stderr.decode(errors="replace").strip() or "bwrap failed").splitlines()[-1][:200]
