"""A linear module's weights between reading and packing, so that a model can rearrange their rows."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.stored import MetaTensor, RowIndex, Stored


@dataclass(frozen=True)
class Projection:
    """Some or all of the outputs of a linear module.

    `Loader.projection` reads it, and `Loader.fuse` packs it.
    Checkpoints often hold several projections in one module, such as queries, keys and values.
    """

    module: str
    weights: Stored | MetaTensor
    bias: NDArray[np.float32] | None
    # The number of the whole module's outputs, and which of them these are. Adapters go by both.
    module_outputs: int
    selection: range | NDArray[np.int64]

    @classmethod
    def whole(
        cls, module: str, weights: Stored | MetaTensor, bias: NDArray[np.float32] | None
    ) -> "Projection":
        return cls(module, weights, bias, weights.shape[0], range(weights.shape[0]))

    def rows(self, which: RowIndex) -> "Projection":
        selection = self.selection[which] if isinstance(which, slice) else np.asarray(self.selection)[which]
        bias = None if self.bias is None else self.bias[which]
        return replace(self, weights=self.weights.rows(which), bias=bias, selection=selection)

    def split(self, *sizes: int, groups: int = 1) -> "list[Projection]":
        """Cut the outputs into parts of these sizes. With `groups`, that pattern repeats so many times."""
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        if groups == 1:
            return [self.rows(slice(start, end)) for start, end in edges]
        indices = np.arange(groups * sum(sizes)).reshape(groups, -1)
        return [self.rows(indices[:, start:end].ravel()) for start, end in edges]

    def named(self, module: str) -> "Projection":
        """Return these outputs as a whole module of another name, which is the one that adapters use."""
        return self.whole(module, self.weights, self.bias)
