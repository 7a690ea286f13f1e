"""Weights as a checkpoint holds them, on their way to a device."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.blocks import BLOCK_SIZES, FP4_LEVELS, BlockCode

logger = logging.getLogger("isoserve")

Dtype = Literal["bfloat16", "float16", "float32"]
Code = Literal["float8", "int8", "int4", "table"] | BlockCode
"""The kind of code in a quantized matrix. `Quantized` describes each."""
RowIndex = slice | NDArray[np.int64]

NF4 = np.array(
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
        0.7229568362236023, 1.0,
    ],
    np.float32,
)  # fmt: skip
"""The levels of bitsandbytes' 4-bit NormalFloat."""
NF4_GROUP_SIZE = 64


@dataclass(frozen=True)
class Array:
    """An unquantized tensor. numpy has no bfloat16, so `values` holds that type's bits as uint16."""

    dtype: Dtype
    values: NDArray[Any]
    # Whether the values are mapped from a file, so that a back end may drop their pages after reading.
    mapped: bool = False
    # The checkpoint's name for the tensor, if the values are some of its rows, unchanged.
    name: str | None = None

    def float32(self) -> NDArray[np.float32]:
        if self.dtype == "bfloat16":
            return (self.values.astype(np.uint32) << 16).view(np.float32)
        return self.values.astype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def rows(self, which: RowIndex) -> "Array":
        return Array(self.dtype, self.values[which], self.mapped and isinstance(which, slice), self.name)

    def to_float32(self) -> "Array":
        return Array("float32", self.float32())

    def transposed(self) -> "Array":
        return Array(self.dtype, self.values.T)


def unpack_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return, along the last axis, each byte's low nibble and then its high one."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def float8_values() -> NDArray[np.float32]:
    codes = np.arange(256)
    exponent, mantissa = codes >> 3 & 15, codes & 7
    sizes = np.ldexp(np.where(exponent, 8.0 + mantissa, 2.0 * mantissa), exponent - 10)
    sizes[codes & 127 == 127] = np.nan
    return np.where(codes < 128, sizes, -sizes).astype(np.float32)


def _decode_blocks(code: str, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    if not code.endswith("_PAIRS"):
        # This import is slow, and few models need it.
        import gguf

        return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[code]), np.float32)
    blocks = rows.reshape(len(rows), -1, BLOCK_SIZES[code].bytes)
    stored, levels = blocks[..., :-16], np.array(FP4_LEVELS, np.float32)[unpack_nibbles(blocks[..., -16:])]
    scales = float8_values()[stored] if code == "NVFP4_PAIRS" else np.ldexp(np.float32(2**-127), stored)
    weights: NDArray[np.float32] = levels.reshape(*scales.shape, -1) * scales[..., None]
    return weights.reshape(len(rows), -1)


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """A matrix of codes, which is what every quantized format becomes. A weight is level times scale.

    | `code` | `codes`, a row for each output | A code's level |
    | float8 | a byte for each input          | its value as e4m3fn |
    | int8   | the same                       | its value in two's complement |
    | int4   | a nibble each, low one first   | the nibble minus its entry of `zeros` |
    | table  | the same                       | its entry of `table` |
    | others | blocks, as in `blocks.py`      | what its block makes of it. A row has one scale |
    """

    code: Code
    codes: NDArray[np.uint8]
    inputs: int
    # How many consecutive inputs share a scale and a zero. A row's last group may be short.
    group_size: int
    # Both are [outputs, groups]. A zero is at most 16.
    scales: NDArray[np.float32]
    zeros: NDArray[np.uint8] | None = None
    table: NDArray[np.float32] | None = None
    # If the columns are shuffled, as by GPTQ's act-order, this is the input that each one multiplies.
    order: NDArray[np.int32] | None = None

    def float32(self) -> NDArray[np.float32]:
        weights = (
            _decode_blocks(self.code, self.codes) * self.scales if in_blocks(self) else self._scaled_levels()
        )
        return weights if self.order is None else weights[:, np.argsort(self.order)]

    def _scaled_levels(self) -> NDArray[np.float32]:
        groups = np.arange(self.inputs) // self.group_size
        levels: NDArray[Any]
        if self.code == "float8":
            levels = float8_values()[self.codes]
        elif self.code == "int8":
            levels = self.codes.view(np.int8)
        else:
            levels = unpack_nibbles(self.codes)[:, : self.inputs]
            if self.table is not None:
                levels = self.table[levels]
            if self.zeros is not None:
                levels = levels.astype(np.float32) - self.zeros[:, groups]
        weights: NDArray[np.float32] = levels * self.scales[:, groups]
        return weights

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.codes), self.inputs

    def rows(self, which: RowIndex) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[which]
        return replace(self, codes=self.codes[which], scales=self.scales[which], zeros=zeros)

    def to_float32(self) -> Array:
        return Array("float32", self.float32())


@dataclass(frozen=True)
class MetaTensor:
    """A tensor's shape and format without values. It stands in for `Array` or `Quantized` to count memory."""

    shape: tuple[int, ...]
    code: Code | None = None
    group_size: int = 0

    def rows(self, which: RowIndex) -> "MetaTensor":
        count = len(range(self.shape[0])[which] if isinstance(which, slice) else which)
        return replace(self, shape=(count, self.shape[1]))

    def to_float32(self) -> "MetaTensor":
        return MetaTensor(self.shape)

    def transposed(self) -> "MetaTensor":
        return replace(self, shape=self.shape[::-1])


Stored = Array | Quantized


@functools.cache
def warn_of_widening(reason: str) -> None:
    logger.warning("Some quantized weights are held unquantized: %s.", reason)


def stackable(parts: Sequence[Stored | MetaTensor]) -> bool:
    """Return whether the parts can be fused without dequantizing them. Log a warning if they can't."""
    if not (same := len({coding(part) for part in parts}) == 1):
        warn_of_widening("modules that run as one differ in format")
    return same


def in_blocks(part: Stored | MetaTensor) -> bool:
    return not isinstance(part, Array) and part.code in BLOCK_SIZES


def coding(part: Stored | MetaTensor) -> object:
    """Return a value that is equal for parts that can be stacked into one matrix."""
    if isinstance(part, Array) or not part.code:
        return None
    if isinstance(part, MetaTensor):
        return part.code, part.group_size
    tables = (None if x is None else x.tobytes() for x in (part.table, part.order))
    return part.code, min(part.group_size, part.inputs), *tables


def rounded(value: float, dtype: Dtype) -> float:
    """Round `value` to float32 and then to `dtype`."""
    if dtype != "bfloat16":
        return float(np.float32(value).astype(dtype))
    bits = int(np.float32(value).view(np.uint32))
    return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))
