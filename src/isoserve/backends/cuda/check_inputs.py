"""The inputs of the start-up check, and PyTorch's version of each activation."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch.nn import functional

from isoserve.backends.blocks import BLOCK_SIZES
from isoserve.backends.cuda.device import Device, cdiv
from isoserve.backends.cuda.matrix import Matrix
from isoserve.backends.stored import Code, Quantized

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "clamped_silu": lambda x: ACTIVATIONS["quick_gelu"](x.clamp(max=7)),
    "relu2": lambda x: functional.relu(x) ** 2,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
# More than the widest tile, so that a tile overhangs.
_MATMUL_OUTPUTS = 144
# For each block format, the bytes that make its scales small whole numbers, and where in a block they go.
_ONE = b"\x00\x3c"
_SMALL_SCALES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL"), ((0, _ONE),)),
    **dict.fromkeys(("Q4_1", "Q5_1"), ((0, 2 * _ONE),)),
    **dict.fromkeys(
        ("Q4_K", "Q5_K"), ((0, 2 * _ONE + bytes([1, 2, 3, 1, 9, 5, 7, 3, 0x31, 0x92, 0x53, 0x71])),)
    ),
    "Q6_K": ((192, bytes([1, 2, 255, 254] * 4) + _ONE),),
    "IQ4_XS": ((0, _ONE + b"\xaa\xaa\x21\x11\x12\x21"),),
    **dict.fromkeys(("MXFP4", "MXFP4_PAIRS"), ((0, b"\x80"),)),
    "NVFP4_PAIRS": ((0, b"\x40\x48"),),
}


class Random:
    """Seeded random tensors on the device."""

    def __init__(self, device: Device) -> None:
        self._device, self._generator = (
            device.torch_device,
            torch.Generator(device.torch_device).manual_seed(0),
        )

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Return whole numbers from `low` to `high`, inclusive."""
        return torch.randint(
            low, high + 1, shape, generator=self._generator, device=self._device, dtype=dtype
        )

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)


def _block_matrix(like: Matrix, rows: int, random: Random) -> tuple[Matrix, torch.Tensor]:
    """Return a matrix of random blocks whose weights are small integers, and those weights."""
    size, device = BLOCK_SIZES[like.code], like.codes.device
    blocks = (
        random.integers(0, 255, rows, like.inputs // size.inputs, size.bytes, dtype=torch.uint8).cpu().numpy()
    )
    for start, stored in _SMALL_SCALES[like.code]:
        blocks[:, :, start : start + len(stored)] = list(stored)
    scales, codes = np.ones((rows, 1), np.float32), blocks.reshape(rows, -1)
    code = cast(Code, like.code)
    weights = Quantized(
        code=code, codes=codes, inputs=like.inputs, group_size=like.inputs, scales=scales
    ).float32()
    matrix = replace(like, bias=None if like.bias is None else random.integers(-2, 2, rows))
    matrix.codes, matrix.scales = torch.from_numpy(codes).to(device), torch.from_numpy(scales).to(device)
    return matrix, torch.from_numpy(weights).to(device)


def integer_matrix(like: Matrix, random: Random) -> tuple[Matrix, torch.Tensor]:
    """Return a matrix of small integers in the format of `like`, and the same weights in float32.

    It has few outputs, but Triton compiles the same kernel for it. Its first and last columns are equal.
    """
    outputs = min(like.outputs, _MATMUL_OUTPUTS + like.outputs % 16)
    rows, inputs = outputs * (2 if like.gate else 1), like.inputs

    def per_input(low: int, high: int, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        values = random.integers(low, high, rows, cdiv(inputs, group_size))
        values[:, -1] = values[:, 0]
        return values, values.repeat_interleave(group_size, 1)[:, :inputs]

    if like.code in BLOCK_SIZES:
        return _block_matrix(like, rows, random)
    levels = weights = per_input(-8, 7, 1)[0]
    matrix = replace(like, bias=None if like.bias is None else random.integers(-2, 2, rows))
    if like.code == "plain":
        matrix.codes = levels.to(like.dtype)
    elif like.code in ("int8", "float8"):
        matrix.codes = levels.to(torch.int8 if like.code == "int8" else torch.float8_e4m3fn).view(torch.uint8)
    else:
        nibbles = torch.nn.functional.pad(levels + 8, (0, inputs % 2)).to(torch.uint8)
        matrix.codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    if like.table is not None:
        matrix.table, weights = 7 - torch.arange(16.0, device=levels.device), -1 - levels
    if like.zeros is not None:
        zeros, each_zero = per_input(7, 9, like.group_size)
        matrix.zeros, weights = zeros.to(torch.uint8), levels + 8 - each_zero
    if like.scales is not None:
        matrix.scales, each_scale = per_input(1, 3, like.group_size)
        weights = weights * each_scale
    return matrix, weights
