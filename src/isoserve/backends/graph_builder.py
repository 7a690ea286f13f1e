"""What a back end records of a forward pass, once `Tracer` has worked out this rank's part of it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.cache_layout import CacheShape
from isoserve.backends.operations import Activation, Norm, Routing
from isoserve.backends.recurrent import RecurrentShard, RecurrentWeights
from isoserve.backends.shards import RowSlices, Shard, Split
from isoserve.backends.stored import Dtype, MetaTensor, Stored

Route = tuple[int, int, int]
"""Columns to send or receive: `(peer, first column, width)`."""
Part = TypeVar("Part", bound=Stored | MetaTensor)


@dataclass(frozen=True, eq=False)
class ShardedLinear:
    """A rank's rows of a fused matrix: the `Linear` of every back end. With no rows, `matrix` is None."""

    matrix: Any
    inputs: int
    # The number of outputs of each fused part, over all ranks.
    sizes: list[int]
    rows: RowSlices
    gated: bool
    # The model's dtype.
    dtype: Dtype = "bfloat16"

    @classmethod
    def cut(
        cls, parts: Sequence[Part], shard: Shard, split: Split, gated: bool, dtype: Dtype = "bfloat16"
    ) -> tuple[Self, list[Part]]:
        """Return a sharded linear without its `matrix`, and the rows from which a back end packs that."""
        sizes = [part.shape[0] for part in parts]
        rows = shard.rows(sizes, split, gated)
        own = [part.rows(run) for part, run in zip(parts, rows.slices, strict=True) if run.stop > run.start]
        return cls(None, parts[0].shape[1], sizes, rows, gated, dtype), cast(list[Part], own)

    @property
    def bytes(self) -> int:
        return int(self.matrix.bytes) if self.matrix else 0

    @property
    def outputs(self) -> int:
        """The width of the tensor that it writes into."""
        if self.rows.bounds:
            return self.rows.bounds[-1]
        return sum(own.stop - own.start for own in self.rows.slices) // (2 if self.gated else 1)

    def own(self, stacked: NDArray[Any]) -> NDArray[Any]:
        """Return this rank's entries of an array, such as a bias, that has one for each output."""
        starts = itertools.accumulate(self.sizes, initial=0)
        return np.concatenate(
            [stacked[start:][own] for start, own in zip(starts, self.rows.slices, strict=False)]
        )


# The CPU's kernels read the fields of `Attention`, `Recurrence` and `Collective` by name.
@dataclass(frozen=True)
class Attention:
    """The settings of one layer's attention."""

    # The layer's page table, and its index within each page of that table.
    table: int
    layer: int
    scale: float
    window: int
    query_norm: Norm | None
    key_norm: Norm | None
    interleaved: bool
    key_scale: float
    value_scale: float
    shape: CacheShape
    # One for each of the heads whose results this rank finishes.
    sinks: NDArray[np.float32] | None = None
    # Whether the queries hold only the logits rows.
    selected: bool = False
    sees_ahead: bool = False


@dataclass(frozen=True)
class EncoderAttention:
    """The settings of one encoder layer's attention, with the biases of this rank's heads."""

    scale: float
    reach: int
    biases: NDArray[np.float32] | None


@dataclass(frozen=True)
class Recurrence:
    """One layer's recurrence over this rank's heads."""

    shard: RecurrentShard
    weights: RecurrentWeights
    # The table that holds each sequence's `state_plan`, and where the layer's floats start in a state.
    table: int
    offset: int


@dataclass(frozen=True)
class Collective:
    """This rank's part in an all-gather, a gather or an all-to-all of columns."""

    sends: list[Route]
    receives: list[Route]
    # No rank has a wider route.
    widest: int
    # Whether each row comes from one rank, and is zeros on the others.
    overlays: bool = False


class Buffer(Protocol):
    """A back end's memory for a tensor. `columns` gives a view."""

    def columns(self, start: int, width: int) -> Self: ...


@dataclass(frozen=True)
class Heads:
    """What attention reads. A latent cache has `absorbed`, and any other has `values`.

    A layer that reads another's cache has neither keys nor values. Only sparse attention has a `mask`.
    """

    count: int
    queries: Any
    keys: Any
    values: Any
    absorbed: Any
    cos_sin: Any
    mask: Any = None


class GraphBuilder(Protocol):
    """Records kernels into a program. Each back end has one, which only `Tracer` calls.

    The methods mirror `Operations`, but take the back end's own buffers and matrices, cut to this rank's
    columns. With `logits_rows_only`, an operation runs on the logits rows and not on all of a step's rows.
    """

    def piece_width(self, shape: CacheShape) -> int:
        """The width of a piece: one query head's partial result over this rank's stripes."""

    def tensor(self, width: int, narrow: bool) -> Buffer:
        """Allocate a tensor. Only matmuls read a `narrow` one, so it may be held in their input dtype."""

    def collective(
        self, collective: Collective, source: Any, target: Any, logits_rows_only: bool
    ) -> None: ...

    def embed(
        self, table: ShardedLinear, scale: float, token_types: NDArray[np.float32] | None, out: Any
    ) -> None: ...

    def embed_positions(self, table: NDArray[np.float32], period: int, out: Any) -> None: ...

    def place_images(self, x: Any, first_column: int, adds: bool) -> None: ...

    def rope_cos_sin(
        self, frequencies: NDArray[np.float32], scale: float, axes: Sequence[int], out: Any
    ) -> None: ...

    def linear(
        self, matrix: Any, x: Any, out: Any, residual: Any, norm: Norm | None, logits_rows_only: bool
    ) -> None: ...

    def per_head(self, matrices: list[Any], x: Any, out: Any, logits_rows_only: bool) -> None: ...

    def add_normed(self, x: Any, out: Any, residual: Any, norm: Norm, logits_rows_only: bool) -> None: ...

    def normalize(self, x: Any, norms: Sequence[Norm], out: Any, logits_rows_only: bool) -> None: ...

    def combine(
        self,
        x: Any,
        gate: Any,
        activation: Activation,
        scale: float,
        residual: Any,
        out: Any,
        logits_rows_only: bool,
    ) -> None: ...

    def recurrence(self, layer: Recurrence, x: Any, out: Any) -> None: ...

    def sparse_mask(self, spec: Attention, heads: Heads, head_weights: Any, top: int, out: Any) -> None:
        """`out` gets a bit for each position, in words of 32."""

    def experts(
        self,
        gate_ups: Sequence[ShardedLinear],
        downs: Sequence[ShardedLinear],
        routing: Routing,
        x: Any,
        logits: Any,
        out: Any,
        residual: Any,
        norm: Norm | None,
        gather: Collective | None,
        logits_rows_only: bool,
    ) -> None:
        """`gather` completes the experts' hidden activations between their two matmuls."""

    def attention(self, spec: Attention, heads: Heads, out: Any, logits_rows_only: bool) -> None:
        """If ranks divide the cache by stripe, `out` gets pieces, which `join_pieces` then merges."""

    def encoder_attention(self, spec: EncoderAttention, heads: Heads, out: Any) -> None: ...

    def return_rows(self, x: Any) -> None: ...

    def join_pieces(self, spec: Attention, pieces: Any, out: Any, logits_rows_only: bool) -> None: ...

    def select_logits_rows(self, x: Any, out: Any) -> None: ...

    def sample(
        self, head: ShardedLinear, x: Any, norm: Norm, gather: Collective | None, logit_cap: float
    ) -> None:
        """`gather` brings the logits to the first rank, which alone chooses tokens."""
