"""Where a relay is: the name it is known by, and how to connect to it."""

import functools
import ssl
from urllib.parse import urlsplit


class RelayAddress:
    """`Host` picks the community and signed URLs are checked, so both stay public whatever is dialled.

    `proxy` is an HTTP proxy's URL. `authorities` holds PEM certificates to trust besides the system's.
    """

    def __init__(
        self, public_url: str, dial_url: str | None = None, *, proxy: str | None = None, authorities: str = ""
    ) -> None:
        public, dial = urlsplit(public_url), urlsplit(dial_url or public_url)
        secure = dial.scheme == "wss"
        path = public.path.rstrip("/")
        self.public_url = public_url
        self.host = public.netloc
        self.public_http = f"{'https' if public.scheme == 'wss' else 'http'}://{public.netloc}{path}"
        self.dial_http = f"{'https' if secure else 'http'}://{dial.netloc}{path}"
        self.dial_socket = f"{dial.scheme}://{dial.netloc}{path}"
        self.tls = _tls_context(authorities) if secure else None
        self.tls_name = public.hostname if secure else None
        self.proxy = proxy
        self.proxy_tls = _tls_context(authorities) if proxy and proxy.startswith("https:") else None

    @property
    def route(self) -> str:
        """Words to follow the relay's name in a message. They leave out the proxy's user and password."""
        if self.proxy is None:
            return ""
        url = urlsplit(self.proxy)
        return f" through the proxy {url.scheme}://{url.netloc.rpartition('@')[2]}"


@functools.cache
def _tls_context(authorities: str) -> ssl.SSLContext:
    # Each context holds its own copy of the certificate authorities, so agents share one.
    context = ssl.create_default_context()
    if authorities:
        context.load_verify_locations(cadata=authorities)
    return context
