"""A worker's operating-system process, started and ended through its keeper."""

import asyncio
import errno
import marshal
import os
import pwd
import re
import signal
import socket
import sys
from asyncio.subprocess import SubprocessStreamProtocol
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import structlog

from gateway.acp.launch import Launch
from gateway.model.outcome import Failure, FailureKind, WorkerError
from gateway.model.screen import SCREEN, Stream

STDERR_TAIL = 300
STDERR_PAUSE = 0.01
LAST_WORDS_WAIT = 1.0

_KEEPER = str(Path(__file__).with_name("keeper.py"))

log = structlog.get_logger()


class Process(Protocol):
    """What a connection needs of the agent at its other end."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    pid: int | None
    running: bool

    def terminate(self) -> None: ...

    async def watch(self) -> Failure:
        """Wait until it and all its descendants are gone, and say how it ended. Awaited once."""


class _Pipes(SubprocessStreamProtocol):
    def __init__(self) -> None:
        super().__init__(limit=1 << 20, loop=asyncio.get_running_loop())
        self.stderr_tail = b""
        self._logged = Stream(SCREEN)
        self.keeper_exited = asyncio.Event()
        self.outputs_closed = asyncio.Event()
        self._open_outputs = {1, 2}

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        if fd == 2 and isinstance(data, bytes):
            self.stderr_tail = (self.stderr_tail + data)[-STDERR_TAIL - SCREEN.reach :]
            text = self._logged.feed(data[:2000].decode(errors="replace"))
            log.debug("worker_stderr", text=text + self._logged.flush() if data[2000:] else text)
            # A worker that writes here without end would otherwise keep the gateway's one loop busy.
            pipe = self._transport.get_pipe_transport(fd)  # type: ignore[attr-defined]
            pipe.pause_reading()
            asyncio.get_running_loop().call_later(STDERR_PAUSE, pipe.resume_reading)
        else:
            super().pipe_data_received(fd, data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        # A broken input is no error of its own: it shows as the end of the output.
        super().pipe_connection_lost(fd, None)
        self._open_outputs.discard(fd)
        if not self._open_outputs:
            self.outputs_closed.set()

    def process_exited(self) -> None:
        super().process_exited()
        self.keeper_exited.set()


class KeptProcess:
    def __init__(
        self,
        launch: Launch,
        orders: bytes,
        control: socket.socket,
        transport: asyncio.SubprocessTransport,
        pipes: _Pipes,
    ) -> None:
        assert pipes.stdout is not None
        assert pipes.stdin is not None
        self.reader, self.writer = pipes.stdout, pipes.stdin
        self.pid: int | None = None
        self.running = True
        self._launch = launch
        self._orders = orders
        self._control = control
        self._transport = transport
        self._pipes = pipes
        self._status: int | None = None
        self._start_failure: Failure | None = None

    @classmethod
    async def spawn(cls, launch: Launch) -> "KeptProcess":
        """Start the keeper. It starts nothing before `watch`, so a cancel here leaves nothing behind."""
        orders = _orders(launch)
        control, theirs = socket.socketpair()
        control.setblocking(False)
        try:
            with theirs:
                transport, pipes = await asyncio.get_running_loop().subprocess_exec(
                    _Pipes,
                    *(sys.executable, "-I", "-S", _KEEPER, str(theirs.fileno())),
                    pass_fds=[theirs.fileno(), *launch.descriptors],
                    env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                    start_new_session=True,
                )
        except BaseException:
            control.close()
            raise
        return cls(launch, orders, control, transport, pipes)

    @property
    def keeper_pid(self) -> int:
        """Every process that the worker starts stays a descendant of this one."""
        return self._transport.get_pid()

    @property
    def status(self) -> int | None:
        """Once it has ended: its exit status, or minus the signal that ended it."""
        return self._status

    def terminate(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    async def watch(self) -> Failure:
        try:
            with suppress(OSError):
                await asyncio.get_running_loop().sock_sendall(self._control, self._orders)
            with suppress(OSError):
                await self._read_reports()
        finally:
            self.running = False
            self._control.close()
        await self._pipes.keeper_exited.wait()
        if self._transport.get_returncode() != 0 and self.pid is not None:
            with suppress(OSError):  # The keeper itself was killed.
                os.killpg(self.pid, signal.SIGKILL)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._pipes.outputs_closed.wait(), LAST_WORDS_WAIT)
        self._transport.close()
        return self._start_failure or self._exit_failure()

    async def _read_reports(self) -> None:
        pending = b""
        while chunk := await asyncio.get_running_loop().sock_recv(self._control, 4096):
            *lines, pending = (pending + chunk).split(b"\n")
            for line in lines:
                match line.decode().split():
                    case ["pid", pid]:
                        self.pid = int(pid)
                    case ["exit", status]:
                        self.running, self._status = False, int(status)
                    case ["failed", step, number]:
                        self._start_failure = _start_failure(self._launch, step, int(number))

    def _exit_failure(self) -> Failure:
        status = -signal.SIGKILL if self._status is None else self._status
        how = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        tail = re.sub(r"\x1b\[[0-9;]*m", "", self._pipes.stderr_tail.decode(errors="replace")).strip()
        tail = SCREEN.part(tail, max(len(tail) - STDERR_TAIL, 0), len(tail))
        return Failure(FailureKind.WORKER_EXIT, f"The worker {how}" + (f": {tail}" if tail else ""))


def _start_failure(launch: Launch, step: str, number: int) -> Failure:
    cause = os.strerror(number)
    if step == "user":
        detail = (
            f"Cannot run the worker as user {launch.user}: {cause}. "
            "Run the gateway as root, or give it the SETUID, SETGID and KILL capabilities."
        )
    elif step == "cwd":
        detail = f"Cannot enter the workspace {launch.cwd}: {cause}. Create it, and let the worker's user in."
    elif number == errno.ENOENT:
        detail = f"Cannot find the command {launch.argv[0]}. Install it, or give its full path."
    else:
        detail = f"Cannot run the command {launch.argv[0]}: {cause}."
    return Failure(FailureKind.ERROR, detail)


def _orders(launch: Launch) -> bytes:
    env, ids = dict(launch.env), None
    if launch.user is not None:
        uid, gid, account = find_user(launch.user)
        if (uid, gid) != (os.geteuid(), os.getegid()):
            ids = uid, gid, os.getgrouplist(account.pw_name, gid) if account else [gid]
            # These name the gateway user's folders, which the worker's user cannot enter.
            env = {name: value for name, value in env.items() if not re.fullmatch("XDG_.*_(HOME|DIR)", name)}
            name, home = (account.pw_name, account.pw_dir) if account else (str(uid), str(launch.cwd))
            env |= {"HOME": home, "USER": name, "LOGNAME": name}
    variables = {_raw(name): _raw(value) for name, value in env.items() if name and "=" not in name}
    return marshal.dumps(([_raw(arg) for arg in launch.argv], variables, _raw(str(launch.cwd)), ids))


def _raw(text: str) -> bytes:
    return os.fsencode(text).replace(b"\0", b"")


def find_user(user: str) -> tuple[int, int, pwd.struct_passwd | None]:
    numeric = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", user)
    try:
        account = pwd.getpwuid(int(numeric[1])) if numeric else pwd.getpwnam(user)
    except (KeyError, ValueError):
        if numeric:
            return int(numeric[1]), int(numeric[2] or numeric[1]), None
        detail = f"There is no user {user} to run the worker as. Create it, or give a numeric uid:gid."
        raise WorkerError(Failure(FailureKind.ERROR, detail)) from None
    return account.pw_uid, int(numeric[2]) if numeric and numeric[2] else account.pw_gid, account
