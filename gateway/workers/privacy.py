"""Keeping the keys that a process holds from other processes."""

import contextlib
import ctypes

_PR_SET_DUMPABLE = 4


def hide_memory() -> None:
    """Keep other processes of this user, workers above all, from reading our environment or memory."""
    with contextlib.suppress(AttributeError):  # Only Linux has prctl.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
