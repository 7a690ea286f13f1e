"""Chooses the native format for stored weights, and packs them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import Format
from isoserve.backends.graph_builder import ShardedLinear
from isoserve.backends.operations import Activation
from isoserve.backends.shards import Shard, Split
from isoserve.backends.stored import (
    NF4,
    NF4_GROUP_SIZE,
    Array,
    Quantized,
    Stored,
    in_blocks,
    stackable,
    warn_of_widening,
)

# The kernels read this many inputs at a time (`kGroup`), so a quantization group must be a multiple of it.
_KERNEL_GROUP = 32
# In the format int8-hadamard, this many of those groups share a scale (`kLongGroups`).
_HADAMARD_GROUPS = 4


def _groups_per_scale(part: Quantized) -> int:
    """Return how many kernel groups share a scale, or 0 if that isn't a whole number."""
    if part.group_size >= part.inputs:
        return -(-part.inputs // _KERNEL_GROUP)
    return 0 if part.group_size % _KERNEL_GROUP else part.group_size // _KERNEL_GROUP


def _kernels_can_scale(part: Stored) -> bool:
    """Return whether the kernels can apply this matrix's scales. Log a warning if they can't."""
    if isinstance(part, Quantized) and not _groups_per_scale(part):
        warn_of_widening(f"their scales don't cover runs of {_KERNEL_GROUP} inputs")
        return False
    return True


@functools.cache
def _int8_steps(table: bytes) -> int:
    """Return the factor that brings a table's levels nearest to int8, or 1 if they aren't all within ±1."""
    levels = np.frombuffer(table, np.float32).astype(np.float64)
    if not np.abs(levels).max() <= 1:
        return 1
    return min(range(96, 128), key=lambda steps: np.abs(np.rint(levels * steps) / steps - levels).max())


def _source(part: Stored, dtypes: Any) -> tuple[Any, ...]:
    if isinstance(part, Array):
        return np.ascontiguousarray(part.values).view(np.uint8), dtypes[part.dtype], part.mapped, None, None
    return part.codes, dtypes.float32, False, part.scales, part.zeros


@dataclass(frozen=True)
class Packer:
    """Makes the native matrices of `csrc/matrix.h` for `CpuBackend`. Their memory comes from `arena`."""

    native: Any
    device: Any
    compresses: bool
    arena: Any

    def pack_shard(
        self,
        parts: Sequence[Stored],
        format: Format,
        bias: NDArray[np.float32] | None,
        gated: bool,
        activation: Activation,
        shard: Shard,
        split: Split,
        exact: bool,
    ) -> ShardedLinear:
        linear, own = ShardedLinear.cut(parts, shard, split, gated)
        # All the parts decide this, not only this rank's, so the format is the same for any number of ranks.
        if not (stackable(parts) and _kernels_can_scale(parts[0])) or (exact and in_blocks(parts[0])):
            own = [Array("float32", part.float32()) for part in own]
        if not own:
            return linear
        own_bias = None if bias is None else linear.own(bias)
        matrix = self.pack(own, format, own_bias, activation if gated else "none", exact)
        matrix.activation = self.native.Activation["none" if gated else activation]
        return replace(linear, matrix=matrix)

    def pack(
        self,
        parts: Sequence[Stored],
        format: Format,
        bias: NDArray[np.float32] | None = None,
        gate: Activation = "none",
        exact: bool = False,
    ) -> Any:
        first, native = parts[0], self.native
        if isinstance(first, Quantized) and in_blocks(first):
            rows = [(part.codes, part.scales) for part in cast(Sequence[Quantized], parts)]
            kind = native.BlockType[first.code]
            return native.Matrix(
                self.device, self.arena, rows, first.inputs, kind, native.Activation[gate], bias, first.order
            )
        name: str = format
        groups_per_scale, table, order = 0, None, None
        if isinstance(first, Quantized):
            inputs, name, table, order = first.inputs, first.code, first.table, first.order
            groups_per_scale = _groups_per_scale(first)
            if name == "int4" and exact:
                name, table = "table", np.arange(16, dtype=np.float32)
        else:
            inputs = first.values.shape[1]
            if format == "fp8":
                name, groups_per_scale = "float8", -(-inputs // _KERNEL_GROUP)
            elif format == "nf4":
                name, groups_per_scale, table = "table", NF4_GROUP_SIZE // _KERNEL_GROUP, NF4
            elif format == "int8-hadamard":
                name, groups_per_scale = "hadamard", _HADAMARD_GROUPS
            elif format == "bfloat16" and self.compresses:
                name = "compressed"
        steps = 1
        if table is not None and not exact and (steps := _int8_steps(table.tobytes())) > 1:
            name = "int_table"
        sources = [_source(part, native.Dtype) for part in parts]
        layout = native.Format[name], groups_per_scale, table, steps, order
        return native.Matrix(self.device, self.arena, sources, inputs, *layout, native.Activation[gate], bias)
