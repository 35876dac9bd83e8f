"""Noticing changes in the agents folder."""

import contextlib
import os
from pathlib import Path

Stamps = dict[str, tuple[int, int, int]]


def folder_stamps(folder: Path | None) -> Stamps:
    """For each agent's file, something that changes when it does. It follows links, as Kubernetes swaps those."""
    stamps = {}
    if folder is not None:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.endswith(".env"):
                    with contextlib.suppress(OSError):
                        about = entry.stat()
                        stamps[entry.name.removesuffix(".env")] = (
                            about.st_ino,
                            about.st_mtime_ns,
                            about.st_size,
                        )
    return stamps
