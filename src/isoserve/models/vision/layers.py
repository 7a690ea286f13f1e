"""The transformer layer that most towers have. It is built from the same blocks as an encoder's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, cast

import msgspec
import numpy as np

from isoserve.backends.images import Rows, TowerOperations, Work
from isoserve.backends.operations import Norm, Operations, Tensor
from isoserve.models.layers.encoder_attention import EncoderAttention
from isoserve.models.layers.mlp import GatedMlp, Mlp

Depth = Annotated[int, msgspec.Meta(gt=0, le=2**10)]
Side = Annotated[int, msgspec.Meta(gt=0, le=2**12)]
Theta = Annotated[float, msgspec.Meta(ge=1, le=1e30)]

# A matmul takes this many rows at a time, so that other requests never wait long for their next step.
_SLICE_ROWS = 512


class AxialRope(msgspec.Struct, frozen=True):
    """A tower's `rope_parameters`. Half of the frequencies follow a patch's row, and half its column."""

    rope_theta: Theta | None = None
    rope_type: Literal["default", "axial"] = "axial"


def check_heads(width: int, heads: int, multiple: int = 4) -> None:
    if width % (multiple * heads):
        raise ValueError(f"the tower's heads must divide its width into multiples of {multiple}")


def by_slices(function: Callable[..., Rows], *inputs: Rows) -> Work[Rows]:
    """Apply a row-wise function to the inputs a slice of rows at a time, and yield after each slice."""
    results = []
    for first in range(0, len(inputs[0]), _SLICE_ROWS):
        results.append(function(*(x[first : first + _SLICE_ROWS] for x in inputs)))
        yield
    return np.concatenate(results)


@dataclass(frozen=True)
class TowerLayer:
    """A pre-norm transformer layer with bidirectional attention."""

    attention_norm: Norm
    attention: EncoderAttention
    mlp_norm: Norm
    mlp: Mlp | GatedMlp

    def __call__(
        self, ops: TowerOperations, x: Rows, cos_sin: Rows | None = None, windows: Sequence[int] = ()
    ) -> Work[Rows]:
        """Attention stays within runs of rows whose lengths are `windows`. By default there is one run."""
        attention = self.attention

        def output_and_mlp(attended: Rows, residual: Rows) -> Rows:
            hidden = ops.linear(attended, attention.output, residual=residual)
            # An MLP calls only `linear`, which both kinds of operations have.
            return cast(Rows, self.mlp(cast(Operations, ops), cast(Tensor, hidden), self.mlp_norm))

        qkv = yield from by_slices(lambda rows: ops.linear(rows, attention.qkv, norm=self.attention_norm), x)
        attended = yield from ops.attention(
            qkv, cos_sin, attention.heads, attention.scale, windows or [len(x)]
        )
        return (yield from by_slices(output_and_mlp, attended, x))
