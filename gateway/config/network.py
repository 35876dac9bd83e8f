"""How an agent reaches its relay: through which proxy, and trusting which certificate authorities."""

import functools
import ipaddress
import re
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from gateway.config import parsers
from gateway.config.envfile import Entry, unquote
from gateway.config.sources import Values

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")


def resolve_network(values: Values) -> dict[str, Any]:
    return {"relay_proxy": _proxy(values), "relay_authorities": _authorities(values)}


def _proxy(values: Values) -> str | None:
    public, dial = urlsplit(values["relay_url"]), urlsplit(values["relay_dial"] or values["relay_url"])
    is_secure = dial.scheme == "wss"
    entry = _variable(values, "https_proxy" if is_secure else "http_proxy") or _variable(values, "all_proxy")
    exempt = _variable(values, "no_proxy")
    if entry is None or (exempt and is_exempt(dial, unquote(exempt.value.strip()))):
        return None
    if not is_secure and dial.netloc != public.netloc:
        # Without TLS a proxy replaces the Host header with the dialled name, which names no community.
        return None
    text = unquote(entry.value.strip())
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and url.path in ("", "/"):
            login = f"{url.username}:{url.password or ''}@" if url.username else ""
            return f"{url.scheme}://{login}{url.netloc.rpartition('@')[2]}"
    # This is not an error, since workers may be able to use it. The value is not shown: it may hold a password.
    values.report.warn(
        f"{entry.origin}: this is not an HTTP proxy's URL, so the relay is reached without it. "
        "Write it like http://user:password@proxy:3128, with any / ? # or @ in the password percent-encoded."
    )
    return None


def is_exempt(url: SplitResult, no_proxy: str) -> bool:
    host, entries = url.hostname or "", [entry.removeprefix("*.") for entry in re.split(r"[\s,]+", no_proxy)]
    for entry in entries:
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
    port = url.port or (443 if url.scheme in ("wss", "https") else 80)
    return "*" in entries or bool(proxy_bypass_environment(f"{host}:{port}", {"no": ",".join(entries)}))


def _authorities(values: Values) -> str:
    found = []
    if values["ca_file"]:
        try:
            found.append(_checked(parsers.file_text(str(values["ca_file"]))))
        except ValueError as error:
            values.problem("ca_file", str(error))
    # OpenSSL reads this variable from the process's environment, which env files never reach.
    for layer in values.layers:
        if layer.file and (entry := layer.entries.get("SSL_CERT_FILE")) and entry.value.strip():
            try:
                found.append(_checked(parsers.file_text(entry.value.strip())))
            except ValueError as error:
                values.report.warn(f"{entry.origin}: {error}")
            break
    return "\n".join(found)


@functools.lru_cache(maxsize=8)
def _checked(text: str) -> str:
    """The certificates alone, since the comments between them need not be ASCII, which `ssl` demands."""
    certificates = "\n".join(
        line.strip() for block in _CERTIFICATE.findall(text) for line in block.split("\n") if line.strip()
    )
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (ssl.SSLError, ValueError, TypeError):
        raise ValueError("the file holds no valid PEM certificate (-----BEGIN CERTIFICATE-----).") from None
    return certificates


def _variable(values: Values, name: str) -> Entry | None:
    """From the first layer that sets it. Lower case beats upper case, as it does for curl."""
    entries = (layer.entries.get(each) for layer in values.layers for each in (name, name.upper()))
    return next((entry for entry in entries if entry and entry.value.strip()), None)
