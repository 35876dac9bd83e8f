"""Failures as an ACP client sees them: buzz-agent's codes, with Claude's `errorKind` beside them."""

from gateway.acp.jsonrpc import INVALID_PARAMS, RpcError

_CODES = {"authentication_failed": -32001, "model_not_found": -32002}


class Failure(RpcError):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(_CODES.get(kind, -32000), message, {"errorKind": kind})


class PromptTooLong(Failure):
    def __init__(self, detail: str) -> None:
        super().__init__("invalid_request", f"Prompt is too long: {detail}")


class BadParams(RpcError):
    def __init__(self, message: str) -> None:
        super().__init__(INVALID_PARAMS, message)
