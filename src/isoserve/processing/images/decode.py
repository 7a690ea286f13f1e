"""Decodes an image as transformers' `load_image` does, after checking its size."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from isoserve.processing.images.fetch import ImageError

MAX_PIXELS = 2**26
MAX_SIDE = 2**16
# A decoder passes over the whole image for each scan of a JPEG. Real files have about ten.
MAX_SCANS = 100
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"it has more than {MAX_PIXELS} pixels, or a side longer than {MAX_SIDE}"


def open_image(source: Any) -> Image.Image:
    """Read only the header of an image, which is given as a file's bytes, a PIL image or an array."""
    if isinstance(source, bytes):
        source = _open_file(source)
    elif isinstance(source, np.ndarray):
        try:
            source = Image.fromarray(source)
        except (TypeError, ValueError, IndexError):
            raise ImageError("its array must hold uint8 values in the shape (height, width, 3)") from None
    if not isinstance(source, Image.Image):
        raise ImageError("it is neither a URL nor a PIL image")
    _check_size(*source.size)
    if not min(source.size):
        raise ImageError("it has no pixels")
    return source


def _open_file(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ImageError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ImageError(f"it is in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:
        raise ImageError(f"its header can't be read: {str(error)[:100]!r}") from None
    if isinstance(image, JpegImagePlugin.JpegImageFile) and _count_scans(data) > MAX_SCANS:
        raise ImageError(f"it is a JPEG with more than {MAX_SCANS} scans")
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # A tile is decoded whole, even if it is larger than the image.
        tile = [image.tag_v2.get(tag, 0) for tag in (TiffImagePlugin.TILEWIDTH, TiffImagePlugin.TILELENGTH)]
        if not all(isinstance(side, int) for side in tile):
            raise ImageError("its tiles have no valid size")
        _check_size(*tile)
    return image


def _count_scans(data: bytes) -> int:
    """Count the markers that start a scan. Each is followed by its header's length, which is below 256.

    The length keeps other data, such as the video in a phone's motion photo, from counting by chance.
    """
    return data.count(b"\xff\xda\x00")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ImageError(_TOO_LARGE)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Decode the pixels, apply any EXIF rotation, and convert the image to RGB."""
    try:
        return ImageOps.exif_transpose(image).convert("RGB")
    except Exception as error:
        # Pillow's decoders raise many kinds of error.
        raise ImageError(f"it is damaged: {str(error)[:100]!r}") from None
