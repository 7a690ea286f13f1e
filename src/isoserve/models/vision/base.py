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

    # The embeddings have this many levels. Each one after the first is added after one more layer.
    num_levels: int = 1
    # For multimodal RoPE: how many frequencies follow time, height and width, and whether they take turns.
    rope_sections: tuple[int, ...] = ()
    interleaves_sections: bool = False

    def rope_axes(self, num_frequencies: int) -> list[int]:
        """Return the axis that each frequency follows, or nothing without multimodal RoPE."""
        sections = self.rope_sections
        if not sections:
            return []
        if self.interleaves_sections:
            return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(num_frequencies)]
        return [(index >= sections[0]) + (index >= sum(sections[:2])) for index in range(num_frequencies)]


class Tower(ABC):
    """A vision tower with its projection into the text model. Like a `Model`, it is made from the config
    alone.

    Only rank 0 loads it. It computes one image at a time, so no other image or request can affect a result.
    """

    # The tensors that match this are the tower's, and it asks for them without the part that matches.
    prefix: str
    head_dim: int
    # The text that stands for the config in the fingerprint.
    identity: str
    shape: ImageShape
    inputs = ImageInputs()
    # The most tokens that one input gives, or 0 for any number.
    max_tokens = 0
    # Roughly how many float32 activations each patch needs at a time.
    patch_width: int

    @abstractmethod
    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        """`fields` is the whole model's config, and `text` that of its text model."""

    def rename(self, tensor: str) -> str | None:
        match = re.match(self.prefix, tensor)
        return tensor[match.end() :] if match else None

    @abstractmethod
    def load(self, loader: Loader) -> None:
        """Ask the loader for every weight. It may run on meta tensors, so it must not look at values."""

    @abstractmethod
    def encode(self, ops: TowerOperations, pixels: Rows) -> Work[Rows]:
        """Take normalized pixels as `[height, width, channel]`, and return a row for each of the image's
        tokens.
        """


def normalized_pixels(image: PromptImage) -> Rows:
    levels = (np.arange(256) * image.rescale_factor).astype(np.float32)
    mean, deviation = np.array(image.mean, np.float32), np.array(image.deviation, np.float32)
    pixels = levels[np.frombuffer(image.pixels, np.uint8)].reshape(image.height, image.width, 3)
    return (pixels - mean) / deviation
