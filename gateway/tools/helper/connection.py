"""The JSON that says where a tool server is: `{"url": …, "headers": […], "uid": …}`."""

from __future__ import annotations

import json
import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Json = dict[str, "Any"]

VARIABLE = "BUZZ_AGENT_CONNECTION"
SESSION_HEADER = "mcp-session-id"


def unix_connection(socket_path: str | os.PathLike[str], uid: int | None = None) -> str:
    """The connection JSON for a socket that user `uid` listens on; by default, whoever runs the helper."""
    from pathlib import Path

    url = "unix://" + Path(socket_path).absolute().as_uri().removeprefix("file://")
    return Connection(url, {}, uid).to_json()


class Connection:
    """A checked address: `socket_path` for a Unix socket, else `port` and `target` on 127.0.0.1."""

    def __init__(self, url: str, headers: dict[str, str], uid: int | None = None) -> None:
        self.url = url
        self.headers = headers
        self.uid = uid
        self.socket_path = b""
        self.port = 0
        self.target = "/"
        if url.startswith("unix:///"):
            self.socket_path = _unquote(url.removeprefix("unix://"))
        elif found := re.fullmatch(r"http://127\.0\.0\.1:([0-9]{1,5})(/[!-~]*)?", url):
            self.port, self.target = int(found[1]), found[2] or "/"
        if b"\0" in self.socket_path or not (self.socket_path or 0 < self.port < 65536):
            raise ValueError('its "url" must be unix:///path or http://127.0.0.1:PORT/path')

    @classmethod
    def parse(cls, text: str | bytes) -> Connection:
        """Raises ValueError, whose text never quotes the input: that holds a token."""
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            raise ValueError("it is not JSON") from None
        if not isinstance(fields, dict) or not isinstance(fields.get("url"), str):
            raise ValueError('it must be an object with a "url"')
        uid = fields.get("uid")
        if uid is not None and (type(uid) is not int or uid < 0):
            raise ValueError('its "uid" must be a user\'s number')
        return cls(fields["url"], _parse_headers(fields.get("headers", [])), uid)

    @property
    def needs_session(self) -> bool:
        return not self.socket_path and SESSION_HEADER not in self.headers

    @property
    def peer_uid(self) -> int:
        """The only user who may be at the other end."""
        return os.geteuid() if self.uid is None else self.uid

    @property
    def place(self) -> str:
        """The address for a message, without the parts that may be secret."""
        return os.fsdecode(self.socket_path) or f"127.0.0.1:{self.port}"

    def to_json(self) -> str:
        headers = [{"name": name, "value": value} for name, value in self.headers.items()]
        user = {} if self.uid is None else {"uid": self.uid}
        return json.dumps({"url": self.url, "headers": headers, **user})


def _unquote(path: str) -> bytes:
    raw = os.fsencode(path)
    if b"%" not in raw:
        return raw
    return re.sub(rb"%([0-9A-Fa-f]{2})", lambda found: bytes([int(found[1], 16)]), raw)


def _parse_headers(entries: object) -> dict[str, str]:
    problem = 'its "headers" must be a list of {"name": …, "value": …}, each one line of ASCII'
    if not isinstance(entries, list):
        raise ValueError(problem)
    headers = {}
    for entry in entries:
        match entry:
            case {"name": str(name), "value": str(value)} if _is_header(name, value):
                headers[name.lower()] = value
            case _:
                raise ValueError(problem)
    return headers


def _is_header(name: str, value: str) -> bool:
    line = name + value
    return bool(name) and ":" not in name and " " not in name and line.isascii() and line.isprintable()
