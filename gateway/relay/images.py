"""Images as Buzz takes them: upright, and with no metadata.

Each format's container is filtered down to the parts that the relay allows, and the compressed pixels are
copied. Saving through Pillow would degrade JPEG and WebP, and hold every frame of an animation in memory, so
Pillow only reads sizes, and rotates the photos that need it.
"""

import contextlib
import io
import re
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
# The relay refuses a larger image, so decoding one would only waste memory.
_MAX_PIXELS = 25_000_000
_EXIF_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_PNG_CHUNKS = frozenset(
    (
        *(b"IHDR", b"PLTE", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"),
        *(b"cHRM", b"gAMA", b"sBIT", b"sRGB", b"bKGD", b"hIST", b"tRNS", b"sPLT"),
    )
)
# Buzz shares agents and teams as PNG files with a manifest in a text chunk.
_PNG_MANIFESTS = (b"tEXtbuzz_agent_snapshot\0", b"tEXtbuzz_team_snapshot\0")
# Stuffed zeros and restart markers belong to the compressed data, and 0xFF before a marker is padding.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_GIF_LOOPS = (b"\x21\xff\x0bNETSCAPE2.0\x03\x01", b"\x21\xff\x0bANIMEXTS1.0\x03\x01")
_WEBP_METADATA_FLAGS = 0x2C
_DAMAGED = (OSError, ValueError, SyntaxError, IndexError, EOFError, struct.error)


def image_type(data: bytes) -> str | None:
    return next((media_type for media_type, start in _SIGNATURES.items() if start.match(data)), None)


def dimensions(data: bytes) -> tuple[int, int] | None:
    """Width and height from the header, or None if that cannot be read."""
    try:
        with _open(data) as image:
            return image.size
    except _DAMAGED:
        return None


def without_metadata(data: bytes) -> bytes:
    """Blocks. Anything but a sound PNG, JPEG, GIF or WebP is returned unchanged, for the relay to judge."""
    media_type = image_type(data)
    if media_type is None:
        return data
    parts = {"image/png": _png, "image/jpeg": _jpeg, "image/gif": _gif, "image/webp": _webp}[media_type]
    # Pillow refuses some metadata that viewers pass over, and such an image must still be stripped.
    with contextlib.suppress(*_DAMAGED):
        data = _upright(data, media_type) or data
    try:
        return b"".join(parts(data))
    except _DAMAGED:
        return data


def _open(data: bytes) -> "Image":
    from PIL import Image  # Most processes never meet an image, and are smaller without Pillow.

    # Pillow would refuse even to read a large image's header. `_upright` applies its own limit.
    Image.MAX_IMAGE_PIXELS = None
    return Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))


def _upright(data: bytes, media_type: str) -> bytes | None:
    """A camera records rotation in EXIF, which is about to be dropped, so the pixels are turned instead."""
    from PIL.Image import Transpose

    with _open(data) as image:
        # A JPEG's further frames are previews and gain maps, not an animation.
        is_animated = media_type != "image/jpeg" and getattr(image, "is_animated", False)
        turn = _TURNS.get(image.getexif().get(_EXIF_ORIENTATION, 1)) if "exif" in image.info else None
        if not turn or is_animated or image.width * image.height > _MAX_PIXELS:
            return None
        turned = io.BytesIO()
        # Pillow's `exif_transpose` also writes the EXIF anew, and fails on a field of an unexpected type.
        image.transpose(Transpose[turn]).save(turned, media_type.removeprefix("image/"), quality=92)
        return turned.getvalue()


def _png(data: bytes) -> Iterator[bytes]:
    yield data[:8]
    start, kind = 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind in _PNG_CHUNKS or data.startswith(_PNG_MANIFESTS, start + 4):
            yield data[start : start + length + 12]
        start += length + 12


def _jpeg(data: bytes) -> Iterator[bytes]:
    yield data[:2]
    position, in_scan = 2, False
    while found := _JPEG_MARKER.search(data, position):
        if in_scan:
            yield data[position : found.start()]
        marker = found[0][1]
        if marker == 0xD9:
            break
        position = found.end() + struct.unpack_from(">H", data, found.end())[0]
        payload, in_scan = data[found.end() + 2 : position], marker == 0xDA
        if marker == 0xE0 and payload.startswith(b"JFIF\0") and len(payload) >= 12:
            yield b"\xff\xe0\x00\x10" + payload[:12] + b"\0\0"  # The zeros say that there is no thumbnail.
        elif marker == 0xEE and payload.startswith(b"Adobe") and len(payload) >= 12:
            yield b"\xff\xee\x00\x0e" + payload[:12]  # This segment names the colour space.
        elif not (0xE0 <= marker <= 0xEF or marker == 0xFE):
            yield data[found.start() : position]
    else:
        raise ValueError("no end marker")
    yield b"\xff\xd9"


def _gif(data: bytes) -> Iterator[bytes]:
    def palette_size(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    start = 13 + palette_size(data[10])
    yield data[:start]
    while data[start] != 0x3B:
        is_frame = data[start] == 0x2C
        end = start + (11 + palette_size(data[start + 9]) if is_frame else 2)
        while data[end]:
            end += data[end] + 1
        if data.startswith(_GIF_LOOPS, start):
            yield data[start : start + 18] + b"\0"
        elif is_frame or data.startswith(b"\x21\xf9", start):
            yield data[start : end + 1]
        start = end + 1
    yield b"\x3b"


def _webp(data: bytes) -> Iterator[bytes]:
    body = b"".join(_webp_chunks(data[12 : 8 + int.from_bytes(data[4:8], "little")]))
    yield struct.pack("<4sI4s", b"RIFF", len(body) + 4, b"WEBP") + body


def _webp_chunks(data: bytes, *, in_frame: bool = False) -> Iterator[bytes]:
    start = 0
    while start < len(data):
        kind, length = struct.unpack_from("<4sI", data, start)
        payload = data[start + 8 : start + 8 + length]
        start += 8 + length + length % 2
        if kind == b"VP8X":
            payload = bytes([payload[0] & ~_WEBP_METADATA_FLAGS]) + payload[1:]
        elif kind == b"ANMF" and not in_frame:
            payload = payload[:16] + b"".join(_webp_chunks(payload[16:], in_frame=True))
        elif kind not in (b"VP8 ", b"VP8L", b"ALPH", b"ANIM"):
            continue
        yield struct.pack("<4sI", kind, len(payload)) + payload + bytes(len(payload) % 2)
