"""BIP-340 keys and signatures."""

import functools
import re
import secrets

import coincurve

from gateway.nostr import nip19
from gateway.nostr.ids import Pubkey, is_hex_id

_is_signature = re.compile(r"[0-9a-f]{128}").fullmatch


class Keys:
    """A signing key. Its repr shows the public half only, so it is safe in a log."""

    __slots__ = ("_private", "pubkey")

    def __init__(self, secret: bytes) -> None:
        self._private = coincurve.PrivateKey(secret)
        self.pubkey = Pubkey(self._private.public_key_xonly.format().hex())

    @classmethod
    def generate(cls) -> "Keys":
        return cls(secrets.token_bytes(32))

    @classmethod
    def parse(cls, text: str) -> "Keys":
        """Read 64 hex digits or an nsec. The ValueError never quotes the text."""
        secret = _key_bytes(text, "nsec")
        try:
            return cls(secret)
        except ValueError:
            raise ValueError("it is outside the range of valid keys") from None

    @property
    def secret(self) -> bytes:
        return self._private.secret

    @property
    def nsec(self) -> str:
        return nip19.encode("nsec", self.secret)

    def sign(self, digest: bytes) -> str:
        return self._private.sign_schnorr(digest).hex()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keys) and other.pubkey == self.pubkey

    def __hash__(self) -> int:
        return hash(self.pubkey)

    def __repr__(self) -> str:
        return f"Keys({self.pubkey})"


def parse_pubkey(text: str) -> Pubkey:
    """Read 64 hex digits or an npub. The ValueError never quotes the text."""
    return Pubkey(_key_bytes(text, "npub").hex())


def npub(pubkey: str) -> str:
    return nip19.encode("npub", bytes.fromhex(pubkey))


def is_signed_by(pubkey: str, digest: bytes, signature: str) -> bool:
    # coincurve hands its buffers to C without checking their length.
    if not (is_hex_id(pubkey) and _is_signature(signature)):
        return False
    try:
        return _point(pubkey).verify(bytes.fromhex(signature), digest)
    except ValueError:
        return False


@functools.lru_cache(256)
def _point(pubkey: str) -> coincurve.PublicKeyXOnly:
    return coincurve.PublicKeyXOnly(bytes.fromhex(pubkey))


def _key_bytes(text: str, prefix: str) -> bytes:
    text = text.strip().lower().removeprefix("nostr:")
    if is_hex_id(text):
        return bytes.fromhex(text)
    if not text.startswith(("npub1", "nsec1")):
        raise ValueError(f"it is neither 64 hex digits nor an {prefix}1… key")
    found, data = nip19.decode(text)
    if found != prefix:
        kind = "a secret key" if found == "nsec" else "a public key"
        raise ValueError(f"it is {kind} ({found}1…), where an {prefix}1… is needed")
    if len(data) != 32:
        raise ValueError("it is not 32 bytes long")
    return data
