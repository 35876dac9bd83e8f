"""NIP-19: the bech32 spellings of keys and event ids."""

import bech32


def encode(prefix: str, data: bytes) -> str:
    return bech32.bech32_encode(prefix, bech32.convertbits(data, 8, 5) or [])


def decode(text: str) -> tuple[str, bytes]:
    """Return the prefix and the payload. Raises ValueError, without quoting the text: it may be a secret."""
    # bech32_decode() stops at Bitcoin's 90 characters, which an nevent with a relay hint exceeds.
    prefix, _, body = text.lower().rpartition("1")
    words = [bech32.CHARSET.find(character) for character in body]
    if not prefix or len(words) < 6 or -1 in words or not bech32.bech32_verify_checksum(prefix, words):
        raise ValueError("its checksum is wrong, so a character is missing or mistyped")
    data = bech32.convertbits(words[:-6], 5, 8, False)
    if data is None:
        raise ValueError("it is cut short")
    return prefix, bytes(data)


def decode_event_id(text: str) -> str:
    """Return the hex id inside a `note1…` or `nevent1…`."""
    prefix, data = decode(text.removeprefix("nostr:"))
    if prefix == "note" and len(data) == 32:
        return data.hex()
    while prefix == "nevent" and len(data) >= 2:
        field, value, data = data[0], data[2 : 2 + data[1]], data[2 + data[1] :]
        if field == 0 and len(value) == 32:
            return value.hex()
    raise ValueError("it holds no event id")
