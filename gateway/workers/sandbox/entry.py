"""The last step before a worker's program: it runs as the worker, does what it is told, and execs.

It runs as `python -I -S entry.py ORDER ARGUMENT… -- COMMAND…`, and imports as little as it can. Work in the
home is done here, and not by the gateway, because an earlier worker may have left links there.
"""
# pathlib would double the start-up.
# ruff: noqa: PTH103, PTH108, PTH110, PTH112, PTH114, PTH115, PTH116, PTH120, PTH211

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
RULE_PATH, RULE_PORT = 1, 2
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, MAKE_CHAR, MAKE_BLOCK = 1, 1 << 1, 1 << 2, 1 << 3, 1 << 6, 1 << 11
REFER, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
CONNECT_TCP, CONNECT_SEND_UDP = 1 << 1, 1 << 3
ABSTRACT_SOCKETS_AND_SIGNALS = 0b11
FOR_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX
ACCESS = {
    "list": READ_DIR,
    "read": EXECUTE | READ_FILE | READ_DIR,
    "connect": RESOLVE_UNIX,
    "write": ~(MAKE_CHAR | MAKE_BLOCK),
}


def call(function: str, *arguments: int | bytes) -> int:
    import ctypes

    values = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def packed(*numbers: int, size: int = 8) -> bytes:
    return b"".join(number.to_bytes(size, sys.byteorder) for number in numbers)


def landlock_abi() -> int:
    """0 where there is no Landlock."""
    try:
        return call("syscall", CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def drop_capabilities() -> None:
    """With no new privileges, even root does not get them back at the next exec."""
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("capset", packed(CAPABILITY_VERSION_3, 0, size=4), bytes(24))


def restrict(abi: int, rules: list[tuple[str, str]]) -> None:
    def known(*since: tuple[int, int]) -> int:
        return sum(rights for first, rights in since if abi >= first)

    files = known((1, REFER - 1), (2, REFER), (3, TRUNCATE), (5, IOCTL_DEV), (9, RESOLVE_UNIX))
    network = known((4, CONNECT_TCP), (10, CONNECT_SEND_UDP))
    handled = packed(files, network, known((6, ABSTRACT_SOCKETS_AND_SIGNALS)))
    ruleset = call("syscall", CREATE_RULESET, handled, len(handled), 0)
    for kind, what in rules:
        if kind == "port":
            if network:
                call("syscall", ADD_RULE, ruleset, RULE_PORT, packed(CONNECT_TCP, int(what)), 0)
            continue
        try:
            target = os.open(what, os.O_PATH)
        except OSError:  # What is missing, or closed to this user, needs no rule.
            continue
        if access := ACCESS[kind] & files & (files if os.path.isdir(what) else FOR_FILES):
            call("syscall", ADD_RULE, ruleset, RULE_PATH, packed(access) + packed(target, size=4), 0)
        os.close(target)
    drop_capabilities()
    call("syscall", RESTRICT_SELF, ruleset, 0)


def hand_over(channel: int, ports: list[int]) -> None:
    """Listen on the sandbox's own loopback, and give the listeners to the gateway, which serves them."""
    listeners = [_socket.socket() for _ in ports]
    for listener, port in zip(listeners, ports, strict=True):
        listener.bind(("127.0.0.1", port))
        listener.listen(128)
    descriptors = packed(*(listener.fileno() for listener in listeners), size=4)
    gateway = _socket.socket(fileno=channel)
    gateway.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    gateway.close()


def link(path: str, target: str) -> None:
    """An agent may put a renewed login in the link's place. That stays until the original is newer."""
    if not os.path.exists(target) or (os.path.islink(path) and os.readlink(path) == target):
        return
    try:
        if os.path.lexists(path):
            if not os.path.islink(path) and os.lstat(path).st_mtime > os.stat(target).st_mtime:
                return
            os.unlink(path)
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        os.symlink(target, path)
    except OSError:  # Another worker was quicker, or the agent has made a folder of its own there.
        return


def obey(orders: list[str]) -> None:
    rules: list[tuple[str, str]] = []
    words = iter(orders)
    for order in words:
        match order:
            case "list" | "read" | "connect" | "write" | "port":
                rules.append((order, next(words)))
            case "landlock":
                restrict(int(next(words)), rules)
            case "drop-capabilities":
                drop_capabilities()
            case "listen":
                hand_over(int(next(words)), [int(port) for port in next(words).split(",")])
            case "home":
                # The keeper has set it from the account, if the worker is another user.
                os.environ["HOME"] = next(words)
            case "mkdir":
                os.makedirs(next(words), 0o700, exist_ok=True)
            case "link":
                link(next(words), next(words))


def main() -> None:
    end = sys.argv.index("--")
    command = sys.argv[end + 1 :]
    try:
        obey(sys.argv[1:end])
    except OSError as error:
        sys.exit(f"Cannot set up the worker's sandbox or home: {error}")
    # Python ignores the first two, and bubblewrap was made to ignore the third.
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGTERM):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except FileNotFoundError:
        sys.exit(f"Cannot find the command {command[0]}. Install it, or give its full path.")
    except OSError as error:
        sys.exit(f"Cannot run the command {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    main()
