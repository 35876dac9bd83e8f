"""Which variables a worker gets."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import translate

from gateway.config import parsers
from gateway.config.catalogue import BY_VARIABLE
from gateway.config.names import SECRET_SETTINGS, is_meant_as_setting
from gateway.config.report import NSEC
from gateway.config.sources import Values
from gateway.model.screen import CONNECTION_VARIABLE

_SYSTEM_BASICS = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TZ", "TZDIR", "TMPDIR", "TMP", "TEMP", "XDG_*"),
    *("LANG", "LANGUAGE", "LC_*", "LD_LIBRARY_PATH"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO"),
    *("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)
# A shell sets these for itself, so `check` does not list them as withheld.
_SHELL_STATE = {"_", "OLDPWD", "PWD", "SHLVL"}
# A hex key looks like any other token, so one that no setting holds can only be known by its variable's name.
_names_a_key = re.compile(
    r"(.*_)?(NOSTR|BUZZ)_(.*_)?(PRIVATE_?KEY|PRIVKEY|SECRET_KEY)|(.*_)?(NSEC|NOSTR_KEY)", re.IGNORECASE
).fullmatch


@dataclass(frozen=True)
class WorkerEnvironment:
    passed: dict[str, str]
    withheld: tuple[str, ...]
    """The names of the other variables, not counting settings."""


def secrets_in(values: Values) -> set[str]:
    """Every signing key and database URL that any layer gives, in lower case. Keys are in hex."""
    secrets = set()
    keys = list(values.every_text("private_key"))
    for layer in values.layers:
        keys += [entry.value for name, entry in layer.entries.items() if _names_a_key(name)]
    for text in keys:
        with suppress(ValueError):
            secrets.add(parsers.private_key(text).secret.hex())
    for text in values.every_text("database_url"):
        with suppress(ValueError):
            # Without the scheme, which has several spellings.
            secrets.add(parsers.database_url(text).removeprefix("postgresql").lower())
    return secrets


def holds_secret(text: str, secrets: Iterable[str]) -> bool:
    text = text.lower()
    return bool(NSEC.search(text)) or any(secret in text for secret in secrets)


def is_private(name: str, value: str, secrets: Iterable[str]) -> bool:
    """Whether a variable must stay in the gateway, whatever the operator asks."""
    # Another gateway's connection would let this worker speak as that agent.
    is_secret_setting = name in SECRET_SETTINGS or name == CONNECTION_VARIABLE
    return is_secret_setting or bool(_names_a_key(name)) or holds_secret(value, secrets)


def worker_environment(values: Values, secrets: Collection[str]) -> WorkerEnvironment:
    from gateway.acp.agents import KNOWN_VARIABLES  # Commands that start no worker need not load it.

    asked = values["pass_env"] or ()
    is_allowed = re.compile("|".join(map(translate, (*_SYSTEM_BASICS, *KNOWN_VARIABLES, *asked)))).match
    from_files = {name for layer in values.layers if layer.file for name in layer.entries}
    variables = {
        name: value for name, value in values.variables().items() if value and name not in BY_VARIABLE
    }
    passed = {
        name: value
        for name, value in sorted(variables.items())
        if (name in from_files or is_allowed(name))
        and (name in asked or not is_meant_as_setting(name))
        and not is_private(name, value, secrets)
    }
    return WorkerEnvironment(passed, tuple(sorted(variables.keys() - passed.keys() - _SHELL_STATE)))
