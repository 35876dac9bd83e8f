"""The parent of one worker, which sees to it that nothing the worker started outlives it.

It runs as `python -I -S keeper.py FD`, where FD is a socket to the gateway, and imports as little as it can.
It reads its orders there, and writes lines back: `pid N`, `failed STEP ERRNO` and `exit STATUS`. When the
socket ends, because the gateway asks or is killed, or when the worker exits, it ends every descendant.
As a subreaper it inherits those that left their parent, their process group or their session.
"""

import ctypes
import marshal
import os
import select
import signal
import sys
import time

TERM_GRACE = 2.5

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522

libc = ctypes.CDLL(None, use_errno=True)


def check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), "")


def prctl(option: int, value: int) -> None:
    check(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def report(control: int, line: str) -> None:
    try:
        os.write(control, f"{line}\n".encode())
    except OSError:  # The gateway is gone, and the cleaning up matters all the more.
        return


def become_worker(
    control: int,
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: bytes,
    ids: tuple[int, int, list[int]] | None,
) -> None:
    step = "user"
    try:
        os.setsid()
        if ids is not None:
            uid, gid, groups = ids
            os.setgroups(groups)
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
            prctl(PR_SET_NO_NEW_PRIVS, 1)
        if os.geteuid() != 0:
            # Between two ordinary users the kernel keeps capabilities. This clears the ambient ones too.
            check(libc.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()))
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        step = "cwd"
        os.chdir(cwd)
        step = "command"
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        report(control, f"failed {step} {error.errno}")
    finally:
        os._exit(127)


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 (pathlib would double the start-up)
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def signal_descendants(number: int) -> None:
    for pid in descendants():
        try:
            os.kill(pid, number)
        except OSError:
            continue


def reap(control: int, worker: int) -> tuple[bool, bool]:
    """Collect dead children. Says whether the worker was among them, and whether any child is left."""
    worker_ended = False
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return worker_ended, False
        if pid == 0:
            return worker_ended, True
        if pid == worker:
            worker_ended = True
            report(control, f"exit {os.waitstatus_to_exitcode(status)}")


def keep(control: int, worker: int, signals: int) -> None:
    while control not in select.select([control, signals], [], [])[0]:
        if set(os.read(signals, 4096)) != {signal.SIGCHLD} or reap(control, worker)[0]:
            break
    if reap(control, worker)[1]:
        signal_descendants(signal.SIGTERM)
    deadline = time.monotonic() + TERM_GRACE
    while reap(control, worker)[1]:
        if time.monotonic() >= deadline:
            signal_descendants(signal.SIGKILL)
        if select.select([signals], [], [], 0.1)[0]:
            os.read(signals, 4096)


def main() -> None:
    # A low number, since select() takes no others and a busy gateway hands out high ones.
    control = os.dup(int(sys.argv[1]))
    os.close(int(sys.argv[1]))
    try:
        with open(control, "rb", closefd=False) as orders:
            argv, env, cwd, ids = marshal.load(orders)
    except EOFError:
        return
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    worker = os.fork()
    if worker == 0:
        become_worker(control, argv, env, cwd, ids)
    report(control, f"pid {worker}")
    # The worker alone must hold these, or its end would not show as the end of its output.
    os.close(0)
    os.close(1)
    keep(control, worker, signals)


if __name__ == "__main__":
    main()
