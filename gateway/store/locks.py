"""On SQLite, a file lock says which process serves an agent. The kernel frees it the moment that process dies."""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from gateway.store.errors import StoreError

_PROCESS = "process-"


class AgentLock:
    def __init__(self, data_dir: Path, name: str) -> None:
        self._path = data_dir / "locks" / name
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        try:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise StoreError(
                f"Cannot write {self._path}: {error.strerror}. Set BUZZ_GATEWAY_DATA_DIR to a writable folder."
            ) from None
        # `status` holds the lock for an instant to test it.
        for _ in range(3):
            if _try_lock(self._descriptor, fcntl.LOCK_EX):
                return True
            time.sleep(0.01)
        self.release()
        return False

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def is_held(self) -> bool:
        try:
            with self._path.open("rb") as file:
                return not _try_lock(file.fileno(), fcntl.LOCK_SH)
        except OSError:
            return False


def process_lock(data_dir: Path, replica: str) -> AgentLock:
    """Held by a process that others must be able to tell from a dead one."""
    return AgentLock(data_dir, _PROCESS + replica)


def living_processes(data_dir: Path) -> list[str]:
    """Those that hold their lock. The files of the others are removed."""
    living = []
    for path in (data_dir / "locks").glob(f"{_PROCESS}*"):
        if AgentLock(data_dir, path.name).is_held():
            living.append(path.name.removeprefix(_PROCESS))
        else:
            with contextlib.suppress(OSError):
                path.unlink()
    return living


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
