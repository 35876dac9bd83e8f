"""One HTTP POST to the Buzz app: a connection for each request, no proxy and no redirects."""

from collections.abc import Iterator

from gateway.tools.helper.connection import Connection
from gateway.tools.helper.errors import GoneError, UnreachableError
from gateway.tools.helper.wire import Wire


def post(wire: Wire, connection: Connection, body: bytes) -> tuple[dict[str, str], Iterator[bytes]]:
    """Send `body`. Returns the response's headers, and its messages, which are read on demand."""
    headers = connection.headers | {
        "host": connection.place,
        "content-type": "application/json",
        "accept": "application/json, text/event-stream",
        "content-length": str(len(body)),
        "connection": "close",
    }
    lines = [f"POST {connection.target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    wire.send("\r\n".join([*lines, "", ""]).encode("latin-1") + body)
    status, received = _read_head(wire)
    if status == 404:
        raise GoneError(f"{connection.place} no longer knows this session (HTTP 404)")
    if not 200 <= status < 300:
        raise UnreachableError(f"{connection.place} answered HTTP {status}")
    return received, _messages(wire, received)


def _read_head(wire: Wire) -> tuple[int, dict[str, str]]:
    version, _, rest = wire.read_line().partition(b" ")
    if not version.startswith(b"HTTP/1.") or not rest[:3].isdigit():
        raise ValueError("it is not HTTP")
    headers = {}
    while line := wire.read_line().decode("latin-1"):
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    return int(rest[:3]), headers


def _messages(wire: Wire, headers: dict[str, str]) -> Iterator[bytes]:
    if headers.get("content-type", "").startswith("text/event-stream"):
        yield from _events(_body(wire, headers))
    else:
        yield b"".join(_body(wire, headers))


def _body(wire: Wire, headers: dict[str, str]) -> Iterator[bytes]:
    if headers.get("transfer-encoding", "").lower() == "chunked":
        while size := int(wire.read_line().partition(b";")[0], 16):
            yield wire.read_exactly(size)
            wire.read_line()
    elif "content-length" in headers:
        yield wire.read_exactly(int(headers["content-length"]))
    else:
        yield from iter(wire.read_some, b"")


def _events(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Each server-sent event's data as soon as it is whole, because the stream may stay open."""
    data: list[bytes] = []
    for line in split_lines(pieces):
        if line.startswith(b"data:"):
            data.append(line.removeprefix(b"data:"))
        elif not line.strip():
            if event := b"\n".join(data).strip():
                yield event
            data = []


def split_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    unfinished = bytearray()
    for piece in pieces:
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield bytes(unfinished) + end
            unfinished.clear()
        unfinished += rest
    if unfinished:
        yield bytes(unfinished)
