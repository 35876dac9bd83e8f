"""A git repository that threads work in, and one thread's checkout of it."""

import hashlib
import hmac
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

_FORMS = "Give an https:// or ssh:// URL, user@host:path, or a folder."
_is_scp_like = re.compile(r"(?:\w[\w.+-]*@)?(?:\w[\w.-]*|\[[0-9a-fA-F:]+\]):(?![:-])\S+").fullmatch
_as_hosted = re.compile(r"/git/([0-9a-f]{64})/([\w.-]+?)(?:\.git)?", re.ASCII).fullmatch


@dataclass(frozen=True)
class Remote:
    url: str
    """An absolute path, or a URL that holds no user or password for HTTP. Git cannot take it for an option."""
    login: tuple[str, str | None] | None = field(default=None, repr=False)
    """The user and password that were written in an HTTP URL. A lone user may be a token."""

    @classmethod
    def parse(cls, text: str) -> "Remote":
        """Raises ValueError, whose text does not quote the URL."""
        if not unquote(text).isprintable() or text.startswith("-") or re.match(r"[\w+.-]+::", text):
            raise ValueError(f"this is not a repository's address. {_FORMS}")
        if "://" not in text:
            is_ssh = _is_scp_like(text)
            if not is_ssh and ":" in text.partition("/")[0]:
                raise ValueError(f"this is not a repository's address. {_FORMS}")
            return cls(text if is_ssh else os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111
        try:
            url = urlsplit(text)
            has_host = url.hostname and url.port != 0 and not url.netloc.startswith("-")
        except ValueError:
            raise ValueError(f"its host or port is malformed. {_FORMS}") from None
        if url.scheme == "file" and url.netloc in ("", "localhost") and url.path:
            return cls(os.path.normpath(unquote(url.path)))
        path = url.path.rstrip("/")
        if url.scheme not in ("https", "http", "ssh") or not (has_host and path) or url.query or url.fragment:
            raise ValueError(f"this is not a repository's address. {_FORMS}")
        if url.scheme == "ssh":
            if url.password is not None:
                raise ValueError("ssh takes no password in a URL. Use a key.")
            return cls(f"ssh://{url.netloc}{path}")
        password = None if url.password is None else unquote(url.password)
        login = None if url.username is None else (unquote(url.username), password)
        return cls(f"{url.scheme}://{url.netloc.rpartition('@')[2].lower()}{path}", login)

    @property
    def local_path(self) -> Path | None:
        return Path(self.url) if self.url.startswith("/") else None

    def address_on(self, relay_http: str) -> str | None:
        """`30617:OWNER:NAME`, if the relay with this public URL hosts the repository."""
        ours, relay = (
            re.sub(r"^(https://[^/]+):443\b|^(http://[^/]+):80\b", r"\1\2", each)
            for each in (self.url, relay_http)
        )
        found = _as_hosted(ours[len(relay) :]) if ours.startswith(relay.lower()) else None
        return f"30617:{found[1]}:{found[2]}" if found else None


@dataclass(frozen=True)
class RepositoryFolder:
    """Where one agent keeps what it has of one repository."""

    root: Path

    @classmethod
    def of(cls, remote: Remote, parent: Path, secret: bytes) -> "RepositoryFolder":
        """A worker of another user reads the mirror as anybody could, so the name must be hard to guess."""
        return cls(parent / hmac.digest(secret, os.fsencode(remote.url), "sha256").hex()[:16])

    @property
    def mirror(self) -> Path:
        return self.root / "mirror.git"

    @property
    def saved(self) -> Path:
        """The bundles of checkouts that were removed."""
        return self.root / "saved"

    @property
    def checkouts(self) -> Path:
        return self.root / "checkouts"


@dataclass(frozen=True)
class Repository:
    remote: Remote
    folder: RepositoryFolder


@dataclass(frozen=True)
class Checkout:
    folder: RepositoryFolder
    branch: str

    @classmethod
    def of(cls, folder: RepositoryFolder, conversation: str, *, agent: str, pubkey: str) -> "Checkout":
        """The branch's name is public on Buzz, so it holds no chat text and no channel's id.

        The key is in its digest because two gateways in one thread may give their agents the same name.
        """
        root = re.search(r"/([0-9a-f]{8})[0-9a-f]{56}", conversation)
        digest = hashlib.sha256(f"{pubkey} {conversation}".encode()).hexdigest()[:12]
        return cls(folder, f"buzz/{re.sub(r'[^A-Za-z0-9_-]', '-', agent)}/{root[1] if root else ''}{digest}")

    @property
    def name(self) -> str:
        return self.branch.rpartition("/")[2]

    @property
    def path(self) -> Path:
        return self.folder.checkouts / self.name

    @property
    def bundle(self) -> Path:
        """Where its unpushed work lies while it is removed."""
        return self.folder.saved / f"{self.name}.bundle"
