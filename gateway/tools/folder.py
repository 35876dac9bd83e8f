"""A private folder for one worker's sockets. It is locked while in use, so one left by a killed process can be told."""

import contextlib
import fcntl
import os
import socket
import stat
import tempfile
from pathlib import Path

_PREFIX = "buzz-tools-"
_SOCKET = "mcp.sock"
# A socket's whole path must fit in 103 bytes on macOS and 107 on Linux.
_MAX_PARENT_BYTES = 70


class SocketFolder:
    def __init__(self, guest: int | None) -> None:
        """`guest` is another user who must be able to connect. Raises OSError."""
        self._guest = guest
        parent = _choose_parent(shared=guest is not None)
        for folder in parent.glob(f"{_PREFIX}*"):
            _remove_if_abandoned(folder)
        lock = None
        while lock is None:
            # Another process can take the new folder for an abandoned one before it is locked.
            self._path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            lock = _lock(self._path)
        self._lock: int | None = lock
        self.socket_path = self._path / _SOCKET

    def bind(self, path: Path) -> socket.socket:
        """`path` is `socket_path`, or lies beside it."""
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            path.chmod(0o600)
            if self._guest is not None:
                try:
                    os.chown(path, self._guest, -1)
                except PermissionError:
                    # Without CAP_CHOWN, only the check of each peer keeps other users out.
                    path.chmod(0o666)
                self._path.chmod(0o711)
            on_failure.pop_all()
        return listener

    def remove(self) -> None:
        if self._lock is not None:
            _remove(self._path, self._lock)
            self._lock = None


def is_abandoned(socket_path: Path) -> bool:
    """Whether this was the socket of a gateway, and has since been cleared away."""
    return socket_path.parent.name.startswith(_PREFIX) and not os.path.lexists(socket_path)


def _choose_parent(*, shared: bool) -> Path:
    usual = Path(tempfile.gettempdir()).resolve()
    is_open = not shared or all(each.stat().st_mode & stat.S_IXOTH for each in (usual, *usual.parents))
    return usual if is_open and len(bytes(usual)) <= _MAX_PARENT_BYTES else Path("/tmp")


def _lock(folder: Path) -> int | None:
    """None if the folder is gone or in use."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    with contextlib.ExitStack() as on_failure, contextlib.suppress(BlockingIOError, FileNotFoundError):
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), folder.lstat()):
            on_failure.pop_all()
            return descriptor
    return None


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if folder.lstat().st_uid == os.geteuid() and (lock := _lock(folder)) is not None:
            _remove(folder, lock)


def _remove(folder: Path, lock: int) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(lock):
            if name.endswith(".sock"):
                os.unlink(name, dir_fd=lock)
    with contextlib.suppress(OSError):
        folder.rmdir()
    os.close(lock)
