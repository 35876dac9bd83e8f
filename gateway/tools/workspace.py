"""Reading a file for a worker, which chose its path and can change the workspace at any moment."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gateway.tools.errors import ToolError

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_PRIVATE = "That file belongs to the gateway, so it cannot be uploaded."


@dataclass(frozen=True, slots=True)
class Workspace:
    root: Path
    """Free of links, and resolved before the worker started."""
    private_files: tuple[Path, ...]
    reader: int | None
    """The workers' user, if it is not the gateway's: the gateway must not read for it what it could not."""

    def read(self, path: str, max_bytes: int) -> bytes:
        """Blocks. Raises ToolError."""
        try:
            real = Path(os.path.realpath(self.root / path))
            if self.root not in real.parents:
                raise ToolError(f"Only files inside {self.root} can be uploaded. Copy it there first.")
            with self._parent_of(real) as folder:
                data = self._read_file(folder, real.name, max_bytes + 1)
        except OSError as error:
            raise ToolError(f"Cannot read that file: {error.strerror}. Paths start at {self.root}.") from None
        except ValueError:
            raise ToolError("That is not a valid path.") from None
        if not 0 < len(data) <= max_bytes:
            raise ToolError(f"A file must have 1 to {max_bytes} bytes.")
        return data

    @contextlib.contextmanager
    def _parent_of(self, real: Path) -> Iterator[int]:
        """Walks down without following links, so one that was put in since the path was resolved fails."""
        folder = os.open(real.anchor, _FOLDER)
        try:
            for depth, name in enumerate(real.parts[1:-1], 1):
                folder, above = os.open(name, _FOLDER, dir_fd=folder), folder
                os.close(above)
                if depth >= len(self.root.parts):
                    self._require(os.fstat(folder), stat.S_IXOTH)
            yield folder
        finally:
            os.close(folder)

    def _read_file(self, folder: int, name: str, size: int) -> bytes:
        # The checks come before the opening: closing a second handle on SQLite's file would drop its locks.
        checked = os.lstat(name, dir_fd=folder)
        if not stat.S_ISREG(checked.st_mode):
            raise ToolError("That is not a regular file. To send a folder, pack it into one.")
        if checked.st_nlink != 1:
            raise ToolError("That file is hard-linked, perhaps from outside the workspace. Upload a copy.")
        for private in self.private_files:
            with contextlib.suppress(OSError):
                if os.path.samestat(checked, private.stat()):
                    raise ToolError(_PRIVATE)
        self._require(checked, stat.S_IROTH)
        with os.fdopen(
            os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb"
        ) as file:
            opened = os.fstat(file.fileno())
            if not (os.path.samestat(checked, opened) and stat.S_ISREG(opened.st_mode)):
                raise ToolError("The file was replaced while it was being opened. Try again.")
            return file.read(size)

    def _require(self, status: os.stat_result, for_others: int) -> None:
        if self.reader not in (None, status.st_uid) and not status.st_mode & for_others:
            raise ToolError("That file is neither yours nor open to everyone. If you can, upload a copy.")
