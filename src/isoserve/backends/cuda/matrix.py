"""Weights on the device, with a row for each output. They are uploaded a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch

from isoserve.backends.base import Format
from isoserve.backends.blocks import BLOCK_SIZES, block_row_bytes
from isoserve.backends.cuda.device import DTYPES, Device, cdiv
from isoserve.backends.cuda.quantize import INT4_ZERO, LAYOUTS, quantize
from isoserve.backends.stored import NF4, Array, Dtype, MetaTensor, Quantized, Stored

_WEIGHTS_AT_ONCE = 2**23
_MAX_SPLITS = 8
# Every tile's depth divides this, so no split ends inside a tile.
_SPLIT_ALIGNMENT = 256


def split_size(outputs: int, inputs: int, quantized: bool, gated: bool) -> int:
    """Return how many inputs each split of a matrix's sum has, or 0 if the sum is not split.

    This is part of the arithmetic, so it takes the shape of the whole matrix, before ranks divide it. Splits
    give a step of few rows more programs, but cost a prompt's tiles a second accumulator. So a matrix with
    many outputs is left whole, and the splits are shortest where programs are scarcest: in a matrix with very
    few outputs, and in a quantized one, whose tiles can't be narrow.
    """
    target = 1024 if quantized or outputs <= 2560 else 4096
    if gated or outputs > 2 * inputs or inputs < 2 * target:
        return 0
    splits = min(_MAX_SPLITS, cdiv(inputs, target))
    return cdiv(inputs, splits * _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT


@dataclass(eq=False)
class Matrix:
    """One rank's share of a linear layer's weights, which `Matmul` multiplies by.

    It holds plain weights, or the arrays of a `Quantized`. A gated matrix has the gate's rows and then the
    up projection's.
    """

    code: str
    # The type that the inputs and the weights are rounded to before they multiply.
    dtype: torch.dtype
    inputs: int
    group_size: int
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    table: torch.Tensor | None = None
    order: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    gate: str = ""
    # What a matrix without a gate applies to its outputs.
    activation: str = "none"
    # The matrix's index in an adapter's records.
    number: int = 0
    # From the function `split_size`.
    split_size: int = 0

    @property
    def splits(self) -> int:
        return cdiv(self.inputs, self.split_size) if self.split_size else 1

    @property
    def arrays(self) -> tuple[torch.Tensor | None, ...]:
        return self.codes, self.scales, self.zeros, self.table, self.order

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in (*self.arrays, self.bias) if array is not None)

    @property
    def outputs(self) -> int:
        return len(self.codes) // (2 if self.gate else 1)

    @property
    def kind(self) -> tuple[object, ...]:
        """Matrices of one kind run the same launch, on different addresses."""
        optional = self.order is None, self.bias is None, self.split_size, self.activation
        return self.code, self.dtype, self.inputs, self.outputs, self.group_size, self.gate, *optional


def _chunks(parts: Sequence[Stored]) -> Iterator[tuple[slice, Stored]]:
    """Yield a few rows at a time, with their place in the stacked matrix."""
    done = 0
    for part in parts:
        step = max(1, _WEIGHTS_AT_ONCE // part.shape[1])
        for run in (part.rows(slice(first, first + step)) for first in range(0, part.shape[0], step)):
            yield slice(done, done + run.shape[0]), run
            done += run.shape[0]


def _allocate(
    device: Device, code: str, dtype: torch.dtype, rows: int, inputs: int, group_size: int
) -> Matrix:
    if code == "plain":
        return Matrix(code, dtype, inputs, inputs, device.weight_zeros(rows, inputs, dtype=dtype))
    group_size = min(group_size or inputs, inputs)
    row_bytes = cdiv(inputs, 2 if code in ("int4", "table") else 1)
    codes = device.weight_zeros(
        rows, block_row_bytes(code, inputs) if code in BLOCK_SIZES else row_bytes, dtype=torch.uint8
    )
    matrix = Matrix(code, dtype, inputs, group_size, codes)
    matrix.scales = device.weight_zeros(rows, cdiv(inputs, group_size), dtype=torch.float32)
    if code == "int4":
        matrix.zeros = device.zeros(*matrix.scales.shape, dtype=torch.uint8).fill_(INT4_ZERO)
    if code == "table":
        matrix.table = device.upload(NF4)
    return matrix


def _copy_codes(device: Device, matrix: Matrix, rows: slice, run: Quantized) -> None:
    for target, source in zip(matrix.arrays, (run.codes, run.scales, run.zeros), strict=False):
        if target is not None and source is not None:
            target[rows] = device.upload(source)
    if run.code == "float8" and (matrix.codes[rows] & 127 == 127).any():
        raise ValueError("an FP8 weight is not a number")


def upload(
    device: Device, parts: Sequence[Stored | MetaTensor], format: Format, dtype: Dtype, widens: bool
) -> Matrix:
    """Stack the parts on the device. Quantized parts keep their codes, unless `widens` is set."""
    first, rows = parts[0], sum(part.shape[0] for part in parts)
    code, group_size = LAYOUTS.get(format, ("plain", 0))
    if not isinstance(first, Array) and first.code and not widens:
        code, group_size = first.code, first.group_size
    matrix = _allocate(
        device, code, DTYPES[dtype if format in LAYOUTS else format], rows, first.shape[1], group_size
    )
    if isinstance(first, MetaTensor):
        return matrix
    if isinstance(first, Quantized) and not widens:
        matrix.table, matrix.order = (
            x if x is None else device.upload(x) for x in (first.table, first.order)
        )
    for place, run in _chunks(cast(Sequence[Stored], parts)):
        if isinstance(run, Quantized) and not widens:
            _copy_codes(device, matrix, place, run)
            continue
        plain = run if isinstance(run, Array) else Array("float32", run.float32())
        values = device.upload(plain.values).view(DTYPES[plain.dtype])
        if matrix.scales is None:
            matrix.codes[place] = values
        else:
            matrix.codes[place], matrix.scales[place] = quantize(values.float(), format)
    return matrix
