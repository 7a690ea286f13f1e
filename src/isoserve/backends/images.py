"""What images ask of a back end: the operations of a vision tower, and the images' rows in a step."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.operations import Activation, Linear, Norm

T = TypeVar("T")
Rows = NDArray[np.float32]
Work = Generator[None, None, T]
"""A long computation. It yields wherever the engine may run a step for other requests."""

# The columns of `StepImages.table`. They must match `ImageRow` in csrc/batch.h.
EMBEDDING, ROPE_SHIFTS, AHEAD, TABLE_WIDTH = 0, slice(1, 4), 4, 5


class StepImages(NamedTuple):
    """What a step's images change for its rows. A row of zeros in the table is ordinary text."""

    # For each of the step's rows:
    # - EMBEDDING is 1 more than the index of its row in `embeddings`, or 0 if it is text.
    # - ROPE_SHIFTS are added to its position, for multimodal RoPE's axes of time, height and width.
    # - AHEAD is how many later positions it sees, in a layer that sees a whole image at once.
    table: NDArray[np.int32]
    embeddings: Rows


class TowerOperations(Protocol):
    """The operations of a vision tower. They run eagerly, on arrays in the host's memory.

    `Operations` are traced once, while these can follow the shape of each image. Both use the same kernels,
    so a row's result depends on no other row, except through attention.
    """

    def linear(
        self, x: Rows, weights: Linear, *, norm: Norm | None = None, residual: Rows | None = None
    ) -> Rows:
        """Return `residual + weights(norm(x))`. This rank must hold the whole matrix."""

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        """Apply the norm to each group of as many columns as it has weights, such as each head."""

    def gate(self, gates: Rows, x: Rows, activation: Activation) -> Rows:
        """Return `activation(gates) * x`."""

    def attention(
        self, qkv: Rows, cos_sin: Rows | None, heads: int, scale: float, lengths: Sequence[int]
    ) -> Work[Rows]:
        """Attend in both directions, within each run of rows. The runs have these `lengths`."""
