"""The private folder in which a user's servers tell that user's other agents where they are."""
# ruff: noqa: PTH101, PTH111, PTH118, PTH208

import os
import stat

from gateway.tools.helper.connection import Connection
from gateway.tools.helper.errors import HelperError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

_MAX_FILE_BYTES = 65536
_GROUP_AND_OTHERS = 0o077


def advertise(connection: str) -> "Path":
    """Publish connection JSON; delete the returned file to withdraw it. Raises HelperError."""
    from pathlib import Path

    content = _for_publishing(connection).encode()
    folder = Path(_folder())
    name = os.urandom(16).hex()
    draft = folder / f".{name}"
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        _make_private(str(folder))
        try:
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(content)
            return draft.rename(folder / f"{name}.json")
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise HelperError(f"Could not advertise in {folder}: {error.strerror}.") from None


def read_advertisements() -> list[tuple[Connection, str]]:
    """Every advertisement that can be trusted, with its file's path, newest first."""
    folder = _folder()
    try:
        _make_private(folder)
        names = [name for name in os.listdir(folder) if name.endswith(".json") and not name.startswith(".")]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise HelperError(f"Could not read {folder}: {error.strerror}.") from None
    found = [entry for name in names if (entry := _read(os.path.join(folder, name)))]
    found.sort(key=lambda entry: entry[:2], reverse=True)
    return [(connection, path) for _, path, connection in found]


def _folder() -> str:
    return os.path.expanduser("~/.buzz-foundation/agent-connections")


def _make_private(folder: str) -> None:
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise HelperError(f"{folder} is not a folder of your own, so it is not trusted. Move it away.")
    if status.st_mode & _GROUP_AND_OTHERS:
        os.chmod(folder, 0o700)


def _for_publishing(text: str) -> str:
    try:
        connection = Connection.parse(text)
    except ValueError as error:
        raise HelperError(f"Cannot advertise this connection: {error}.") from None
    if connection.needs_session:
        raise HelperError("Cannot advertise a connection that has no session yet. Run this under --launch.")
    if connection.peer_uid != os.geteuid():
        raise HelperError(
            f"Cannot advertise the server of another user (uid {connection.uid}): nobody would trust it. "
            "Advertise it as that user."
        )
    return Connection(connection.url, connection.headers).to_json()


def _read(path: str) -> tuple[int, str, Connection] | None:
    try:
        # The checks are made on the open file, so it cannot be swapped after them. A FIFO must not block.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not _is_private_file(status):
                return None
            connection = Connection.parse(os.read(descriptor, _MAX_FILE_BYTES))
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
    # A file must not make us trust another user's server. Only an inherited connection may name a uid.
    connection.uid = None
    return None if connection.needs_session else (status.st_mtime_ns, path, connection)


def _is_private_file(status: os.stat_result) -> bool:
    # A folder that was once open to others may still hold their files.
    is_private = status.st_uid == os.geteuid() and not status.st_mode & _GROUP_AND_OTHERS
    return is_private and stat.S_ISREG(status.st_mode)
