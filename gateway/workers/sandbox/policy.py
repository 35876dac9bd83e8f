"""Which paths a sandboxed worker may read and write. Both tiers only ever allow; neither hides a path."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

_MAX_LINKS = 40
_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "nix/store", "sys/devices/system/cpu")
# The rest of /etc holds other services' passwords, and /etc/ssl and /etc/pki have folders of private keys.
_ETC = (
    *(
        "alternatives",
        "ld.so.*",
        "ld-musl-*",
        "passwd",
        "group",
        "hosts",
        "nsswitch.conf",
        "protocols",
        "services",
    ),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "pki/ca-trust", "pki/tls/certs"),
    *("pki/tls/cert.pem", "pki/tls/openssl.cnf", "crypto-policies", "localtime", "timezone", "locale.alias"),
    *("os-release", "debian_version", "profile", "bash.bashrc", "inputrc", "terminfo", "mime.types", "magic"),
    *("fonts", "java-*", "python3*", "perl"),
)


class SandboxError(OSError):
    """The sandbox would not work, or would not keep its promise. The text names the fix."""


@dataclass(frozen=True)
class Policy:
    """Each path is free of links, and covers all that is below it."""

    read: tuple[Path, ...]
    write: tuple[Path, ...]
    sockets: tuple[Path, ...]
    """Folders whose sockets it may connect to."""
    links: Mapping[Path, Path]
    """The symbolic links on the way to those paths, with their targets."""


def system_paths() -> list[Path]:
    return [
        *(Path("/", name) for name in _SYSTEM),
        *(path for name in _ETC for path in Path("/etc").glob(name)),
    ]


def make_policy(
    *,
    read: Iterable[Path],
    write: Iterable[Path],
    sockets: Iterable[Path] = (),
    secrets: Iterable[Path],
    trusted: Iterable[Path] = (),
    workspaces: Iterable[Path] = (),
) -> Policy:
    """Blocks. Raises SandboxError if a writable path holds any of `secrets` or `trusted`.

    `secrets` are left out of whatever may be read. `trusted` is what the gateway itself runs or reads.
    `workspaces` are written by other workers: they show only where named, and no link in them is followed.
    """
    read, write, sockets = set(read), set(write), list(sockets)
    writable, others = {real(path) for path in write}, {real(path) for path in workspaces}
    private = {place for path in secrets for place in _places(path)}
    _refuse_overlap(writable, private, "which holds the gateway's secrets")
    _refuse_overlap(
        writable, (place for path in trusted for place in _places(path)), "which the gateway runs or reads"
    )

    hidden, changeable = private | others, writable | others
    above_hidden = {parent for path in hidden for parent in path.parents}
    links: dict[Path, Path] = {}
    readable: set[Path] = set()
    for path in {*write, *read, *sockets}:
        on_the_way = dict(links_to(path))
        planted = next((link for link in on_the_way if is_within(link.parent, changeable)), None)
        if planted and path in write:
            raise SandboxError(
                f"{path} is reached through the link {planted}, which a worker can change. Name the real folder."
            )
        if not planted:
            links |= on_the_way
            if path in read and (target := real(path)) not in private and not is_within(target, writable):
                readable.update(_without(target, hidden, above_hidden, links))
    kept = _outermost(readable)
    return Policy(
        read=kept,
        write=_outermost(writable),
        sockets=tuple(map(real, sockets)),
        links={link: to for link, to in sorted(links.items()) if not is_within(link, (*kept, *writable))},
    )


def real(path: Path) -> Path:
    """Unlike `Path.resolve`, it does not raise on a loop."""
    return Path(os.path.realpath(path))


def is_within(path: Path, folders: Collection[Path]) -> bool:
    return path in folders or any(parent in folders for parent in path.parents)


def _places(path: Path) -> list[Path]:
    """Whoever can replace a link on the way to a file can replace the file."""
    return [real(path), *(link for link, _ in links_to(path))]


def _refuse_overlap(writable: Collection[Path], paths: Iterable[Path], what: str) -> None:
    for path in sorted(paths):
        if folder := next((folder for folder in (path, *path.parents) if folder in writable), None):
            raise SandboxError(
                f"workers may write to {folder}, and so could read or change {path}, {what}. Move it out, or "
                "name another folder in BUZZ_GATEWAY_WORKSPACE or BUZZ_GATEWAY_SANDBOX_WRITE."
            )


def links_to(path: Path) -> Iterator[tuple[Path, Path]]:
    """Each link that the kernel follows to reach the path, by its real place, with its target."""
    reached, left, followed = Path("/"), list(reversed(path.absolute().parts)), 0
    while left and followed < _MAX_LINKS:
        step = reached.parent if (name := left.pop()) == ".." else reached / name
        try:
            target = step.readlink()
        except OSError:
            reached = step
            continue
        yield step, target
        left += reversed(target.parts)
        followed += 1


def _without(
    path: Path, hidden: set[Path], above_hidden: set[Path], links: dict[Path, Path]
) -> Iterator[Path]:
    """The largest parts of `path` that hold nothing hidden. Links among those parts are added to `links`."""
    if path not in above_hidden:
        yield path
        return
    try:
        children = list(os.scandir(path))
    except OSError:
        return
    # An editor's copy, such as `a.env~` or `.a.env.swp`, holds the same secrets.
    originals = tuple(
        child.name.lstrip(".") for child in children if Path(child) in hidden and child.is_file()
    )
    for child in children:
        if child.is_symlink():
            links[Path(child)] = Path(child).readlink()
        elif Path(child) not in hidden and (
            child.is_dir() or not child.name.lstrip(".#").startswith(originals)
        ):
            yield from _without(Path(child), hidden, above_hidden, links)


def _outermost(paths: set[Path]) -> tuple[Path, ...]:
    return tuple(sorted(path for path in paths if paths.isdisjoint(path.parents)))
