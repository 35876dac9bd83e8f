"""Files in and out of the media store. Set BUZZ_TEST_RELAY_URL to ask a real relay."""

import hashlib
import io
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, ImageSequence, PngImagePlugin

from gateway.nostr import identity
from gateway.nostr.keys import Keys
from gateway.relay import clock
from gateway.relay.address import RelayAddress
from gateway.relay.bridge import open_http_session
from gateway.relay.client import Relay
from gateway.relay.errors import Refused
from gateway.relay.images import dimensions, without_metadata
from gateway.relay.media import upload
from tests.support.images import SECRET, exif, picture, samples, saved
from tests.support.person import Person

SAMPLES = samples()


@pytest.fixture
async def client(any_relay_url):
    async with open_http_session() as http:
        yield Relay(http, RelayAddress(any_relay_url), identity.Identity(Keys.generate()))


async def download(client, url):
    path = urlsplit(url).path
    return await client.bridge.download(path, path.removeprefix("/media/")[:64], max_bytes=10**6)


def frames(data):
    return [frame.convert("RGBA").tobytes() for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))]


@pytest.mark.parametrize("name", SAMPLES)
async def test_an_image_that_is_refused_as_it_is_goes_with_the_same_pixels(client, any_relay_url, name):
    with pytest.raises(Refused, match="metadata"):
        await client.bridge.upload(SAMPLES[name], "application/octet-stream")

    file = await upload(client, SAMPLES[name], name)

    stored = await download(client, file.url)
    assert (frames(stored), SECRET.encode() in stored) == (frames(SAMPLES[name]), False)
    assert {f"x {hashlib.sha256(stored).hexdigest()}", f"size {len(stored)}"} < set(file.imeta)
    author = Person(client.identity.keys, any_relay_url)
    await author.say(await author.create_channel(), file.link, tags=[file.imeta])


@pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
async def test_a_photo_that_was_taken_sideways_stays_upright(client, format):
    photo = Image.new("RGB", (40, 20))
    photo.paste("white", (0, 0, 20, 20))

    file = await upload(client, saved(photo, format, exif=exif(orientation=6)), f"photo.{format}")

    shown = Image.open(io.BytesIO(await download(client, file.url))).convert("1", dither=Image.Dither.NONE)
    assert (shown.size, shown.getpixel((10, 5)), shown.getpixel((10, 35))) == ((20, 40), 255, 0)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_applied_whatever_else_the_exif_holds(orientation):
    fields = exif(orientation)
    fields[0x011A] = 72.0
    photo = saved(picture(), "png", exif=fields)
    # The resolution's type becomes text, as some cameras and editors write it.
    odd = saved(picture(), "png", exif=fields.tobytes().replace(b"\x01\x1a\0\x05", b"\x01\x1a\0\x02"))

    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(photo)))
    assert frames(without_metadata(odd)) == [upright.convert("RGBA").tobytes()]


def test_metadata_that_is_too_large_to_read_is_stripped_too():
    text = PngImagePlugin.PngInfo()
    text.add_text("diagram", "x" * 2_000_000, zip=True)

    assert without_metadata(saved(picture(), "png", pnginfo=text)) == saved(picture(), "png")


async def test_the_reason_for_refusing_a_huge_image_is_kept(client):
    with pytest.raises(Refused, match="image dimensions too large"):
        await upload(client, saved(Image.new("1", (6000, 5000)), "png"), "huge.png")


@pytest.mark.parametrize("skew", [8, 55, -58])
async def test_files_work_at_any_skew_at_which_the_login_does(client, monkeypatch, skew):
    wrong = SimpleNamespace(time=lambda: time.time() + skew, monotonic=time.monotonic)
    for module in (identity, clock):
        monkeypatch.setattr(module, "time", wrong)

    async with client.connect(None, None):
        file = await upload(client, saved(picture(), "png"), "chart.png")
        assert dimensions(await download(client, file.url)) == (40, 20)


@given(st.sampled_from(list(SAMPLES)), st.integers(0, 1200), st.binary(max_size=4), st.booleans())
def test_a_damaged_image_raises_nothing_and_does_not_grow(name, at, junk, is_cut):
    data = SAMPLES[name][:at] + junk + (b"" if is_cut else SAMPLES[name][at + len(junk) :])

    assert len(without_metadata(data)) <= len(data)
    assert min(dimensions(data) or (1, 1)) > 0
