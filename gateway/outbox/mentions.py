"""Whom a text names. A mention wakes an agent only through a `p` tag, so this decides who is woken."""

import contextlib
import re
from collections.abc import Mapping

from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import parse_pubkey

_LITERAL = re.compile(r"```.*?(?:```|\Z)|^~~~.*?(?:^~~~|\Z)|`[^`\n]*`|https?://\S+", re.DOTALL | re.MULTILINE)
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
        for match in re.finditer(rf"(?<!\w)@({longest_first})(?![\w-])", text.lower()):
            if len(bearers[match[1]]) == 1:
                found += bearers[match[1]]
    for match in _NPUB.finditer(text):
        with contextlib.suppress(ValueError):
            found.append(parse_pubkey(match[1]))
    return list(dict.fromkeys(found))
