"""Blobs: upload, download, and the `imeta` tags that point at them."""

import hashlib
import io
import re
import time
from typing import NamedTuple

from aiohttp import web
from PIL import Image

from tests.support.relay.refusal import Refused

_TYPES = {
    b"\x89PNG": ("image/png", "png"),
    b"\xff\xd8\xff": ("image/jpeg", "jpg"),
    b"GIF8": ("image/gif", "gif"),
    b"RIFF": ("image/webp", "webp"),
    b"%PDF": ("application/pdf", "pdf"),
}
_REQUIRED = {"url", "m", "x", "size"}
_OPTIONAL = {"dim", "blurhash", "alt", "thumb", "fallback", "filename", "duration", "bitrate", "image"}
_media_path = re.compile(r"/media/([0-9a-f]{64})\.\w+").fullmatch


class Blob(NamedTuple):
    data: bytes
    type: str


def keep(community, data, mime=None):
    """Store a blob, typed by its first bytes unless `mime` is given, and describe it."""
    sniffed = (found for magic, found in _TYPES.items() if data.startswith(magic))
    found, extension = next(sniffed, ("application/octet-stream", "bin"))
    sha256 = hashlib.sha256(data).hexdigest()
    blob = community.blobs[sha256] = Blob(data, mime or found)
    url = f"{community.access.origin}/media/{sha256}.{extension}"
    return {"url": url, "sha256": sha256, "size": len(data), "type": blob.type, "uploaded": int(time.time())}


async def upload(community, request, entry):
    community.access.check_host(request, "not found")
    claimed = request.headers.get("X-SHA-256", "")
    entry.pubkey = community.access.media_user(request, "upload", claimed)
    data = await request.read()
    if hashlib.sha256(data).hexdigest() != claimed:
        raise Refused("authentication failed", 401)
    _check_image(data)
    return web.json_response(keep(community, data))


def _check_image(data):
    """The relay reads the container itself, and refuses more kinds of metadata than Pillow shows."""
    try:
        image = Image.open(io.BytesIO(data))
    except OSError:
        return
    if image.width * image.height > 25_000_000:
        raise Refused("image dimensions too large", 413)
    if image.info.keys() & {"exif", "xmp", "comment", "icc_profile"} or getattr(image, "text", None):
        raise Refused("media contains metadata or a non-canonical metadata channel", 422)


async def download(community, request, entry):
    community.access.check_host(request, "not found")
    sha256 = request.match_info["name"].partition(".")[0]
    entry.pubkey = community.access.media_user(request, "get", sha256)
    if (blob := community.blobs.get(sha256)) is None:
        raise Refused("not found", 404)
    return web.Response(body=blob.data, headers={"Content-Type": blob.type})


def check_attachments(community, event):
    for tag in event.tags:
        if tag[:1] == ["imeta"]:
            _check_imeta(community, dict(part.partition(" ")[::2] for part in tag[1:]))


def _check_imeta(community, fields):
    if unknown := fields.keys() - _REQUIRED - _OPTIONAL:
        raise Refused(f"invalid: disallowed imeta key: {min(unknown)}")
    if _REQUIRED - fields.keys():
        raise Refused("invalid: imeta tag must include url, m, x, and size")
    if not (path := _media_path(fields["url"].removeprefix(community.access.origin))):
        raise Refused("invalid: imeta url must be a local /media/ path")
    if path[1] != fields["x"]:
        raise Refused("invalid: imeta url hash does not match x")
    if (blob := community.blobs.get(fields["x"])) is None:
        raise Refused(f"invalid: imeta references nonexistent blob: {fields['x']}")
    if fields["m"] != blob.type:
        raise Refused(f"invalid: imeta m ({fields['m']}) does not match stored MIME ({blob.type})")
    if fields["size"] != str(len(blob.data)):
        raise Refused(f"invalid: imeta size ({fields['size']}) does not match stored size ({len(blob.data)})")
