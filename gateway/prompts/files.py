"""Attachments as files in the workspace.

The agent can write there too, perhaps as a user with fewer rights, so no link in it is ever followed.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

FOLDER = ".buzz-attachments"
KEEP_SECONDS = 86400

_is_ours = re.compile(r"[0-9a-f]{16}-").match


def save(
    workspace: Path, sha256: str, name: str, data: bytes, *, shared: bool, is_checkout: bool = False
) -> Path:
    """Raises OSError. `shared` lets other users read it."""
    folder_mode, file_mode = (0o755, 0o644) if shared else (0o700, 0o600)
    if shared and is_checkout:
        # A checkout is removed as the workers' user, and lies where no third user can reach it.
        folder_mode = 0o777
    # The end of a name has its extension.
    file_name = f"{sha256[:16]}-{re.sub(r'[^A-Za-z0-9._-]+', '_', name)[-80:]}"
    with _opened(workspace, is_checkout, make_with=folder_mode) as folder:
        if os.fstat(folder).st_uid == os.geteuid():
            os.fchmod(folder, folder_mode)
        _replace(folder, ".gitignore", b"*\n", file_mode)
        _replace(folder, file_name, data, file_mode)
    return workspace / FOLDER / file_name


def sweep(workspace: Path, *, now: float, is_checkout: bool = False) -> None:
    with (
        contextlib.suppress(OSError),
        _opened(workspace, is_checkout) as folder,
        os.scandir(folder) as entries,
    ):
        for entry in entries:
            with contextlib.suppress(OSError):
                if _is_ours(entry.name) and entry.stat(follow_symlinks=False).st_mtime < now - KEEP_SECONDS:
                    os.unlink(entry.name, dir_fd=folder)


@contextlib.contextmanager
def _opened(workspace: Path, is_checkout: bool, make_with: int | None = None) -> Iterator[int]:
    """A workspace may be the operator's link. A checkout that is a link is the agent's doing."""
    parent = os.open(workspace, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW * is_checkout)
    try:
        with contextlib.suppress(FileExistsError):
            if make_with:
                os.mkdir(FOLDER, make_with, dir_fd=parent)
        folder = os.open(FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    finally:
        os.close(parent)
    try:
        yield folder
    finally:
        os.close(folder)


def _replace(folder: int, name: str, data: bytes, mode: int) -> None:
    """Renaming replaces a link, where opening the name would write through it."""
    partial = f"{secrets.token_hex(8)}-partial"
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
        os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(partial, dir_fd=folder)
        raise
