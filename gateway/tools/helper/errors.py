"""What can go wrong. Each error's text is the whole message for the user."""


class HelperError(Exception):
    exit_code = 1


class UsageError(HelperError):
    """The command line or the inherited connection is wrong."""

    exit_code = 2


class UnreachableError(HelperError):
    """No answer came, which says nothing of whether the server still runs."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Could not reach Buzz: {cause}")


class GoneError(UnreachableError):
    """Proof that the server has ended: a refused connection, a missing socket or a 404."""


class RpcError(HelperError):
    """A JSON-RPC error."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
