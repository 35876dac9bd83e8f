"""Workers as another user: making that user's folders, and proving that it cannot reach the gateway's secrets.

Access is tested by a process that runs as that user, so groups, ACLs and mounts all count.
Nothing here needs a capability beyond SETUID and SETGID.
"""

import contextlib
import json
import os
import re
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.acp.process import find_user
from gateway.config.environment import holds_secret
from gateway.config.load import Configuration
from gateway.config.report import ConfigError
from gateway.config.settings import AgentSettings
from gateway.model.outcome import WorkerError
from gateway.workers.sandbox.grants import PRIVATE_DATA
from gateway.workers.sandbox.policy import links_to, real
from gateway.workers.sandbox.vetting import vet

_SETTING = "BUZZ_GATEWAY_WORKER_USER"
_CAPABILITIES = {"KILL": 5, "SETGID": 6, "SETUID": 7}
_FULL_ACCESS = os.R_OK | os.W_OK | os.X_OK
_ASK_ACCESS = "import json, os, sys; print(json.dumps([os.access(*each) for each in json.load(sys.stdin)]))"
# The folder and its files get the gateway's group, so that the gateway can save attachments and read uploads.
_MAKE_FOLDER = "import json, os, sys; p = json.load(sys.stdin); os.mkdir(p); os.chmod(p, 0o2770); print(0)"


class IsolationError(OSError):
    """The workers' user would not work, or would not be kept out. The text names the fix."""


@dataclass(frozen=True, slots=True)
class _User:
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: Path | None
    """None for a bare number, whose HOME is the workspace."""

    def run(self, code: str, question: object, *, gid: int | None = None) -> object:
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-S", "-c", code],
                input=json.dumps(question).encode(),
                user=self.uid,
                group=self.gid if gid is None else gid,
                extra_groups=self.groups,
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                cwd="/",
                capture_output=True,
                check=True,
                timeout=30,
            )
        except PermissionError:
            raise IsolationError(
                f"user {self.name} cannot run {os.path.realpath(sys.executable)}, which the chat tools need. "
                "Install Python and the gateway where every user can read them, such as under /opt."
            ) from None
        except subprocess.SubprocessError as error:
            cause = (getattr(error, "stderr", None) or b"no answer").decode(errors="replace").splitlines()[-1]
            raise IsolationError(f"a check as user {self.name} failed: {cause}") from None
        return json.loads(done.stdout)

    def granted(self, questions: Iterable[tuple[Path, int]]) -> list[Path]:
        """The paths to which it has the access that is asked about."""
        asked = [(str(path), mode) for path, mode in questions]
        answers = self.run(_ASK_ACCESS, asked)
        assert isinstance(answers, list)
        return [Path(path) for (path, _), is_granted in zip(asked, answers, strict=True) if is_granted]


def vetted(configuration: Configuration, *, offline: bool = False) -> Configuration:
    """Marks as broken each agent whose workers would not be kept out. For a single agent, raises ConfigError.

    `offline` leaves out the workers' user, which takes capabilities and makes folders. Blocks.
    """
    service, problems, usable = configuration.service, {}, []
    secrets = {file for agent in configuration.agents for file in agent.secret_files}
    if service.agents_dir:
        secrets |= {service.agents_dir, *service.agents_dir.glob("*.env")}
    for agent in configuration.agents:
        try:
            if not offline:
                prepare_user(agent, secrets)
            usable.append(vet(agent, configuration.agents) if agent.sandbox else agent)
        except OSError as error:
            problems[agent.name] = str(error)
    if problems and service.agents_dir is None:
        raise ConfigError(list(problems.values()))
    return replace(configuration, agents=tuple(usable), broken={**configuration.broken, **problems})


def make_folder(settings: AgentSettings, folder: Path) -> None:
    """A folder that the agent's workers can write, if it is missing. Blocks. Raises OSError."""
    data_dir = settings.layout.data_dir
    if settings.worker_user:
        _ensure_folder(folder, _look_up(settings.worker_user), data_dir)
        return
    if folder.is_relative_to(data_dir):
        data_dir.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(
        0o700 if folder.is_relative_to(settings.layout.launches) else 0o777, parents=True, exist_ok=True
    )


def prepare_user(settings: AgentSettings, other_secrets: Iterable[Path] = ()) -> None:
    """Does nothing without a worker user. Blocks. Raises IsolationError."""
    if settings.worker_user is None:
        return
    data_dir = settings.layout.data_dir
    secrets = {*settings.secret_files, *other_secrets, *filter(None, [settings.channels_dir])}
    try:
        user = _look_up(settings.worker_user)
        _require_capabilities()
        _require_safe_temporary_folder()
        if holds_secret(" ".join(sys.orig_argv), [settings.keys.secret.hex()]):
            raise IsolationError("every user can read a key on the command line. Use BUZZ_PRIVATE_KEY_FILE.")
        _ensure_folder(settings.workspace, user, data_dir)
        # A home directly under / is a placeholder, such as /nonexistent.
        if user.home and len(user.home.parts) > 2:
            _ensure_folder(user.home, user, data_dir)
        _verify(user, settings.workspace, data_dir, sorted(secrets))
        _verify_paths(user, [data_dir, *secrets])
    except OSError as error:
        raise IsolationError(f"{_SETTING}: {error}") from None


def _look_up(name: str) -> _User:
    try:
        uid, gid, account = find_user(name)
    except WorkerError as error:
        raise IsolationError(error.failure.detail) from None
    if uid in (0, os.geteuid()):
        raise IsolationError(f"{name} is root or the gateway's own user. Name another, or unset this.")
    if account is None:
        return _User(name, uid, gid, (gid,), None)
    return _User(name, uid, gid, tuple(os.getgrouplist(account.pw_name, gid)), Path(account.pw_dir))


def _require_capabilities() -> None:
    # A child process does the change of user. Unless we are root, it inherits only our ambient capabilities.
    kind = "CapEff" if os.geteuid() == 0 else "CapAmb"
    found = re.search(rf"{kind}:\s*(\w+)", Path("/proc/self/status").read_text())
    held = int(found[1], 16) if found else 0
    if missing := [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]:
        raise IsolationError(
            f"the gateway lacks the capabilities {', '.join(missing)}. Start its container as user 0 with "
            "SETUID, SETGID and KILL added, or give its systemd unit those as AmbientCapabilities."
        )


def _require_safe_temporary_folder() -> None:
    """Tool sockets are created and chmodded there by path, so a worker must not be able to replace them."""
    folder = Path(tempfile.gettempdir())
    if folder.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
        raise IsolationError(f"every user can replace the gateway's files in {folder}. Run chmod +t on it.")


def _ensure_folder(folder: Path, user: _User, data_dir: Path) -> None:
    """Creates the folder, owned by the user, if it is missing. Its parents in DATA_DIR become traversable."""
    try:
        for parent in reversed(folder.parents):
            if not parent.exists():
                parent.mkdir(exist_ok=True)
                parent.chmod(0o711)
            elif parent.is_relative_to(data_dir):
                _allow_traversal(parent)
        if not os.path.lexists(folder):
            _make_as(user, folder)
    except IsolationError:
        raise
    except OSError as error:
        if not folder.is_dir():  # Otherwise another worker's start has just made it.
            raise IsolationError(
                f"cannot make {folder}: {error.strerror}. Create it, owned by {user.name}."
            ) from None


def _allow_traversal(folder: Path) -> None:
    status = folder.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
        folder.chmod(stat.S_IMODE(status.st_mode) | stat.S_IXGRP | stat.S_IXOTH)


def _make_as(user: _User, folder: Path) -> None:
    """We lack CHOWN, so the user creates the folder in a staging folder, and we move it into place."""
    if not user.granted([(folder.parent, os.X_OK)]):
        raise IsolationError(
            f"user {user.name} cannot reach {folder}. Run chmod go+x on the folders above it."
        )
    staging = Path(tempfile.mkdtemp(prefix=".new-", dir=folder.parent))
    draft = staging / "folder"
    try:
        # The user's process runs in our group, so it can write here and we can move its folder.
        descriptor = os.open(staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            os.fchown(descriptor, -1, os.getegid())
            os.fchmod(descriptor, 0o770)
        finally:
            os.close(descriptor)
        user.run(_MAKE_FOLDER, str(draft), gid=os.getegid())
        draft.rename(folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            draft.rmdir()
        staging.rmdir()


def _verify(user: _User, workspace: Path, data_dir: Path, secrets: Sequence[Path]) -> None:
    own = [workspace, user.home or workspace]
    process = [Path(f"/proc/{os.getpid()}", name) for name in ("environ", "mem")]
    private = [*secrets, *(data_dir / name for name in PRIVATE_DATA), *process]
    # Whoever can write the store's folder can replace the store.
    forbidden = [(data_dir, os.W_OK), *((path, mode) for path in private for mode in (os.R_OK, os.W_OK))]
    granted = user.granted([*((folder, _FULL_ACCESS) for folder in own), *forbidden])
    if exposed := sorted({str(path) for path in granted} & {str(path) for path, _ in forbidden}):
        raise IsolationError(
            f"user {user.name} can read or change {', '.join(exposed)}. Make each the gateway's user's, "
            "apart from the workspace, and run chmod go-rw on it."
        )
    for folder in own:
        if folder not in granted:
            raise IsolationError(
                f"user {user.name} cannot use {folder}, its {'workspace' if folder == workspace else 'home'}. "
                f"Run chown -R {user.uid} on it and chmod go+x on the folders above, "
                "or move it away and a new one is made."
            )


def _verify_paths(user: _User, secrets: Iterable[Path]) -> None:
    """Whoever can rename a folder or a link on the way to a file can put a file of their own in its place."""
    ends = {end for path in secrets for end in (real(path), *(link for link, _ in links_to(path)))}
    steps = {step for end in ends for step in (end, *end.parents)}
    owners = {}
    for step in steps:
        with contextlib.suppress(OSError):
            owners[step] = step.lstat().st_uid
    # The owner of a file or a folder can give itself any access.
    weak = set(user.granted((step, os.F_OK) for step in steps if owners.get(step) == user.uid))
    writable = set(user.granted((folder, os.W_OK | os.X_OK) for folder in {step.parent for step in steps}))
    for step in steps:
        # In a sticky folder, such as /tmp, it can make what is missing but cannot move what is another's.
        if step.parent in writable and not (step in owners and step.parent.stat().st_mode & stat.S_ISVTX):
            weak.add(step.parent)
    if weak:
        raise IsolationError(
            f"user {user.name} can change {', '.join(map(str, sorted(weak)))}, and so could replace the gateway's "
            "files there. Move those files elsewhere, or make each path the gateway's user's and run chmod go-w on it."
        )
