"""Counts a model's parameters and the bytes of its weights, by loading it from meta tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import Format, MatrixBackend
from isoserve.backends.blocks import BLOCK_SIZES
from isoserve.backends.operations import Activation, Linear
from isoserve.backends.shards import ALONE, Shard, Split
from isoserve.backends.stored import NF4_GROUP_SIZE, Dtype, MetaTensor, Stored
from isoserve.weights.loader import Loader, T
from isoserve.weights.quantization.base import Scheme
from isoserve.weights.readers.synthetic import MetaTensors

# bfloat16 is counted in full, because how far it compresses depends on the weights and the processor.
_BITS_PER_WEIGHT = {
    "float32": 32,
    "float16": 16,
    "bfloat16": 16,
    "int8": 8.5,
    "int8-hadamard": 8.25,
    "int4": 4.5,
}
_BITS_PER_CODE = {"float8": 8, "int8": 8, "int4": 4, "table": 4}
_FLOAT32_BYTES = 4


def _own_rows(shard: Shard, parts: Sequence[Stored | MetaTensor], split: Split, gated: bool) -> int:
    slices = shard.rows([part.shape[0] for part in parts], split, gated).slices
    return sum(rows.stop - rows.start for rows in slices)


@dataclass(frozen=True)
class _MetaLinear:
    bytes: int


@dataclass(frozen=True)
class NominalBackend:
    """A meta back end that sizes each matrix by its format's bits per weight. It serves for the CPU."""

    shard: Shard = ALONE

    def linear(
        self,
        parts: Sequence[MetaTensor],
        format: Format,
        *,
        gated: bool,
        split: Split = "columns",
        exact: bool = False,
        **options: Any,
    ) -> Linear:
        first, inputs = parts[0], parts[0].shape[1]
        code, group_size = first.code, first.group_size
        if not code and format in ("fp8", "nf4"):
            code, group_size = ("float8", inputs) if format == "fp8" else ("table", NF4_GROUP_SIZE)
        if code in BLOCK_SIZES:
            bits = 32 if exact else BLOCK_SIZES[code].packed_bits
        else:
            bits = _BITS_PER_CODE[code] + 32 / group_size if code else _BITS_PER_WEIGHT[format]
        return _MetaLinear(int(_own_rows(self.shard, parts, split, gated) * inputs * bits / 8))


class MemoryEstimator(Loader):
    """The loader, on meta tensors and a meta back end. `ModelSource` uses it before any weight is read.

    After `model.load(estimator)`, `parameters` counts the whole model, and `bytes` is the most that this
    rank's weights can take. Every kind of weight that `Loader` knows is counted with no code here.
    """

    tensors: MetaTensors

    def __init__(
        self, backend: MatrixBackend[MetaTensor], format: Format, dtype: Dtype, scheme: Scheme | None = None
    ) -> None:
        super().__init__(MetaTensors(), backend, format, dtype=dtype, scheme=scheme)

    @property
    def parameters(self) -> int:
        return self.tensors.parameters

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        """Count a vector, which no back end's matrix holds. The result is empty, so copies cost nothing."""
        self.bytes += _FLOAT32_BYTES * math.prod(shape)
        self.tensors.read(name, *shape)
        return np.empty(0, np.float32)

    def repeated(self, count: int, load: Callable[[int], T]) -> list[T]:
        """Load only the first part and multiply, because a model may have tens of thousands of experts."""
        if not count:
            return []
        parameters, size = self.parameters, self.bytes
        first = load(0)
        self.tensors.parameters += (count - 1) * (self.parameters - parameters)
        self.bytes += (count - 1) * (self.bytes - size)
        return [first] * count

    def _pack(
        self,
        name: str,
        parts: Sequence[Stored | MetaTensor],
        format: Format,
        bias: NDArray[np.float32] | None = None,
        gated: bool = False,
        activation: Activation = "none",
        split: Split = "columns",
    ) -> Linear:
        if bias is not None:
            self.bytes += _FLOAT32_BYTES * _own_rows(self.backend.shard, parts, split, gated)
        return super()._pack(name, parts, format, bias, gated, activation, split)
