"""`BUZZ_` variables that are not settings: other programs' own, or mistakes."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache

from gateway.config.catalogue import BY_VARIABLE, SETTINGS, forms
from gateway.config.report import Report

_belongs_to_others = re.compile(
    # The bundled assistant and the agents' chat helper.
    r"BUZZ_AGENT_\w+"
    # The desktop app, the `buzz` CLI and buzz-dev-mcp.
    r"|BUZZ_(MANAGED_AGENT|LOG|SHELL|RELAY_HTTP|SHARE_IDENTITY|(CONNECT_)?TIMEOUT_SECS)"
    r"|BUZZ_(DESKTOP|DEV|MESH|STT|TTS|GIT_ORIGIN)_\w+|BUZZ_ACP_ALLOWED_CHANNEL_ADD_POLICIES"
    # Kubernetes announces each service in the namespace, buzz-gateway and buzz-relay among them.
    r"|BUZZ_(\w+_)?(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_\w+)"
).fullmatch
_PREFIX = re.compile(r"^BUZZ_(ACP_|GATEWAY_)?")
_BY_STEM = {_PREFIX.sub("", name): form.variable for name, form in BY_VARIABLE.items()}
SECRET_SETTINGS = {
    form.variable for each in SETTINGS.values() if each.secret and each.has_file for form in forms(each)
}


def warn_of_unknown(names: Iterable[str], report: Report) -> None:
    for name in filter(_is_unknown, names):
        effect = ", and is ignored" if is_meant_as_setting(name) else " of the gateway"
        report.warn(f"{name} is not a setting{effect}.{name_hint(name)}")


def name_hint(name: str) -> str:
    """A sentence to append if the name is close to a setting's, or else nothing."""
    return f" Did you mean {meant}?" if _is_unknown(name) and (meant := _closest(name)) else ""


def is_meant_as_setting(name: str) -> bool:
    """Also true for an unknown name with a settings prefix, and for a misspelling of a secret setting.

    Any other `BUZZ_` name is taken for the operator's own, however close to a setting's it is.
    """
    if name in BY_VARIABLE:
        return True
    has_prefix = name.upper().replace("-", "_").startswith(("BUZZ_ACP_", "BUZZ_GATEWAY_"))
    return _is_unknown(name) and (has_prefix or _closest(name) in SECRET_SETTINGS)


def _is_unknown(name: str) -> bool:
    return (
        name.upper().startswith(("BUZZ_", "BUZZ-"))
        and name not in BY_VARIABLE
        and not _belongs_to_others(name)
    )


@lru_cache(maxsize=256)
def _closest(name: str) -> str | None:
    # The shared prefix makes all names look alike, so it is left out of the first comparison.
    name = name.upper().replace("-", "_")
    if stems := get_close_matches(_PREFIX.sub("", name), _BY_STEM, n=1, cutoff=0.75):
        return _BY_STEM[stems[0]]
    return next(iter(get_close_matches(name, BY_VARIABLE, n=1, cutoff=0.88)), None)
