"""Finding the files that a command needs, so that nobody has to list them for the sandbox."""

import os
import re
import shutil
import site
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import gateway
from gateway.workers.sandbox.policy import is_within, real

PACKAGE = Path(gateway.__file__).parent
_PREFIX_PARTS = (
    *("bin", "lib", "lib64", "libexec", "share", "include"),
    *("ssl/cacert.pem", "ssl/cert.pem", "ssl/openssl.cnf"),
)
_SCRIPTS = (".js", ".mjs", ".cjs", ".ts", ".py", ".sh", ".jar")
_HEAD_BYTES = 4096


def gateway_python() -> list[Path]:
    """What the chat tools and the assistant run from."""
    user_site = [Path(site.getusersitepackages())] if site.ENABLE_USER_SITE else []
    return [
        PACKAGE,
        Path(sys.executable),
        *_prefix(Path(sys.prefix)),
        *_prefix(Path(sys.base_prefix)),
        *user_site,
    ]


class Installations:
    """Collects the paths of commands and of their interpreters."""

    def __init__(
        self,
        search_path: str,
        *,
        homes: Collection[Path],
        private: Collection[Path],
        writable: Collection[Path],
    ) -> None:
        """A folder that holds one of `homes` or `private` is somebody's, and not a program's."""
        self.paths: set[Path] = set()
        self._search_path = os.pathsep.join(filter(os.path.isabs, search_path.split(os.pathsep)))
        self._writable = {real(path) for path in writable}
        self._homes = {real(home) for home in homes}
        taken = {*self._homes, *self._writable, *map(real, private), Path("/tmp"), Path("/var/tmp")}
        self._shared = taken | {parent for path in taken for parent in path.parents}
        self._seen: set[Path] = set()

    def add_command(self, command: str, args: Sequence[str] = ()) -> None:
        if found := shutil.which(command, path=self._search_path):
            self._add_program(Path(found).absolute())
        for argument in args:
            # A folder among the arguments is something to work on, which the operator must grant.
            if argument.startswith("/") and os.path.isfile(argument):  # noqa: PTH113
                self._add_file(Path(argument))

    def _add_file(self, file: Path) -> None:
        if file.suffix in _SCRIPTS or os.access(file, os.X_OK):
            self._add_program(file)
        else:
            self.paths.add(file)

    def _add_program(self, named: Path) -> None:
        file = real(named)
        if named in self._seen:
            return
        self._seen.add(named)
        is_workers = is_within(real(named.parent), self._writable) or is_within(file, self._writable)
        head = b""
        with suppress(OSError), file.open("rb") as opened:
            head = opened.read(_HEAD_BYTES)
        if not is_workers:
            # A virtual environment's Python is a link that leads out of it.
            self.paths.update([named, *_environment(named.parent.parent), *self._around(file, head)])
        if head.startswith(b"#!"):
            self._add_interpreter(os.fsdecode(head), is_workers=is_workers)
        elif file.suffix == ".js" and not is_workers:
            self.add_command("node")

    def _add_interpreter(self, script: str, *, is_workers: bool) -> None:
        first_line, _, body = script[2:].partition("\n")
        words = [word for word in first_line.split() if not word.startswith("-") and "=" not in word] or [
            "sh"
        ]
        interpreter = words[1] if Path(words[0]).name == "env" and len(words) > 1 else words[0]
        # A worker that can write the script must not choose what the next worker sees.
        if not (is_workers and "/" in interpreter):
            self.add_command(interpreter)
        if Path(interpreter).name in ("sh", "bash", "dash") and not is_workers:
            # A wrapper starts the real program with `exec`.
            for line in re.findall(r"(?m)^[^#\n]*\bexec'* +(.+)", body):
                command, *args = (word.strip("'\"") for word in line.split() or [""])
                self.add_command(command, args)

    def _around(self, file: Path, head: bytes) -> Iterator[Path]:
        folder = file.parent
        if modules := [parent for parent in file.parents if parent.name == "node_modules"]:
            yield modules[-1]
        elif folder.name == "shims" and folder.parent not in self._shared:
            yield folder.parent  # A version manager, which picks one of the installations that it holds.
        elif folder.name in ("bin", "sbin"):
            if folder.parent not in (*self._homes, Path("/")) and folder.parent.name != ".local":
                yield from _prefix(folder.parent)
                yield from (folder.parent / name for name in ("package.json", "node_modules"))
        elif not head.startswith(b"\x7fELF"):
            # A script needs the modules beside it, and Node's those of its whole package.
            packages = (each for each in file.parents if os.path.exists(each / "package.json"))  # noqa: PTH110
            for candidate in (next(packages, folder) if file.suffix != ".py" else folder, folder):
                if candidate not in self._shared:
                    yield candidate
                    break


def _prefix(prefix: Path) -> Iterator[Path]:
    """Only its programs and libraries: a prefix such as /opt/app can hold settings and data too."""
    parts = _PREFIX_PARTS[:3] if prefix.name == ".local" else _PREFIX_PARTS
    yield from (prefix / name for name in parts if os.path.exists(prefix / name))  # noqa: PTH110
    yield from _environment(prefix)


def _environment(prefix: Path) -> Iterator[Path]:
    """A Python virtual environment, with the Python that it was made from."""
    with suppress(OSError, ValueError):
        if home := re.search(r"(?m)^home *= *(/.*)", (prefix / "pyvenv.cfg").read_text()):
            yield from (prefix / name for name in ("pyvenv.cfg", "bin", "lib", "lib64"))
            if (base := Path(home[1].strip()).parent) not in (prefix, Path("/")):
                yield from (base / name for name in _PREFIX_PARTS[:3])
