"""The repository that threads work in, and what setting one implies."""

from dataclasses import replace
from typing import Any

from gateway.config.settings import Layout, SessionPolicy
from gateway.config.sources import Values
from gateway.model.repository import Remote, Repository, RepositoryFolder


def resolve_repository(values: Values, layout: Layout) -> dict[str, Any]:
    remote: Remote | None = values["repository"]
    if remote is None or (keys := values["private_key"]) is None:
        return {"repository": None}
    if values["session_policy"] is SessionPolicy.CHANNEL and values.rank("session_policy") <= values.rank(
        "repository"
    ):
        values.warn(
            "session_policy", "it is ignored with a repository, where each thread has its own session."
        )
    if path := remote.local_path:
        try:
            path.stat()
        except OSError as error:
            values.warn("repository", f"no turn can start in {path}: {error.strerror}.")
        # The gateway's pushes run that repository's hooks, so a sandboxed worker must not reach it.
        layout = replace(layout, secrets=(*layout.secrets, path))
    return {
        "repository": Repository(remote, RepositoryFolder.of(remote, layout.repositories, keys.secret)),
        "session_policy": SessionPolicy.THREAD,
        "layout": layout,
    }
