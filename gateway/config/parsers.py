"""From a setting's text to its value. Each parser raises ValueError with the cause and the fix."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from uuid import UUID

from gateway.config.report import quoted, suggestion
from gateway.config.textfile import read_text
from gateway.model.repository import Remote

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

    from gateway.nostr.ids import Pubkey
    from gateway.nostr.keys import Keys

Parser = Callable[[str], Any]

_U32_MAX = 2**32 - 1
_SOCKET_SCHEMES = {"ws": "ws", "wss": "wss", "http": "ws", "https": "wss"}
_is_whole = re.compile(r"[-+]?[0-9]{1,20}").fullmatch
_is_decimal = re.compile(r"[-+]?([0-9]{1,20}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?").fullmatch
is_agent_name = re.compile(r"\w[\w .@+-]{0,63}").fullmatch


class Adjusted(Exception):
    """The text is not usable as it stands, but `value` can replace it. None stands for the default."""

    def __init__(self, value: object, reason: str) -> None:
        super().__init__(reason)
        self.value = value


def prose(text: str) -> str:
    """Free text, in which a `#` may well be meant."""
    return text


def boolean(text: str) -> bool:
    if text.lower() in ("true", "1", "yes", "on"):
        return True
    if text.lower() in ("false", "0", "no", "off"):
        return False
    raise ValueError(f"{quoted(text)} is neither true nor false.")


def on_or_off(text: str) -> bool:
    """Unlike a switch's, the flag of such a setting takes a value."""
    try:
        return boolean(text)
    except ValueError:
        raise ValueError(f"{quoted(text)} is neither on nor off.") from None


def whole(low: int = 0, high: int = _U32_MAX) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not _is_whole(text) or not low <= int(text) <= high:
            raise ValueError(f"{quoted(text)} is not a whole number from {low} to {high}.")
        return int(text)

    return parse


def amount(text: str) -> float:
    if not _is_decimal(text) or float(text) < 0:
        raise ValueError(
            f"{quoted(text)} is not a number of 0 or more. Write it like 12 or 0.5, with no unit."
        )
    return float(text)


def seconds(
    *, least: float = 0, most: float = _U32_MAX, zero: float | None = 0, clamp: bool = False
) -> Callable[[str], float]:
    """`zero` is what 0 turns into, or None if it is refused. `clamp` lowers what is above `most`."""

    def parse(text: str) -> float:
        value = amount(text)
        if value == 0 and zero is None:
            raise ValueError("it must be more than 0 seconds.")
        if value == 0 and zero:
            raise Adjusted(float(zero), f"0 is not possible, so {zero} is used.")
        if 0 < value < least:
            raise ValueError(f"{text} seconds is too short. Use {least} or more, or 0 to switch it off.")
        if value > most and clamp:
            raise Adjusted(float(most), f"{text} seconds is too long, so {most} is used.")
        if value > most:
            raise ValueError(f"{text} seconds is too long. Use {most} or less.")
        return value

    return parse


def forgiving(parse: Parser) -> Parser:
    """A bad value is ignored with a warning, for settings where buzz-acp ignores it too."""

    def parse_or_ignore(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise Adjusted(None, f"{error} It is ignored.") from None

    return parse_or_ignore


class Choice:
    """One of some words, whatever its case, hyphens or underscores. `aliases` map old words to new."""

    def __init__(self, words: Iterable[str], **aliases: str) -> None:
        self.words = tuple(words)
        self._by_spelling = {self._fold(word): word for word in self.words} | aliases

    def __call__(self, text: str) -> str:
        if (word := self._by_spelling.get(self._fold(text))) is None:
            hint = suggestion(text.lower(), self.words)
            raise ValueError(f"{quoted(text)} is not one of {', '.join(self.words)}.{hint}")
        return word

    @staticmethod
    def _fold(word: str) -> str:
        return word.lower().replace("-", "").replace("_", "")


class ListOf:
    """Items between commas. Empty ones are dropped."""

    def __init__(self, parse: Parser) -> None:
        self._parse = parse

    def __call__(self, text: str) -> tuple[Any, ...]:
        values = []
        for number, item in enumerate(text.split(","), start=1):
            try:
                if item.strip():
                    values.append(self._parse(item.strip()))
            except ValueError as error:
                raise ValueError(f"item {number}: {error}") from None
        return tuple(values)


def path(text: str) -> Path:
    if "\0" in text:
        raise ValueError("it holds a NUL character, which no path can. Save the file as UTF-8.")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("the home folder that its ~ stands for is unknown. Write the path out.") from None


def remote(text: str) -> Remote | None:
    return Remote.parse(text) if text else None


def file_text(text: str) -> str:
    return read_text(path(text)).strip()


def private_key(text: str) -> Keys:
    from gateway.nostr.keys import Keys  # Commands that need no key start faster without coincurve.

    try:
        return Keys.parse(text)
    except ValueError as error:
        raise ValueError(f"{error}. `buzz-gateway keygen` makes a key.") from None


def public_key(text: str) -> Pubkey:
    from gateway.nostr.keys import parse_pubkey

    try:
        return parse_pubkey(text)
    except ValueError as error:
        raise ValueError(f"{error}.") from None


def channel_uuid(text: str) -> str:
    try:
        return str(UUID(text.lower()))
    except ValueError:
        raise ValueError(
            f"{quoted(text)} is not a channel's UUID. Anyone can take a name, so use the UUID that "
            "`buzz-gateway doctor` lists."
        ) from None


def string_array(text: str) -> tuple[str, ...]:
    """A JSON array of strings, also after a shell has removed its quotes."""
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
        if isinstance(items, list) and all(isinstance(item, str) and "\0" not in item for item in items):
            return tuple(items)
    if re.fullmatch(r"\[[^\"'\[\]]*\]", text):
        return tuple(item.strip() for item in text[1:-1].split(","))
    raise ValueError('it is not a JSON array of strings, such as ["a","b"].')


def launch_prefix(text: str) -> tuple[str, ...]:
    prefix = string_array(text)
    if not prefix or not prefix[0].startswith("/"):
        raise ValueError('its first item must be an absolute path, as in ["/usr/bin/nice","-n","5"].')
    return prefix


def relay_url(text: str) -> str:
    try:
        url = urlsplit(text)
        usable = url.scheme in _SOCKET_SCHEMES and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", text):
        raise ValueError(f"{quoted(text)} is not a relay's address. Write it like wss://buzz.example.com.")
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError("a relay's address takes no user name, password, ? or #. Remove that part.")
    return f"{_SOCKET_SCHEMES[url.scheme]}://{url.netloc.lower()}{url.path.rstrip('/')}"


def database_url(text: str) -> str:
    """Only `check` and connecting ask libpq about the rest, because loading it would slow every command."""
    if re.match(r"\w+\s*=", text):  # libpq's other form: host=db dbname=gateway
        return text
    scheme, separator, rest = text.partition("://")
    if scheme.lower() not in ("postgresql", "postgres", "postgresql+psycopg") or not separator:
        raise ValueError("it does not start with postgresql://. Leave it unset to use SQLite.")
    # The URL is a secret that other text is searched for, and a bare `://` would be found in every URL.
    return f"postgresql://{rest or '?'}"


def listen_address(text: str) -> tuple[str, int] | None:
    if text.lower() == "off":
        return None
    match = re.fullmatch(r"(?:(\[[0-9A-Fa-f:.]+\]|(?:[\w-]{1,63}\.)*[\w-]{0,63}):)?([0-9]{1,5})", text)
    if not match or int(match[2]) > 65535:
        raise ValueError(f"{quoted(text)} is neither HOST:PORT, such as 127.0.0.1:9464, nor off.")
    host = "127.0.0.1" if match[1] is None else match[1].strip("[]") or "0.0.0.0"
    return host, int(match[2])


def time_zone(text: str) -> ZoneInfo:
    from gateway.model.timing import zone_named

    return zone_named(text)


def agent_name(text: str) -> str:
    if not is_agent_name(text):
        raise ValueError(f"{quoted(text)} is not a name. Use up to 64 letters, digits, '.', '_' and '-'.")
    return text
