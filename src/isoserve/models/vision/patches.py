"""Cuts an image into patches, and gives them their positions.

It uses only operations whose results IEEE 754 fixes, in a fixed order, so every machine gives the same bits.
"""

import math

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.images import Rows
from isoserve.models.layers.rope import Rope
from isoserve.models.pooling.head import total

Indices = NDArray[np.int64]


def cut_patches(pixels: Rows, size: int, channels_first: bool = True) -> Rows:
    """Return each patch as a row, in reading order.

    A row is a flattened `[channel, y, x]` with `channels_first`, and otherwise a flattened `[y, x, channel]`.
    """
    grid = pixels.reshape(pixels.shape[0] // size, size, pixels.shape[1] // size, size, 3)
    return grid.transpose((0, 2, 4, 1, 3) if channels_first else (0, 2, 1, 3, 4)).reshape(-1, 3 * size * size)


def in_squares(height: int, width: int, side: int) -> Indices:
    """Return the indices of a grid's patches, with a row for each square of `side` by `side` patches."""
    grid = np.arange(height * width).reshape(height // side, side, width // side, side)
    return grid.swapaxes(1, 2).reshape(-1, side * side)


def average_squares(x: Rows, height: int, width: int, side: int) -> Rows:
    """Average the rows of each square of `side` by `side` patches, in a grid of `height` by `width`."""
    return np.asarray(total(x[in_squares(height, width, side).T]) / (side * side), np.float32)


def frequencies(theta: float, size: int) -> Rows:
    """Return the frequencies with which RoPE rotates `size` dimensions."""
    return Rope("default", 1, theta).frequencies(size)


def axial_cos_sin(*axes: tuple[Indices, Rows]) -> Rows:
    """Return RoPE's cosines and then its sines, given each axis's positions and frequencies."""
    cosines, sines = [], []
    for positions, axis_frequencies in axes:
        cos, sin = _cos_sin(np.arange(positions.max() + 1, dtype=np.float32)[:, None] * axis_frequencies)
        cosines.append(cos[positions])
        sines.append(sin[positions])
    return np.hstack([*cosines, *sines])


def _cos_sin(angles: Rows) -> tuple[Rows, Rows]:
    """Sum Taylor's series in float64, since numpy's own functions differ between processors."""
    x = angles.astype(np.float64)
    x -= np.rint(x / math.tau) * math.tau
    cos, sin = np.ones_like(x), np.ones_like(x)
    # This is Horner's rule, from the highest power down. `sin` holds sin(x) / x until the end.
    for power in range(26, 0, -2):
        cos, sin = 1 - cos * x * x / (power * (power - 1)), 1 - sin * x * x / (power * (power + 1))
    return cos.astype(np.float32), (sin * x).astype(np.float32)
