"""What a worker is started with: its command line, its environment and the names that it goes by."""

import json
import os
import re
import tempfile
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from urllib.parse import urlsplit

from gateway.acp.agents import command_identity, profile_for, profile_started_by
from gateway.nostr.keys import Keys, npub

NAME_LIMIT = 80

# Unicode's white space. Python's own also has U+001C to U+001F, which are controls.
_WORD = re.compile(r"[\S\x1c-\x1f]+")
_GIT_TRIMS = set(".\"',:;<>\\ ")
_GIT_OVERRIDES = ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    """The whole environment: nothing else is inherited."""
    cwd: Path
    user: str | None = None
    """Another user to run as: a name, `uid` or `uid:gid`."""
    command: str = ""
    """The agent's own command, where a prefix comes before it in `argv`."""
    descriptors: tuple[int, ...] = ()
    """Open files that it inherits."""


def make_launch(
    command: str,
    args: Sequence[str],
    *,
    prefix: Sequence[str] = (),
    env: Mapping[str, str],
    cwd: Path,
    user: str | None = None,
) -> Launch:
    profile = profile_for(command)
    args = [arg.strip() for arg in args if arg.strip()]
    if profile.args is not None and [arg.lower() for arg in args] in ([], ["acp"]):
        args = () if command_identity(command).endswith("-acp") else profile.args
    named = profile_started_by(command, args)
    environment = {**named.env, **env}
    if variable := named.config_variable:
        needs_relay = "BUZZ_RELAY_URL" in env
        environment[variable] = _with_defaults(
            env.get(variable) or "{}", named.config, needs_relay=needs_relay
        )
    # The worker starts in its workspace, but the operator wrote the path from the gateway's folder.
    program = str(Path(command).absolute()) if "/" in command else command
    return Launch((*prefix, program, *args), environment, cwd, user, command)


def _with_defaults(config_text: str, defaults: Mapping[str, object], *, needs_relay: bool) -> str:
    """Add what the operator has not set. Their refusal of the network stands unless the worker needs the relay."""
    try:
        config = json.loads(config_text)
        for path, value in {"sandbox_workspace_write.network_access": True, **defaults}.items():
            *tables, key = path.split(".")
            if path not in config:
                reduce(lambda table, name: table.setdefault(name, {}), tables, config).setdefault(key, value)
        if needs_relay:
            config.setdefault("sandbox_workspace_write", {})["network_access"] = True
    except (ValueError, AttributeError, TypeError):
        return config_text  # The agent names what is wrong with its own setting.
    return json.dumps(config)


def session_title(name: str | None, channel_name: str | None, thread_root: str | None) -> str | None:
    """`Agent · #channel · root` in 80 characters, of which the channel gives way. Pass no name for a DM."""
    name, channel = _clean(name or "", "Cc"), _clean(channel_name or "", "Cc")
    if not name:
        return None
    thread = f" · {thread_root[:8]}" if thread_root else ""
    name = name[: NAME_LIMIT - len(thread)].rstrip()
    room = NAME_LIMIT - len(f"{name} · #{thread}")
    if channel in ("", "unknown") or room <= 0:
        return name + thread
    return f"{name} · #{channel[:room].rstrip()}{thread}"


def identity_environment(
    keys: Keys,
    *,
    relay_url: str,
    auth_tag: str | None,
    display_name: str | None,
    git_identity: str,
    share_key: bool,
    key_dir: Path,
    inherited: Mapping[str, str],
) -> dict[str, str]:
    """A worker's whole environment: `inherited` with the agent's identity applied.

    With `share_key` this writes the key to a private file in `key_dir`, for git's Nostr programs.
    `auth_tag` is the attestation as JSON.
    """
    env = dict(inherited)
    git: dict[str, str] = {}
    if git_identity == "agent":
        env = {name: value for name, value in env.items() if name not in _GIT_OVERRIDES}
        git |= {"user.name": _git_name(display_name, keys), "user.email": _git_email(relay_url, keys)}
    if display_name:
        env["BUZZ_ACP_DISPLAY_NAME"] = display_name
    if share_key:
        # Git's Nostr programs prefer the variable, which also serves a worker that is another user.
        env |= {"BUZZ_PRIVATE_KEY": keys.nsec, "NOSTR_PRIVATE_KEY": keys.nsec, "BUZZ_RELAY_URL": relay_url}
        env |= {"GIT_TERMINAL_PROMPT": "0"} | ({"BUZZ_AUTH_TAG": auth_tag} if auth_tag else {})
        scope = f"credential.{re.sub('^ws', 'http', relay_url).rstrip('/')}/git"
        git |= {f"{scope}.helper": "nostr", f"{scope}.useHttpPath": "true"}
        git["nostr.keyfile"] = str(_write_key_file(keys, key_dir))
    if share_key and git_identity == "agent":
        git |= {"gpg.format": "x509", "gpg.x509.program": "git-sign-nostr", "user.signingkey": keys.pubkey}
        git |= {"commit.gpgSign": "true", "tag.gpgSign": "true"}
    env |= _git_variables(git, after=env.get("GIT_CONFIG_COUNT", ""))
    return {name: value.replace("\0", "") for name, value in env.items()}


def _git_variables(config: dict[str, str], *, after: str) -> dict[str, str]:
    first = int(after) if re.fullmatch(r"[0-9]{1,6}", after) else 0
    variables = {"GIT_CONFIG_COUNT": str(first + len(config))} if config else {}
    for index, (key, value) in enumerate(config.items(), first):
        variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return variables


def _git_name(display_name: str | None, keys: Keys) -> str:
    name = _clean(re.sub("[<>]", "", display_name or ""), "Cc", "Cf")
    # Git refuses to commit under a name that it trims to nothing.
    return name if set(name) - _GIT_TRIMS else npub(keys.pubkey)


def _git_email(relay_url: str, keys: Keys) -> str:
    host = urlsplit(relay_url).hostname or "localhost"
    return f"{keys.pubkey}@{'buzz' if host.startswith(('localhost', '127.')) or ':' in host else host}"


def _clean(text: str, *categories: str) -> str:
    unwanted = {*categories, "Cs"}
    words = (
        "".join(c for c in word if unicodedata.category(c) not in unwanted) for word in _WORD.findall(text)
    )
    return " ".join(filter(None, words))[:NAME_LIMIT].rstrip()


def _write_key_file(keys: Keys, key_dir: Path) -> Path:
    key_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=key_dir)
    with os.fdopen(descriptor, "w") as file:
        file.write(keys.nsec)
    return Path(draft).replace(key_dir.absolute() / f"{keys.pubkey}.key")
