"""Images with the metadata that programs and cameras really write."""

import io

from PIL import Image, ImageCms, PngImagePlugin

SECRET = "taken at home"


def picture(size=(40, 20), turn=0):
    return Image.merge(
        "RGB", [Image.linear_gradient("L").rotate(turn + 90 * n).resize(size) for n in range(3)]
    )


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def exif(orientation=1):
    fields = Image.Exif()
    fields.update({0x010E: SECRET, 0x0112: orientation})
    return fields


def samples():
    """By file name."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SECRET)
    text.add_text("Comment", SECRET, zip=True)
    text.add_itxt("Title", SECRET)
    text.add(b"tIME", b"\x07\xea\x01\x01\0\0\0")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    camera = {"exif": exif(), "icc_profile": profile, "xmp": SECRET.encode()}
    frames = {"save_all": True, "append_images": [picture(turn=90)]}
    trailer = SECRET.encode()
    return {
        "chart.png": saved(picture(), "png", pnginfo=text, dpi=(144, 144), **camera) + trailer,
        "palette.png": saved(picture().convert("P"), "png", pnginfo=text, transparency=0),
        "moving.png": saved(picture(), "png", pnginfo=text, **frames),
        "photo.jpg": saved(picture(), "jpeg", comment=SECRET, restart_marker_blocks=1, **camera) + trailer,
        "progressive.jpg": saved(picture(), "jpeg", progressive=True, dpi=(300, 300), **camera),
        "print.jpg": saved(picture().convert("CMYK"), "jpeg", comment=SECRET),
        "moving.gif": saved(picture(), "gif", comment=SECRET, loop=0, duration=50, **frames) + trailer,
        "lossy.webp": saved(picture().convert("RGBA"), "webp", **camera) + trailer,
        "moving.webp": saved(picture(), "webp", lossless=True, **camera, **frames),
    }
