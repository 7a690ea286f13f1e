"""The images that `verify` sends. They are made on the spot, and are the same on every machine."""

import base64
import io
import random

from isoserve.cli.verify.answers import Json

_SIZE = 96, 64


def image_part(name: str) -> Json:
    """Returns a content part whose random pixels depend only on `name`."""
    from PIL import Image

    file, pixels = io.BytesIO(), random.Random(name).randbytes(3 * _SIZE[0] * _SIZE[1])
    Image.frombytes("RGB", _SIZE, pixels).save(file, "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


def image_chat(name: str, question: str) -> list[Json]:
    return [{"role": "user", "content": [image_part(name), {"type": "text", "text": question}]}]
