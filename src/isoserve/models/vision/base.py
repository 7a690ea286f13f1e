"""What the engine asks of a vision tower."""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from isoserve.backends.images import Rows, TowerOperations, Work
from isoserve.request import ImageShape, PromptImage
from isoserve.weights.loader import Loader


class ImageInputs(NamedTuple):
    """How a text model takes its tower's results."""

    # A token has this many embeddings side by side. Level 0 replaces the token's own embedding, and level n
    # is added to the output of the text model's nth layer (DeepStack).
    num_levels: int = 1
    # For multimodal RoPE (M-RoPE): how many frequencies follow the axes of time, height and width.
    rope_sections: tuple[int, ...] = ()
    # Whether the axes alternate from one frequency to the next. Otherwise each has one consecutive section.
    interleaves_sections: bool = False

    def rope_axes(self, num_frequencies: int) -> list[int]:
        """Return each frequency's axis: 0 for time, 1 for height or 2 for width. Plain RoPE gives none."""
        sections = self.rope_sections
        if not sections:
            return []
        if self.interleaves_sections:
            # Once an axis has had its share, its turns go to time.
            return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(num_frequencies)]
        return [(index >= sections[0]) + (index >= sum(sections[:2])) for index in range(num_frequencies)]


class Tower(ABC):
    """A vision tower with its projection into the text model. `TowerSource` builds, loads and calls it.

    Like a `Model`, it is made from the config alone. Only rank 0 loads it. It computes one image or tile at a
    time, so no other image or request can affect a result.
    """

    # A regular expression for the start of the tower's tensor names. `load` uses the names without it.
    prefix: str
    head_dim: int
    # The text that stands for the config in the fingerprint.
    identity: str
    shape: ImageShape
    inputs = ImageInputs()
    # The most tokens that one image or tile gives, or 0 for any number.
    max_tokens = 0
    # Roughly how many float32 activations each patch needs at a time.
    patch_width: int

    @abstractmethod
    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        """`fields` is the whole model's config, and `text` that of its text model."""

    def rename(self, tensor: str) -> str | None:
        """Return the name by which `load` asks for a tensor, or None if the tower doesn't use it."""
        match = re.match(self.prefix, tensor)
        return tensor[match.end() :] if match else None

    @abstractmethod
    def load(self, loader: Loader) -> None:
        """Ask the loader for every weight. It may run on meta tensors, so it must not look at values."""

    @abstractmethod
    def encode(self, ops: TowerOperations, pixels: Rows) -> Work[Rows]:
        """Return a row for each token of an image, given normalized pixels as `[height, width, 3]`."""


def normalized_pixels(image: PromptImage) -> Rows:
    """Rescale and normalize an image's bytes, and return them as `[height, width, 3]`."""
    rescaled_bytes = (np.arange(256) * image.rescale_factor).astype(np.float32)
    mean, deviation = np.array(image.mean, np.float32), np.array(image.deviation, np.float32)
    pixels = rescaled_bytes[np.frombuffer(image.pixels, np.uint8)].reshape(image.height, image.width, 3)
    return (pixels - mean) / deviation
