"""How each kind of model resizes an image and writes it into a prompt, as its processor in transformers does.

Each class has the settings of `preprocessor_config.json` that matter, with transformers' defaults.
"""

import math
from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec
from PIL.Image import Image

from isoserve.processing.images.fetch import ImageError
from isoserve.request import ImageShape

MAX_RESIZED_PIXELS = 2**24
_Pixels = Annotated[int, msgspec.Meta(gt=0, le=2**40)]
_Number = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]
_Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
# Pillow numbers its filters: 1 is Lanczos, 2 is bilinear and 3 is bicubic.
_Resampling = Literal[0, 1, 2, 3, 4, 5]
_CLIP_MEAN, _CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Prepared(NamedTuple):
    """The tower's inputs for one image, and the text that takes the place of the image's marker."""

    tiles: list[Image]
    text: str


class Size(msgspec.Struct):
    """The `size` setting. In spite of the names, Qwen's values are numbers of pixels in the whole image."""

    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None
    # These are older names for the two above, in Qwen's files.
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None


class Preprocessing(msgspec.Struct, kw_only=True):
    """A family's settings, and its way of preparing an image. `ImageProcessor` calls `prepare`."""

    # The token that marks an image in a rendered prompt. `Prepared.text` replaces it.
    marker: ClassVar[str]
    # The token that holds the position of each of the image's embeddings.
    row_token: ClassVar[str]
    # The text for an image in a message whose image parts the template ignores. It contains the marker.
    placeholder: ClassVar[str]

    do_resize: Literal[True] = True
    resample: _Resampling = 3
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[_Number, _Number, _Number] = (0.5, 0.5, 0.5)
    image_std: tuple[_Positive, _Positive, _Positive] = (0.5, 0.5, 0.5)

    def prepare(self, image: Image, shape: ImageShape) -> Prepared:
        """Resize an upright RGB image into the tower's inputs, or raise `ImageError`."""
        raise NotImplementedError

    def _resized(self, image: Image, width: int, height: int) -> Image:
        if width * height > MAX_RESIZED_PIXELS:
            raise ImageError(
                f"it would be resized to more than {MAX_RESIZED_PIXELS} pixels; set a smaller size in "
                "mm_processor_kwargs"
            )
        return image.resize((width, height), self.resample)

    def _row_tokens(self, tile: Image, shape: ImageShape) -> str:
        return self.row_token * (tile.width * tile.height // shape.token_size**2)


def _with_longest_side(width: int, height: int, side: int) -> tuple[int, int]:
    """Scale a size so that its longer side is `side`, and round the other side down."""
    ratio = width / height
    return (side, int(side / ratio)) if width >= height else (int(side * ratio), side)


class Idefics3(Preprocessing, kw_only=True):
    """An image becomes a grid of tiles, and one more tile that shows all of it."""

    marker = row_token = placeholder = "<image>"

    resample: _Resampling = 1
    do_image_splitting: bool = True
    size: Size = msgspec.field(default_factory=Size)

    def prepare(self, image: Image, shape: ImageShape) -> Prepared:
        side, boundary = shape.image_size, "<fake_token_around_image>"
        longest = self.size.longest_edge or 4 * 364
        # The shorter side is rounded up to an even number.
        width, height = (
            size if size == longest else max(1, size + size % 2)
            for size in _with_longest_side(*image.size, longest)
        )
        if max(width, height) > 4096:
            width, height = (max(1, size) for size in _with_longest_side(width, height, 4096))
        image, tiles, text = self._resized(image, width, height), [], ""
        if self.do_image_splitting:
            # Both sides grow to a whole number of tiles.
            longest = math.ceil(max(width, height) / side) * side
            columns, rows = (
                max(1, math.ceil(size / side)) for size in _with_longest_side(width, height, longest)
            )
            image = self._resized(image, columns * side, rows * side)
            # A grid of one tile is left out, since the last tile shows the whole image anyway.
            for row in range(rows if rows * columns > 1 else 0):
                for column in range(columns):
                    tiles.append(
                        image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
                    )
                    text += f"{boundary}<row_{row + 1}_col_{column + 1}>{self._row_tokens(tiles[-1], shape)}"
                text += "\n\n" if row == rows - 1 else "\n"
        whole = self._resized(image, side, side)
        return Prepared(
            [*tiles, whole], f"{text}{boundary}<global-img>{self._row_tokens(whole, shape)}{boundary}"
        )


class Qwen(Preprocessing, kw_only=True):
    """An image keeps about its own size, within limits on its number of pixels."""

    marker = row_token = "<|image_pad|>"
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"

    image_mean: tuple[_Number, _Number, _Number] = _CLIP_MEAN
    image_std: tuple[_Positive, _Positive, _Positive] = _CLIP_DEVIATION
    size: Size = msgspec.field(default_factory=Size)
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None

    def prepare(self, image: Image, shape: ImageShape) -> Prepared:
        if max(image.size) > 200 * min(image.size):
            raise ImageError("one of its sides is more than 200 times the other")
        token_size, pixels = shape.token_size, image.width * image.height
        min_pixels = self.min_pixels or self.size.shortest_edge or self.size.min_pixels or 56 * 56
        max_pixels = self.max_pixels or self.size.longest_edge or self.size.max_pixels or 28 * 28 * 1280
        # This is `smart_resize` in transformers, counted in tokens.
        columns, rows = (round(size / token_size) for size in image.size)
        if columns * rows * token_size**2 > max_pixels:
            columns, rows = (
                max(1, math.floor(size / math.sqrt(pixels / max_pixels) / token_size)) for size in image.size
            )
        elif columns * rows * token_size**2 < min_pixels:
            columns, rows = (
                math.ceil(size * math.sqrt(min_pixels / pixels) / token_size) for size in image.size
            )
        tile = self._resized(image, columns * token_size, rows * token_size)
        return Prepared([tile], self._row_tokens(tile, shape))


class Gemma3(Preprocessing, kw_only=True):
    """An image is squeezed into one square. With pan and scan, crops of a long image follow it."""

    marker = placeholder = "<start_of_image>"
    row_token = "<image_soft_token>"

    resample: _Resampling = 2
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: _Pixels = 256
    pan_and_scan_max_num_crops: Annotated[int, msgspec.Meta(gt=0, le=16)] = 4
    pan_and_scan_min_ratio_to_activate: _Positive = 1.2

    def _crops(self, image: Image) -> list[Image]:
        short, long = sorted(image.size)
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = max(2, min(long // self.pan_and_scan_min_crop_size, math.floor(long / short + 0.5)))
        length = math.ceil(long / min(count, self.pan_and_scan_max_num_crops))
        if min(length, short) < self.pan_and_scan_min_crop_size:
            return []
        spans = [(start, min(long, start + length)) for start in range(0, long, length)]
        is_wide = image.width >= image.height
        return [
            image.crop((start, 0, end, short) if is_wide else (0, start, short, end)) for start, end in spans
        ]

    def prepare(self, image: Image, shape: ImageShape) -> Prepared:
        tiles = [
            self._resized(each, shape.image_size, shape.image_size) for each in (image, *self._crops(image))
        ]
        text = f"\n\n{self.marker}{self._row_tokens(tiles[0], shape)}<end_of_image>\n\n"
        if tiles[1:]:
            # The model was trained with these very words.
            crops = " ".join([text] * len(tiles[1:]))
            text = f"Here is the original image {text} and here are some crops to help you see better {crops}"
        return Prepared(tiles, text)


class Gemma4(Preprocessing, kw_only=True):
    """An image keeps its proportions, and is scaled up or down to a number of tokens."""

    marker = row_token = placeholder = "<|image|>"

    do_normalize: bool = False
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    def prepare(self, image: Image, shape: ImageShape) -> Prepared:
        token_size = shape.token_size
        factor = math.sqrt(self.max_soft_tokens * token_size**2 / (image.width * image.height))
        columns, rows = (math.floor(factor * size / token_size) for size in image.size)
        # An image that would be thinner than one token becomes a single row or column of tokens.
        strip = min(max(image.size) // min(image.size), self.max_soft_tokens)
        if not rows:
            columns, rows = strip, 1
        elif not columns:
            columns, rows = 1, strip
        if max(columns, rows) * token_size > shape.image_size:
            raise ImageError("it is too long for the tower's positions")
        tile = self._resized(image, columns * token_size, rows * token_size)
        return Prepared([tile], f"<|image>{self._row_tokens(tile, shape)}<image|>")


class Pixtral(Preprocessing, kw_only=True):
    """An image keeps its own size, up to a longest side. A token ends each of its rows."""

    marker = row_token = placeholder = "[IMG]"

    image_mean: tuple[_Number, _Number, _Number] = _CLIP_MEAN
    image_std: tuple[_Positive, _Positive, _Positive] = _CLIP_DEVIATION
    size: Size = msgspec.field(default_factory=Size)

    def prepare(self, image: Image, shape: ImageShape) -> Prepared:
        token_size = shape.token_size
        ratio = max(1, max(image.size) / (self.size.longest_edge or shape.image_size))
        columns, rows = (max(1, math.ceil(math.floor(size / ratio) / token_size)) for size in image.size)
        tile = self._resized(image, columns * token_size, rows * token_size)
        return Prepared([tile], "[IMG_BREAK]".join([self.row_token * columns] * rows) + "[IMG_END]")


# The keys are the values of `ImageShape.kind`.
PREPROCESSING: dict[str, type[Preprocessing]] = {
    "idefics3": Idefics3,
    "qwen": Qwen,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "pixtral": Pixtral,
}
