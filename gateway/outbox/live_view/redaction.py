"""Masking secrets in text that is whole, cut short, or arriving in pieces."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from gateway.acp.jsonrpc import Json, dig, objects
from gateway.config.report import MASK
from gateway.outbox.live_view.sensitive import CONNECTION_VARIABLE, in_servers

# Anything shorter, such as `true`, would be masked all over ordinary text.
MIN_SECRET = 8
_MAX_LEARNT = 128
# Secrets that are known by their look: anybody's nsec, and the connection as `env` prints it.
_SHAPES = (re.compile(r"(nsec1\w{20,})"), re.compile(rf"{CONNECTION_VARIABLE}=(.+)"))
_SHAPE_REACH = 512


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._fixed: set[str] = set()
        self._learnt: list[str] = []
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        self._fixed |= {secret for secret in secrets if len(secret) >= MIN_SECRET}
        self._learn(())

    def without_server_secrets(self, message: Json) -> Json:
        """A request that opens a session, without its MCP servers' variables and headers."""
        if not (servers := objects(dig(message, "params", "mcpServers"))):
            return message
        self._learn(in_servers(servers))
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

    def part(self, text: str, start: int, end: int) -> str:
        """`text[start:end]`, with a mask for each secret that is even partly in it."""
        pieces: list[str] = []
        done = start
        for first, last in sorted(self._spans(text, max(0, start - self.reach), end + self.reach)):
            if first < end and last > done:
                if first > done or not pieces:
                    pieces += [text[done:first], MASK]
                done = last
        return "".join([*pieces, text[done:end]])

    def unfinished_from(self, text: str) -> int:
        """Where the text's end starts to read like the beginning of a secret; else its length."""
        earliest = len(text)
        for secret in self._secrets:
            at = max(0, len(text) - len(secret) + 1)
            while (at := text.find(secret[0], at, earliest)) >= 0:
                if secret.startswith(text[at:]):
                    earliest = at
                at += 1
        return earliest

    def _ends(self, text: str, keep: int) -> str:
        length = len(text)
        if length <= 2 * keep:
            return self.part(text, 0, length) if length >= MIN_SECRET else text
        head, tail = self.part(text, 0, keep), self.part(text, length - keep, length)
        return f"{head}…[{length - 2 * keep} characters left out]…{tail}"

    def _spans(self, text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
        for secret in self._secrets:
            at = start
            while (at := text.find(secret, at, end)) >= 0:
                yield at, at + len(secret)
                at += 1
        for shape in _SHAPES:
            yield from (found.span(1) for found in shape.finditer(text, start, end))

    def _learn(self, secrets: Iterable[str]) -> None:
        new = {secret for secret in secrets if len(secret) >= MIN_SECRET} - self._fixed
        self._learnt = [*(old for old in self._learnt if old not in new), *new][-_MAX_LEARNT:]
        self._secrets = (*self._fixed, *self._learnt)
        self.reach = max([_SHAPE_REACH, *map(len, self._secrets)])
        """How far from a place in a text a secret that touches it can extend."""


class Stream:
    """Text that arrives in pieces. An end that may be the start of a secret waits for the next piece."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._shown = ""
        self._held = ""

    def feed(self, piece: str) -> str:
        text, start = self._shown + self._held + piece, len(self._shown)
        end = max(start, self._redactor.unfinished_from(text))
        self._shown, self._held = text[:end][-self._redactor.reach :], text[end:]
        return self._redactor.part(text, start, end)

    def flush(self) -> str:
        """Give up what is held, because something else has to be shown after it."""
        held, self._held = self._held, ""
        if not held:
            return ""
        text = self._shown = self._shown + held
        if len(text) - self._redactor.unfinished_from(text) >= MIN_SECRET:
            return MASK
        return self._redactor.part(text, len(text) - len(held), len(text))


def _names_only(pairs: object) -> list[Json]:
    return [{"name": pair.get("name"), "value": MASK} for pair in objects(pairs)]
