"""NIP-44 version 2 encryption between two keys."""

import base64
import hmac
import secrets
from typing import TYPE_CHECKING

import coincurve

from gateway.nostr.ids import Pubkey

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers import Cipher
from gateway.nostr.keys import Keys

# The NIP allows more, but the Rust implementation that Buzz uses stops here.
MAX_PLAINTEXT_BYTES = 65408


def conversation_key(keys: Keys, peer: Pubkey) -> bytes:
    """Raises ValueError if `peer` is not a point on the curve."""
    # PrivateKey.ecdh() would hash the shared point; the NIP wants its bare x coordinate.
    point = coincurve.PublicKey(b"\x02" + bytes.fromhex(peer)).multiply(keys.secret)
    return hmac.digest(b"nip44-v2", point.format()[1:], "sha256")


def encrypt(key: bytes, text: str) -> str:
    """Raises ValueError if the text is empty or over MAX_PLAINTEXT_BYTES."""
    plain = text.encode(errors="replace")
    if not 0 < len(plain) <= MAX_PLAINTEXT_BYTES:
        raise ValueError(f"the text must be 1 to {MAX_PLAINTEXT_BYTES} bytes, not {len(plain)}")
    nonce = secrets.token_bytes(32)
    cipher, mac_key = _message_keys(key, nonce)
    padded = len(plain).to_bytes(2) + plain.ljust(_padded_length(len(plain)), b"\0")
    sealed = nonce + cipher.encryptor().update(padded)
    return base64.b64encode(b"\x02" + sealed + hmac.digest(mac_key, sealed, "sha256")).decode()


def decrypt(key: bytes, payload: str) -> str:
    """Raises ValueError if the payload is malformed or was not made with this key."""
    data = base64.b64decode(payload, validate=True)
    if len(data) < 99 or data[0] != 2:
        raise ValueError("not a NIP-44 version 2 payload")
    sealed, mac = data[1:-32], data[-32:]
    cipher, mac_key = _message_keys(key, sealed[:32])
    if not hmac.compare_digest(mac, hmac.digest(mac_key, sealed, "sha256")):
        raise ValueError("the payload was altered, or made with another key")
    padded = cipher.decryptor().update(sealed[32:])
    length = int.from_bytes(padded[:2])
    if length == 0 or len(padded) != 2 + _padded_length(length):
        raise ValueError("the payload's padding is wrong")
    return padded[2 : 2 + length].decode()


def _message_keys(key: bytes, nonce: bytes) -> tuple["Cipher[None]", bytes]:
    # These take 6 MiB, which a process whose agents are idle never needs.
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

    material = HKDFExpand(SHA256(), 76, nonce).derive(key)
    # The library's 16-byte nonce is a block counter, here zero, followed by the RFC 8439 nonce.
    return Cipher(algorithms.ChaCha20(material[:32], bytes(4) + material[32:44]), None), material[44:]


def _padded_length(length: int) -> int:
    chunk = max(32, (1 << (length - 1).bit_length()) // 8)
    return chunk * ((length - 1) // chunk + 1)
