"""Whom a text names. A mention wakes an agent only through a `p` tag, so this decides who is woken."""

import contextlib
import re
from collections.abc import Mapping

from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import parse_pubkey

_LITERAL = re.compile(r"```.*?(?:```|\Z)|^~~~.*?(?:^~~~|\Z)|`[^`\n]*`|https?://\S+", re.DOTALL | re.MULTILINE)
# Thai, Lao, Tibetan, Myanmar, Khmer, Hangul, kana and Han. In these no space has to set a name off.
_UNSPACED = (
    "\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u2e80-\ua4cf\uac00-\ud7ff\uf900-\ufaff\uff66-\uffdc"
    "\U00020000-\U000323af"
)
_LETTER = rf"[^\W_{_UNSPACED}]"
# Underscores around a name are emphasis. Between letters they are part of a word.
_BEFORE = rf"(?<!{_LETTER})(?<!_)_{{0,3}}@"
_AFTER = rf"(?!_{{0,3}}{_LETTER}|-)"
_ADDRESS = re.compile(r"(?<=[^\W_])@[a-z0-9-]{1,63}\.[a-z]{2}")
_WORD = re.compile(rf"{_BEFORE}(?!npub1)({_LETTER}(?:[_-]?{_LETTER}){{0,63}}|[^\W_]{{1,64}})")
_NPUB = re.compile(r"(?:nostr:|@)(npub1[0-9a-z]{58})")


def named_in(text: str, names: Mapping[Pubkey, str]) -> list[Pubkey]:
    """The keys that the text names outside code and links, as `@Name` or `nostr:npub1…`.

    A shared name names nobody.
    """
    text = _LITERAL.sub(" ", text)
    bearers: dict[str, list[Pubkey]] = {}
    for pubkey, name in names.items():
        bearers.setdefault(name.lower(), []).append(pubkey)
    found = []
    if bearers and "@" in text:
        longest_first = "|".join(map(re.escape, sorted(bearers, key=len, reverse=True)))
        for match in re.finditer(rf"{_BEFORE}({longest_first}){_AFTER}", _ADDRESS.sub(" ", text.lower())):
            if len(bearers[match[1]]) == 1:
                found += bearers[match[1]]
    for match in _NPUB.finditer(text):
        with contextlib.suppress(ValueError):
            found.append(parse_pubkey(match[1]))
    return list(dict.fromkeys(found))


def words_after_at(text: str) -> list[str]:
    """The words that read as mentions, whether or not anybody has such a name."""
    return _WORD.findall(text)
