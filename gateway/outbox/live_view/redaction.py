"""The live view's copy of a worker's traffic: shortened, and passed through the screen for secrets."""

from typing import Any

from gateway.acp.jsonrpc import Json, dig, objects
from gateway.config.secrets import in_servers
from gateway.model.screen import CONNECTION_VARIABLE, MASK, SCREEN, Screen

_MAX_LEARNT = 128


class Redactor:
    def __init__(self) -> None:
        self._learnt: list[str] = []
        self.screen = Screen(also=SCREEN)
        """It also knows the tokens of the latest sessions' tool connections."""

    def without_server_secrets(self, message: Json) -> Json:
        """A request that opens a session, without its MCP servers' variables and headers."""
        if not (servers := objects(dig(message, "params", "mcpServers"))):
            return message
        self._learnt = list(dict.fromkeys([*in_servers(servers), *self._learnt]))[:_MAX_LEARNT]
        self.screen.clear()
        self.screen.add(self._learnt)
        shown = [
            server | {key: _names_only(server[key]) for key in ("env", "headers") if key in server}
            for server in servers
        ]
        return message | {"params": message["params"] | {"mcpServers": shown}}

    def value(self, value: Any, keep: int) -> Any:
        """A masked copy of some JSON, whose strings keep `keep` characters at each end."""
        if isinstance(value, str):
            return self._ends(value, keep)
        if isinstance(value, dict):
            return {
                self._ends(key, keep): MASK if key == CONNECTION_VARIABLE else self.value(item, keep)
                for key, item in value.items()
            }
        return [self.value(item, keep) for item in value] if isinstance(value, list | tuple) else value

    def _ends(self, text: str, keep: int) -> str:
        length = len(text)
        if length <= 2 * keep:
            return self.screen.mask(text)
        head, tail = self.screen.part(text, 0, keep), self.screen.part(text, length - keep, length)
        return f"{head}…[{length - 2 * keep} characters left out]…{tail}"


def _names_only(pairs: object) -> list[Json]:
    return [{"name": pair.get("name"), "value": MASK} for pair in objects(pairs)]
