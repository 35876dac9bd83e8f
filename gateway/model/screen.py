"""The one screen for secrets, which every post, upload, log line and stored error passes.

It masks them in text that is whole, cut short, or arriving in pieces.
"""

import binascii
import bisect
import re
import string
from collections.abc import Iterable, Iterator

MASK = "***"
# Anything shorter, such as `true`, would be masked all over ordinary text.
MIN_SECRET = 8
CONNECTION_VARIABLE = "BUZZ_AGENT_CONNECTION"

# Secrets that are known by their look: anybody's signing key, and the tools' connection as `env` prints it.
# In a Kubernetes manifest the word `value` stands between a variable's name and its value.
_NAMED_KEY = (
    r"(?:(?:buzz|nostr)_\w{0,20}?(?:priv(?:ate)?|secret)_?key|--private-key)"
    r"\W{1,40}(?:value\W{1,8})?(?:0x)?([0-9a-f]{64})"
)
_SHAPES = (
    ("nsec1", re.compile(r"(nsec1[02-9ac-hj-np-z]{20,})", re.IGNORECASE)),
    ("key", re.compile(_NAMED_KEY, re.IGNORECASE)),
    (CONNECTION_VARIABLE.lower(), re.compile(rf"{CONNECTION_VARIABLE}=(['\"]?\{{.+)")),
)
_SHAPE_REACH = 512
_WHOLE_KEYS = (re.compile(r"nsec1[02-9ac-hj-np-z]{58}"), re.compile(_NAMED_KEY))

# A text is sampled in pieces of this length, so a search takes no longer with a thousand agents' secrets.
_PIECE = 8
_ALWAYS_SAMPLED = 2 * _PIECE - 1
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/-_".encode()))


class Screen:
    """With `also`, it masks that screen's secrets as well as its own."""

    def __init__(self, secrets: Iterable[str] = (), *, also: "Screen | None" = None) -> None:
        self._also = also
        self.clear()
        self.add(secrets)

    @property
    def reach(self) -> int:
        """How far from a place in a text a secret that touches it can extend."""
        return max(self._longest, self._also.reach if self._also else _SHAPE_REACH)

    def clear(self) -> None:
        self._sorted: list[str] = []
        self._short: list[str] = []
        self._by_piece: dict[str, tuple[str, ...]] = {}
        self._longest = 0

    def add(self, secrets: Iterable[str]) -> None:
        """Other threads may be using the screen meanwhile."""
        new = {secret for secret in secrets if len(secret) >= MIN_SECRET}.difference(self._sorted)
        for secret in new:
            self._longest = max(self._longest, len(secret))
            if len(secret) < _ALWAYS_SAMPLED:
                self._short.append(secret)
                continue
            # Its end is used, because many keys begin alike.
            alone, end = (secret,), secret[-_ALWAYS_SAMPLED:]
            for piece in (end[at : at + _PIECE] for at in range(_PIECE)):
                self._by_piece[piece] = self._by_piece.get(piece, ()) + alone
        self._sorted = sorted([*self._sorted, *new])

    def mask(self, text: str) -> str:
        return self.part(text, 0, len(text)) if len(text) >= MIN_SECRET else text

    def part(self, text: str, start: int, end: int) -> str:
        """`text[start:end]`, with a mask for each secret that is even partly in it."""
        offset = max(0, start - self.reach)
        text, start, end = text[offset : end + self.reach], start - offset, end - offset
        pieces: list[str] = []
        done = start
        for first, last in sorted([*self._known_in(text), *_shapes_in(text)]):
            if first < end and last > done:
                if first > done or not pieces:
                    pieces += [text[done:first], MASK]
                done = last
        return "".join([*pieces, text[done:end]])

    def unfinished_from(self, text: str) -> int:
        """Where the text's end starts to read like the beginning of a secret; else its length."""
        earliest, secrets = self._also.unfinished_from(text) if self._also else len(text), self._sorted
        for at in range(max(0, len(text) - self._longest + 1), earliest):
            following = bisect.bisect_right(secrets, text[at:])
            if following < len(secrets) and secrets[following].startswith(text[at:]):
                return at
        return earliest

    def finds_secret_in(self, file: bytes) -> bool:
        """It reads UTF-8, UTF-16, UTF-32 and base64. It takes seconds for 10 MB, so call it in a thread."""
        for data in _readings(file):
            text, lowered = data.decode("latin-1"), data.lower().decode("latin-1")
            if any(self._known_in(text)) or any(shape.search(lowered) for shape in _WHOLE_KEYS):
                return True
        return False

    def _known_in(self, text: str) -> Iterator[tuple[int, int]]:
        samples = (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
        likely = {secret for found in filter(None, map(self._by_piece.get, samples)) for secret in found}
        for secret in (*self._short, *likely):
            at = -1
            while (at := text.find(secret, at + 1)) >= 0:
                yield at, at + len(secret)
        if self._also:
            yield from self._also._known_in(text)


def _shapes_in(text: str) -> Iterator[tuple[int, int]]:
    lowered = text.lower()
    for word, shape in _SHAPES:
        # Looking for one word is many times quicker than the pattern.
        if word in lowered:
            yield from (found.span(1) for found in shape.finditer(text))


def _readings(file: bytes) -> Iterator[bytes]:
    yield from _with_and_without_zeros(file)
    # Base64 may start anywhere, and be broken into lines. One of four shifts lines up with it.
    digits = file.translate(_FROM_URL_SAFE, _NOT_BASE64)
    for shift in range(4):
        shifted = digits[shift:]
        yield from _with_and_without_zeros(binascii.a2b_base64(shifted + b"A" * (-len(shifted) % 4)))


def _with_and_without_zeros(data: bytes) -> Iterator[bytes]:
    """ASCII in UTF-16 or UTF-32 is its own bytes, with zeros between them."""
    yield data
    if re.search(rb"\0(?:[ -~]\0{1,3}){6}", data):
        yield data.replace(b"\0", b"")


SCREEN = Screen()
"""The process's screen. It learns each secret as settings are loaded, and keeps it, since a worker may too."""


class Stream:
    """Text that arrives in pieces. An end that may be the start of a secret waits for the next piece."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._shown = ""
        self._held = ""

    def feed(self, piece: str) -> str:
        text, start = self._shown + self._held + piece, len(self._shown)
        end = max(start, self._screen.unfinished_from(text))
        self._shown, self._held = text[:end][-self._screen.reach :], text[end:]
        return self._screen.part(text, start, end)

    def flush(self) -> str:
        """Give up what is held, because something else has to be shown after it."""
        held, self._held = self._held, ""
        if not held:
            return ""
        text = self._shown = self._shown + held
        if len(text) - self._screen.unfinished_from(text) >= MIN_SECRET:
            return MASK
        return self._screen.part(text, len(text) - len(held), len(text))
