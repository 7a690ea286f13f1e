"""Images as people send them give the pixels of transformers, or a refusal that names the cause."""

import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from isoserve.processing.images.decode import open_image, upright_rgb
from isoserve.processing.images.fetch import Fetcher, ImageError
from support.vision import data_url, picture, saved

PICTURE = picture(31, 18)
ROTATED = Image.Exif()
# This is the orientation tag, with the value for a quarter turn.
ROTATED[0x0112] = 6
FILES = {
    "rotated JPEG": saved(PICTURE, "JPEG", exif=ROTATED),
    "CMYK JPEG": saved(PICTURE.convert("CMYK"), "JPEG"),
    "progressive JPEG": saved(PICTURE, "JPEG", progressive=True),
    "PNG with alpha": saved(Image.merge("RGBA", [*PICTURE.split(), PICTURE.getchannel(0)])),
    "PNG with a palette": saved(PICTURE.quantize(9), transparency=2),
    "PNG in 16 bits": saved(Image.fromarray(np.arange(600, dtype=np.uint16).reshape(20, 30))),
    "WebP": saved(PICTURE, "WEBP"),
    "animated GIF": saved(PICTURE, "GIF", save_all=True, append_images=[picture(31, 18, 1)]),
    "one pixel": saved(picture(1, 1)),
    "strip": saved(picture(20_000, 1)),
}


def loaded(url):
    return upright_rgb(open_image(Fetcher((), None).fetch(url)))


@pytest.mark.parametrize("name", FILES)
def test_pixels_equal_those_of_load_image(name):
    from transformers.image_utils import load_image

    data = FILES[name]
    expected = np.array(load_image(data_url(data)))
    with_breaks = "DATA:image/png;BASE64," + base64.encodebytes(data).decode().replace("\n", "\r\n")
    unpadded = "data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("=")
    for url in (data_url(data, "text/plain"), with_breaks, unpadded):
        assert np.array_equal(np.array(loaded(url)), expected)


def png_claiming(width, height):
    """Return a small PNG file whose header states this size, with a valid checksum."""
    data = bytearray(saved(PICTURE))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def jpeg_repeating_a_scan(times):
    body, end = FILES["progressive JPEG"][:-2], b"\xff\xd9"
    return body + body[body.rindex(b"\xff\xda") :] * times + end


def tiff_with_tiles_of(side):
    """Return the header of a TIFF of 16 by 16 pixels."""
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 277: 1, 322: side, 323: side, 324: 134, 325: 0}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(png_claiming(60_000, 60_000)), "more than 67108864 pixels"),
        (data_url(png_claiming(9000, 9000)), "more than 67108864 pixels"),
        (data_url(png_claiming(1, 10**6)), "side longer"),
        (data_url(saved(PICTURE)[:200]), "damaged"),
        (data_url(jpeg_repeating_a_scan(100)), "more than 100 scans"),
        (data_url(tiff_with_tiles_of(32_768)), "more than 67108864 pixels"),
        (data_url(saved(PICTURE, icc_profile=bytes(2**21))), "header can't be read"),
        (data_url(b"<svg/>"), "none of the formats"),
        ("data:image/png;base64,A", "can't be read"),
        ("/a/path.png", "must start with"),
        ("file:///a/path.png", "needs --allowed-local-media-path"),
    ],
    ids=range(11),
)
def test_a_refusal_names_its_cause(url, cause):
    with pytest.raises(ImageError, match=cause):
        loaded(url)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_decodes_or_is_refused():
    draw, refused = random.Random(0), 0
    for data in map(bytearray, draw.choices(list(FILES.values())[:8], k=300)):
        data[draw.randrange(min(len(data), 200))] = draw.randrange(256)
        try:
            assert loaded(data_url(bytes(data))).mode == "RGB"
        except ImageError:
            refused += 1
    assert 50 < refused < 300
