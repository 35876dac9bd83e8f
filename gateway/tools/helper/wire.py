"""The only way to a server: a socket whose peer was checked before anything could be sent on it."""

import socket
import time

from gateway.tools.helper.connection import Connection
from gateway.tools.helper.errors import GoneError, UnreachableError
from gateway.tools.helper.peer import peer_uid

MAX_REPLY_BYTES = 32 * 1024 * 1024
CHUNK_BYTES = 65536


def dial(connection: Connection, deadline: float) -> socket.socket:
    """Connect, and make sure that the expected user holds the far end of this very connection."""
    try:
        connected = _connect(connection, deadline)
    except (ConnectionRefusedError, FileNotFoundError) as error:
        raise GoneError(describe(connection, error)) from None
    except OSError as error:
        raise UnreachableError(describe(connection, error)) from None
    try:
        holder = peer_uid(connected, deadline)
        if holder == connection.peer_uid:
            return connected
        problem = f"is held by another user (uid {holder}, not {connection.peer_uid})"
    except OSError as error:
        problem = f"has a listener that could not be checked ({error.strerror or error})"
    connected.close()
    raise UnreachableError(f"{connection.place} {problem}, so nothing was sent")


def describe(connection: Connection, error: OSError) -> str:
    return f"{error.strerror or error} ({connection.place})"


def _connect(connection: Connection, deadline: float) -> socket.socket:
    dialled = socket.socket(socket.AF_UNIX if connection.socket_path else socket.AF_INET)
    try:
        while True:
            dialled.settimeout(_time_left(deadline))
            try:
                dialled.connect(connection.socket_path or ("127.0.0.1", connection.port))
                return dialled
            except BlockingIOError:
                # A Unix socket with a full backlog says so at once, where TCP would wait.
                time.sleep(0.02)
    except OSError:
        dialled.close()
        raise


def _time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("timed out")
    return left


class Wire:
    """One exchange, bounded as a whole in time and size. Raises OSError, or ValueError if it is too big."""

    def __init__(self, connected: socket.socket, deadline: float) -> None:
        self._socket = connected
        self._deadline = deadline
        self._buffer = bytearray()
        self._received = 0

    def send(self, data: bytes) -> None:
        self._socket.settimeout(_time_left(self._deadline))
        self._socket.sendall(data)

    def read_line(self) -> bytes:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            self._require_more()
        return self.read_exactly(end + 1).rstrip(b"\r\n")

    def read_exactly(self, size: int) -> bytes:
        while len(self._buffer) < size:
            self._require_more()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def read_some(self) -> bytes:
        """Whatever comes next; empty once the server has closed."""
        if not self._buffer:
            self._receive()
        return self.read_exactly(len(self._buffer))

    def _require_more(self) -> None:
        if not self._receive():
            raise OSError("the server closed the connection before it had answered")

    def _receive(self) -> bool:
        self._socket.settimeout(_time_left(self._deadline))
        data = self._socket.recv(CHUNK_BYTES)
        self._received += len(data)
        if self._received > MAX_REPLY_BYTES:
            raise ValueError(f"it is over {MAX_REPLY_BYTES >> 20} MiB")
        self._buffer += data
        return bool(data)
