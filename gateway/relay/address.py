"""Where a relay is: the name it is known by, and where to connect."""

import functools
import ssl
from urllib.parse import urlsplit


class RelayAddress:
    """`Host` picks the community and signed URLs are checked, so both stay public whatever is dialled."""

    def __init__(self, public_url: str, dial_url: str | None = None) -> None:
        public, dial = urlsplit(public_url), urlsplit(dial_url or public_url)
        secure = dial.scheme == "wss"
        path = public.path.rstrip("/")
        self.public_url = public_url
        self.host = public.netloc
        self.public_http = f"{'https' if public.scheme == 'wss' else 'http'}://{public.netloc}{path}"
        self.dial_http = f"{'https' if secure else 'http'}://{dial.netloc}{path}"
        self.dial_host = dial.hostname
        self.dial_port = dial.port or (443 if secure else 80)
        # websockets takes the Host header from the URI, and TLS from its scheme.
        self.socket_uri = public._replace(scheme=dial.scheme).geturl()
        self.tls = _tls_context() if secure else None
        self.tls_name = public.hostname if secure else None


@functools.cache
def _tls_context() -> ssl.SSLContext:
    # Each context holds its own copy of the certificate authorities, so agents share one.
    return ssl.create_default_context()
