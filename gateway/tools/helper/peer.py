"""Which user holds the far end of a connected socket."""

import socket
import sys
import time

TCP_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")
_SYN_RECEIVED, _ESTABLISHED = "03", "01"


def peer_uid(connected: socket.socket, deadline: float) -> int:
    """Raises OSError when that cannot be told. `deadline` is on the monotonic clock."""
    if sys.platform != "linux":
        raise OSError("only Linux tells who is listening")
    if connected.family == socket.AF_UNIX:
        pid_uid_gid = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int.from_bytes(pid_uid_gid[4:8], sys.byteorder)
    return _tcp_peer_uid(connected, deadline)


def peer_pid(connected: socket.socket) -> int:
    """Of a unix socket. It is 0 for a process outside this one's namespace."""
    return int.from_bytes(connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[:4], sys.byteorder)


def _tcp_peer_uid(connected: socket.socket, deadline: float) -> int:
    pause = 0.001
    while True:
        # `getpeername` raises once the server has reset the connection.
        row = _find_row(local=connected.getpeername(), remote=connected.getsockname())
        if row:
            state, uid, inode = row[3], row[7], row[9]
            # Until a process accepts the connection it has no inode, and many kernels call it root's.
            if inode != "0":
                return int(uid)
            if state not in (_SYN_RECEIVED, _ESTABLISHED):
                raise OSError("the server closed the connection")
        if time.monotonic() + pause > deadline:
            raise OSError("no process accepted the connection in time")
        time.sleep(pause)
        pause = min(pause * 2, 0.1)


def _find_row(local: tuple[str, int], remote: tuple[str, int]) -> list[str] | None:
    # A server that listens on both IP versions is in the second table, under IPv4-mapped addresses.
    for table, prefix in zip(TCP_TABLES, (b"", bytes(10) + b"\xff\xff"), strict=True):
        ends = f" {_table_address(prefix, *local)} {_table_address(prefix, *remote)} ".encode()
        try:
            with open(table, "rb") as rows:  # noqa: PTH123
                for row in rows:
                    if ends in row:
                        return row.decode().split()
        except FileNotFoundError:
            if not prefix:
                raise OSError(f"{table} is missing") from None
    return None


def _table_address(prefix: bytes, host: str, port: int) -> str:
    packed = prefix + socket.inet_aton(host)
    words = (int.from_bytes(packed[start : start + 4], sys.byteorder) for start in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
