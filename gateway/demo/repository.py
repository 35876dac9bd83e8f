"""The demo's local repository."""

import tempfile
from pathlib import Path

from gateway.workspaces.git import git

_FIRST_COMMIT = b"""\
commit refs/heads/main
committer Demo <demo@example.com> now
data 6
Start
M 644 inline NOTES.md
data 8
# Notes
"""


async def make_repository(path: Path) -> None:
    """Raises GitError."""
    (await git(path, "init", "-q", "--bare", "--initial-branch=main")).checked()
    with tempfile.TemporaryFile(buffering=0) as commands:
        commands.write(_FIRST_COMMIT)
        commands.seek(0)
        (await git(path, "fast-import", "--quiet", "--date-format=now", stdin=commands)).checked()


async def branches(path: Path) -> list[str]:
    """Each with the subject of its last commit."""
    listed = await git(path, "for-each-ref", "--format=%(refname:short): %(subject)", "refs/heads")
    return listed.checked().text.splitlines()
