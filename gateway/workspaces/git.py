"""The gateway's own git, which has the operator's credentials. It never runs in a checkout."""

import asyncio
import base64
import contextlib
import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gateway.model.repository import Remote
from gateway.model.text import one_line
from gateway.nostr import kinds
from gateway.nostr.event import encode_json
from gateway.nostr.identity import Identity
from gateway.relay.address import RelayAddress

SILENCE_SECONDS = 60.0
_KEPT_ERROR_BYTES = 16_384
# These would point git at another repository, or hand the gateway's settings to a hook.
_is_withheld = re.compile(
    r"BUZZ_.*|GIT_(DIR|WORK_TREE|COMMON_DIR|INDEX_FILE|NAMESPACE|PREFIX|SHALLOW_FILE|TRACE.*|.*OBJECT_DIRECTOR.*)"
).fullmatch
_is_progress = re.compile(
    r"\d+% \(\d+/\d+\)|objects: \d+|Total \d+ \(delta|^(hint:|Delta compression)"
).search

Config = Sequence[tuple[str, str]]


class GitError(Exception):
    """Its text is one line of git's own words, for the operator and the agent. It is never posted."""


class Ran(NamedTuple):
    status: int
    output: bytes
    errors: str

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").strip()

    @property
    def problem(self) -> str:
        lines = [line for line in self.errors.splitlines() if not _is_progress(line)]
        return one_line(" ".join(lines)[-450:], 450) or f"git ended with status {self.status}"

    def checked(self) -> "Ran":
        if self.status:
            raise GitError(self.problem)
        return self


class Access(NamedTuple):
    """How to reach a remote, for the next minute."""

    url: str
    config: Config = ()


def access_to(remote: Remote, relay: RelayAddress, identity: Identity, authorities: Path | None) -> Access:
    """Only the agent's own relay is given its signature. `authorities` is a file of that relay's private ones."""
    if not remote.address_on(relay.public_http):
        return Access(remote.url, _login(remote.url, *remote.login) if remote.login else ())
    path = remote.url[remote.url.rindex("/git/", 0, remote.url.rindex("/")) :]
    tags = [["u", relay.public_http + path], ["method", "GET"], *identity.attestation]
    token = base64.b64encode(encode_json(identity.sign(kinds.HTTP_AUTH, "", tags))).decode()
    url = relay.dial_http + path
    config = [
        (f"http.{url}.extraHeader", f"Authorization: Nostr {token}"),
        (f"http.{url}.extraHeader", f"Host: {relay.host}"),
        (f"http.{url}.followRedirects", "false"),
        (f"http.{url}.proxy", relay.proxy or ""),
        ("credential.helper", ""),
    ]
    return Access(url, [*config, *([(f"http.{url}.sslCAInfo", str(authorities))] if authorities else [])])


def _login(url: str, user: str, password: str | None) -> Config:
    """In the URL, a login would show in `ps`."""
    if password is None:
        # A lone user that none of the operator's helpers knows is a token, and goes with an empty password.
        return [(f"credential.{url}.username", user), (f"credential.{url}.helper", "!echo password=; :")]
    basic = base64.b64encode(f"{user}:{password}".encode()).decode()
    return [(f"http.{url}.extraHeader", f"Authorization: Basic {basic}")]


async def git(
    repository: Path,
    *arguments: str,
    config: Config = (),
    env: Mapping[str, str] = {},
    stdin: BinaryIO | None = None,
    max_bytes: int = 1 << 20,
) -> Ran:
    """Output past `max_bytes` is dropped. Raises GitError if git is missing or falls silent."""
    environment = {name: value for name, value in os.environ.items() if not _is_withheld(name)}
    first = int(count) if (count := environment.get("GIT_CONFIG_COUNT", "")).isdecimal() else 0
    for index, (key, value) in enumerate(config, first):
        environment |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    environment |= {"GIT_CONFIG_COUNT": str(first + len(config)), "GIT_DIR": str(repository), "LC_ALL": "C"}
    environment |= {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never", **env}
    try:
        process = await asyncio.create_subprocess_exec(
            "git",
            *arguments,
            env=environment,
            cwd="/",
            stdin=stdin or asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            # With no terminal, ssh fails at once where it would ask a question.
            start_new_session=True,
            umask=0o022,
        )
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}. Install git 2.39 or later.") from None
    output, errors = bytearray(), bytearray()

    async def read(stream: asyncio.StreamReader | None, into: bytearray, kept: slice) -> None:
        while stream and (chunk := await stream.read(1 << 16)):
            silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
            into += chunk
            del into[kept]

    try:
        async with asyncio.timeout(SILENCE_SECONDS) as silence:
            await asyncio.gather(
                read(process.stdout, output, slice(max_bytes, None)),
                read(process.stderr, errors, slice(None, -_KEPT_ERROR_BYTES)),
            )
            return Ran(await process.wait(), bytes(output), errors.decode(errors="replace"))
    except TimeoutError:
        raise GitError(f"git {arguments[0]} made no progress for {SILENCE_SECONDS:g} s") from None
    finally:
        if process.returncode is None:
            # Git removes its lock files on SIGTERM.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            await process.wait()
