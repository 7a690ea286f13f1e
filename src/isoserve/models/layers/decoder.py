"""A decoder layer, and what it asks of its attention block and its MLP block.

A block loads its weights in its constructor. Calling it records `x + block(norm(x))`: the block applies
the norm and adds the residual itself, so that a back end can fuse both into its matmuls.
"""

from dataclasses import dataclass
from typing import Protocol

from isoserve.backends.operations import Linear, Norm, Operations, Tensor


class AttentionBlock(Protocol):
    """The first half of a decoder layer: `Attention`, a recurrent block, or a family's own."""

    def __call__(
        self, ops: Operations, x: Tensor, norm: Norm | None, cos_sin: Tensor, layer: int, last: bool
    ) -> Tensor:
        """The `last` layer caches keys and values for every row, but returns only the logits rows."""


class MlpBlock(Protocol):
    """The second half of a decoder layer: a `GatedMlp` or a `MixtureOfExperts`."""

    def __call__(self, ops: Operations, x: Tensor, norm: Norm | None) -> Tensor: ...


@dataclass(frozen=True)
class DecoderLayer:
    """A family's `load_layer` makes one, and its `forward` calls the blocks that it has in turn."""

    attention_norm: Norm | None
    attention: AttentionBlock | None
    mlp_norm: Norm | None
    mlp: MlpBlock | None


def project_and_add(
    ops: Operations, x: Tensor, weights: Linear, post_norm: Norm | None, residual: Tensor, scale: float = 1.0
) -> Tensor:
    """End a block with `residual + post_norm(weights(x))`, or with `residual + scale * weights(x)`."""
    if post_norm:
        return ops.add_normed(ops.linear(x, weights), post_norm, residual)
    if scale != 1:
        return ops.combine(ops.linear(x, weights), scale=scale, residual=residual)
    return ops.linear(x, weights, residual=residual)
